//! Whether work of gpusafe's own would stand behind the program's.
//!
//! CUDA gives each busy stream a hardware queue, and one more for its copies. When none is free, streams share
//! one, whatever their priority. What is ahead there may be waiting for the program.

use super::{Busy, Timeline};
use crate::driver::ContextHandle;

/// How many hardware queues a context has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Queues {
    /// For kernels, and for small copies to the GPU.
    pub kernels: usize,
    /// For other copies.
    pub copies: usize,
}

impl Queues {
    /// Those of an H200, by the `variable`s of the environment that CUDA reads.
    pub fn from_variables(variable: impl Fn(&str) -> Option<String>) -> Self {
        let count = |name| {
            variable(name)?
                .trim()
                .parse()
                .ok()
                .filter(|&count| count > 0)
        };
        let kernels = count("CUDA_DEVICE_MAX_CONNECTIONS").unwrap_or(8).min(32);
        Self {
            kernels,
            copies: count("CUDA_DEVICE_MAX_COPY_CONNECTIONS").unwrap_or(kernels.min(4)),
        }
    }
}

impl Timeline {
    /// Whether `count` streams of `context` may have unfinished work.
    pub(crate) fn has_busy_streams(&self, count: usize, context: ContextHandle) -> bool {
        self.has_streams(count, context, Busy::submitted)
    }

    /// Likewise for unfinished copies.
    pub(crate) fn has_copying_streams(&self, count: usize, context: ContextHandle) -> bool {
        self.has_streams(count, context, |busy| busy.copies_end)
    }

    fn has_streams(
        &self,
        count: usize,
        context: ContextHandle,
        end: impl Fn(&Busy) -> u64,
    ) -> bool {
        let state = self.state.lock();
        let is_unfinished = |busy: &&Busy| busy.is_in(context) && busy.first < end(busy);
        state.busy.values().filter(is_unfinished).count() >= count
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_variables_set_the_counts() {
        let counts = |all: &str, copies: &str| {
            let variable =
                |name: &str| Some(if name.contains("COPY") { copies } else { all }.into());
            let Queues { kernels, copies } = Queues::from_variables(variable);
            (kernels, copies)
        };
        assert_eq!(counts("", "0"), (8, 4));
        assert_eq!(counts("1", ""), (1, 1));
        assert_eq!(counts("1", "8"), (1, 8));
        assert_eq!(counts("99", "many"), (32, 4));
    }
}
