//! The program's own code, with checks between its instructions.

use std::collections::BTreeMap;

use super::assembler::{Assembler, Label};
use super::compare::Chain;
use super::routine::{RETURN, frame};
use super::slow::Slow;
use super::{Job, probes, timing};
use crate::analysis::Source;
use crate::checks::Check;
use crate::cubin::Relocation;
use crate::isa::encode::{self, imm, param, reg};
use crate::isa::{
    Arch, Flow, Instruction, Predicate, Register, STACK_POINTER, STACK_TOP, URZ, WORD_BYTES, Word,
    halves,
};
use crate::links::Callee;
use crate::parameter::header;
use crate::resources::{Keeper, UniformRange};

/// As the high word of a start, no address passes it: neither as an integer nor as a double.
const NO_START: u32 = 0x7ff8_0000;
/// Where a function takes its second to fifth argument.
const HEAP: u8 = 6;
const NATIVE: u8 = 8;
const SITE: u8 = 10;
const TAG: u8 = 12;

/// The places that the two copies of the code know of each other.
pub struct Labels {
    /// Before each instruction and what is added for it.
    pub entries: Vec<Label>,
    /// The slow path of each check.
    pub slow: Vec<Label>,
    /// The branches that lead from old offsets to new ones.
    pub pads: Label,
    /// Where each call of a failed assertion has moved to, by instruction.
    pub assertions: BTreeMap<usize, Label>,
}

#[derive(Default)]
pub struct Hot {
    /// The offset of each instruction.
    pub offsets: Vec<u32>,
    /// For each check, the instruction that its first part stands before.
    pub starts: Vec<usize>,
    pub relocations: Vec<Relocation>,
}

pub fn emit(job: &Job<'_>, labels: &Labels, slow: &Slow<'_>, asm: &mut Assembler) -> Hot {
    let (kernel, mut hot) = (job.kernel, Hot::default());
    let mut parts = BTreeMap::<usize, Vec<Word>>::new();
    for check in &job.checks.0 {
        let placed = hoist(job, check, asm);
        hot.starts
            .push(placed.first().map_or(check.branch, |first| first.0));
        placed
            .into_iter()
            .for_each(|(at, word)| parts.entry(at).or_default().push(word));
    }
    let mut fills = BTreeMap::<usize, Vec<UniformRange>>::new();
    for (number, class) in job.sites.classes.iter().enumerate() {
        if let (Source::Indexed(load), Some(cache)) = (class.source, job.resources.cache(number)) {
            fills.entry(load as usize).or_default().push(cache);
        }
    }
    let heap_calls: BTreeMap<_, _> = job
        .links
        .heap_calls()
        .zip(job.sites.list.len()..)
        .map(|((index, callee), site)| (index, (callee, site)))
        .collect();
    let uses_stack_pointer = job.checks.0.iter().any(|check| {
        matches!(
            check.keeper,
            Some(Keeper::StackPointer(_) | Keeper::Spilled(_))
        )
    });
    let is_target = kernel.targets();
    let mut checks = job.checks.0.iter().zip(&labels.slow).peekable();

    reset_uniform(job, asm);
    for (index, &instruction) in kernel.code.iter().enumerate() {
        match is_target[index] {
            true => asm.bind_target(labels.entries[index]),
            false => asm.mark(labels.entries[index]),
        }
        if index
            .checked_sub(1)
            .is_some_and(|call| job.links.calls.contains_key(&call))
        {
            reset_uniform(job, asm);
        }
        let check = checks.next_if(|(check, _)| check.branch == index);
        let borrowed =
            check.and_then(|(check, _)| Some((check.keeper?, Predicate::mask(&check.predicates))));
        if let Some((Keeper::Spilled(register), _)) = borrowed {
            asm.add(encode::store_local(
                STACK_POINTER,
                frame::KEEPER,
                register,
                4,
            ));
        }
        asm.add_all(borrowed.map(|(keeper, mask)| {
            encode::save_predicates(keeper.register(), mask).waiting_for(instruction.word.waits())
        }));
        asm.add_all(parts.remove(&index).into_iter().flatten());
        if let Some((check, &failed)) = check {
            asm.branch_if_any(check.predicates[0], failed);
            probes::emit(job, check, slow, failed, asm);
            give_back(check, asm);
        }
        slow.judge_uniform(index, asm);
        for &cache in fills.get(&index).into_iter().flatten() {
            fill_cache(job, &instruction, cache, asm);
        }
        match heap_calls.get(&index) {
            Some(&(callee, site)) => call_heap(job, index, callee, site, &mut hot.relocations, asm),
            None if labels.assertions.contains_key(&index) => {
                let branch = encode::branch().when(instruction.word.guard());
                asm.add(branch.waiting_for(instruction.word.waits()));
                asm.refer(labels.assertions[&index], 0);
            }
            // No scoreboard may tell when that load is done.
            None if instruction.loads_stack_top() && uses_stack_pointer => {
                asm.add(
                    encode::mov(STACK_POINTER, param(STACK_TOP))
                        .when(instruction.word.guard())
                        .waiting_for(instruction.word.waits()),
                );
                asm.wait(instruction.word.stall().into());
            }
            None => copy(job, index, labels, &mut hot.relocations, asm),
        }
        hot.offsets.push(asm.last_offset());
    }
    hot
}

