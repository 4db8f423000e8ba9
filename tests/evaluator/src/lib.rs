//! A small PTX interpreter for tests, so that checks can be tested without a GPU.
//!
//! [`Gpu`] is the memory and the host's tables, [`Program`] runs any PTX on it, and [`Subject`]
//! instruments a module and holds each of its entries against an oracle that checks every access.
//! Floating-point operations round to nearest and are never fused.

mod alu;
mod block;
mod decode;
mod gpu;
mod host;
mod memory;
mod program;
pub mod random;
mod subject;
#[cfg(test)]
mod tests;
mod thread;
mod trace;

pub use gpu::{Gpu, Object};
pub use program::{Call, Program};
pub use subject::{Outcome, Route, Subject};
pub use trace::{Access, Trace};

const OUT_OF_FUEL: &str = "out of fuel";

/// What stopped a run: a fault, a trap, a deadlock, or PTX that the interpreter does not know.
#[derive(Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Error(pub String);

/// Keeps line breaks, so that a failed `unwrap` can be read.
impl std::fmt::Debug for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

/// The result of running something.
pub type Result<T> = std::result::Result<T, Error>;

fn fail<T>(why: impl ToString) -> Result<T> {
    Err(Error(why.to_string()))
}
