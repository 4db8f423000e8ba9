//! Compares what the decoder makes of an instruction with the text that nvdisasm prints.

use anyhow::{Context, Result, ensure};
use gpusafe_sass::isa::{Access, Arch, Instruction, RZ, Register, Tile, URZ, WORD_BYTES, Word};

/// An instruction as text.
struct Text<'a> {
    guard: Option<&'a str>,
    name: &'a str,
    modifiers: Vec<&'a str>,
    operands: Vec<&'a str>,
}

impl<'a> Text<'a> {
    fn parse(text: &'a str) -> Self {
        let split = |text: &'a str| text.split_once(' ').unwrap_or((text, ""));
        let (guard, text) = text
            .strip_prefix('@')
            .map(split)
            .map_or((None, text), |(guard, rest)| (Some(guard), rest));
        let (mnemonic, operands) = split(text.trim());
        let mut modifiers = mnemonic.split('.');
        Self {
            guard,
            name: modifiers.next().unwrap_or_default(),
            modifiers: modifiers.collect(),
            operands: operands
                .split(',')
                .map(str::trim)
                .filter(|operand| !operand.is_empty())
                .collect(),
        }
    }

    /// The size of its access, by its modifiers.
    fn bytes(&self) -> u8 {
        let size = |modifier: &str| match modifier {
            "U8" | "S8" => Some(1),
            "U16" | "S16" => Some(2),
            "64" | "S64" | "F64" | "F32x2" | "F16x4" | "BF16x4" => Some(8),
            "128" | "F32x4" | "F16x8" | "BF16x8" | "M88" | "MT88" => Some(16),
            _ => None,
        };
        match self.name {
            "UBLKCP" | "UBLKRED" => 16,
            "SYNCS" => 8,
            _ => self
                .modifiers
                .iter()
                .find_map(|modifier| size(modifier))
                .unwrap_or(4),
        }
    }
}

/// The registers in an operand. One that is marked as a pair counts twice.
fn registers(operand: &str) -> Vec<Register> {
    let words: Vec<&str> = operand
        .split(|c: char| !c.is_ascii_alphanumeric() && c != '_')
        .collect();
    let mut found = Vec::new();
    for (at, word) in words.iter().enumerate() {
        let (file, number) = word.split_at(word.find(|c: char| c.is_ascii_digit()).unwrap_or(0));
        let register = match (file, number.parse()) {
            ("R", Ok(number)) => Register::General(number),
            ("UR", Ok(number)) => Register::Uniform(number),
            ("P", Ok(number)) => Register::Predicate(number),
            ("UP", Ok(number)) => Register::UniformPredicate(number),
            _ => continue,
        };
        found.push(register);
        found.extend(
            (words.get(at + 1) == Some(&"64") || at > 0 && words[at - 1] == "desc")
                .then(|| register.after(1)),
        );
    }
    found
}

fn is_predicate(register: &Register) -> bool {
    matches!(
        register,
        Register::Predicate(_) | Register::UniformPredicate(_)
    )
}

fn number(text: &str) -> Option<i64> {
    let (sign, digits) = text
        .strip_prefix('-')
        .map_or((1, text), |digits| (-1, digits));
    Some(sign * i64::from_str_radix(digits.strip_prefix("0x")?, 16).ok()?)
}

/// The registers and the constant in the last brackets of an operand.
fn address(operand: &str) -> Option<(u8, u8, i64)> {
    let (_, inside) = operand.rsplit_once('[')?;
    let inside = inside.split(']').next()?;
    let (mut base, mut uniform) = (RZ, URZ);
    for register in registers(inside).into_iter().rev() {
        match register {
            Register::General(number) => base = number,
            Register::Uniform(number) => uniform = number,
            _ => {}
        }
    }
    Some((base, uniform, inside.split('+').filter_map(number).sum()))
}

/// Fails if the decoder and nvdisasm differ on `word`, which is instruction `index`.
pub fn compare(word: Word, arch: Arch, index: usize, text: &str) -> Result<()> {
    let instruction = Instruction::decode(word, arch).context("no such opcode")?;
    let text = Text::parse(text);
    ensure!(
        text.name.starts_with(instruction.name()),
        "decoded as {}",
        instruction.name()
    );
    compare_registers(&instruction, &text)?;
    compare_accesses(&instruction, &text)?;
    let constant = text.operands.iter().find_map(|operand| {
        Some((
            number(operand.split_once("c[")?.1.split(']').next()?)?,
            address(operand)?.2 & 0xffff,
        ))
    });
    let decoded = instruction
        .constant()
        .map(|(bank, offset, _)| (bank.into(), i64::from(offset & 0xffff)));
    ensure!(
        constant == decoded || text.name.starts_with("SU") || text.name.starts_with('T'),
        "its constant is decoded as {decoded:x?}"
    );
    if let Some(distance) = instruction.distance() {
        let printed = text
            .operands
            .last()
            .and_then(|last| number(last.rsplit(' ').next()?));
        let next = i64::try_from(index + 1)? * i64::from(WORD_BYTES);
        let expected = if text.name.starts_with("BRX") {
            distance
        } else {
            next + distance
        };
        ensure!(
            printed.unwrap_or(0) == expected,
            "its target is decoded as {expected:#x}"
        );
    }
    Ok(())
}