/// Restores what a check has borrowed.
pub fn give_back(check: &Check, asm: &mut Assembler) {
    asm.add_all(check.keeper.map(|keeper| {
        encode::restore_predicates(keeper.register(), Predicate::mask(&check.predicates))
    }));
    match check.keeper {
        Some(Keeper::StackPointer(depth)) => {
            asm.add(encode::mov(STACK_POINTER, param(STACK_TOP)));
            asm.add_all(
                (depth != 0).then(|| encode::add(STACK_POINTER, STACK_POINTER, imm(depth))),
            );
        }
        Some(Keeper::Spilled(register)) => asm.add(encode::load_local(
            register,
            4,
            STACK_POINTER,
            frame::KEEPER,
        )),
        Some(Keeper::Free(_)) | None => {}
    }
}

/// The parts of a check, each before the instruction that leaves time for the next part.
fn hoist(job: &Job<'_>, check: &Check, asm: &Assembler) -> Vec<(usize, Word)> {
    let code = &job.kernel.code;
    let chain = Chain::of(job, &check.tests, &check.predicates);
    let floors = chain.words.iter().scan(check.earliest, |floor, (_, test)| {
        Some(test.ready.max(*floor)).inspect(|&ready| *floor = ready)
    });
    let floors: Vec<usize> = floors.collect();
    let (mut at, mut next) = (
        check.branch,
        asm.decode(encode::branch().when(check.predicates[0])),
    );
    let mut placed = Vec::new();
    for (&(word, test), floor) in chain.words.iter().zip(floors).rev() {
        let part = asm.decode(word);
        let mut cycles = timing::distance(&part, &next).saturating_sub(1);
        while cycles > 0 && at > floor {
            at -= 1;
            cycles = cycles.saturating_sub(code[at].word.stall().into());
        }
        placed.push((
            at,
            word.waiting_for(if test.is_async {
                code[at].word.waits()
            } else {
                0
            }),
        ));
        next = part;
    }
    placed.reverse();
    placed
}

pub fn copy(
    job: &Job<'_>,
    index: usize,
    labels: &Labels,
    relocations: &mut Vec<Relocation>,
    asm: &mut Assembler,
) {
    let instruction = job.instruction(index);
    asm.copy(instruction);
    match (instruction.target(index), instruction.adds_offset()) {
        (Some(base), true) => asm.refer(labels.pads, crate::cubin::offset_of(base)),
        (Some(target), false) => asm.refer(labels.entries[target], 0),
        (None, _) => {}
    }
    let relocation = job
        .kernel
        .relocations
        .get(&index)
        .filter(|_| !job.links.immediates.contains_key(&index));
    relocations.extend(relocation.map(|one| Relocation {
        offset: asm.last_offset(),
        ..one.clone()
    }));
}

