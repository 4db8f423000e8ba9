//! Keeps floating-point results the same to the bit.
//!
//! ptxas fuses a product that has no rounding modifier into the sums that use it, if all its uses
//! are such sums in its own block. A branch in between would change the rounding, so the product
//! is then computed after the branch instead. ptxas has branches of its own too, for instance
//! around a guarded access.

use super::effect::{Effect, splits_block};
use crate::analysis::Analysis;
use crate::flow::{BlockId, ValueId};
use crate::ir::{InstId, Instruction, Operand, TypeKind};

/// The most copies and negations that are followed from one product.
const MAX_COPIES: usize = 16;
/// The most values that are followed from one division.
const MAX_VALUES: usize = 64;

/// What must be done about the products of a block for ptxas to fuse the same ones.
#[derive(Debug, Default)]
pub struct Products {
    /// Those, with their copies and negations, that must be computed where they are used.
    pub sunk: Vec<InstId>,
    /// Those that must be rounded, since what kept them from their sums has moved away.
    pub pinned: Vec<InstId>,
}

impl Products {
    /// Decides for a block in which a branch goes before each of `cuts`, which are sorted.
    pub fn new(
        analysis: &Analysis<'_, '_>,
        block: BlockId,
        cuts: &[InstId],
        is_moved: impl Fn(InstId) -> bool,
    ) -> Self {
        let mut products = Self::default();
        if cuts.is_empty() {
            return products;
        }
        let Analysis { body, flow, .. } = analysis;
        let instructions = || flow.cfg[block].instructions();
        let (moved, staying): (Vec<_>, Vec<_>) = instructions()
            .filter(|&inst| splits_block(&body[inst]) && !vanishes(analysis, inst))
            .partition(|&inst| is_moved(inst));
        for product in instructions().filter(|&inst| is_product(&body[inst])) {
            let Some((chain, last)) = fused_chain(analysis, block, product) else {
                continue;
            };
            let crosses = |places: &[InstId]| {
                places
                    .get(places.partition_point(|&at| at <= product))
                    .is_some_and(|&at| at <= last)
            };
            match [&staying, &moved, cuts].map(crosses) {
                [false, false, true] => products.sunk.extend(chain),
                [false, true, false] if body[product].opcode == "mul" => {
                    products.pinned.push(product)
                }
                _ => {}
            }
        }
        products
    }
}

/// Whether it is a division that ptxas removes before it makes branches of it.
fn vanishes(analysis: &Analysis<'_, '_>, inst: InstId) -> bool {
    let Analysis { body, flow, .. } = analysis;
    let (ssa, is_pure) = (&flow.ssa, |inst| Effect::of(&body[inst]) == Effect::Pure);
    let is_unused = || {
        holds_throughout(ssa.results(inst), |value, next| {
            next.extend(ssa.merged_into(value));
            next.extend(ssa.users(value).iter().flat_map(|&user| ssa.results(user)));
            ssa.users(value).iter().all(|&user| is_pure(user))
        })
    };
    let is_constant = || {
        holds_throughout(ssa.results(inst), |value, next| {
            let Some(inst) = ssa.defining(value).filter(|&inst| is_pure(inst)) else {
                return false;
            };
            next.extend(ssa.reads(inst));
            let mut operands = body[inst].operands.iter();
            operands.all(|operand| matches!(operand, Operand::Register(_) | Operand::Int(_)))
        })
    };
    // A wider one becomes a call first.
    let is_narrow = body[inst].ty().is_some_and(|ty| ty.bits <= 32);
    is_narrow && is_pure(inst) && (is_unused() || is_constant())
}

/// Whether `holds` for `values`, and for those that it adds to its list.
fn holds_throughout(
    values: impl Iterator<Item = ValueId>,
    holds: impl Fn(ValueId, &mut Vec<ValueId>) -> bool,
) -> bool {
    let (mut pending, mut seen): (Vec<_>, _) = (values.collect(), Vec::new());
    while let Some(value) = pending.pop() {
        if seen.contains(&value) {
            continue;
        }
        seen.push(value);
        if seen.len() > MAX_VALUES || !holds(value, &mut pending) {
            return false;
        }
    }
    true
}

fn may_fuse(instruction: &Instruction<'_>) -> bool {
    instruction
        .ty()
        .is_some_and(|ty| ty.kind == TypeKind::Float)
        && !instruction
            .modifiers()
            .any(|modifier| matches!(modifier, "rn" | "rz" | "rm" | "rp"))
}

/// An approximate division ends in a product.
fn is_product(instruction: &Instruction<'_>) -> bool {
    matches!(instruction.opcode, "mul" | "div") && may_fuse(instruction)
}

/// A product and its copies, and the last sum that uses one, if nothing but sums does.
fn fused_chain(
    analysis: &Analysis<'_, '_>,
    block: BlockId,
    product: InstId,
) -> Option<(Vec<InstId>, InstId)> {
    let Analysis { body, flow, .. } = analysis;
    let mut chain = vec![product];
    let mut last = product;
    let mut next = 0;
    while let Some(&inst) = chain.get(next) {
        next += 1;
        let value: ValueId = flow.ssa.results(inst).next()?;
        let plain = body[inst].guard.is_none()
            && body[inst]
                .operands
                .iter()
                .all(|operand| operand.elements().len() == 1);
        if !plain || next > MAX_COPIES || !flow.ssa.merged_into(value).is_empty() {
            return None;
        }
        for &user in flow.ssa.users(value) {
            match body[user].opcode {
                _ if flow.cfg.block_of(user) != block => return None,
                "mov" | "neg" => chain.push(user),
                "add" | "sub" if may_fuse(&body[user]) => last = last.max(user),
                _ => return None,
            }
        }
    }
    Some((chain, last))
}
