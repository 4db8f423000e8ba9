//! Joins accesses into tests and tests into checks, and finds each check a predicate.
//!
//! A test compares one address register with one set of bounds, for all the accesses that go
//! through it. A check is a few tests and one branch to the slow path.

use std::ops::Range;

use smallvec::{SmallVec, smallvec};

use crate::analysis::Blocks;
use crate::cubin::Kernel;
use crate::isa::{Arch, Instruction, Predicate, Register, RegisterSet, Timing, URZ};
use crate::resources::{Keeper, Resources};
use crate::sites::{Alignment, Bounds, Content, Site, Sites};

/// A test joins a check whose branch is at most so many instructions before its first access.
const REACH: usize = 16;
const MAX_TESTS: usize = 8;
/// Leaves predicates to borrow.
const MAX_GUARDS: usize = 4;

/// What the accesses of one test have in common.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Subject {
    pub bounds: Bounds,
    pub base: u8,
    pub scale: u8,
    /// A uniform register whose value is not known, or [`URZ`].
    pub uniform: u8,
    /// Threads in which this is false do not fail.
    pub guard: Predicate,
}

#[derive(Clone, Debug)]
pub struct Test {
    pub subject: Subject,
    /// The bytes that are used, from the address in the registers.
    pub bytes: Range<i32>,
    /// The bits of `base` that must be zero.
    pub mask: u8,
    /// None of them can lie before the start of the bounds.
    pub starts_inside: bool,
    /// What the roots must be multiples of.
    pub root_alignment: u8,
    /// The first instruction that it can stand before.
    pub ready: usize,
    /// There it must wait for the same scoreboards as that instruction.
    pub is_async: bool,
    inputs: RegisterSet,
    sites: u32,
}

#[derive(Clone, Debug)]
pub struct Check {
    /// One with several ranges comes first.
    pub tests: Vec<Test>,
    /// The instructions that its first part and its branch may stand before.
    pub earliest: usize,
    pub branch: usize,
    /// Its last access.
    pub last: usize,
    /// Gathers failures. Ampere needs a second one to compare 64 bits.
    pub predicates: SmallVec<[Predicate; 2]>,
    /// Set if the program needs its own values of those predicates back.
    pub keeper: Option<Keeper>,
    /// The numbers of its sites that have a [`Content`].
    pub contents: Vec<usize>,
    /// The registers that it may load those into.
    pub free: RegisterSet,
}

/// In the order of the code.
#[derive(Debug, Default)]
pub struct Checks(pub Vec<Check>);

impl Test {
    pub fn of(site: &Site, instruction: &Instruction) -> Self {
        let access = site.access;
        let subject = Subject {
            bounds: site.bounds,
            base: access.base,
            scale: access.scale,
            uniform: if site.uniform.is_some() {
                URZ
            } else {
                access.uniform
            },
            guard: if access.condition == Predicate::TRUE {
                instruction.word.guard()
            } else {
                access.condition
            },
        };
        let mut inputs: RegisterSet =
            [Register::Uniform(subject.uniform), subject.guard.register()]
                .into_iter()
                .collect();
        inputs.insert_run(
            Register::General(access.base),
            1 + u8::from(access.is_wide()),
        );
        if site.content == Some(Content::Stored) {
            inputs.insert_run(Register::General(access.value), access.bytes / 4);
        }
        if site.bounds == Bounds::Local(None) {
            inputs.insert(Register::General(crate::isa::STACK_POINTER));
        }
        let [start, end] = [site.used.start, site.used.end].map(|byte| {
            access
                .offset
                .wrapping_add(site.uniform.unwrap_or(0))
                .wrapping_add(byte.into())
        });
        Self {
            subject,
            bytes: start..end,
            mask: if site.alignment == Alignment::Tested {
                (access.bytes - 1) >> access.scale
            } else {
                0
            },
            root_alignment: if site.alignment == Alignment::ByRoots {
                access.bytes
            } else {
                1
            },
            starts_inside: site.starts_inside,
            ready: site.index,
            is_async: site.is_async,
            inputs,
            sites: 1,
        }
    }

    fn absorb(&mut self, other: &Self) {
        self.bytes = self.bytes.start.min(other.bytes.start)..self.bytes.end.max(other.bytes.end);
        self.mask |= other.mask;
        self.starts_inside &= other.starts_inside;
        self.root_alignment = self.root_alignment.max(other.root_alignment);
        self.sites += other.sites;
    }

    pub fn is_wide(&self) -> bool {
        matches!(self.subject.bounds, Bounds::Roots(_) | Bounds::Cached(_))
    }

