//! Compares what accesses read and write with the pattern of unwritten memory.
//!
//! Each access leaves copies of its address and its data, which cost nothing in machine code. The end
//! of its batch compares them, and on a cold path hands the matches to the library.

use gpusafe_uapi::device::unwritten::PATTERN;

use super::bounds::Bounds;
use super::code::emit;
use super::words::Words;
use super::{CALL_LABELS, Writer};
use crate::access::{Access, AccessId, Length};
use crate::analysis::Analysis;
use crate::device::unwritten::{MATCHES, Match};
use crate::ir::{InstId, Instruction, Operand, StateSpace, Type, TypeKind};
use crate::plan::Watch;
use crate::roots::Root;

/// Where an access goes.
#[derive(Clone, Debug)]
struct Place {
    access: AccessId,
    /// Its address, without the constant offset.
    base: String,
    space: StateSpace,
}

/// What is kept of a watched access from before it runs.
pub(super) struct Begun {
    /// Its read, with the site of that.
    read: Option<(Place, u32)>,
    write: Option<Place>,
    /// A predicate that is true if it does not happen.
    idle: Option<String>,
    /// What a load of its own has seen, or what a store or an atomic is given.
    data: Words,
    /// What an atomic combines with the old value.
    operand: Option<String>,
    /// Registers for the old value of an atomic that has none of its own.
    old: Vec<String>,
}

impl Begun {
    /// The destination that an atomic gains, to show its old value.
    pub fn old_operand(&self) -> Option<Operand<'_>> {
        let mut registers = self.old.iter().map(|name| Operand::Special(name));
        match self.old.len() {
            0 | 1 => registers.next(),
            _ => Some(Operand::Vector(registers.collect())),
        }
    }
}

/// A read or a write that waits for the end of its batch.
pub(super) struct Probe {
    inst: InstId,
    place: Place,
    /// None for a write.
    site: Option<u32>,
    /// Registers that equal the pattern if the data does, each with its distance from the address.
    words: Vec<(u32, String)>,
}

