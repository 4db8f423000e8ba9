//! A second copy of the code behind each check, in which every access is judged by itself.
//!
//! The whole warp comes here if a check fails in any thread, and goes back together. So the program
//! never sees its threads diverge where it did not expect that.

use std::ops::Range;

use gpusafe_plan::Operation;
use gpusafe_uapi::device::{self, unwritten::PATTERN};

use super::assembler::{Assembler, Label};
use super::compare::Chain;
use super::hot::{self, Labels};
use super::routine::{self, ADDRESS, FLAGS, LENGTH, RETURN, ROOT, Routines, flag, frame};
use super::{Job, refill};
use crate::analysis::Source;
use crate::checks::Test;
use crate::isa::encode::{self, Combine, Compare, imm, param, reg, special, ureg};
use crate::isa::product::{Extent, FIELD, LEADING_SHIFT, REACH, UNIT_SHIFT};
use crate::isa::{
    Instruction, Predicate, RZ, Register, STACK_POINTER, STACK_TOP, Space, Timing, URZ, Word,
};
use crate::parameter::RANK_SHIFT;
use crate::resources::SLOW_REGISTERS;
use crate::sites::{Bounds, Content, Site};

/// The pairs that a call of the routine takes its arguments in.
const ARGUMENTS: [u8; 5] = [ADDRESS, FLAGS, ROOT, ROOT + 2, RETURN];

pub struct Slow<'a> {
    job: &'a Job<'a>,
    routines: Routines,
    /// An instruction of each kind that may be in flight without a scoreboard.
    untracked: Vec<Word>,
    /// The program never waits for its stack pointer. Constant loads finish in any order.
    ignores_stack: bool,
    /// The longest that an instruction without a scoreboard takes.
    longest: u32,
}

impl<'a> Slow<'a> {
    pub fn new(job: &'a Job<'a>, routines: Routines) -> Self {
        let mut slow = Self {
            job,
            routines,
            untracked: Vec::new(),
            ignores_stack: false,
            longest: 0,
        };
        let is_saved = |register| {
            matches!(
                register,
                Register::General(..SLOW_REGISTERS) | Register::Predicate(_)
            )
        };
        for instruction in &job.kernel.code {
            let word = instruction.word;
            let is_untracked = word.write_scoreboard().is_none()
                && (instruction.writes.iter().any(is_saved)
                    || word.read_scoreboard().is_none() && instruction.reads.iter().any(is_saved));
            match instruction.timing() {
                Timing::Fixed(cycles) => slow.longest = slow.longest.max(cycles.into()),
                _ if instruction.loads_stack_top() => slow.ignores_stack |= is_untracked,
                Timing::Scoreboard
                    if is_untracked
                        && slow
                            .untracked
                            .iter()
                            .all(|other| other.opcode() != word.opcode()) =>
                {
                    slow.untracked.push(word)
                }
                _ => {}
            }
        }
        slow
    }

    /// `starts` tells where each check begins in the hot code.
    pub fn emit(&self, labels: &Labels, starts: &[usize], asm: &mut Assembler) {
        let (checks, mut next) = (&self.job.checks.0, 0);
        while let Some(first) = checks.get(next) {
            // The way back must not pass by a part of a check whose accesses are still to come.
            let (mut index, mut last) = (first.branch, first.last);
            while index <= last || starts.get(next).is_some_and(|&start| start < index) {
                let mut has_failed = false;
                if let Some(check) = checks.get(next).filter(|check| check.branch == index) {
                    has_failed = check.tests.len() == 1 && check.last == index;
                    let common = asm.label();
                    if check.keeper.is_some() {
                        asm.jump(encode::branch(), common);
                        asm.bind_target(labels.slow[next]);
                        hot::give_back(check, asm);
                    }
                    asm.settle();
                    asm.bind_target(if check.keeper.is_some() {
                        common
                    } else {
                        labels.slow[next]
                    });
                    (last, next) = (last.max(check.last), next + 1);
                }
                self.instruction(index, has_failed, asm);
                index += 1;
            }
            asm.jump(
                encode::branch(),
                labels.entries[index.min(self.job.kernel.code.len() - 1)],
            );
        }
    }