    /// The least and the greatest address in its register, from the top of the stack, if those are fixed.
    pub fn stack_limits(&self) -> Option<[i32; 2]> {
        match self.subject {
            Subject {
                bounds: Bounds::Local(Some(depth)),
                uniform: URZ,
                ..
            } => Some([
                depth.wrapping_sub(self.bytes.start),
                self.bytes.end.wrapping_neg(),
            ]),
            _ => None,
        }
    }

    fn has_choices(&self, sites: &Sites) -> bool {
        matches!(self.subject.bounds, Bounds::Roots(group) if sites.groups[group].ranges > 1)
    }

    fn is_possible(&self, resources: &Resources) -> bool {
        let has_uniform = self.subject.uniform != URZ;
        match self.subject.bounds {
            Bounds::Roots(_) => true,
            Bounds::Cached(class) => resources.cache(class).is_some(),
            Bounds::Shared(_) => {
                !has_uniform || resources.scratch.is_some() && self.subject.scale == 0
            }
            Bounds::Tile(_) | Bounds::Local(_) => resources.scratch.is_some(),
        }
    }
}

impl Checks {
    pub fn place(
        kernel: &Kernel<'_>,
        blocks: &Blocks,
        [live, busy]: [&[RegisterSet]; 2],
        sites: &mut Sites,
        resources: &mut Resources,
    ) -> Self {
        if resources.cache(0).is_none() {
            sites.do_without_caches();
        }
        let mut is_barrier: Vec<bool> = kernel
            .code
            .iter()
            .map(|one| one.timing() == Timing::Control)
            .collect();
        kernel.listed().for_each(|index| is_barrier[index] = true);
        let mut checks = Vec::new();
        for block in &blocks.0 {
            let mut start = block.instructions.start;
            let runs = is_barrier[block.instructions.clone()].chunk_by(|one, next| !one && !next);
            for run in runs {
                let run = start..start + run.len();
                start = run.end;
                // Of the barriers, only a product has sites. It shares its check with nothing, so the
                // warps of a warpgroup all take the same way to it.
                for mut check in join(kernel, sites, resources, run.clone()) {
                    let has_predicate = check.find_predicates(kernel, live) || {
                        let (at, depth) = (
                            check.branch,
                            sites.list[sites.at(check.branch).start].stack_depth,
                        );
                        check.keeper = check.find_keeper(
                            &kernel.code[at..run.end],
                            [live[at], busy[at]],
                            depth,
                            resources,
                        );
                        check.keeper.is_some() && check.borrow_predicates(kernel, live, resources)
                    };
                    let keeper = check
                        .keeper
                        .map(|keeper| Register::General(keeper.register()));
                    check.free = resources.free_registers(live[check.branch] | busy[check.branch])
                        - keeper.into_iter().collect();
                    checks.extend(has_predicate.then_some(check));
                }
            }
        }
        resources.keep_stack_limits(
            checks
                .iter()
                .flat_map(|check| &check.tests)
                .filter_map(Test::stack_limits),
        );
        let tested: u32 = checks
            .iter()
            .flat_map(|check| &check.tests)
            .map(|test| test.sites)
            .sum();
        sites.counts.checked = sites
            .list
            .iter()
            .filter(|site| site.access.is_uniform)
            .fold(tested, |sum, _| sum + 1);
        sites.counts.unchecked +=
            u32::try_from(sites.list.len()).unwrap_or(u32::MAX) - sites.counts.checked;
        Self(checks)
    }
}

/// The checks for instructions that always run one after the other.
fn join(
    kernel: &Kernel<'_>,
    sites: &Sites,
    resources: &Resources,
    run: Range<usize>,
) -> Vec<Check> {
    let mut checks: Vec<Check> = Vec::new();
    // The tests whose inputs are unchanged, by check and place.
    let mut open: Vec<(usize, usize)> = Vec::new();
    for index in run.clone() {
        let instruction = &kernel.code[index];
        for number in sites.at(index) {
            let site = &sites.list[number];
            let mut test = Test::of(site, instruction);
            if site.access.is_uniform || !test.is_possible(resources) {
                continue;
            }
            let content = site.content.map(|_| number);
            // A value is ready only just before its store.
            let can_join = site.content != Some(Content::Stored);
            if let Some(&(check, place)) = open.iter().find(|&&(check, place)| {
                can_join && checks[check].tests[place].subject == test.subject
            }) {
                checks[check].tests[place].absorb(&test);
                checks[check].last = index;
                checks[check].contents.extend(content);
                continue;
            }
            test.is_async |= test.inputs.predicates() & resources.async_predicates != 0;
            let floor = checks.last().map_or(run.start, |check| check.branch);
            let holds_back = |at: usize| {
                test.is_async && kernel.code[at].word.waits() != 0
                    || kernel.code[at - 1].writes.meets(&test.inputs)
            };
            test.ready = (floor + 1..=index)
                .rfind(|&at| holds_back(at))
                .unwrap_or(floor);
            match checks.last_mut() {
                Some(check) if can_join && check.takes(&test, index, sites) => {
                    // What held it back may lie before that check's branch.
                    test.ready = (check.earliest + 1..=floor)
                        .rfind(|&at| holds_back(at))
                        .unwrap_or(check.earliest);
                    check.tests.push(test);
                    check.last = index;
                    check.contents.extend(content);
                }
                previous => {
                    let earliest = previous.map_or(run.start, |check| index.min(check.branch + 1));
                    checks.push(Check {
                        tests: vec![test],
                        earliest,
                        branch: index,
                        last: index,
                        predicates: smallvec![],
                        keeper: None,
                        contents: Vec::from_iter(content),
                        free: RegisterSet::default(),
                    });
                }
            }
            open.push((checks.len() - 1, checks[checks.len() - 1].tests.len() - 1));
        }
        open.retain(|&(check, place)| {
            !checks[check].tests[place].inputs.meets(&instruction.writes)
        });
    }
    for check in &mut checks {
        check
            .tests
            .sort_by_key(|test| (!test.has_choices(sites), !test.is_wide(), test.ready));
    }
    checks
}

