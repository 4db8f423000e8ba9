//! Asks the CUDA driver whether there is a GPU to test on.

use std::ffi::{c_int, c_uint};

use anyhow::{Context, Result, ensure};
use libloading::Library;

const COMPUTE_CAPABILITY_MAJOR: c_int = 75;
/// The programs are built for [`crate::nvcc::ARCH`].
const NEEDED_MAJOR: c_int = 9;

/// Succeeds if the first GPU can run the programs, and otherwise says why not.
pub fn probe() -> Result<()> {
    // SAFETY: the driver's initialisers have no preconditions.
    let driver = unsafe { Library::new("libcuda.so.1") }
        .ok()
        .context("no NVIDIA driver")?;
    // Never unloaded: the driver starts threads.
    let driver = Box::leak(Box::new(driver));
    let mut major: c_int = 0;
    // SAFETY: the signatures are those of cuda.h, and `major` outlives the call.
    let found = unsafe {
        let init = driver.get::<unsafe extern "C" fn(c_uint) -> c_int>(b"cuInit")?;
        let attribute = driver.get::<unsafe extern "C" fn(*mut c_int, c_int, c_int) -> c_int>(
            b"cuDeviceGetAttribute",
        )?;
        init(0) == 0 && attribute(&raw mut major, COMPUTE_CAPABILITY_MAJOR, 0) == 0
    };
    ensure!(found, "no GPU");
    ensure!(
        major == NEEDED_MAJOR,
        "the GPU has compute capability {major}.x, not {NEEDED_MAJOR}.x"
    );
    Ok(())
}
