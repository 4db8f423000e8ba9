//! Reduces each access to the one register that its check needs.

use crate::access::{Access, AccessId, Length};
use crate::analysis::Analysis;
use crate::flow::ValueId;
use crate::ir::{InstId, Instruction, Operand, StateSpace, TypeKind};
use crate::roots::{Provenance, Root};

/// The longest chain of definitions that is followed back from an address.
const MAX_STEPS: usize = 16;

/// What is done about an access.
#[derive(Clone, Copy, Debug)]
pub enum Treatment {
    /// It is in bounds in every launch, or never runs.
    Safe,
    /// Its bounds cannot be had.
    Unchecked,
    /// It is checked, unless a proof covers it.
    Checked(Check),
}

/// The check of one access.
#[derive(Clone, Copy, Debug)]
pub struct Check {
    /// Where its bounds come from.
    pub root: Root,
    /// See [`Provenance::ambiguous`].
    pub ambiguous: bool,
    /// The register that the address is a constant away from; `None` for the access's own operand.
    pub base: Option<ValueId>,
    /// That constant.
    pub offset: i64,
    /// The address as an index from a kernel's parameter, if it is one.
    pub index: Option<Index>,
    /// The address is aligned if the root's pointer is.
    pub follows_alignment: bool,
}

/// An address that is exactly `pointer + value * scale + offset`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Index {
    /// A 32-bit value.
    pub value: ValueId,
    /// It is sign-extended.
    pub signed: bool,
    /// Bytes for each step of it; positive.
    pub scale: i64,
    /// Further bytes.
    pub offset: i64,
}

impl Treatment {
    /// Decides about one access by what is known without any range analysis.
    pub fn new(analysis: &Analysis<'_, '_>, id: AccessId) -> Self {
        let access = &analysis.accesses[id];
        let cfg = &analysis.flow.cfg;
        if !cfg.is_reachable(cfg.block_of(access.inst)) || access.length == Length::Fixed(0) {
            return Self::Safe;
        }
        let Some(provenance) = analysis.roots.of(id) else {
            return Self::Unchecked;
        };
        let align = u64::from(access.align);
        let follows_alignment =
            provenance.align >= align && access.offset % i64::from(access.align) == 0;
        let aligned = follows_alignment && analysis.root_alignment(provenance.root) >= align;
        if aligned && is_inside(access, provenance) == Some(true) {
            return Self::Safe;
        }
        let walk = Walk {
            analysis,
            from: access.inst,
        };
        let (base, offset) = match analysis.flow.ssa.operand(access.inst, &access.base) {
            Some(value) => match access.descriptor.as_ref().map(|descriptor| descriptor.stem) {
                Some((stem, bytes)) => (Some(stem), bytes),
                None => walk.peel(value, access),
            },
            None => (None, access.offset),
        };
        let index = base
            .filter(|_| provenance.root.space() == StateSpace::Generic)
            .and_then(|base| walk.index(base, provenance.root));
        let index = index.and_then(|index| index.plus(offset));
        Self::Checked(Check {
            root: provenance.root,
            ambiguous: provenance.ambiguous,
            base,
            offset,
            index,
            follows_alignment,
        })
    }

    /// The check, if there is one.
    pub fn check(&self) -> Option<&Check> {
        match self {
            Self::Checked(check) => Some(check),
            _ => None,
        }
    }
}

impl Analysis<'_, '_> {
    /// What the first byte of a root is known to be a multiple of.
    pub fn root_alignment(&self, root: Root) -> u64 {
        let Root::Variable { symbol, offset, .. } = root else {
            return 1;
        };
        let declared = self
            .module
            .variable(self.function, symbol)
            .map_or(1, |variable| variable.align);
        1 << (declared | offset).trailing_zeros()
    }
}

fn is_inside(access: &Access<'_>, provenance: Provenance) -> Option<bool> {
    let Root::Variable { size, .. } = provenance.root else {
        return None;
    };
    let first = u64::try_from(provenance.offset?.checked_add(access.offset)?).ok()?;
    Some(first + u64::from(access.length.limit()?) <= size?)
}

/// A number small enough for sums and products of a few such numbers not to overflow.
fn small(number: i64) -> Option<i64> {
    i32::try_from(number).ok().map(i64::from)
}

impl Index {
    fn plus(self, bytes: i64) -> Option<Self> {
        Some(Self {
            offset: small(self.offset + small(bytes)?)?,
            ..self
        })
    }

