//! What gpusafe tells its user: findings and summaries, as text, JSON and SARIF.
//!
//! The runtime feeds a [`Reporter`]. `gpusafectl run` gathers the reporters of a whole process
//! tree with a [`Collector`].

mod closed;
mod collector;
mod config;
mod finding;
mod json;
mod name;
mod output;
mod pattern;
mod reporter;
mod room;
mod sarif;
mod sigpipe;
mod spool;
mod summary;
mod suppressions;
mod text;
pub mod text_file;
mod transcript;
mod words;
pub mod xid;

pub use closed::{closed_kernel, closed_library, closed_ptx, closed_reason, holds_closed_reason};
pub use collector::Collector;
pub use config::{Config, Error, Format, exit};
pub use finding::{
    Detector, Finding, Frame, KernelSite, Kind, Launch, Object, Operation, Origin, SourceLine,
    Space,
};
pub use json::{Record, line as json_line};
pub use name::{Name, demangle};
pub use output::complain;
pub use pattern::Pattern;
pub use reporter::{FindingId, Reporter, Verdict};
pub use room::{STACK_FOR_NAMES, with_stack};
pub use sigpipe::{Stderr, without_sigpipe};
pub use spool::{SPOOL_VARIABLE, inherited_spool};
pub use summary::{Accesses, Activity, KernelCoverage, MemoryStats, Summary};
pub use suppressions::{SuppressionError, Suppressions};
pub use text::{counted, escape, size};
pub use words::{Keyword, nearest};