/// At the start, and after a function of the driver, which may change any uniform register.
fn reset_uniform(job: &Job<'_>, asm: &mut Assembler) {
    let limits = job.resources.stack_limits.iter();
    asm.add_all(limits.clone().map(|&(_, register)| {
        encode::load_param_uniform(register, 4, URZ, STACK_TOP.cast_signed())
    }));
    asm.add_all(limits.map(|&(distance, register)| {
        encode::add_uniform(register, Predicate::TRUE, register, distance, URZ)
    }));
    for (class, cache) in job.sites.classes.iter().zip(&job.resources.caches) {
        match class.group {
            Some(group) => load_cache(
                job,
                *cache,
                URZ,
                job.parameter.objects(group).start.cast_signed(),
                asm,
            ),
            None => asm.add(encode::mov_uniform(cache.start + 1, NO_START)),
        }
    }
}

fn load_cache(job: &Job<'_>, cache: UniformRange, index: u8, start: i32, asm: &mut Assembler) {
    asm.add(encode::load_param_uniform(cache.start, 8, index, start));
    asm.add(encode::load_param_uniform(
        cache.end,
        8,
        index,
        start.wrapping_add_unsigned(job.parameter.ends()),
    ));
}

/// Remembers the object of the pointer that `load` is about to take from an array of parameters.
fn fill_cache(job: &Job<'_>, load: &Instruction, cache: UniformRange, asm: &mut Assembler) {
    let Some((_, offset, Some(index))) = load.constant().filter(|_| !load.is_guarded()) else {
        return;
    };
    asm.add_all((load.word.waits() != 0).then(|| encode::nop().waiting_for(load.word.waits())));
    let index = match (index, job.resources.index) {
        // Compilers never index with the result of `R2UR` at once, so its timing is not known.
        (Register::General(index), Some(uniform)) => {
            asm.add_all([
                encode::to_uniform(asm.arch, cache.end, index),
                encode::add_uniform(uniform, Predicate::TRUE, cache.end, 0, URZ),
            ]);
            uniform
        }
        (Register::Uniform(index), _) => index,
        _ => return,
    };
    load_cache(
        job,
        cache,
        index,
        offset.wrapping_add_unsigned(job.parameter.indexed_objects().1),
        asm,
    );
}

/// Calls one of [`crate::HeapFunctions`] in place of the driver's, which it is given to fall back on.
fn call_heap(
    job: &Job<'_>,
    index: usize,
    callee: Callee,
    site: usize,
    relocations: &mut Vec<Relocation>,
    asm: &mut Assembler,
) {
    let (call, Some(function)) = (job.kernel.code[index], job.links.heap_function(callee)) else {
        return;
    };
    debug_assert_eq!(call.flow(index), Flow::IndirectCall);
    let (usual_return, after) = (asm.offset() + WORD_BYTES, asm.label());
    asm.add(encode::nop().waiting_for(call.word.waits()));
    asm.when(call.word.guard(), |asm| {
        for half in 0..2 {
            match job.kernel.relocations.get(&index) {
                Some(native) => {
                    asm.add(encode::mov(NATIVE + half, imm(0)));
                    relocations.push(Relocation {
                        offset: asm.last_offset(),
                        ..native.as_half(half.into())
                    });
                }
                None => asm.add(encode::mov(
                    NATIVE + half,
                    reg(call.word.small(24, 8).saturating_add(half)),
                )),
            }
        }
        for (half, step) in [(0, 0), (1, 4)] {
            asm.add(encode::mov(
                HEAP + half,
                param(job.parameter.field(header::HEAP) + step),
            ));
            asm.add(encode::mov(
                TAG + half,
                imm(halves(job.options.tag)[usize::from(half)]),
            ));
            asm.add(encode::mov(
                TAG + 2 + half,
                imm(halves(function)[usize::from(half)]),
            ));
        }
        if asm.arch == Arch::Ampere && !job.kernel.relocations.contains_key(&index) {
            // The program has computed the return address as if nothing were added here.
            asm.load_offset(SITE, after);
            asm.add_all([
                encode::add(SITE, SITE, imm(usual_return.wrapping_neg())),
                encode::multiply_add_wide(RETURN, SITE, imm(1), RETURN, false),
            ]);
        }
        asm.add(encode::mov(SITE, imm(site as u64)));
        asm.add(encode::call_absolute(TAG + 2));
    });
    asm.mark(after);
}
