//! The address, the length and the condition of an access, as operands of inserted code.

use super::Writer;
use super::bounds::address_bits;
use super::code::emit;
use crate::access::{Access, Condition, Descriptor, Length};
use crate::device::SPACE_BYTES;
use crate::flow::ValueId;
use crate::ir::StateSpace;
use crate::plan::Check;
use crate::roots::Root;

/// The low bits of a shared address, which leave out the block's rank in its cluster.
const SHARED_OFFSET_MASK: u64 = SPACE_BYTES - 1;

/// When an access happens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Activity {
    /// Predicates, each with the value that it must have.
    predicates: [Option<(ValueId, bool)>; 2],
    /// A length that must not be zero.
    length: Option<ValueId>,
    lanes: Option<u32>,
}

/// The space in which an access is compared with its bounds.
pub(super) fn compared_space(access: &Access<'_>, root: Root) -> StateSpace {
    match access.space {
        StateSpace::Generic | StateSpace::Global => StateSpace::Generic,
        _ => root.space(),
    }
}

impl Writer<'_, '_, '_> {
    pub(super) fn activity(&self, access: &Access<'_>) -> Activity {
        let read = |register| self.analysis.flow.ssa.read(access.inst, register);
        let guard = self.analysis.body[access.inst]
            .guard
            .and_then(|guard| Some((read(guard.register)?, !guard.negated)));
        let mut activity = Activity {
            predicates: [guard, None],
            length: None,
            lanes: None,
        };
        match access.condition {
            Condition::Always => {}
            Condition::LaneBelow(lanes) => activity.lanes = Some(lanes),
            Condition::Predicate(register, wanted) => {
                activity.predicates[1] = read(register).map(|value| (value, wanted))
            }
        }
        if let Length::AtMost(register, _)
        | Length::Scaled {
            register,
            constant: 0,
            ..
        } = access.length
        {
            activity.length = read(register);
        }
        activity
    }

    /// A predicate that is true if the access does not happen; `None` if it always does.
    pub(super) fn idle(&mut self, activity: Activity) -> Option<String> {
        let mut reasons = Vec::new();
        for (value, wanted) in activity.predicates.into_iter().flatten() {
            reasons.push((
                if wanted { "not.pred" } else { "mov.pred" },
                self.code.value(value),
            ));
        }
        if let Some(length) = activity.length {
            reasons.push(("setp.eq.u32", format!("{}, 0", self.value_as(length, 32))));
        }
        if let Some(lanes) = activity.lanes {
            let lane = self.code.compute(32, "mov.u32", format_args!("%laneid"));
            reasons.push(("setp.ge.u32", format!("{lane}, {lanes}")));
        }
        let mut idle: Option<String> = None;
        for (mnemonic, operands) in reasons {
            let reason = self.code.predicate();
            emit!(self.code, "{mnemonic} {reason}, {operands};");
            if let Some(earlier) = idle {
                emit!(self.code, "or.pred {reason}, {reason}, {earlier};");
            }
            idle = Some(reason);
        }
        idle
    }

    pub(super) fn bits_of(&self, value: ValueId) -> u32 {
        self.analysis.body[self.analysis.flow.ssa[value].register]
            .ty
            .bits
    }

    /// A value, cut or zero-extended to `bits`.
    fn value_as(&mut self, value: ValueId, bits: u32) -> String {
        let own = self.bits_of(value);
        let copy = self.code.value(value);
        if own == bits {
            copy
        } else {
            self.code
                .compute(bits, &format!("cvt.u{bits}.u{own}"), format_args!("{copy}"))
        }
    }

    pub(super) fn base_as(&mut self, access: &Access<'_>, check: &Check, bits: u32) -> String {
        if let Some(base) = check.base {
            let base = self.value_as(base, bits);
            return match access.descriptor {
                Some(_) => self.code.compute(32, "shl.b32", format_args!("{base}, 4")),
                None => base,
            };
        }
        let base = self.code.compute(
            64,
            "mov.u64",
            format_args!("{}", self.names.operand(&access.base)),
        );
        if bits == 64 {
            base
        } else {
            self.code.compute(32, "cvt.u32.u64", format_args!("{base}"))
        }
    }

    pub(super) fn plus(&mut self, operand: String, constant: i64, bits: u32) -> String {
        if constant == 0 {
            operand
        } else {
            self.code.compute(
                bits,
                &format!("add.s{bits}"),
                format_args!("{operand}, {constant}"),
            )
        }
    }

    /// The address at `offset` from the base of a check, in `space`.
    pub(super) fn address(
        &mut self,
        access: &Access<'_>,
        check: &Check,
        offset: i64,
        space: StateSpace,
    ) -> String {
        let bits = address_bits(space);
        let base = self.base_as(access, check, bits);
        let address = self.plus(base, offset, bits);
        if access.descriptor.is_some() {
            // A descriptor leaves out the block's rank in its cluster, which the bounds have.
            let (base, mask) = (self.bounds(check.root, space).base, Descriptor::REACH - 1);
            let rank = self
                .code
                .compute(32, "and.b32", format_args!("{base}, {}", !mask));
            let place = self
                .code
                .compute(32, "and.b32", format_args!("{address}, {mask}"));
            return self
                .code
                .compute(32, "or.b32", format_args!("{rank}, {place}"));
        }
        // A variable that an instruction names stands for its address in its own space.
        let own = match check.root {
            Root::Variable { space, .. } if check.base.is_none() => space,
            _ => access.space,
        };
        match own {
            _ if check.root == Root::SharedWindow => self.code.compute(
                32,
                "and.b32",
                format_args!("{address}, {SHARED_OFFSET_MASK}"),
            ),
            StateSpace::Generic | StateSpace::Global => address,
            _ if space == StateSpace::Generic => self.code.compute(
                64,
                &format!("cvta{}.u64", own.modifier()),
                format_args!("{address}"),
            ),
            _ => address,
        }
    }

    /// The bytes of an access, as an operand of `bits`. Too many for that stay too many.
    pub(super) fn length(&mut self, access: &Access<'_>, bits: u32) -> String {
        let (register, scale, constant) = match access.length {
            Length::Fixed(bytes) => return bytes.to_string(),
            Length::AtMost(register, _) => (register, 1, 0),
            Length::Scaled {
                register,
                scale,
                constant,
            } => (register, scale, constant),
        };
        let Some(value) = self.analysis.flow.ssa.read(access.inst, register) else {
            return constant.to_string();
        };
        let units = self.value_as(value, 32);
        let bytes = self.code.compute(
            64,
            "mad.wide.u32",
            format_args!("{units}, {scale}, {constant}"),
        );
        if bits == 64 {
            bytes
        } else {
            self.code
                .compute(32, "cvt.sat.u32.u64", format_args!("{bytes}"))
        }
    }
}