/// How an atomic makes its new value, where that is neither its operand nor a float of under 64
/// bits. Such a float is never the pattern, as arithmetic gives one NaN only.
fn arithmetic(atomic: &Instruction<'_>, ty: Type) -> Option<&'static str> {
    let operations = ["add", "and", "or", "xor", "inc", "dec"].into_iter();
    let mut found = operations.filter(|operation| atomic.has(operation));
    found.next().filter(|_| ty.is_integer() || ty.bits == 64)
}

impl Writer<'_, '_, '_> {
    /// Goes just before an instruction, which does not run if the predicate `lost` is set.
    pub(super) fn begin_watch(&mut self, inst: InstId, lost: Option<&str>) -> Option<Begun> {
        let watch = *self.subject.watches.get(&inst)?;
        let (instruction, access) = (
            &self.analysis.body[inst],
            &self.analysis.accesses[watch.access],
        );
        let mut idle = self.idle(self.activity(access));
        if let (Some(idle), Some(lost)) = (&idle, lost) {
            emit!(self.code, "or.pred {idle}, {idle}, {lost};");
        }
        idle = idle.or(lost.map(str::to_owned));
        let mut begun = Begun {
            read: watch.site.map(|site| (self.place(watch.access), site)),
            write: watch.write.map(|write| self.place(write)),
            idle,
            data: Words::new(),
            operand: None,
            old: Vec::new(),
        };
        if Watch::needs_load(instruction) {
            begun.data = self.own_load(access, begun.idle.as_deref());
        } else if begun.write.is_some() {
            let skipped =
                usize::from(instruction.opcode == "atom") + usize::from(instruction.has("cas"));
            let (ty, given) = (instruction.ty()?, instruction.operands.get(1 + skipped)?);
            if arithmetic(instruction, ty).is_some() {
                begun.operand = Some(self.copy(given, ty.bits));
            } else if !instruction.has("add") {
                begun.data = self.words(given, ty, |_| true);
            }
            let results = instruction.destination().map_or(&[][..], Operand::elements);
            if begun.read.is_some() && results.iter().all(|result| *result == Operand::Sink) {
                let lanes = 0..instruction.lanes();
                begun.old = lanes.map(|_| self.code.register(ty.bits)).collect();
            }
        }
        Some(begun)
    }

    /// Loads the words that `access` reads. It is aligned to 4, 8 or 16 bytes, and reads no more.
    fn own_load(&mut self, access: &Access<'_>, idle: Option<&str>) -> Words {
        let words: Vec<_> = (0..access.align / 4)
            .map(|_| self.code.register(32))
            .collect();
        let guard = idle.map(|idle| format!("@!{idle} ")).unwrap_or_default();
        // A copy may rely on passing by the first level of cache.
        let cache = if access.space == StateSpace::Global {
            ".cg"
        } else {
            ""
        };
        let vector = if words.len() > 1 {
            format!(".v{}", words.len())
        } else {
            String::new()
        };
        emit!(
            self.code,
            "{guard}ld{}{cache}{vector}.b32 {{{}}}, [{}+{}];",
            access.space.modifier(),
            words.join(", "),
            self.names.operand(&access.base),
            access.offset
        );
        if access.length != Length::Fixed(access.align) {
            let (length, is_read) = (self.length(access, 32), self.code.predicate());
            for (at, word) in (0..).step_by(4).zip(&words) {
                emit!(self.code, "setp.gt.u32 {is_read}, {length}, {at};");
                emit!(self.code, "selp.b32 {word}, {word}, 0, {is_read};");
            }
        }
        words.into_iter().map(Some).collect()
    }

    /// Goes just behind the instruction.
    pub(super) fn end_watch(&mut self, inst: InstId, begun: Begun) {
        let (analysis, instruction) = (self.analysis, &self.analysis.body[inst]);
        let result = begun
            .old_operand()
            .unwrap_or_else(|| instruction.operands[0].clone());
        let (mut read, mut written) = (begun.data.clone(), begun.data.clone());
        let is_in_registers = begun.read.is_some() && !Watch::needs_load(instruction);
        if let Some(ty) = instruction.ty().filter(|_| is_in_registers) {
            let is_used =
                |own: &Operand<'_>| begun.write.is_some() || analysis.uses_result(inst, own);
            read = self.words(&result, ty, is_used);
            if let Some(operand) = &begun.operand {
                written = self.new_value(instruction, ty, &result, operand);
            }
        }
        let idle = begun.idle.as_deref();
        if let Some((place, site)) = &begun.read {
            self.probe(place, Some(*site), read, idle);
        }
        if let Some(place) = &begun.write {
            self.probe(place, None, written, idle);
        }
    }

    /// What an atomic has left in memory. For `inc` that may be wrong where it is not the pattern.
    fn new_value(
        &mut self,
        atomic: &Instruction<'_>,
        ty: Type,
        old: &Operand<'_>,
        operand: &str,
    ) -> Words {
        let (old, bits) = (self.names.operand(&old.elements()[0]), ty.bits);
        let mut compute = |mnemonic: &str, a: &str, b: &str| {
            (self.code).compute(bits, mnemonic, format_args!("{a}, {b}"))
        };
        let new = match arithmetic(atomic, ty).unwrap_or_default() {
            "add" if ty.kind == TypeKind::Float => compute("add.rn.f64", &old, operand),
            "add" => compute(&format!("add.u{bits}"), &old, operand),
            "inc" => compute("add.u32", &old, "1"),
            "dec" => {
                let less = compute("sub.u32", &old, "1");
                compute("min.u32", &less, operand)
            }
            logic => compute(&format!("{logic}.b{bits}"), &old, operand),
        };
        self.split(&new, bits).into_iter().map(Some).collect()
    }

    fn place(&mut self, id: AccessId) -> Place {
        let access = &self.analysis.accesses[id];
        let Analysis {
            module,
            function,
            body,
            ..
        } = self.analysis;
        let name = self.names.operand(&access.base);
        let (mnemonic, space) = match access.base {
            Operand::Register(id) if body[id].ty.bits == 32 => ("cvt.u64.u32", access.space),
            // A variable that an instruction names stands for its address in its own space.
            Operand::Symbol(symbol, _) => {
                let variable = module.variable(function, symbol.kind);
                ("mov.u64", variable.map_or(access.space, |own| own.space))
            }
            _ => ("mov.u64", access.space),
        };
        let base = self.code.compute(64, mnemonic, format_args!("{name}"));
        Place {
            access: id,
            base,
            space,
        }
    }

    fn probe(&mut self, place: &Place, site: Option<u32>, words: Words, idle: Option<&str>) {
        let access = &self.analysis.accesses[place.access];
        let used_bytes = self.analysis.body[access.inst].used_bytes;
        let words = (0..access.length.limit().unwrap_or(0))
            .step_by(4)
            .zip(words);
        let words = words
            .filter_map(|(at, word)| Some((at, word.filter(|_| used_bytes >> at & 0xf != 0)?)));
        let words: Vec<_> = words.collect();
        for (_, word) in &words {
            // An access is aligned to its full size.
            if access.align < 4 {
                self.complete(word, &place.base, access);
            }
            if let Some(idle) = idle {
                emit!(self.code, "selp.b32 {word}, 0, {word}, {idle};");
            }
        }
        if !words.is_empty() {
            self.probes.push(Probe {
                inst: access.inst,
                place: place.clone(),
                site,
                words,
            });
        }
    }

    /// Makes `word` the pattern if its low bytes are those that the pattern has at their address.
    fn complete(&mut self, word: &str, base: &str, access: &Access<'_>) {
        let code = &mut self.code;
        let low = code.compute(32, "cvt.u32.u64", format_args!("{base}"));
        let shift = code.compute(
            32,
            "mad.lo.u32",
            format_args!("{low}, 8, {}", (access.offset & 3) * 8),
        );
        let own = code.compute(
            32,
            "shf.r.wrap.b32",
            format_args!("{PATTERN:#x}, {PATTERN:#x}, {shift}"),
        );
        emit!(code, "xor.b32 {word}, {word}, {own};");
        emit!(
            code,
            "and.b32 {word}, {word}, {:#x};",
            (1_u32 << (8 * access.align)) - 1
        );
        emit!(code, "xor.b32 {word}, {word}, {PATTERN:#x};");
    }

    /// Ends the batch of the accesses that come before the instruction with this index.
    pub(super) fn end_batch(&mut self, end: usize) {
        let mut batch: Vec<_> =
            (self.probes.extract_if(.., |own| own.inst.index() < end)).collect();
        if batch.is_empty() {
            return;
        }
        // A read must see the marks of earlier writes, and no later ones.
        batch.sort_by_key(|probe| probe.inst);
        let any = self.any_matches(batch.iter().flat_map(|probe| &probe.words));
        let [cold, join] = ["matches", "compared"].map(|stem| self.code.label(stem));
        emit!(self.code, "@{any} bra {cold};");
        self.code.place(&join);
        self.has_matches = true;
        self.out_of_line(&cold, |writer| {
            for (probe, at) in batch.iter().zip((0..).step_by(Match::BYTES as usize)) {
                writer.list_match(probe, at);
            }
            let first = writer
                .code
                .compute(32, "mov.u32", format_args!("{MATCHES}"));
            let [before, after] = CALL_LABELS.map(|stem| writer.code.label(stem));
            writer.code.place(&before);
            writer.library.judge_matches(
                &mut writer.code.text,
                &first,
                batch.len(),
                &writer.launch_number,
            );
            writer.code.place(&after);
            emit!(writer.code, "bra {join};");
        });
    }

    fn any_matches<'p>(&mut self, mut words: impl Iterator<Item = &'p (u32, String)>) -> String {
        let any = self.code.predicate();
        if let Some((_, first)) = words.next() {
            emit!(self.code, "setp.eq.u32 {any}, {first}, {PATTERN:#x};");
        }
        for (_, word) in words {
            emit!(
                self.code,
                "setp.eq.or.u32 {any}, {word}, {PATTERN:#x}, {any};"
            );
        }
        any
    }

    /// Writes a probe's [`Match`] at this offset in the list.
    fn list_match(&mut self, probe: &Probe, at: u32) {
        let Place {
            access,
            base,
            space,
        } = &probe.place;
        let access = &self.analysis.accesses[*access];
        let array = self
            .shared_array(probe)
            .map(|root| self.bounds(root, StateSpace::Shared));
        let is_shared =
            array.is_some() || matches!(space, StateSpace::Shared | StateSpace::SharedCluster);

        let bytes = access.length.limit().unwrap_or(access.align);
        let (mut details, is_match) = ("0".to_owned(), self.code.predicate());
        for (offset, word) in probe.words.iter().rev() {
            let own = Match::details(bytes, *offset, is_shared);
            emit!(self.code, "setp.eq.u32 {is_match}, {word}, {PATTERN:#x};");
            details =
                self.code
                    .compute(32, "selp.b32", format_args!("{own}, {details}, {is_match}"));
        }
        let mut address = self.plus(base.clone(), access.offset, 64);
        if is_shared && *space == StateSpace::Generic {
            address = self
                .code
                .compute(64, "cvta.to.shared.u64", format_args!("{address}"));
        }
        let mut words = self.split(&address, 64);
        if is_shared {
            let Bounds { base, size } = array.unwrap_or_else(Bounds::unknown);
            let unit = 1_u32 << Match::SIZE_SHIFT;
            details =
                self.code
                    .compute(32, "mad.lo.u32", format_args!("{size}, {unit}, {details}"));
            words[1] = base;
        }
        words.extend([probe.site.unwrap_or(Match::WRITE).to_string(), details]);
        emit!(
            self.code,
            "st.local.v4.u32 [{MATCHES}+{at}], {{{}}};",
            words.join(", ")
        );
    }

    /// The shared array that a probe reads, if any code of the function can name it.
    fn shared_array(&self, probe: &Probe) -> Option<Root> {
        let Analysis {
            module,
            function,
            roots,
            ..
        } = self.analysis;
        let root = probe.site.and(roots.of(probe.place.access))?.root;
        let Root::Variable { symbol, .. } = root else {
            return None;
        };
        (!module.variable(function, symbol)?.nested).then_some(root)
    }
}