    /// Judges an access that has no hot check, and lets it happen. Such are bulk copies, which move so
    /// much that this costs little.
    pub fn judge_uniform(&self, index: usize, asm: &mut Assembler) {
        let sites = self.job.sites.at(index);
        if self.job.sites.list[sites.clone()]
            .iter()
            .any(|site| site.access.is_uniform)
        {
            let borrowed = Predicate::each(!self.job.kernel.code[index].reads.predicates())
                .next()
                .unwrap_or(Predicate::TRUE);
            self.drain(asm);
            sites
                .clone()
                .for_each(|site| self.judge(site, &sites, borrowed, true, asm));
            give_back(borrowed, &self.job.kernel.code[index], asm);
            asm.settle();
        }
    }

    /// With `has_failed`, the access has most likely just missed its remembered object.
    fn instruction(&self, index: usize, has_failed: bool, asm: &mut Assembler) {
        let (mut instruction, sites) = (self.job.instruction(index), self.job.sites.at(index));
        instruction.word = instruction.word.without_reuse();
        if sites.is_empty() {
            return asm.copy(instruction);
        }
        let unused = !(instruction.reads | instruction.writes).predicates();
        let dead: Vec<_> = Predicate::each(unused & !self.job.live[index].predicates()).collect();
        let done = asm.label();
        if let [site] = &self.job.sites.list[sites.clone()]
            && !site.access.is_uniform
            && site.content.is_none()
        {
            self.try_cache(site, instruction, has_failed, &dead, done, asm);
        }
        // An access names at most three predicates.
        let bad = dead
            .first()
            .copied()
            .or(Predicate::each(unused).next())
            .unwrap_or(Predicate::TRUE);
        self.drain(asm);
        for site in sites.clone() {
            self.judge(site, &sites, bad, dead.is_empty(), asm);
        }
        run_unless(bad, instruction, &self.job.sites.list[sites.start], asm);
        if dead.is_empty() {
            give_back(bad, &instruction, asm);
        }
        asm.settle();
        asm.bind_target(done);
    }

    /// A miss for one access need not slow down the others, and most misses need no verdict.
    fn try_cache(
        &self,
        site: &Site,
        instruction: Instruction,
        has_failed: bool,
        dead: &[Predicate],
        done: Label,
        asm: &mut Assembler,
    ) {
        let Bounds::Cached(class) = site.bounds else {
            return;
        };
        let Some((cache, predicates)) = self
            .job
            .resources
            .cache(class)
            .zip(dead.get(..asm.arch.wide_compare_predicates()))
        else {
            return;
        };
        let tests = [Test::of(site, &instruction)];
        let run_if_passed = |asm: &mut Assembler| {
            let missed = asm.label();
            asm.branch_if_any(predicates[0], missed);
            asm.copy(instruction);
            asm.jump(encode::branch(), done);
            asm.bind(missed);
        };
        asm.add(encode::nop().waiting_for(instruction.word.waits()));
        if !has_failed {
            let chain = Chain::of(self.job, &tests, predicates);
            asm.add_all(chain.words.iter().map(|part| part.0));
            run_if_passed(asm);
        }
        if self.job.sites.classes[class].is_refilled(asm.arch) {
            if self.job.resources.lookup.is_none() {
                self.drain(asm);
            }
            refill::emit(self.job, &tests[0], class, cache, predicates[0], asm);
            run_if_passed(asm);
        }
    }

    /// Waits until none of the program's instructions is in flight.
    pub fn drain(&self, asm: &mut Assembler) {
        asm.add(encode::nop().waiting_for(Word::ALL_SCOREBOARDS));
        asm.wait(self.longest + Word::MAX_STALL as u32);
        self.untracked.iter().for_each(|&kind| asm.flush(kind));
        asm.add(encode::nop().waiting_for(Word::ALL_SCOREBOARDS));
        asm.add_all(
            self.ignores_stack
                .then(|| encode::mov(STACK_POINTER, param(STACK_TOP))),
        );
    }