    fn times(self, factor: i64) -> Option<Self> {
        let factor = small(factor).filter(|&factor| factor > 0)?;
        Some(Self {
            scale: small(self.scale * factor)?,
            offset: small(self.offset * factor)?,
            ..self
        })
    }
}

struct Walk<'w, 'm, 'a> {
    analysis: &'w Analysis<'m, 'a>,
    from: InstId,
}

impl<'m, 'a> Walk<'_, 'm, 'a> {
    fn definition(&self, value: ValueId) -> Option<(InstId, &'m Instruction<'a>)> {
        let inst = self.analysis.flow.ssa.defining(value)?;
        let instruction = &self.analysis.body[inst];
        let exact = instruction.types().all(|ty| ty.is_integer())
            && !instruction.has("sat")
            && !instruction.has("hi");
        exact.then_some((inst, instruction))
    }

    /// Takes constants off an address, so that its neighbours share a base. It stays inside the
    /// block, where that keeps no further register alive.
    fn peel(&self, mut value: ValueId, access: &Access<'_>) -> (Option<ValueId>, i64) {
        let Analysis { flow, roots, .. } = self.analysis;
        let root = |value| {
            roots
                .of_value(value, access.space)
                .map(|provenance| provenance.root)
        };
        let mut offset = access.offset;
        for _ in 0..MAX_STEPS {
            let step = self.definition(value).and_then(|(inst, add)| {
                let ("add", [_, from, Operand::Int(constant)]) = (add.opcode, &add.operands[..])
                else {
                    return None;
                };
                let from = flow.ssa.operand(inst, from)?;
                let near = flow.cfg.block_of(inst) == flow.cfg.block_of(self.from);
                (near && root(value).is_some() && root(from) == root(value))
                    .then_some((from, small(offset + small(*constant)?)?))
            });
            let Some(step) = step else { break };
            (value, offset) = step;
        }
        (Some(value), offset)
    }

    fn index(&self, address: ValueId, root: Root) -> Option<Index> {
        let Analysis { flow, roots, .. } = self.analysis;
        let (inst, instruction) = self.definition(address)?;
        let innermost = |inst| flow.loops.innermost(flow.cfg.block_of(inst));
        if !matches!(root, Root::Param { .. }) || innermost(inst) != innermost(self.from) {
            return None;
        }
        let start = |pointer| {
            let provenance = roots.of_generic(flow.ssa.operand(inst, pointer)?)?;
            provenance.offset.filter(|_| provenance.root == root)
        };
        match (instruction.opcode, &instruction.operands[..]) {
            ("add", [_, a, b]) => [(a, b), (b, a)]
                .into_iter()
                .find_map(|(pointer, distance)| {
                    self.scaled(inst, distance, MAX_STEPS)?
                        .plus(start(pointer)?)
                }),
            ("mad", [_, index, Operand::Int(scale), pointer]) if instruction.has("wide") => self
                .widened(inst, index)?
                .times(*scale)?
                .plus(start(pointer)?),
            _ => None,
        }
    }

    /// A 64-bit operand of `user` as a multiple of a 32-bit value.
    fn scaled(&self, user: InstId, operand: &Operand<'_>, steps: usize) -> Option<Index> {
        let (inst, instruction) =
            self.definition(self.analysis.flow.ssa.operand(user, operand)?)?;
        let inner = |from| self.scaled(inst, from, steps.checked_sub(1)?);
        match (instruction.opcode, &instruction.operands[..]) {
            ("cvt", [_, from]) if instruction.types().next()?.bits == 64 => {
                self.widened(inst, from)
            }
            ("mul", [_, from, Operand::Int(by)]) if instruction.has("wide") => {
                self.widened(inst, from)?.times(*by)
            }
            ("mul", [_, from, Operand::Int(by)]) => inner(from)?.times(*by),
            ("shl", [_, from, Operand::Int(by @ 0..31)]) => inner(from)?.times(1 << by),
            ("add", [_, from, Operand::Int(by)]) => inner(from)?.plus(*by),
            _ => None,
        }
    }

    /// A 32-bit operand that `inst` extends.
    fn widened(&self, inst: InstId, operand: &Operand<'_>) -> Option<Index> {
        let Analysis { body, flow, .. } = self.analysis;
        let ty = body[inst].ty()?;
        let value = flow.ssa.operand(inst, operand)?;
        let narrow = ty.bits == 32 && body[flow.ssa[value].register].ty.bits == 32;
        narrow.then_some(Index {
            value,
            signed: ty.kind == TypeKind::Signed,
            scale: 1,
            offset: 0,
        })
    }
}
