//! NVIDIA's libraries, whose kernels run unchanged. The operands of their calls are checked instead.
//!
//! [`table`] lists the functions. A call comes in through [`entry`], and [`binding`] finds the
//! function that the caller would have got without gpusafe. [`cublas`], [`vectors`], [`cublas_lt`]
//! and [`nccl`] turn its arguments into operands, and [`bounds`] holds these against the registry.

mod arguments;
mod binding;
mod bounds;
mod call;
mod cublas;
mod cublas_lt;
pub mod dlsym;
mod element;
mod entry;
mod nccl;
mod operand;
mod scope;
mod table;
mod vectors;

pub use scope::in_checked_call;
