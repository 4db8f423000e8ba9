//! The protocol between a protected process and its worker in gpusafed.
//!
//! The client sends a [`Hello`] and gets a [`Greeting`]. From then on it sends [`Batch`]es, and
//! gets an [`Answer`] to those that ask for one. It names memory by numbers of its own: no handle
//! of the driver crosses the socket.

mod channel;
mod client;
mod wait;

use std::ops::Range;
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use channel::{Channel, Error};
pub use client::Client;
pub use wait::Wait;

/// The environment variable that names the daemon's socket.
pub const SOCKET_VARIABLE: &str = "GPUSAFE_SOCKET";
/// Where the daemon listens unless told otherwise.
pub const DEFAULT_SOCKET: &str = "/run/gpusafe/gpusafed.sock";

/// Stands in every frame. It goes up with any change to the types of this module.
pub const VERSION: u16 = 1;
/// The longest message.
pub const MAX_MESSAGE_BYTES: usize = 256 << 10;
/// The most operations in a batch.
pub const MAX_OPS: usize = 1024;
/// How long either side waits for a message that is due, or for room to send one.
pub const DEADLINE: Duration = Duration::from_secs(3);

/// A GPU, by its UUID.
pub type Uuid = [u8; 16];

/// Which layers protect a program, the weaker first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Mode {
    /// Guard pages and canaries.
    Guard,
    /// Exact checks too.
    Full,
}

/// The client's first message. Its `/dev/nvidia-uvm` descriptor comes with it, if it has one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hello {
    /// The regions that the client has reserved: bit `c` stands for class `c`.
    pub classes: u64,
    /// The mode that its user chose, if any.
    pub mode: Option<Mode>,
}

/// The answer to [`Hello`]: a welcome, or the reason for a refusal.
pub type Greeting = Result<Welcome, String>;

/// The terms on which a client is served.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Welcome {
    /// The mode that the policy gives it.
    pub mode: Mode,
    /// Why the worker cannot program its page tables, if that is so.
    pub no_tables: Option<String>,
}

/// Operations that are carried out in order, up to the first that fails.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Batch<Ops = Vec<Op>> {
    /// Whether the client waits for an [`Answer`].
    pub answered: bool,
    /// At most [`MAX_OPS`].
    pub ops: Ops,
}

/// What a new window must hold.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Need {
    /// A mapping that is alone in its slot.
    Alone {
        /// A multiple of 2 MiB.
        bytes: u64,
    },
    /// A slab, of which these offsets are to lie in a slot of their own.
    Slab(Range<u64>),
}

/// Pages to map, which must be those that CUDA believes are there.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pages {
    /// Their addresses.
    pub addresses: Range<u64>,
    /// The client's number for the memory behind them.
    pub memory: u32,
    /// Where the first lies in that memory.
    pub offset: u64,
    /// Whether kernels may write to them.
    pub writable: bool,
}

/// A live allocation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Allocation {
    /// Its GPU.
    pub gpu: Uuid,
    /// Its first byte.
    pub base: u64,
    /// Its bytes.
    pub size: u64,
}

/// What only the client knows of its protection.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Activity {
    /// The mode that it runs in.
    pub mode: Mode,
    /// Its kernel launches so far.
    pub launches: u64,
    /// Those that were checked exactly.
    pub launches_checked: u64,
    /// Limits of its protection, a line each.
    pub notes: Vec<String>,
}

/// One thing for the worker to do, or to know.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Op {
    /// Fails unless the quota has room for one more allocation.
    Admit {
        /// Its size.
        bytes: u64,
    },
    /// Picks a size class and a random window in it. The answer holds its address.
    Draw(Need),
    /// A window is in use that this worker did not draw.
    Opened(u64),
    /// A window is no longer in use.
    Closed(u64),
    /// Takes in the memory whose exported descriptor comes with the batch, under this number.
    Import(Uuid, u32),
    /// Lets go of imported memory.
    Forget(u32),
    /// Maps pages.
    Map(Uuid, Pages),
    /// Unmaps pages.
    Unmap(Uuid, Range<u64>),
    /// An allocation is live, and counts against the quota.
    Allocated(Allocation),
    /// The allocation at this address has been freed.
    Freed(u64),
    /// Stores a finding, given as JSON. It is on disk when the answer comes.
    Finding(String),
    /// Updates what `gpusafectl status` shows.
    Activity(Activity),
}

/// The outcome of a batch, with the window that it drew, if it drew one.
pub type Answer = Result<Option<u64>, Failure>;

/// Why an operation failed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum Failure {
    /// The allocation would exceed the user's quota.
    #[error("the quota is used up")]
    OverQuota,
    /// The GPU has no room for page tables.
    #[error("the GPU is out of memory")]
    OutOfMemory,
    /// Any other cause.
    #[error("{0}")]
    Other(String),
}
