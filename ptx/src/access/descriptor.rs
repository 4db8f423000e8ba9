//! The matrix descriptors through which `wgmma` reads shared memory.
//!
//! A descriptor packs an address, two strides and a swizzle mode into 64 bits. Programs build it
//! from constants and one changing address, so both can be read off the code.

use smallvec::SmallVec;

use crate::flow::{Ssa, ValueId};
use crate::ir::{Body, InstId, Operand};

/// The bits of a field, which counts units of 16 bytes.
const FIELD: i64 = (1 << 14) - 1;
/// The most definitions that are followed back from one descriptor.
const MAX_STEPS: u32 = 32;
/// Eight lines of 16 bytes, of which every layout is made.
const CORE_BYTES: u32 = 128;

/// The address in a descriptor, as a sum that holds modulo [`Descriptor::REACH`].
#[derive(Clone, Debug)]
pub struct Descriptor {
    /// A term in bytes, which counts without its four lowest bits.
    pub bytes: Option<ValueId>,
    /// Terms in units of 16 bytes.
    pub units: SmallVec<[ValueId; 2]>,
    /// Further bytes.
    pub constant: i64,
    /// The earliest value that differs from the descriptor by a constant, and that in bytes.
    /// Descriptors with the same one can share a check.
    pub stem: (ValueId, i64),
}