    /// Calls the routine for one of an instruction's sites. After the last, `bad` tells the outcome.
    fn judge(
        &self,
        number: usize,
        all: &Range<usize>,
        bad: Predicate,
        is_borrowed: bool,
        asm: &mut Assembler,
    ) {
        let site = &self.job.sites.list[number];
        asm.add_all(slots().map(|(pair, slot)| encode::store_local(STACK_POINTER, slot, pair, 8)));
        let base = if site.access.is_wide() && site.access.is_uniform {
            ureg(site.access.uniform)
        } else {
            reg(site.access.base)
        };
        asm.add(encode::mov(ADDRESS, base));
        asm.add_all(
            site.access
                .is_wide()
                .then(|| encode::mov(ADDRESS + 1, base.high_half())),
        );
        if is_borrowed && number == all.start {
            asm.add_all([
                encode::save_predicates(RETURN, Predicate::ALL),
                encode::store_local(STACK_POINTER, frame::BORROWED, RETURN, 4),
            ]);
        }
        self.arguments(number, bad, asm);
        call(self.routines.judge, asm);

        if let Bounds::Cached(class) = site.bounds
            && let Some(cache) = self.job.resources.cache(class)
        {
            let arch = asm.arch;
            asm.add_all(
                cache
                    .registers()
                    .into_iter()
                    .zip(ROOT..)
                    .map(|(uniform, source)| encode::to_uniform(arch, uniform, source)),
            );
        }
        self.examine_content(number, bad, asm);
        if number != all.start {
            asm.add_all([
                encode::load_local(RETURN, 4, STACK_POINTER, frame::SCRATCH),
                encode::or(FLAGS, FLAGS, reg(RETURN)),
            ]);
        }
        asm.add(match number + 1 == all.end {
            true => encode::compare(bad, FLAGS, Compare::Unequal, reg(RZ), Combine::ALONE),
            false => encode::store_local(STACK_POINTER, frame::SCRATCH, FLAGS, 4),
        });
        asm.add_all(slots().map(|(pair, slot)| encode::load_local(pair, 8, STACK_POINTER, slot)));
    }

    /// Looks for the pattern of unwritten memory, where the verdict in [`FLAGS`] lets the access happen.
    fn examine_content(&self, number: usize, scratch: Predicate, asm: &mut Assembler) {
        let site = &self.job.sites.list[number];
        let Some(content) = site.content else { return };
        let is = |register, compare, value, combine| {
            encode::compare(scratch, register, compare, value, combine)
        };
        asm.add_all([
            is(FLAGS, Compare::Unequal, reg(RZ), Combine::ALONE),
            encode::mov(LENGTH, imm(0)).when(scratch),
        ]);
        if content == Content::Read {
            asm.add_all([
                encode::store_local(STACK_POINTER, frame::VERDICT, FLAGS, 4),
                encode::mov(FLAGS, imm(number as u64)),
            ]);
            call(self.routines.unwritten, asm);
            return asm.add(encode::load_local(FLAGS, 4, STACK_POINTER, frame::VERDICT));
        }
        for register in (site.access.value..).take(usize::from(site.access.bytes / 4)) {
            let saved = slots().find(|&(pair, _)| pair == register & !1);
            asm.add_all([
                saved.map_or(encode::mov(RETURN, reg(register)), |(_, slot)| {
                    encode::load_local(RETURN, 4, STACK_POINTER, slot + 4 * i32::from(register & 1))
                }),
                is(RETURN, Compare::Equal, imm(PATTERN), Combine::Or(scratch)),
            ]);
        }
        asm.add(is(LENGTH, Compare::Unequal, reg(RZ), Combine::And(scratch)));
        routine::mark(self.job, scratch, asm);
    }

    /// What comes before a call of `__assertfail`.
    pub fn record_assertion(&self, asm: &mut Assembler) {
        self.drain(asm);
        asm.add(encode::store_local(
            STACK_POINTER,
            frame::ARGUMENTS,
            RETURN,
            8,
        ));
        call(self.routines.assertion, asm);
        asm.add(encode::load_local(
            RETURN,
            8,
            STACK_POINTER,
            frame::ARGUMENTS,
        ));
        asm.settle();
    }

