//! The registers that checks may use without taking any from the program.

use crate::Refusal;
use crate::cubin::Kernel;
use crate::isa::{Predicate, RZ, Register, RegisterSet, STACK_POINTER, URZ, op};
use crate::links::Links;
use crate::sites::Sites;

/// The slow path saves and uses the general registers below this.
pub const SLOW_REGISTERS: u8 = 22;
/// A register count includes so many that code never names.
const HIDDEN: u8 = 2;
/// The register counts beyond which fewer warps fit on a multiprocessor.
const OCCUPANCY_STEPS: [u8; 11] = [32, 40, 48, 56, 64, 72, 80, 96, 128, 168, RZ];
/// The uniform registers below this belong to the calling convention.
const FIRST_UNIFORM: u8 = 4;

/// Two pairs of uniform registers, for the start and the end of a range.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct UniformRange {
    pub start: u8,
    pub end: u8,
}

#[derive(Debug)]
pub struct Resources {
    /// The checked kernel's register count.
    pub registers: u8,
    /// One more general register, if that costs no occupancy.
    spare: Option<u8>,
    /// For bounds that a check computes.
    pub scratch: Option<UniformRange>,
    pub carry: Option<Predicate>,
    /// Each remembers an object. Classes share them if there are too few.
    pub caches: Vec<UniformRange>,
    /// The predicates that a scoreboard may track.
    pub async_predicates: u8,
}

impl Resources {
    pub fn find(kernel: &Kernel<'_>, sites: &Sites, links: &Links) -> Result<Self, Refusal> {
        let (mut written, mut async_predicates, mut is_budgeted) = (RegisterSet::default(), 0, false);
        for instruction in &kernel.code {
            written |= instruction.writes;
            async_predicates |= if instruction.is_async() { instruction.writes.predicates() } else { 0 };
            is_budgeted |= instruction.opcode() == op::USETMAXREG;
            // A warpgroup's product uses its registers for long, and no scoreboard tells.
            let is_low = |register| matches!(register, Register::General(..SLOW_REGISTERS));
            if (op::HGMMA..=op::QGMMA).contains(&instruction.opcode()) && (instruction.reads | instruction.writes).iter().any(is_low) {
                return Err(Refusal::Limit("registers in a warpgroup's product"));
            }
        }
        if !sites.list.is_empty() && !written.contains(Register::General(STACK_POINTER)) {
            return Err(Refusal::Unknown("no stack pointer".into()));
        }
        let is_free = |first: &u8| (0..2).all(|step| !written.contains(Register::Uniform(first + step)));
        let pairs: Vec<u8> = (FIRST_UNIFORM..URZ - 1).step_by(2).filter(is_free).collect();
        let mut ranges = pairs.as_chunks().0.iter().rev().map(|&[start, end]| UniformRange { start, end });
        let registers = kernel.registers.max(SLOW_REGISTERS + HIDDEN).max(links.heap.map_or(0, |heap| heap.registers));
        Ok(Self {
            registers,
            spare: (!is_budgeted && !OCCUPANCY_STEPS.contains(&registers)).then(|| registers - HIDDEN),
            scratch: ranges.next(),
            carry: (0..Predicate::COUNT).rfind(|&number| !written.contains(Register::UniformPredicate(number))).map(Predicate::new),
            caches: ranges.take(sites.classes.len()).collect(),
            async_predicates,
        })
    }

    /// Takes the one more register, if there is one.
    pub fn spare(&mut self) -> Option<u8> {
        self.spare.inspect(|spare| self.registers = spare + 1 + HIDDEN)
    }

    /// Where the object of a class is remembered, if checks can do that.
    pub fn cache(&self, class: usize) -> Option<UniformRange> {
        self.carry.and(class.checked_rem(self.caches.len())).map(|index| self.caches[index])
    }
}
