//! The registers that checks may use without taking any from the program.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Range;

use crate::analysis::Source;
use crate::cubin::Kernel;
use crate::isa::{Instruction, Predicate, RZ, Register, RegisterSet, STACK_POINTER, URZ, op};
use crate::links::Links;
use crate::sites::Sites;
use crate::{Options, Refusal};

/// The slow path saves and uses the general registers below this.
pub const SLOW_REGISTERS: u8 = 22;
/// A register count includes so many that code never names.
const HIDDEN: u8 = 2;
/// The register counts beyond which fewer warps fit on a multiprocessor.
const OCCUPANCY_STEPS: [u8; 11] = [32, 40, 48, 56, 64, 72, 80, 96, 128, 168, RZ];

/// Each costs every warp two instructions at its start.
const MAX_STACK_LIMITS: usize = 8;

/// Two pairs of uniform registers, for the start and the end of a range.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct UniformRange {
    pub start: u8,
    pub end: u8,
}

impl UniformRange {
    pub fn registers(self) -> [u8; 4] {
        [self.start, self.start + 1, self.end, self.end + 1]
    }
}

/// The register that keeps the program's predicates while a check uses them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Keeper {
    /// One whose value is of no use.
    Free(u8),
    /// The stack pointer, which is so far from the top of the stack.
    StackPointer(i32),
    /// One whose value waits on the stack.
    Spilled(u8),
}

impl Keeper {
    pub fn register(self) -> u8 {
        match self {
            Self::Free(register) | Self::Spilled(register) => register,
            Self::StackPointer(_) => STACK_POINTER,
        }
    }
}

#[derive(Debug)]
pub struct Resources {
    /// The checked kernel's register count.
    pub registers: u8,
    /// One more general register, if that costs no occupancy.
    spare: Option<u8>,
    /// The first of four more for lookups, likewise.
    pub lookup: Option<u8>,
    /// The program's registers that a check may use where their value is of no more use.
    lent: RegisterSet,
    /// Further ones, which the program never names.
    added: RegisterSet,
    /// An instruction that a scoreboard tracks names the stack pointer.
    stack_is_read_late: bool,
    /// For bounds that a check computes.
    pub scratch: Option<UniformRange>,
    pub carry: Option<Predicate>,
    /// For the index into an array of parameters.
    pub index: Option<u8>,
    /// Each remembers an object. Classes share them if there are too few.
    pub caches: Vec<UniformRange>,
    /// Registers that always hold the address at some distance from the top of the stack.
    pub stack_limits: Vec<(i32, u8)>,
    unused: Vec<u8>,
    /// The predicates that a scoreboard may track.
    pub async_predicates: u8,
}

