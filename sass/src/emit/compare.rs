//! The instructions of a test.

use smallvec::SmallVec;

use super::Job;
use crate::checks::Test;
use crate::isa::encode::{self, Combine, Compare, imm, param, reg, ureg};
use crate::isa::product::LEADING_SHIFT;
use crate::isa::{Arch, Operand, Predicate, STACK_POINTER, STACK_TOP, URZ, Word};
use crate::resources::UniformRange;
use crate::sites::Bounds;

/// Comparisons that gather their failures in one predicate.
pub struct Chain<'a> {
    job: &'a Job<'a>,
    failed: Predicate,
    /// For the low words of a comparison.
    low: Predicate,
    is_started: bool,
    /// Each with the test that it belongs to.
    pub words: SmallVec<[(Word, &'a Test); 8]>,
}

impl<'a> Chain<'a> {
    pub fn of(job: &'a Job<'a>, tests: &'a [Test], predicates: &[Predicate]) -> Self {
        let (failed, low) = (predicates[0], predicates[predicates.len() - 1]);
        let mut chain = Self {
            job,
            failed,
            low,
            is_started: false,
            words: SmallVec::new(),
        };
        tests.iter().for_each(|test| chain.bounds(test));
        for test in tests.iter().filter(|test| test.mask != 0) {
            let misaligned = encode::test(failed, test.subject.base, imm(test.mask), failed);
            chain
                .words
                .push((misaligned.when(test.subject.guard), test));
        }
        chain
    }

    fn bounds(&mut self, test: &'a Test) {
        let (job, subject) = (self.job, test.subject);
        let scratch = job.resources.scratch.unwrap_or(UniformRange {
            start: URZ,
            end: URZ,
        });
        let (least, greatest) = match subject.bounds {
            Bounds::Roots(group) => {
                // Outside all ranges is: after one and before the next, after the last, or before the first.
                let first = job.parameter.limit(test);
                for range in
                    (0..job.sites.groups[group].ranges).map(|range| first + 16 * u32::from(range))
                {
                    if range != first {
                        self.compare(
                            test,
                            Compare::Less,
                            param(range),
                            Combine::And(self.failed),
                            Predicate::TRUE,
                        );
                    }
                    self.fail_if(test, Compare::Greater, param(range + 8));
                }
                return self.fail_if(test, Compare::Less, param(first));
            }
            Bounds::Cached(class) => {
                let cache = job.resources.cache(class).unwrap_or(scratch);
                let least = self.subtract_wide(test, scratch.start, cache.start, test.bytes.start);
                (
                    least,
                    self.subtract_wide(test, scratch.end, cache.end, test.bytes.end),
                )
            }
            Bounds::Shared(span) => {
                let least = span.start.cast_signed().wrapping_sub(test.bytes.start);
                let greatest = job.parameter.limit(test);
                if subject.uniform == URZ {
                    (
                        imm((i64::from(least) + (1 << subject.scale) - 1) >> subject.scale),
                        param(greatest),
                    )
                } else {
                    self.words.push((
                        encode::load_param_uniform(scratch.end, 4, URZ, greatest.cast_signed()),
                        test,
                    ));
                    let least = if test.starts_inside {
                        imm(0)
                    } else {
                        self.subtract_uniform(test, scratch.start, URZ, least)
                    };
                    (
                        least,
                        self.subtract_uniform(test, scratch.end, scratch.end, 0),
                    )
                }
            }
            Bounds::Tile(extent) => {
                // This product of the descriptor's low word has address plus strides in its high half.
                let factor = ((1 << LEADING_SHIFT) + extent.leadings).cast_signed();
                let greatest = job.parameter.limit(test).cast_signed();
                let room = scratch.end;
                self.words.extend([
                    (encode::load_param_uniform(room, 4, URZ, greatest), test),
                    (
                        encode::multiply_add_uniform(room, subject.uniform, -factor, room),
                        test,
                    ),
                ]);
                return self.fail_if(test, Compare::Greater, ureg(room));
            }
            Bounds::Local(_)
                if test
                    .stack_limits()
                    .and_then(|limits| job.resources.holding(limits))
                    .is_some() =>
            {
                let [least, greatest] = test
                    .stack_limits()
                    .and_then(|limits| job.resources.holding(limits))
                    .unwrap_or([URZ; 2]);
                (ureg(least), ureg(greatest))
            }
            Bounds::Local(depth) => {
                self.words.push((
                    encode::load_param_uniform(scratch.end, 4, URZ, STACK_TOP.cast_signed()),
                    test,
                ));
                let least = match depth {
                    Some(depth) => self.subtract_uniform(
                        test,
                        scratch.start,
                        scratch.end,
                        depth.wrapping_sub(test.bytes.start),
                    ),
                    None if subject.uniform == URZ => reg(STACK_POINTER),
                    None => self.subtract_uniform(test, scratch.start, URZ, 0),
                };
                (
                    least,
                    self.subtract_uniform(
                        test,
                        scratch.end,
                        scratch.end,
                        test.bytes.end.wrapping_neg(),
                    ),
                )
            }
        };
        if !test.starts_inside {
            self.fail_if(test, Compare::Less, least);
        }
        self.fail_if(test, Compare::Greater, greatest);
    }

    /// `bound + constant`, less the uniform part of the address.
    fn subtract_uniform(
        &mut self,
        test: &'a Test,
        result: u8,
        bound: u8,
        constant: i32,
    ) -> Operand {
        let sum = encode::add_uniform(
            result,
            Predicate::TRUE,
            test.subject.uniform,
            constant,
            bound,
        );
        self.words.push((encode::negating_first(sum), test));
        ureg(result)
    }

    /// The pair `bound`, less `bytes`.
    fn subtract_wide(&mut self, test: &'a Test, result: u8, bound: u8, bytes: i32) -> Operand {
        let (Some(carry), addend @ (..=-1 | 1..)) =
            (self.job.resources.carry, bytes.wrapping_neg())
        else {
            return ureg(bound);
        };
        self.words
            .push((encode::add_uniform(result, carry, bound, addend, URZ), test));
        self.words.push((
            encode::add_uniform_extended(result + 1, bound + 1, addend >> 31, carry),
            test,
        ));
        ureg(result)
    }

    fn fail_if(&mut self, test: &'a Test, compare: Compare, bound: Operand) {
        match std::mem::replace(&mut self.is_started, true) {
            false => self.compare(
                test,
                compare,
                bound,
                Combine::And(test.subject.guard),
                Predicate::TRUE,
            ),
            true => self.compare(
                test,
                compare,
                bound,
                Combine::Or(self.failed),
                test.subject.guard,
            ),
        }
    }

    fn compare(
        &mut self,
        test: &'a Test,
        compare: Compare,
        bound: Operand,
        combine: Combine,
        guard: Predicate,
    ) {
        let base = test.subject.base;
        let word = match (test.is_wide(), self.job.kernel.arch) {
            (false, _) => {
                encode::signed(encode::compare(self.failed, base, compare, bound, combine))
            }
            (true, Arch::Hopper) => {
                encode::compare_doubles(self.failed, base, compare, bound, combine)
            }
            // Most of these GPUs are slow at doubles.
            (true, Arch::Ampere) => {
                self.words.push((
                    encode::compare(self.low, base, compare, bound, Combine::ALONE),
                    test,
                ));
                encode::extending(
                    encode::compare(
                        self.failed,
                        base.saturating_add(1),
                        compare,
                        bound.high_half(),
                        combine,
                    ),
                    self.low,
                )
            }
        };
        self.words.push((word.when(guard), test));
    }
}
