//! The fast search for the pattern of unwritten memory, once a check's bounds have passed.
//!
//! The program's own load may overwrite its address. So a check loads the same words beforehand,
//! while the address is still there for the slow path.

use gpusafe_uapi::device::unwritten::PATTERN;

use super::Job;
use super::assembler::{Assembler, Label};
use super::routine::frame;
use super::slow::Slow;
use crate::checks::{Check, Test};
use crate::isa::encode::{self, Combine, Compare, imm};
use crate::isa::{Predicate, Register, RegisterSet, STACK_POINTER, Word};
use crate::resources::{Keeper, SLOW_REGISTERS};
use crate::sites::{Content, Site};

/// Sends the warp to `failed` if one of the check's accesses may meet the pattern.
pub fn emit(job: &Job<'_>, check: &Check, slow: &Slow<'_>, failed: Label, asm: &mut Assembler) {
    if check.contents.is_empty() {
        return;
    }
    let mut probes = Probes {
        check,
        slow,
        free: check.free,
        unused: check.free,
        spilled: Vec::new(),
        loaded: Vec::new(),
        asm,
    };
    for site in check.contents.iter().map(|&site| &job.sites.list[site]) {
        let (access, instruction) = (site.access, &job.kernel.code[site.index]);
        let guard = Test::of(site, instruction).subject.guard;
        if site.content == Some(Content::Stored) {
            let waits = instruction.word.waits();
            for register in (access.value..).take(usize::from(access.bytes / 4)) {
                let compare = probes.compare(register, guard);
                probes.asm.add(compare.waiting_for(waits));
            }
        } else if probes.load(site, guard).is_none() {
            let always = encode::set_predicate(check.predicates[0], Predicate::TRUE);
            probes.asm.add(always);
        }
    }
    probes.finish();
    for (register, slot) in probes.spilled {
        asm.add(encode::load_local(register, 4, STACK_POINTER, slot));
    }
    asm.branch_if_any(check.predicates[0], failed);
}

struct Probes<'a> {
    check: &'a Check,
    slow: &'a Slow<'a>,
    /// The registers that may be loaded into, and those among them that hold nothing to compare.
    free: RegisterSet,
    unused: RegisterSet,
    /// Those whose own values wait on the stack, and where.
    spilled: Vec<(u8, i32)>,
    /// The registers that are still to be compared, each where its guard holds.
    loaded: Vec<(u8, Predicate)>,
    asm: &'a mut Assembler,
}

/// The first of `count` aligned registers in `set`.
fn run_in(set: RegisterSet, count: u8) -> Option<u8> {
    let mut starts = (0..=u8::MAX - count).step_by(count.into());
    starts.find(|&first| (first..first + count).all(|one| set.contains(Register::General(one))))
}

impl Probes<'_> {
    /// None if there are too few registers.
    fn load(&mut self, site: &Site, guard: Predicate) -> Option<()> {
        let access = site.access;
        let load = |result, bytes, pair, offset| {
            let load = encode::load(access.space, result, bytes, pair, offset).when(guard);
            match access.synchronises {
                true => encode::volatile(load),
                false => load,
            }
        };
        let (bytes, used) = (
            access.bytes.max(4),
            site.used.start / 4..site.used.end.div_ceil(4),
        );
        if access.bytes < 4 || access.partial {
            let first = self.take_or_spill((bytes / 4).max(2))?;
            self.asm.add_all([
                encode::mov(first, imm(access.offset)),
                encode::multiply_add_wide(first, first, imm(1), access.base, true),
                encode::and(first, first, imm(-i32::from(bytes))),
                load(first, bytes, first, 0),
            ]);
            self.loaded.extend(used.map(|word| (first + word, guard)));
        } else if let Some(first) = self.take(bytes / 4) {
            self.asm.add(load(first, bytes, access.base, access.offset));
            self.loaded.extend(used.map(|word| (first + word, guard)));
        } else {
            for offset in used.map(|word| access.offset + 4 * i32::from(word)) {
                let register = self.take_or_spill(1)?;
                self.asm.add(load(register, 4, access.base, offset));
                self.loaded.push((register, guard));
            }
        }
        Some(())
    }

    /// Registers for one more load. Earlier loads are waited for only if theirs are needed.
    fn take(&mut self, count: u8) -> Option<u8> {
        run_in(self.free, count)?;
        if run_in(self.unused, count).is_none() {
            self.finish();
        }
        let first = run_in(self.unused, count)?;
        self.unused = self.unused - (first..first + count).map(Register::General).collect();
        Some(first)
    }

    /// Likewise, but where none are free, the program's own make room.
    fn take_or_spill(&mut self, count: u8) -> Option<u8> {
        if run_in(self.free, count).is_none() {
            let keeper = self.check.keeper.map(Keeper::register);
            if keeper == Some(STACK_POINTER) {
                return None;
            }
            let others =
                (0..SLOW_REGISTERS).filter(|&one| one != STACK_POINTER && Some(one) != keeper);
            let others: RegisterSet = others.map(Register::General).collect();
            let first = run_in(others - self.check.inputs(), count)?;
            self.slow.drain(self.asm);
            for register in first..first + count {
                if !self.free.contains(Register::General(register)) {
                    let slot = self
                        .spilled
                        .last()
                        .map_or(frame::ARGUMENTS, |last| last.1 + 4);
                    self.asm
                        .add(encode::store_local(STACK_POINTER, slot, register, 4));
                    self.spilled.push((register, slot));
                    self.free.insert(Register::General(register));
                    self.unused.insert(Register::General(register));
                }
            }
        }
        self.take(count)
    }

    fn compare(&self, register: u8, guard: Predicate) -> Word {
        let found = self.check.predicates[0];
        encode::compare(
            found,
            register,
            Compare::Equal,
            imm(PATTERN),
            Combine::Or(found),
        )
        .when(guard)
    }

    fn finish(&mut self) {
        for (register, guard) in std::mem::take(&mut self.loaded) {
            self.asm.add(self.compare(register, guard));
        }
        self.unused = self.free;
    }
}
