//! GPU memory, as a quota counts it.

use serde::{Deserialize, Serialize};

/// Sums and differences saturate, since the sizes are a client's word.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Amount {
    pub bytes: u64,
    pub allocations: u64,
}

impl Amount {
    pub const UNLIMITED: Self = Self {
        bytes: u64::MAX,
        allocations: u64::MAX,
    };

    /// One allocation of `bytes`.
    pub fn one(bytes: u64) -> Self {
        let allocations = 1;
        Self { bytes, allocations }
    }

    pub fn plus(self, other: Self) -> Self {
        Self {
            bytes: self.bytes.saturating_add(other.bytes),
            allocations: self.allocations.saturating_add(other.allocations),
        }
    }

    pub fn minus(self, other: Self) -> Self {
        Self {
            bytes: self.bytes.saturating_sub(other.bytes),
            allocations: self.allocations.saturating_sub(other.allocations),
        }
    }

    pub fn covers(self, other: Self) -> bool {
        self.bytes >= other.bytes && self.allocations >= other.allocations
    }
}
