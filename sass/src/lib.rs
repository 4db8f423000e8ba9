//! x
pub mod isa;