    /// With the base in [`ADDRESS`], computes what the routine takes.
    fn arguments(&self, number: usize, scratch: Predicate, asm: &mut Assembler) {
        let site = &self.job.sites.list[number];
        let (access, guard) = (site.access, self.job.kernel.code[site.index].word.guard());
        let offset = access.offset.wrapping_add(site.used.start.into());
        if access.is_wide() {
            asm.add(encode::add_carry(ADDRESS, scratch, ADDRESS, imm(offset)));
            asm.add(encode::add_extended(
                ADDRESS + 1,
                ADDRESS + 1,
                imm(offset >> 31),
                scratch,
            ));
        } else {
            asm.add_all(
                (access.scale != 0)
                    .then(|| encode::shift_left(ADDRESS, ADDRESS, imm(access.scale))),
            );
            asm.add_all(
                (access.uniform != URZ)
                    .then(|| encode::add(ADDRESS, ADDRESS, ureg(access.uniform))),
            );
            if matches!(site.bounds, Bounds::Shared(span) if self.job.parameter.array(span).is_some())
            {
                asm.add_all([
                    encode::read_special(RETURN, special::CLUSTER_RANK),
                    encode::multiply_add(ADDRESS, RETURN, imm(-1 << RANK_SHIFT), ADDRESS),
                ]);
            }
            asm.add_all([
                encode::add(ADDRESS, ADDRESS, imm(offset)),
                encode::shift_right(ADDRESS + 1, ADDRESS, imm(31), true),
            ]);
        }
        let (flags, objects) = self.bounds(site);
        asm.add(encode::mov(
            FLAGS,
            imm(flags | u32::try_from(number).unwrap_or(0)),
        ));
        asm.add(encode::mov(LENGTH, imm(site.used.end - site.used.start)));
        asm.add_all([
            encode::mov(ROOT, imm(objects.start)),
            encode::mov(ROOT + 1, imm(objects.end)),
        ]);
        if let Bounds::Tile(extent) = site.bounds {
            unpack_descriptor(extent, scratch, asm);
        }
        if let Some(pieces) = access.bulk {
            asm.add_all([
                encode::mov(LENGTH, ureg(pieces)),
                encode::and(LENGTH, LENGTH, imm(u16::MAX)),
                encode::shift_left(LENGTH, LENGTH, imm(access.bytes.ilog2())),
            ]);
        }
        let low_bits = imm(access.bytes - 1);
        if access.partial {
            asm.add_all([
                encode::and(RETURN, ADDRESS, low_bits),
                encode::xor(ADDRESS, ADDRESS, reg(RETURN)),
            ]);
            asm.add(encode::negating_first(encode::add(
                LENGTH,
                RETURN,
                reg(LENGTH),
            )));
        } else if access.bytes > 1 && site.used.start == 0 {
            asm.add_all([
                encode::test(scratch, ADDRESS, low_bits, Predicate::FALSE),
                encode::or(FLAGS, FLAGS, imm(flag::MISALIGNED)).when(scratch),
            ]);
        }
        let mut idle = vec![!guard, !access.condition];
        if let Some(lanes) = access.lanes {
            asm.add_all([
                encode::read_special(RETURN, special::LANE),
                encode::compare(
                    scratch,
                    RETURN,
                    Compare::AtLeast,
                    imm(lanes),
                    Combine::ALONE,
                ),
            ]);
            idle.push(scratch);
        }
        asm.add_all(
            idle.into_iter()
                .filter(|&idle| idle != Predicate::FALSE)
                .map(|idle| encode::mov(LENGTH, imm(0)).when(idle)),
        );
    }