fn compare_registers(instruction: &Instruction, text: &Text<'_>) -> Result<()> {
    let (reads, writes) = (instruction.reads, instruction.writes);
    let result = instruction.result().map(|result| result.0);
    // Results come first. Only a texture has two that are no predicates.
    let mut results = result.map_or(0, |_| if text.name.starts_with('T') { 2 } else { 1 });
    for (place, operand) in text.operands.iter().enumerate() {
        let is_register = operand.trim_start_matches('U').starts_with('R') && results > 0;
        results -= i32::from(is_register);
        for register in registers(operand) {
            let is_known = match (is_predicate(&register), is_register) {
                (true, _) => {
                    reads.contains(register)
                        || writes.contains(register) && place < 3 && !operand.starts_with('!')
                }
                (false, true) => writes.contains(register),
                (false, false) => reads.contains(register),
            };
            ensure!(is_known, "{register:?} is missed");
        }
    }
    ensure!(
        text.guard
            .into_iter()
            .flat_map(registers)
            .all(|guard| reads.contains(guard)),
        "its guard is missed"
    );
    let named: Vec<_> = text
        .operands
        .iter()
        .take(3)
        .flat_map(|operand| registers(operand))
        .collect();
    let sets_all = text
        .operands
        .first()
        .is_some_and(|first| first.ends_with("PR"));
    for register in writes
        .iter()
        .filter(|register| is_predicate(register) && !sets_all || Some(*register) == result)
    {
        ensure!(named.contains(&register), "{register:?} is not written");
    }
    if let (Some((_, count)), true) = (
        instruction.result(),
        text.name.trim_start_matches('U').starts_with("LD") && text.name != "LDSM",
    ) {
        ensure!(
            count == text.bytes().div_ceil(4),
            "it is decoded as loading {count} registers"
        );
    }
    Ok(())
}

fn compare_tiles(instruction: &Instruction, accesses: &[Access], text: &Text<'_>) -> Result<()> {
    let shape = text
        .modifiers
        .iter()
        .find_map(|one| one.strip_prefix("64x")?.split_once('x'));
    let columns: u16 = shape.context("no shape")?.0.parse()?;
    let place = text
        .operands
        .iter()
        .position(|operand| operand.starts_with("gdesc"));
    let place = place.context("no descriptors")?;
    let (descriptors, is_sparse) = (text.operands[place], text.modifiers.contains(&"SP"));
    let first = address(descriptors).context("no descriptors")?.1;
    let tile = |lines, line_bytes, mark| {
        Some(Tile {
            lines,
            line_bytes,
            is_transposed: descriptors.contains(mark),
        })
    };
    let both = [
        (first, tile(64, 32, ".tnspA")),
        (
            first + 2,
            tile(columns, if is_sparse { 64 } else { 32 }, ".tnspB"),
        ),
    ];
    let printed = if text.operands[0] == "RZ" {
        &[]
    } else {
        &both[place - 1..]
    };
    let decoded = accesses.iter().map(|access| (access.uniform, access.tile));
    ensure!(
        decoded.eq(printed.iter().copied()),
        "decoded as {accesses:?}"
    );
    let result = instruction.result().map(|result| u16::from(result.1));
    ensure!(
        result == Some(columns / 2),
        "its result is decoded as {result:?} registers"
    );
    Ok(())
}

fn compare_accesses(instruction: &Instruction, text: &Text<'_>) -> Result<()> {
    let Some(accesses) = instruction.accesses() else {
        return Ok(());
    };
    if text.name.ends_with("GMMA") {
        return compare_tiles(instruction, &accesses, text);
    }
    let is_access = ["LD", "ST", "ATOM", "RED", "UBLKCP", "UBLKRED", "SYNCS"]
        .iter()
        .any(|start| text.name.starts_with(start))
        && !["LDC", "LDGDEPBAR", "REDUX"].contains(&text.name)
        && !text.modifiers.contains(&"CCTL");
    let printed: Vec<_> = text
        .operands
        .iter()
        .filter(|operand| is_access && operand.ends_with(']'))
        .filter_map(|operand| address(operand))
        .take(2)
        .collect();
    // The offset of an address without a register is printed without sign.
    let same = |access: &Access, &(base, uniform, offset): &(u8, u8, i64)| {
        (access.base, access.uniform, access.bytes) == (base, uniform, text.bytes())
            && (i64::from(access.offset) - offset) % (1 << 24) == 0
    };
    let agree = accesses.len() == printed.len()
        && accesses
            .iter()
            .rev()
            .zip(&printed)
            .all(|(access, printed)| same(access, printed));
    let has_halves = text
        .modifiers
        .iter()
        .any(|modifier| modifier.ends_with("F16x2"));
    ensure!(
        agree
            && accesses
                .iter()
                .all(|access| access.is_pair_of_halves == has_halves),
        "decoded as {accesses:?}"
    );
    let conditions = text
        .operands
        .iter()
        .skip(2)
        .filter(|_| is_access)
        .flat_map(|operand| registers(operand))
        .filter(is_predicate);
    ensure!(
        conditions
            .into_iter()
            .all(|condition| accesses[0].condition.register() == condition),
        "its condition is missed"
    );
    Ok(())
}
