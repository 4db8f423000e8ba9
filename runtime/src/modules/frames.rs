//! How much more stack checked code needs than its original, from the frame sizes that ptxas tells.
//! A cubin has them only if it is relocatable.

use gpusafe_plan::is_name_in_module;
use gpusafe_ptx::ModulePlan;
use rustc_hash::FxHashMap;

use crate::contexts::stack::Frames;

/// What is assumed where no frame size tells: of an `alloca`, or a function that was inlined.
const USUAL_PERCENT: u64 = 300;
/// A frame that is in a recursion holds at least a return address.
const MIN_FRAME_BYTES: u64 = 8;
/// By this much the frames of the program's own toolkit may be smaller than those of the driver's compiler.
const MARGIN_BYTES: u64 = 8;

/// The frame of each function, by name.
type Sizes = FxHashMap<String, u64>;

/// The frames of some units, without checks and with them.
#[derive(Default)]
pub struct Measured {
    before: Sizes,
    after: Sizes,
}

/// Reads the compiler's log. Each kernel has its own copy of a function, and the largest counts.
fn read(log: &str, sizes: &mut Sizes) {
    for entry in log.split("Function properties for ").skip(1) {
        let head = entry.split_once(" bytes stack frame").unwrap_or_default().0;
        let mut words = head.split_whitespace();
        if let (Some(symbol), Some(Ok(bytes))) = (words.next(), words.next_back().map(str::parse)) {
            // A relocatable unit may have `function$1` besides.
            let name = symbol.split_once('$').map_or(symbol, |(name, _)| name);
            let size = sizes.entry(name.to_owned()).or_default();
            *size = u64::max(bytes, *size);
        }
    }
}

impl Measured {
    /// From the logs for a unit's original, if that was compiled, and for its checked code.
    pub fn new(original: &str, checked: &str) -> Self {
        let mut measured = Self::default();
        read(original, &mut measured.before);
        read(checked, &mut measured.after);
        measured
    }

    /// Adds another unit of the same link.
    pub fn add(&mut self, other: Self) {
        self.before.extend(other.before);
        self.after.extend(other.after);
    }

    /// None if CUDA can tell by itself how deep the stacks of these units get.
    ///
    /// A function in a recursion may fill all the stack, so the one that grows most sets the factor.
    /// Any other is on the stack at most once, and only one kernel is.
    pub fn growth(&self, plans: &[ModulePlan]) -> Option<Frames> {
        let is_vague = self.after.is_empty() || plans.iter().any(|plan| plan.has_alloca);
        let mut percent = if is_vague { USUAL_PERCENT } else { 100 };
        let (mut kernel, mut functions) = (0, 0);
        let is_recursive = |name: &str| plans.iter().any(|plan| plan.recursive.contains(name));
        let kernels = || plans.iter().flat_map(|plan| &plan.kernels);
        for (name, &now) in &self.after {
            let own = self.before.get(name).copied();
            let gained = now.saturating_sub(own.unwrap_or(0));
            if is_recursive(name) {
                let grown =
                    |own: u64| (100 * (now + MARGIN_BYTES)).div_ceil(own.max(MIN_FRAME_BYTES));
                percent = percent.max(own.map_or(USUAL_PERCENT, grown));
            } else if is_name_in_module(name) || kernels().any(|own| name.starts_with(&own.name)) {
                kernel = gained.max(kernel);
            } else {
                functions += gained;
            }
        }
        let bytes = kernel + functions;
        let is_unbounded = plans.iter().any(|plan| plan.unbounded_stack);
        is_unbounded.then_some(Frames::Larger { percent, bytes })
    }
}

#[cfg(test)]
mod tests {
    use gpusafe_ptx::KernelPlan;

    use super::*;

    #[test]
    fn recursive_frames_set_the_factor_and_the_others_add_to_it() {
        let log = |all: &[(&str, u64)]| {
            let entry = |(name, size): &(&str, u64)| {
                format!(
                    "ptxas info    : Function properties for {name}\nptxas         .     {size} bytes stack frame, 4 bytes spill stores\n"
                )
            };
            all.iter().map(entry).collect::<String>()
        };
        let kernel = |name: &str| KernelPlan {
            name: name.into(),
            ..KernelPlan::default()
        };
        let plan = ModulePlan {
            kernels: vec![kernel("first"), kernel("second")],
            recursive: ["visit".into(), "fold".into()].into(),
            unbounded_stack: true,
            ..ModulePlan::default()
        };
        let before = log(&[
            ("first", 0),
            ("second", 8),
            ("visit", 88),
            ("fold", 32),
            ("leaf", 0),
        ]);
        let after = log(&[
            ("first", 16),
            ("second", 48),
            ("visit", 300),
            ("visit$1", 200),
            ("fold", 40),
            ("leaf", 200),
            ("added", 100),
        ]);
        let expected = Frames::Larger {
            percent: 350,
            bytes: 40 + 200 + 100,
        };
        assert_eq!(
            Measured::new(&before, &after).growth(&[plan]),
            Some(expected)
        );
    }
}
