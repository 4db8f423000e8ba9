//! The few calls of the CUDA driver that it takes to launch a kernel.

use std::ffi::{CString, c_char, c_int, c_uint, c_void};
use std::ptr::null_mut;

use anyhow::{Result, ensure};
use gpusafe_evaluator::Call;
use libloading::Library;

type Handle = *mut c_void;

/// The driver, with the first GPU's primary context current.
pub struct Driver(&'static Library);

/// Calls a function of the driver by name. Each argument is given with its type in cuda.h.
macro_rules! cuda {
    ($driver:expr, $name:ident($($argument:expr => $type:ty),*)) => {{
        // SAFETY: the types are those of cuda.h, and each pointer is to memory of the stated size
        // that outlives the call.
        let status = unsafe {
            let function = $driver.0.get::<unsafe extern "C" fn($($type),*) -> c_int>(stringify!($name).as_bytes())?;
            function($($argument),*)
        };
        ensure!(status == 0, "{} gave error {status}", stringify!($name));
    }};
}

impl Driver {
    pub fn open() -> Result<Self> {
        // SAFETY: the driver's initialisers have no preconditions. It starts threads, so it stays loaded.
        let driver = Self(Box::leak(Box::new(unsafe {
            Library::new("libcuda.so.1")
        }?)));
        let mut context = null_mut();
        cuda!(driver, cuInit(0 => c_uint));
        cuda!(driver, cuDevicePrimaryCtxRetain(&mut context => *mut Handle, 0 => c_int));
        cuda!(driver, cuCtxSetCurrent(context => Handle));
        Ok(driver)
    }

    /// Makes an allocation that holds `bytes`.
    pub fn alloc(&self, bytes: &[u8]) -> Result<u64> {
        let mut base = 0;
        cuda!(self, cuMemAlloc_v2(&mut base => *mut u64, bytes.len() => usize));
        self.write(base, bytes)?;
        Ok(base)
    }

    pub fn free(&self, base: u64) -> Result<()> {
        cuda!(self, cuMemFree_v2(base => u64));
        Ok(())
    }

    pub fn write(&self, address: u64, bytes: &[u8]) -> Result<()> {
        cuda!(self, cuMemcpyHtoD_v2(address => u64, bytes.as_ptr() => *const u8, bytes.len() => usize));
        Ok(())
    }

    pub fn read(&self, address: u64, length: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; length];
        cuda!(self, cuMemcpyDtoH_v2(bytes.as_mut_ptr() => *mut u8, address => u64, length => usize));
        Ok(bytes)
    }

    /// Loads a module, runs one of its kernels and waits for it.
    pub fn launch(&self, ptx: &str, call: &Call) -> Result<()> {
        let (ptx, name) = (CString::new(ptx)?, CString::new(&*call.kernel)?);
        let (mut module, mut function) = (null_mut(), null_mut());
        let arguments: Vec<_> = call.args.iter().map(Vec::as_ptr).collect();
        let ([gx, gy, gz], [bx, by, bz]) = (call.grid, call.block);
        cuda!(self, cuModuleLoadData(&mut module => *mut Handle, ptx.as_ptr() => *const c_char));
        cuda!(self, cuModuleGetFunction(&mut function => *mut Handle, module => Handle, name.as_ptr() => *const c_char));
        cuda!(self, cuLaunchKernel(
            function => Handle,
            gx => c_uint, gy => c_uint, gz => c_uint,
            bx => c_uint, by => c_uint, bz => c_uint,
            call.dynamic_shared => c_uint,
            null_mut() => Handle,
            arguments.as_ptr() => *const *const u8,
            null_mut() => Handle
        ));
        cuda!(self, cuCtxSynchronize());
        cuda!(self, cuModuleUnload(module => Handle));
        Ok(())
    }
}