    /// A site's flags, and the objects that its pointer may belong to.
    fn bounds(&self, site: &Site) -> (u32, Range<u32>) {
        let (job, mut flags) = (self.job, 0);
        let mut set = |flag: u32, is_set: bool| flags |= if is_set { flag } else { 0 };
        set(flag::FATAL, job.options.halts || site.access.synchronises);
        set(
            flag::space(device::Space::Shared),
            site.access.space == Space::Shared,
        );
        set(
            flag::space(device::Space::Local),
            site.access.space == Space::Local,
        );
        let objects = match site.bounds {
            Bounds::Roots(group) => {
                set(flag::DOUBTFUL, job.sites.groups[group].doubtful);
                set(flag::NARROW, job.sites.groups[group].narrow);
                set(flag::EXACT, job.parameter.is_exact(group));
                job.parameter.objects(group)
            }
            Bounds::Cached(class) => {
                set(flag::DOUBTFUL, true);
                match job.sites.classes[class] {
                    class if matches!(class.source, Source::Indexed(_)) => {
                        job.parameter.indexed_objects().0
                    }
                    class => class
                        .group
                        .map_or(0..0, |group| job.parameter.objects(group)),
                }
            }
            Bounds::Shared(span) => {
                let array = job.parameter.array(span);
                set(flag::EXACT, array.is_some());
                array.unwrap_or(0..0)
            }
            Bounds::Tile(_) | Bounds::Local(_) => 0..0,
        };
        (flags, objects)
    }
}

/// Each of [`ARGUMENTS`], with where the program's value of it is kept.
fn slots() -> impl Iterator<Item = (u8, i32)> {
    ARGUMENTS.into_iter().zip((frame::ARGUMENTS..).step_by(8))
}

fn call(routine: Label, asm: &mut Assembler) {
    let back = asm.label();
    asm.load_offset(RETURN, back);
    asm.add(encode::mov(RETURN + 1, imm(0)));
    asm.jump(encode::call(), routine);
    asm.bind(back);
}

/// From the low word of a descriptor in [`ADDRESS`], computes the address and the length of its tile.
/// [`LENGTH`] stays as it is for a tile that wraps, whose strides step back.
fn unpack_descriptor(extent: Extent, fits: Predicate, asm: &mut Assembler) {
    let (length, end) = (RETURN, RETURN + 1);
    asm.add_all([
        encode::shift_right(length, ADDRESS, imm(LEADING_SHIFT), false),
        encode::and(length, length, imm(FIELD)),
        encode::multiply_add(length, length, imm(extent.leadings << UNIT_SHIFT), RZ),
        encode::add(length, length, imm(extent.bytes)),
        encode::and(ADDRESS, ADDRESS, imm(FIELD)),
        encode::shift_left(ADDRESS, ADDRESS, imm(UNIT_SHIFT)),
        encode::mov(ADDRESS + 1, imm(0)),
        encode::add(end, ADDRESS, reg(length)),
        encode::compare(fits, end, Compare::AtMost, imm(REACH), Combine::ALONE),
        encode::mov(LENGTH, reg(length)).when(fits),
    ]);
}

/// Runs an access in the threads where it is legal. In the others a load gives zero.
fn run_unless(bad: Predicate, instruction: Instruction, site: &Site, asm: &mut Assembler) {
    if site.access.is_awaited {
        return asm.copy(instruction);
    }
    let guard = instruction.word.guard();
    asm.add_all(site.access.lanes.map(|_| encode::vote(RZ, bad, bad)));
    if let Some((Register::General(first), count)) = instruction
        .result()
        .filter(|_| site.access.operation != Operation::Write)
    {
        asm.add_all(
            (first..first.saturating_add(count))
                .map(|register| encode::mov(register, imm(0)).when(bad)),
        );
    }
    asm.add_all(
        (guard != Predicate::TRUE)
            .then(|| encode::set_predicate(bad, Predicate::TRUE).when(!guard)),
    );
    let access = asm.decode(instruction.word.when(!bad));
    asm.copy(access);
    asm.wait(2);
}

/// Restores a borrowed predicate, through a register that the access has no business with.
fn give_back(borrowed: Predicate, access: &Instruction, asm: &mut Assembler) {
    let is_unused =
        |&number: &u8| !(access.reads | access.writes).contains(Register::General(number));
    let register = (ADDRESS..SLOW_REGISTERS).find(is_unused).unwrap_or(0);
    asm.add_all([
        encode::store_local(STACK_POINTER, frame::SCRATCH, register, 4),
        encode::load_local(register, 4, STACK_POINTER, frame::BORROWED),
        encode::restore_predicates(register, Predicate::mask(&[borrowed])),
        encode::load_local(register, 4, STACK_POINTER, frame::SCRATCH),
    ]);
}
