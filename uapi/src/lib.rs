//! Binary contracts: what gpusafe shares with the GPU and with NVIDIA's kernel driver.

pub mod address;
pub mod device;
pub mod heap;
pub mod nvidia;
pub mod protocol;
pub mod shim;
