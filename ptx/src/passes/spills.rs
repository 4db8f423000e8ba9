//! Keeps calls on cold paths from costing the hot path registers.
//!
//! A call leaves only some registers alone, and ptxas spills any further value that lives across
//! it everywhere, hot loops included. So a cold path stores the surplus itself and loads it back
//! afterwards. This works on a finished body, where the added registers can be counted too.

use std::fmt::Write;

use rustc_hash::{FxHashMap, FxHashSet};

use super::Result;
use crate::emit::CALL_LABELS;
use crate::flow::{Cfg, Liveness};
use crate::ir::{
    At, Body, Edits, InstId, LabelKind, Operand, RegId, StateSpace, Statement, TypeKind,
};
use crate::pipeline::Context;

/// Registers under a kernel's cap that a call may change, and some for what ptxas adds. With
/// fewer, it still spills in the hot loops of kernels that have 32.
const CLOBBERED: u32 = 32;
/// The most 32-bit words that one cold path stores. One that would need more stores none: ptxas would
/// spill all the same, and take nearly twice as long.
const MAX_WORDS: u32 = 64;

/// How willingly a register is stored, most willingly first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    /// Data, about which ptxas knows nothing anyway.
    Data,
    /// An integer that differs between threads.
    Varying,
    /// The same in a whole block, so perhaps in a uniform register, which a load would end.
    Uniform,
    /// ptxas computes it again wherever it is needed.
    Constant,
}

pub fn insert(context: &mut Context<'_, '_>) -> Result {
    for checked in context.checked.iter().filter(|own| !own.traits.defers) {
        if let Some(cap) = checked.registers {
            context
                .editor
                .edit(checked.id, |_, _, body, edits| plan(body, cap, edits))?;
        }
    }
    Ok(())
}

/// The labels around calls of the library, each as a statement's index and the instruction behind it.
fn call_labels(body: &Body<'_>) -> Vec<(usize, InstId)> {
    let is_one = |name: &str| {
        let stem = name.strip_prefix("$gs_").unwrap_or_default();
        CALL_LABELS.contains(&stem.trim_end_matches(|c: char| c.is_ascii_digit()))
    };
    let label = |(index, statement): (usize, &Statement<'_>)| match *statement {
        Statement::Label(id) if is_one(body[id].name) => match body[id].kind {
            LabelKind::Code(at) => Some((index, at)),
            _ => None,
        },
        _ => None,
    };
    body.statements
        .iter()
        .enumerate()
        .filter_map(label)
        .collect()
}

/// Puts stores and loads around those calls, in a function of `cap` registers.
fn plan(body: &Body<'_>, cap: u32, edits: &mut Edits<'_>) {
    let labels = call_labels(body);
    if labels.is_empty() {
        return;
    }
    let cfg = Cfg::new(body);
    let Some(liveness) = Liveness::new(body, &cfg) else {
        return;
    };
    let mut spills = Spills {
        body,
        kinds: kinds(body, &cfg),
        slots: FxHashMap::default(),
    };
    let mut bytes = 0;
    for &[(before, start), (after, end)] in labels.as_chunks().0 {
        let inside = || (start.index()..end.index()).map(InstId::new);
        let written: FxHashSet<_> = inside().flat_map(|inst| body[inst].writes()).collect();
        let live = liveness.before(body, &cfg, end);
        let read = inside().flat_map(|inst| body[inst].reads());
        let mut crossing: Vec<_> = live.iter().copied().chain(read).collect();
        crossing.retain(|register| !written.contains(register));
        let stored = spills.choose(crossing, cap.saturating_sub(CLOBBERED));
        bytes = bytes.max(spills.assign_slots(&stored));
        *edits.at(At::BeforeStatement(before)) = spills.stores(&stored);
        for inst in inside()
            .skip_while(|&inst| body[inst].opcode != "call")
            .skip(1)
        {
            *edits.at(At::Before(inst)) = spills.loads(body[inst].reads());
        }
        *edits.at(At::BeforeStatement(after)) = spills.loads(live);
    }
    if bytes > 0 {
        *edits.at(At::Start) = format!(
            ".local .align 8 .b8 __gpusafe_spills[{bytes}]; .reg .b32 %gs_zero; .reg .b64 %gs_spills, %gs_shift;"
        );
    }
}

struct Spills<'s, 'a> {
    body: &'s Body<'a>,
    kinds: Vec<Kind>,
    /// Where the current cold path keeps each register.
    slots: FxHashMap<RegId, u32>,
}

impl Spills<'_, '_> {
    fn words(&self, register: RegId) -> u32 {
        self.body[register].ty.bits.div_ceil(32)
    }

