//! Keeps calls on cold paths from costing the hot path registers.
//!
//! A call leaves only some registers alone, and ptxas spills any further value that lives across
//! it everywhere, hot loops included. So a cold path stores the surplus itself and loads it back
//! afterwards. This works on a finished body, where the added registers can be counted too.

use std::fmt::Write;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::flow::{Cfg, Liveness};
use crate::syntax::{
    self, Body, InstId, Instruction, LabelKind, Operand, RegId, StateSpace, TypeKind,
};
use crate::text::{offset_in, splice};

/// The stems of the labels before and after code that calls the library.
pub(super) const MARKS: [&str; 2] = ["calls", "called"];
/// Registers under a kernel's cap that a call may change, and some for what ptxas adds.
const CLOBBERED: u32 = 23;
/// The most 32-bit words that one cold path stores.
const MAX_WORDS: u32 = 64;
const PREAMBLE: &str = ".version 6.0 .target sm_70 .entry kernel() {\n";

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

/// Gives `body` with stores and loads around its marked calls, for a kernel of `cap` registers.
pub(super) fn shelter(body: &str, cap: u32) -> Option<String> {
    let text = [PREAMBLE, body, "}"].concat();
    let module = syntax::parse(&text).ok()?;
    let parsed = module.functions.first()?.body.as_ref()?;
    let cfg = Cfg::new(parsed);
    let liveness = Liveness::new(parsed, &cfg)?;
    let mut shelter = Shelter {
        body: parsed,
        kinds: kinds(parsed, &cfg),
        slots: FxHashMap::default(),
    };
    let mut marks = parsed.labels.iter().filter_map(|label| match label.kind {
        LabelKind::Code(at) if label.name.starts_with("$gs_call") => {
            Some((at, offset_in(&text, label.name)))
        }
        _ => None,
    });
    let (mut edits, mut bytes) = (Vec::new(), 0);
    while let (Some((start, before)), Some((end, after))) = (marks.next(), marks.next()) {
        let inside = || (start.index()..end.index()).map(|index| &parsed.instructions[index]);
        let written: FxHashSet<_> = inside().flat_map(Instruction::writes).collect();
        let live = liveness.before(parsed, &cfg, end);
        let mut crossing: Vec<_> = live
            .iter()
            .copied()
            .chain(inside().flat_map(Instruction::reads))
            .collect();
        crossing.retain(|register| !written.contains(register));
        let stored = shelter.choose(crossing, cap.saturating_sub(CLOBBERED));
        bytes = bytes.max(shelter.assign_slots(&stored));
        let mut insert =
            |at: usize, code: String| edits.push((at - PREAMBLE.len()..at - PREAMBLE.len(), code));
        insert(before, shelter.stores(&stored));
        for instruction in inside()
            .skip_while(|instruction| instruction.opcode != "call")
            .skip(1)
        {
            let line = text[..offset_in(&text, instruction.mnemonic)].rfind('\n')? + 1;
            insert(line, shelter.loads(instruction.reads()));
        }
        insert(after, shelter.loads(live));
    }
    edits.retain(|(_, code)| !code.is_empty());
    (bytes > 0).then(|| {
        let declarations = format!("\t.local .align 8 .b8 __gpusafe_shelter[{bytes}];\n\t.reg .b32 %gs_zero;\n\t.reg .b64 %gs_shelter, %gs_shift;\n");
        declarations + &splice(body, edits)
    })
}

struct Shelter<'s, 'a> {
    body: &'s Body<'a>,
    kinds: Vec<Kind>,
    /// Where the current cold path keeps each register.
    slots: FxHashMap<RegId, u32>,
}

impl Shelter<'_, '_> {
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
        let surplus = total.saturating_sub(room).min(MAX_WORDS);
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
                "\tst.local.b{} [__gpusafe_shelter+{slot}], {};",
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
                     \tcvt.u64.u32 %gs_shift, %gs_zero;\n\tmov.u64 %gs_shelter, __gpusafe_shelter;\n\
                     \tadd.s64 %gs_shelter, %gs_shelter, %gs_shift;\n",
                );
            }
            let register = &self.body[id];
            let _ = writeln!(
                code,
                "\tld.local.b{} {}, [%gs_shelter+{slot}];",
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
