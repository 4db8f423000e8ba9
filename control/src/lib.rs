//! What gpusafed knows about a server, and how gpusafectl asks for it.
//!
//! A query is one connection to the daemon's socket: a line of JSON with a [`Request`], answered
//! by a line with a [`Reply`].

mod event;
pub mod machine;
mod query;
mod status;

pub use event::{Actor, Event, Exception, Incident, Source};
pub use query::{
    Client, Envelope, Error, Filter, MAX_REQUEST_BYTES, Page, Position, Reply, Request, VERSION,
};
pub use status::{Process, Protection, Status, XidLog};

/// The daemon's policy file, unless `--config` names another.
pub const DEFAULT_CONFIG: &str = "/etc/gpusafe/gpusafed.toml";