impl Check {
    /// The program's registers that it reads.
    pub fn inputs(&self) -> RegisterSet {
        (self.tests.iter()).fold(RegisterSet::default(), |all, test| all | test.inputs)
    }

    fn guards(&self) -> u8 {
        self.inputs().predicates()
    }

    fn takes(&self, test: &Test, index: usize, sites: &Sites) -> bool {
        let has_room = index - self.branch <= REACH
            && self.tests.len() < MAX_TESTS
            && (self.guards() | test.inputs.predicates()).count_ones() as usize <= MAX_GUARDS
            && !(test.has_choices(sites)
                && self.tests.iter().any(|other| other.has_choices(sites)));
        // The two addresses of a copy go together in any case.
        index == self.branch || has_room && test.ready <= self.branch
    }

    fn predicates_needed(&self, arch: Arch) -> usize {
        if self.tests.iter().any(Test::is_wide) {
            arch.wide_compare_predicates()
        } else {
            1
        }
    }

    /// Takes the predicates that are free for longest before the branch.
    fn find_predicates(&mut self, kernel: &Kernel<'_>, live: &[RegisterSet]) -> bool {
        let needed = self.predicates_needed(kernel.arch);
        let (mut free, mut at) = (
            !live[self.branch].predicates() & Predicate::ALL,
            self.branch,
        );
        while at > self.earliest {
            let longer =
                free & !live[at - 1].predicates() & !kernel.code[at - 1].writes.predicates();
            if (longer.count_ones() as usize) < needed {
                break;
            }
            (free, at) = (longer, at - 1);
        }
        self.earliest = at;
        self.predicates = Predicate::each(free).take(needed).collect();
        self.predicates.len() == needed
    }

    /// The cheapest that can be had before `code`, where the stack pointer is at `depth`.
    fn find_keeper(
        &self,
        code: &[Instruction],
        [live, busy]: [RegisterSet; 2],
        depth: Option<i32>,
        resources: &mut Resources,
    ) -> Option<Keeper> {
        let free = resources
            .free_register(live | busy)
            .or_else(|| about_to_be_overwritten(code))
            .or_else(|| resources.spare());
        let stack = resources.stack_pointer(depth);
        let spilled = || {
            resources
                .free_register(busy | self.inputs())
                .map(Keeper::Spilled)
        };
        // To load contents, a check may need the stack.
        free.map(Keeper::Free)
            .or(stack.filter(|_| self.contents.is_empty()))
            .or_else(spilled)
            .or(stack)
    }

    fn borrow_predicates(
        &mut self,
        kernel: &Kernel<'_>,
        live: &[RegisterSet],
        resources: &Resources,
    ) -> bool {
        let needed = self.predicates_needed(kernel.arch);
        let taken = self.guards() | resources.async_predicates & live[self.branch].predicates();
        self.earliest = self.branch;
        self.predicates = Predicate::each(!taken).take(needed).collect();
        self.predicates.len() == needed
    }
}

/// A register whose value is of no use before `code`, once that has waited for its scoreboards.
fn about_to_be_overwritten(code: &[Instruction]) -> Option<u8> {
    let mut used = RegisterSet::default();
    for (at, instruction) in code.iter().enumerate() {
        if at > 0 && instruction.word.waits() != 0 {
            break;
        }
        used |= instruction.reads;
        if let Some((register @ Register::General(number), _)) = instruction.result()
            && instruction.sure_writes().contains(register)
            && !(used.contains(register) || instruction.is_guarded() || instruction.is_async())
        {
            return Some(number);
        }
        used |= instruction.writes;
    }
    None
}
