//! Binary contracts: what gpusafe shares with the GPU, NVIDIA's driver, the shim and the daemon.

pub mod address;
pub mod device;
pub mod heap;
pub mod nvidia;
pub mod protocol;
pub mod shim;
