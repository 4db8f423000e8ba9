//! What a launch did, and whether that depended on the order of its threads.

use rustc_hash::FxHashMap;

use super::memory::space_of;
use gpusafe_ptx::Operation;
use gpusafe_ptx::ir::StateSpace;

/// An access, as the oracle saw it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Access {
    /// What it does.
    pub operation: Operation,
    /// How many barriers its thread had passed.
    pub phase: u32,
    /// The line of the instruction's `.loc`, or zero.
    pub line: u32,
    /// Its generic address.
    pub address: u64,
    /// Bytes accessed.
    pub length: u64,
    /// `threadIdx`.
    pub thread: [u32; 3],
    /// `blockIdx`.
    pub block: [u32; 3],
}

impl Access {
    /// Whether the order of two accesses to one byte is open and matters. Atomics are taken to
    /// commute, as those of random kernels do.
    fn races(&self, other: &Self) -> bool {
        let ordered =
            other.block == self.block && (other.thread == self.thread || other.phase != self.phase);
        !ordered && (other.operation != self.operation || self.operation == Operation::Write)
    }

    /// The block and the thread that the memory is private to, where it is.
    fn owner(&self) -> (Option<[u32; 3]>, Option<[u32; 3]>) {
        match space_of(self.address) {
            StateSpace::Shared => (Some(self.block), None),
            StateSpace::Local => (Some(self.block), Some(self.thread)),
            _ => (None, None),
        }
    }
}

/// What a launch did.
#[derive(Clone, Debug, Default)]
pub struct Trace {
    /// Instructions run, by all threads.
    pub instructions: u64,
    /// Calls made, by all threads.
    pub calls: u64,
    /// What the oracle suppressed, in order.
    pub flagged: Vec<Access>,
    /// What the oracle allowed, in order.
    pub accesses: Vec<Access>,
}

impl Trace {
    /// Whether another order of the threads within a block could change the outcome.
    pub fn races_within_block(&self) -> bool {
        self.any_byte(|access, earlier| {
            earlier
                .iter()
                .any(|other| other.block == access.block && access.races(other))
        })
    }

    /// Whether hardware must give the same outcome: there is no race, and nothing is read that was
    /// never written.
    pub fn is_determined(&self) -> bool {
        !self.any_byte(|access, earlier| {
            let blank = access.owner() != (None, None)
                && earlier.is_empty()
                && access.operation != Operation::Write;
            blank || earlier.iter().any(|other| access.races(other))
        })
    }

    /// Whether `test` holds for an access and the earlier ones to one of its bytes.
    fn any_byte(&self, test: impl Fn(&Access, &[&Access]) -> bool) -> bool {
        let mut history: FxHashMap<_, Vec<&Access>> = FxHashMap::default();
        self.accesses.iter().any(|access| {
            (access.address..access.address + access.length).any(|byte| {
                let earlier = history.entry((access.owner(), byte)).or_default();
                let found = test(access, earlier);
                earlier.push(access);
                found
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_barrier_orders_the_threads_of_a_block() {
        let access = |operation, thread, phase| Access {
            operation,
            phase,
            line: 1,
            address: 1 << 44,
            length: 4,
            thread: [thread, 0, 0],
            block: [0; 3],
        };
        for (thread, phase, races) in [(0, 0, false), (1, 0, true), (1, 1, false)] {
            let accesses = vec![
                access(Operation::Write, 0, 0),
                access(Operation::Read, thread, phase),
            ];
            let trace = Trace {
                accesses,
                ..Trace::default()
            };
            assert_eq!(trace.races_within_block(), races);
            assert_eq!(trace.is_determined(), !races);
        }
    }
}
