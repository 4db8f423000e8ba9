//! The allocator across a socket: a [`Link`] in the program, and a [`Placer`] in its worker.
//!
//! Only the program can call CUDA, so it keeps the slabs and the record of what is live. That is
//! also what lets it carry on alone, and bring a new worker up to date without touching a page.

mod link;
mod placer;
mod tables;

pub use link::{Link, Pending};
pub use placer::Placer;