impl Resources {
    pub fn find(
        kernel: &Kernel<'_>,
        sites: &Sites,
        links: &Links,
        options: &Options,
    ) -> Result<Self, Refusal> {
        let (mut written, mut async_predicates, mut is_budgeted) =
            (RegisterSet::default(), 0, false);
        let names_stack = |one: &Instruction| {
            one.accesses()
                .into_iter()
                .flatten()
                .any(|access| access.base == STACK_POINTER)
        };
        let moves_stack = |one: &Instruction| {
            let names = one
                .result()
                .is_some_and(|result| result.0 == Register::General(STACK_POINTER))
                || one.word.small(32, 8) == STACK_POINTER
                    && one.reads.contains(Register::General(STACK_POINTER));
            names && one.is_async() && !one.loads_stack_top()
        };
        let stack_is_read_late = kernel
            .code
            .iter()
            .any(|one| names_stack(one) || moves_stack(one));
        let mut in_products = RegisterSet::default();
        for instruction in &kernel.code {
            written |= instruction.writes;
            async_predicates |= if instruction.is_async() {
                instruction.writes.predicates()
            } else {
                0
            };
            is_budgeted |= instruction.opcode() == op::USETMAXREG;
            // A warpgroup's product uses its registers for long, and no scoreboard tells.
            if instruction.is_product() {
                in_products |= instruction.reads | instruction.writes;
            }
        }
        if in_products
            .iter()
            .any(|register| matches!(register, Register::General(..SLOW_REGISTERS)))
        {
            return Err(Refusal::Limit("registers in a warpgroup's product"));
        }
        if !sites.list.is_empty() && !written.contains(Register::General(STACK_POINTER)) {
            return Err(Refusal::Unknown("no stack pointer".into()));
        }
        let is_free =
            |first: &u8| (0..2).all(|step| !written.contains(Register::Uniform(first + step)));
        let pairs: Vec<u8> = (0..URZ - 1).step_by(2).filter(is_free).collect();
        let (ranges, odd) = pairs.as_chunks();
        let unpaired = (0..URZ).find(|&number| {
            !written.contains(Register::Uniform(number)) && !pairs.contains(&(number & !1))
        });
        let mut ranges = ranges
            .iter()
            .rev()
            .map(|&[start, end]| UniformRange { start, end });
        let registers = kernel
            .registers
            .max(SLOW_REGISTERS + HIDDEN)
            .max(links.heap.map_or(0, |heap| heap.registers));
        let affordable = OCCUPANCY_STEPS
            .into_iter()
            .find(|&step| step >= registers)
            .filter(|_| !is_budgeted);
        let first_unused = kernel
            .registers
            .saturating_sub(HIDDEN)
            .max(STACK_POINTER + 1)
            .checked_next_multiple_of(4);
        let lookup = first_unused.filter(|&first| {
            affordable.is_some_and(|most| first <= most - HIDDEN - 4)
                && sites
                    .classes
                    .iter()
                    .any(|class| class.is_refilled(kernel.arch))
        });
        let registers = registers.max(lookup.map_or(0, |first| first + 4 + HIDDEN));
        // Looking at what is loaded takes all the registers that can be had.
        let widest = affordable.filter(|_| options.uninitialised);
        let registers = widest.unwrap_or(registers);
        let own = kernel.registers.saturating_sub(HIDDEN);
        let general = |numbers: Range<u8>| -> RegisterSet {
            let others = numbers.filter(|&number| number != STACK_POINTER);
            others.map(Register::General).collect()
        };
        let scratch = ranges.next();
        let is_indexed = sites
            .classes
            .iter()
            .any(|class| matches!(class.source, Source::Indexed(_)));
        let index = unpaired.or(odd.first().copied()).or_else(|| {
            ranges
                .next()
                .filter(|_| is_indexed)
                .map(|range| range.start)
        });
        Ok(Self {
            index,
            lookup,
            stack_is_read_late,
            registers,
            spare: (!is_budgeted && !OCCUPANCY_STEPS.contains(&registers))
                .then(|| registers - HIDDEN),
            lent: general(0..own) - in_products,
            added: general(own..widest.map_or(0, |most| most - HIDDEN)),
            scratch,
            carry: (0..Predicate::COUNT)
                .rfind(|&number| !written.contains(Register::UniformPredicate(number)))
                .map(Predicate::new),
            caches: ranges.by_ref().take(sites.classes.len()).collect(),
            stack_limits: Vec::new(),
            unused: ranges.flat_map(UniformRange::registers).collect(),
            async_predicates,
        })
    }

    /// The registers that are not `taken`.
    pub fn free_registers(&self, taken: RegisterSet) -> RegisterSet {
        (self.lent - taken) | self.added
    }

    /// One of those.
    pub fn free_register(&self, taken: RegisterSet) -> Option<u8> {
        self.free_registers(taken)
            .iter()
            .find_map(|register| match register {
                Register::General(number) => Some(number),
                _ => None,
            })
    }

    /// The stack pointer, if it can be computed again and nothing is still using it.
    pub fn stack_pointer(&self, depth: Option<i32>) -> Option<Keeper> {
        depth
            .filter(|_| !self.stack_is_read_late)
            .map(Keeper::StackPointer)
    }

    /// Takes the one more register, if there is one.
    pub fn spare(&mut self) -> Option<u8> {
        self.spare
            .inspect(|spare| self.registers = spare + 1 + HIDDEN)
    }

    /// Gives the commonest of `limits` the uniform registers that are left.
    pub fn keep_stack_limits(&mut self, limits: impl Iterator<Item = [i32; 2]>) {
        let mut uses = BTreeMap::<i32, u32>::new();
        limits
            .flatten()
            .for_each(|limit| *uses.entry(limit).or_default() += 1);
        let mut limits: Vec<i32> = uses.keys().copied().collect();
        limits.sort_by_key(|limit| Reverse(uses[limit]));
        self.stack_limits = limits
            .into_iter()
            .zip(self.unused.drain(..))
            .take(MAX_STACK_LIMITS)
            .collect();
    }

    /// The registers that hold both `limits`.
    pub fn holding(&self, limits: [i32; 2]) -> Option<[u8; 2]> {
        let [least, greatest] =
            limits.map(|limit| self.stack_limits.iter().find(|kept| kept.0 == limit));
        Some([least?.1, greatest?.1])
    }

    /// Where the object of a class is remembered, if checks can do that.
    pub fn cache(&self, class: usize) -> Option<UniformRange> {
        self.carry
            .and(class.checked_rem(self.caches.len()))
            .map(|index| self.caches[index])
    }
}