    /// Those of `crossing` that must be stored for the rest to fit in `room` registers.
    fn choose(&self, mut crossing: Vec<RegId>, room: u32) -> Vec<RegId> {
        let kind = |register: RegId| self.kinds[register.index()];
        crossing.retain(|&id| {
            let register = &self.body[id];
            kind(id) != Kind::Constant
                && matches!(register.ty.bits, 16 | 32 | 64)
                && register.lanes == 1
                && !register.nested
        });
        crossing.sort_unstable_by_key(|&register| (kind(register), register));
        crossing.dedup();
        let total: u32 = crossing.iter().map(|&register| self.words(register)).sum();
        let surplus = Some(total.saturating_sub(room))
            .filter(|&words| words <= MAX_WORDS)
            .unwrap_or(0);
        let mut taken = 0;
        crossing.retain(|&register| {
            let take = taken < surplus && kind(register) != Kind::Uniform;
            taken += self.words(register);
            take
        });
        crossing.sort_by_key(|&register| std::cmp::Reverse(self.words(register)));
        crossing
    }

    /// Gives the bytes that the registers take. Wide ones come first.
    fn assign_slots(&mut self, stored: &[RegId]) -> u32 {
        self.slots.clear();
        let mut end = 0;
        for &register in stored {
            self.slots.insert(register, end);
            end += 4 * self.words(register);
        }
        end
    }

    fn stores(&self, stored: &[RegId]) -> String {
        let mut code = String::new();
        for &id in stored {
            let (register, slot) = (&self.body[id], self.slots[&id]);
            let _ = writeln!(
                code,
                "\tst.local.b{} [__gpusafe_spills+{slot}], {};",
                register.ty.bits, register.name
            );
        }
        code
    }

    /// Loads those of `registers` that are stored, through a zero that ptxas cannot see. It would
    /// else keep the stored values in their registers.
    fn loads(&self, registers: impl IntoIterator<Item = RegId>) -> String {
        let mut code = String::new();
        for (id, slot) in registers
            .into_iter()
            .filter_map(|id| Some((id, self.slots.get(&id)?)))
        {
            if code.is_empty() {
                code.push_str(
                    "\tmov.u32 %gs_zero, %smid;\n\tand.b32 %gs_zero, %gs_zero, 0x40000000;\n\
                     \tcvt.u64.u32 %gs_shift, %gs_zero;\n\tmov.u64 %gs_spills, __gpusafe_spills;\n\
                     \tadd.s64 %gs_spills, %gs_spills, %gs_shift;\n",
                );
            }
            let register = &self.body[id];
            let _ = writeln!(
                code,
                "\tld.local.b{} {}, [%gs_spills+{slot}];",
                register.ty.bits, register.name
            );
        }
        code
    }
}

fn kinds(body: &Body<'_>, cfg: &Cfg) -> Vec<Kind> {
    let mut kinds = vec![Kind::Constant; body.registers.len()];
    let mut definitions: Vec<Option<InstId>> = vec![None; body.registers.len()];
    // The second round carries kinds around loops. A wrong guess only costs speed.
    for inst in cfg.instructions().chain(cfg.instructions()) {
        let instruction = &body[inst];
        let read = instruction
            .reads()
            .iter()
            .map(|register| kinds[register.index()])
            .min()
            .unwrap_or(Kind::Constant);
        let by_thread = instruction.operands.iter().any(|operand| matches!(operand, Operand::Special(name) if name.starts_with("%tid") || name.starts_with("%lane")));
        let computed = match instruction.opcode {
            _ if by_thread => Kind::Varying,
            "ld" if instruction.space() == StateSpace::Param && !instruction.reads().is_empty() => {
                read
            }
            "ld" if instruction.space() == StateSpace::Param => Kind::Constant,
            "ld" | "atom" | "shfl" | "call" | "ldmatrix" | "wmma" | "mma" => Kind::Data,
            "mov" | "cvta" | "cvt" => read.max(Kind::Varying),
            _ => read.clamp(Kind::Varying, Kind::Uniform),
        };
        let is_float = instruction
            .types()
            .next()
            .is_some_and(|ty| ty.kind == TypeKind::Float);
        for register in instruction.writes() {
            let again = definitions[register.index()]
                .replace(inst)
                .is_some_and(|other| other != inst);
            let kind = if again {
                computed.min(Kind::Uniform)
            } else {
                computed
            };
            let kind = if is_float && kind != Kind::Constant {
                Kind::Data
            } else {
                kind
            };
            kinds[register.index()] = kinds[register.index()].min(kind);
        }
    }
    kinds
}
