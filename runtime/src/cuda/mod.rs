//! The CUDA driver API, as far as the runtime uses it. libcuda is found at run time.

pub mod calls;
pub mod driver;
pub mod types;
pub mod vmm;

pub use calls::*;
pub use types::*;
