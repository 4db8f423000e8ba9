//! Checks leave ptxas to fuse the very same products and sums, so results stay the same to the bit.
//!
//! Counting instructions would not show it, as checks copy code. So each product and sum gets a
//! source line of its own, and the cubin's line table tells what ptxas made of each.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result, ensure};
use gimli::{DebugLine, DebugLineOffset, LittleEndian};
use gpusafe_container::CompileOptions;
use gpusafe_evaluator::random::{Kernel, Tape, seeds};
use gpusafe_ptx::{Options, instrument};
use object::{Object, ObjectSection, ObjectSymbol, RelocationTarget};

use crate::tools::{assemble, cached, compile, options_for, test_each};

const INSTRUCTION_BYTES: usize = 16;
/// The low nine bits of an instruction, from sm_70 on.
const OPCODES: [(u16, &str); 3] = [(0x20, "FMUL"), (0x21, "FADD"), (0x23, "FFMA")];
/// Added to the PTX line of a product or sum, to give a source line that nothing else has.
const FIRST_LINE: u64 = 100_000;

/// Source lines with the kind of a machine instruction that came from them.
type Arithmetic = BTreeSet<(u64, &'static str)>;

fn with_own_lines(ptx: &str) -> String {
    let mark = |(number, line): (u64, &str)| match line.contains(".f32") {
        true => format!(".loc 1 {number} 0\n{line}\n.loc 1 1 0\n"),
        false => format!("{line}\n"),
    };
    (FIRST_LINE + 1..).zip(ptx.lines()).map(mark).collect()
}

/// The arithmetic of each kernel in a cubin.
fn arithmetic(cubin: &[u8]) -> Result<BTreeMap<String, Arithmetic>> {
    let file = object::File::parse(cubin)?;
    let table = file
        .section_by_name(".debug_line")
        .context("no line table")?;
    let starts: BTreeMap<_, _> = table
        .relocations()
        .map(|(at, relocation)| (at, relocation.target()))
        .collect();
    let mut starts = starts.into_values();
    let program =
        DebugLine::new(table.data()?, LittleEndian).program(DebugLineOffset(0), 8, None, None)?;
    let (mut rows, mut sequence) = (program.rows(), BTreeMap::new());
    let mut kernels = BTreeMap::new();
    while let Some((_, row)) = rows.next_row()? {
        if !row.end_sequence() {
            sequence.insert(row.address(), row.line().map_or(0, u64::from));
            continue;
        }
        let Some(RelocationTarget::Symbol(symbol)) = starts.next() else {
            anyhow::bail!("a sequence of lines has no function");
        };
        let symbol = file.symbol_by_index(symbol)?;
        let code = file
            .section_by_index(symbol.section_index().context("no code")?)?
            .data()?;
        let found: &mut Arithmetic = kernels.entry(symbol.name()?.to_owned()).or_default();
        for (at, bits) in (0..)
            .step_by(INSTRUCTION_BYTES)
            .zip(code.chunks(INSTRUCTION_BYTES))
        {
            let opcode = u16::from_le_bytes([bits[0], bits[1] & 1]);
            let line = sequence
                .range(..=at)
                .next_back()
                .map_or(0, |(_, &line)| line);
            found.extend(
                OPCODES
                    .iter()
                    .filter(|known| known.0 == opcode)
                    .map(|known| (line.saturating_sub(FIRST_LINE), known.1)),
            );
        }
        sequence.clear();
    }
    Ok(kernels)
}

/// Compares the entries of a module, and tells whether the original has a fused pair.
fn check(ptx: &str, halt: bool, uninitialised: bool) -> Result<bool> {
    let (ptx, compiled) = (
        with_own_lines(ptx),
        CompileOptions {
            line_info: true,
            ..CompileOptions::default()
        },
    );
    let cubin = assemble(&ptx, &compiled)?;
    let options = Options {
        uninitialised,
        ..options_for(&cubin, &compiled, halt)?
    };
    let instrumented = instrument(&ptx, &options)?;
    let (before, after) = (
        arithmetic(&cubin)?,
        arithmetic(&assemble(&instrumented.ptx, &compiled)?)?,
    );
    // Dead code may go in one form and stay in the other, and ptxas may unroll a sum into both
    // kinds. So only sums of one kind in the original count.
    let sums = |all: &Arithmetic, line| -> Vec<_> {
        ["FADD", "FFMA"]
            .into_iter()
            .filter(|&kind| all.contains(&(line, kind)))
            .collect()
    };
    for kernel in &instrumented.plan.kernels {
        for entry in kernel
            .variants
            .iter()
            .map(|variant| &variant.name)
            .chain([&kernel.name])
        {
            for &(line, _) in &after[entry] {
                let (wanted, found) =
                    (sums(&before[&kernel.name], line), sums(&after[entry], line));
                ensure!(line != 0, "{entry} has arithmetic without its source line");
                ensure!(
                    wanted.len() != 1 || wanted == found,
                    "{entry} has {found:?} for {wanted:?} at PTX line {line}"
                );
            }
        }
    }
    Ok(before.values().flatten().any(|&(_, kind)| kind == "FFMA"))
}

/// Checks the module that `write` makes of each seed's kernel.
fn check_seeds(count: u64, write: impl Fn(u64, &Kernel) -> Result<String> + Sync) {
    let fused = AtomicBool::new(false);
    test_each(&Vec::from_iter(seeds(count)), |&seed| {
        let ptx = write(seed, &Kernel::generate_with_floats(&mut Tape::seeded(seed)))?;
        let file = cached(format!("fusion{seed}-{}.ptx", ptx.len()));
        std::fs::write(&file, &ptx)?;
        let has_pair = check(&ptx, seed % 2 == 0, seed % 3 == 0)
            .with_context(|| file.display().to_string())?;
        fused.fetch_or(has_pair, Ordering::Relaxed);
        Ok(())
    });
    assert!(fused.into_inner(), "no kernel had a pair to fuse");
}

#[test]
fn the_same_pairs_are_fused() {
    // A signed division parts a pair, unless ptxas simplifies it away by algebra. nvcc leaves none of
    // those, but random kernels do.
    check_seeds(40, |_, kernel| {
        Ok(kernel
            .to_ptx("k")
            .replace("div.s32", "div.u32")
            .replace("rem.s32", "rem.u32"))
    });
}

#[test]
fn a_division_between_a_pair_has_the_same_effect() {
    let divisions = [
        ("div.u32 %r0, %r0, %r1", true),
        ("rem.s32 %r0, %r0, %r1", false),
        ("div.s32 %r0, %r0, 33", false),
        ("div.u64 %rd1, %rd1, 33", false),
        ("div.s32 %r2, %r0, %r1; add.s32 %r3, %r2, 1", true),
        ("div.s64 %rd2, %rd1, 33", false),
        ("mov.b64 %rd1, 99; div.s64 %rd1, %rd1, 7", false),
        (
            "mov.b32 %r2, 99; div.s32 %r2, %r2, 7; add.s32 %r0, %r0, %r2",
            true,
        ),
    ];
    test_each(&divisions, |&(division, fuses)| {
        let ptx = format!(
            ".version 8.0\n.target sm_90\n.address_size 64\n.file 1 \"k.cu\"
            .entry k(.param .u64 a) {{
                .reg .b32 %r<5>; .reg .b64 %rd<3>;
                ld.param.u64 %rd0, [a];
                ld.global.v4.u32 {{%r0, %r1, %r2, %r3}}, [%rd0];
                mov.b64 %rd1, {{%r2, %r3}};
                mul.f32 %r4, %r2, %r3;
                {division};
                mad.wide.s32 %rd2, %r0, 4, %rd0;
                shl.b64 %rd1, %rd1, 2;
                add.s64 %rd2, %rd2, %rd1;
                ld.global.u32 %r1, [%rd2];
                sub.f32 %r1, %r1, %r4;
                st.global.u32 [%rd0], %r1;
            }}"
        );
        let fused = check(&ptx, true, false).context(division)?;
        ensure!(fused == fuses, "{division}: the original is fused: {fused}");
        Ok(())
    });
}

#[test]
fn the_same_pairs_are_fused_in_what_nvcc_writes() {
    check_seeds(16, |seed, kernel| {
        let ptx = compile(
            &format!("floats{seed}"),
            &Kernel::to_cuda([("k", kernel)]),
            "-ptx -w",
        )?;
        Ok(String::from_utf8(ptx)?)
    });
}