/// The instruction that always defines `value`, if that is a plain one on integers, with its
/// opcode and sources. Moves between a word and its halves get the opcodes `join`, `low` and `high`.
fn definition<'b, 'a>(
    body: &'b Body<'a>,
    ssa: &Ssa,
    value: ValueId,
) -> Option<(InstId, &'a str, &'b [Operand<'a>])> {
    let inst = ssa.defining(value)?;
    let instruction = &body[inst];
    let (to, from) = instruction.operands.split_first()?;
    let bits = instruction.ty().filter(|_| !instruction.has("sat"))?.bits;
    instruction
        .types()
        .all(|ty| ty.is_integer() && ty.bits >= 32)
        .then_some(())?;
    let is_own = |half: &Operand<'_>| half.register() == Some(ssa[value].register);
    let (opcode, from) = match (instruction.opcode, to.elements(), from) {
        ("mov", [_], [Operand::Vector(halves)]) if bits == 64 && halves.len() == 2 => {
            ("join", &halves[..])
        }
        ("mov", [low, _], _) if bits == 64 => (if is_own(low) { "low" } else { "high" }, from),
        (opcode, [Operand::Register(_)], _) => (opcode, from),
        _ => return None,
    };
    Some((inst, opcode, from))
}

/// A value as a sum of others and of bytes, as far as its address field goes.
fn addends(body: &Body<'_>, ssa: &Ssa, value: ValueId) -> Option<(SmallVec<[ValueId; 2]>, i64)> {
    let (inst, opcode, operands) = definition(body, ssa, value)?;
    let terms = match (opcode, operands) {
        ("add", [_, _]) | ("mov" | "cvt" | "low", [_]) => operands,
        ("join", _) => &operands[..1],
        ("or", [_, Operand::Int(bits)]) if bits & FIELD == 0 => &operands[..1],
        ("and", [_, Operand::Int(mask)]) if mask & FIELD == FIELD => &operands[..1],
        _ => return None,
    };
    let (mut values, mut bytes) = (SmallVec::new(), 0);
    for term in terms {
        match term.int() {
            // Two unused bits follow the field, and tell a step back from a long one forward.
            Some(constant) => bytes += (constant << 48) >> 44,
            None => values.push(ssa.operand(inst, term)?),
        }
    }
    Some((values, bytes))
}

impl Descriptor {
    /// The bytes of shared memory that a descriptor can name.
    pub const REACH: u32 = 1 << 18;

    pub(super) fn new(body: &Body<'_>, ssa: &Ssa, value: ValueId) -> Self {
        let mut descriptor = Self {
            bytes: None,
            units: SmallVec::new(),
            constant: 0,
            stem: (value, 0),
        };
        let (mut pending, mut steps, mut has_forked) = (vec![value], 0..MAX_STEPS, false);
        while let Some(value) = pending.pop() {
            let Some((values, bytes)) = steps.next().and_then(|_| addends(body, ssa, value)) else {
                descriptor.units.push(value);
                continue;
            };
            descriptor.constant += bytes;
            match values[..] {
                [only] if !has_forked => descriptor.stem = (only, descriptor.constant),
                _ => has_forked = true,
            }
            pending.extend(values);
        }
        let shifted = |(index, &unit)| match definition(body, ssa, unit)? {
            (inst, "shr", [from, Operand::Int(4)])
            | (inst, "bfe", [from, Operand::Int(4), Operand::Int(14..=28)]) => {
                Some((index, ssa.operand(inst, from)?))
            }
            _ => None,
        };
        let addresses: Vec<_> = descriptor
            .units
            .iter()
            .enumerate()
            .filter_map(shifted)
            .collect();
        // Of two addresses, either might be the one that the matrix lies behind.
        if let [(index, address)] = addresses[..] {
            descriptor.units.remove(index);
            descriptor.bytes = Some(unmasked(body, ssa, address));
        }
        descriptor
    }
}

/// An address before the mask that cuts it to a descriptor's reach.
fn unmasked(body: &Body<'_>, ssa: &Ssa, address: ValueId) -> ValueId {
    match definition(body, ssa, address) {
        Some((inst, "and", [from, Operand::Int(mask)]))
            if *mask >= 0 && (mask >> 4) & FIELD == FIELD =>
        {
            ssa.operand(inst, from).unwrap_or(address)
        }
        _ => address,
    }
}

/// One factor of a product.
pub(super) struct Tile {
    /// Its size along M or N.
    pub lines: u32,
    /// Its bytes along K.
    pub line_bytes: u32,
    /// Neighbours in memory lie along M or N, and have 16 bits.
    pub is_transposed: bool,
}

impl Tile {
    /// The bytes from its first to its last, or fewer if the strides are not constants.
    pub fn span(&self, body: &Body<'_>, ssa: &Ssa, descriptor: ValueId) -> u32 {
        let mut constants = Constants {
            body,
            ssa,
            steps: 0..MAX_STEPS,
        };
        let span = constants
            .of_value(descriptor)
            .and_then(|bits| self.span_of(bits));
        span.unwrap_or(CORE_BYTES)
    }

    fn span_of(&self, descriptor: i64) -> Option<u32> {
        // A negative term of the address has borrowed from the fields above it.
        let descriptor = descriptor.wrapping_add(1 << 15);
        let field = |shift: u32| u32::try_from(16 * ((descriptor >> shift) & FIELD)).ok();
        let (leading, stride) = (field(16)?, field(32).filter(|&stride| stride > 0)?);
        let width = match (descriptor >> 62) & 3 {
            0 => 16,
            1 => 128,
            2 => 64,
            _ => 32,
        };
        let (groups, chunks) = (self.lines.div_ceil(8), self.line_bytes / 16);
        Some(match (width, self.is_transposed) {
            (16, _) => (groups - 1) * stride + (chunks - 1) * leading + CORE_BYTES,
            (_, false) => (groups - 1) * stride + 7 * width + self.line_bytes.min(width),
            (_, true) => {
                let whole = (2 * self.lines - 1) / width;
                whole * leading + (chunks - 1) * stride + 7 * width + 2 * self.lines - whole * width
            }
        })
    }
}

/// Works out a value with its variable terms left out. Those of 32 bits can only add to a stride.
struct Constants<'c, 'a> {
    body: &'c Body<'a>,
    ssa: &'c Ssa,
    steps: std::ops::Range<u32>,
}

impl Constants<'_, '_> {
    fn of_operand(&mut self, inst: InstId, operand: &Operand<'_>) -> Option<i64> {
        match self.ssa.operand(inst, operand) {
            Some(value) => self.of_value(value),
            None => Some(operand.int().unwrap_or(0)),
        }
    }

    fn of_value(&mut self, value: ValueId) -> Option<i64> {
        let is_narrow = self.body[self.ssa[value].register].ty.bits <= 32;
        let found = self
            .steps
            .next()
            .and_then(|_| definition(self.body, self.ssa, value));
        let Some((inst, opcode, operands)) = found else {
            return is_narrow.then_some(0);
        };
        let mut of = |operand| self.of_operand(inst, operand);
        let constant = match (opcode, operands) {
            ("join", [low, high]) => of(low)?.wrapping_add(of(high)? << 32),
            ("high", [from]) => of(from)?.wrapping_add(1 << 31) >> 32,
            ("mov" | "cvt" | "low", [from]) => of(from)?,
            // Fields are joined with either.
            ("add" | "or", [a, b]) => of(a)?.wrapping_add(of(b)?),
            ("mad", [_, _, addend]) => of(addend)?,
            ("and", [_, Operand::Int(0..=0xffff)]) | ("shl", [_, Operand::Int(0..16)]) => 0,
            ("and", [from, Operand::Int(mask)]) if !is_narrow => of(from)? & mask,
            ("shr" | "bfe" | "mul", _) => 0,
            _ => is_narrow.then_some(0)?,
        };
        Some(if is_narrow {
            (constant << 32) >> 32
        } else {
            constant
        })
    }
}
