//! The demo's host program, written against the driver API.

use std::ffi::{CString, c_char, c_int, c_uint, c_void};
use std::mem::ManuallyDrop;
use std::ptr::null_mut;

use anyhow::{Context, Result, ensure};
use libloading::Library;

use super::{COUNT, PTX};

type Handle = *mut c_void;

const THREADS: c_uint = 256;

/// Calls a function of libcuda, given each argument with its C type.
macro_rules! call {
    ($library:expr, $name:ident($($argument:expr => $type:ty),*)) => {{
        type Function = unsafe extern "C" fn($($type),*) -> c_int;
        let status = $library.get::<Function>(stringify!($name).as_bytes())?($($argument),*);
        ensure!(status == 0, "{} gave CUDA error {status}", stringify!($name));
    }};
}

/// The driver with its first GPU. It starts threads, so it is never unloaded.
pub struct Gpu {
    driver: ManuallyDrop<Library>,
    device: c_int,
}

impl Gpu {
    pub fn open() -> Result<Self> {
        let mut device = 0;
        // SAFETY: the driver's initialisers have no preconditions, and the types are those of cuda.h.
        unsafe {
            let driver = Library::new("libcuda.so.1").ok();
            let driver = ManuallyDrop::new(driver.context("there is no NVIDIA driver")?);
            call!(driver, cuInit(0 => c_uint));
            call!(driver, cuDeviceGet(&mut device => *mut c_int, 0 => c_int));
            Ok(Self { driver, device })
        }
    }

    /// Runs the kernel over a fresh buffer, and waits for it.
    pub fn scale(&self) -> Result<()> {
        let Self { driver, device } = self;
        let ptx = CString::new(PTX)?;
        let [mut context, mut module, mut kernel]: [Handle; 3] = [null_mut(); 3];
        let (mut values, mut count) = (0u64, COUNT);
        let bytes = COUNT as usize * size_of::<f32>();
        // SAFETY: the types are those of cuda.h, and every pointer outlives the call that gets it.
        unsafe {
            call!(driver, cuDevicePrimaryCtxRetain(&mut context => *mut Handle, *device => c_int));
            call!(driver, cuCtxSetCurrent(context => Handle));
            call!(driver, cuModuleLoadData(&mut module => *mut Handle, ptx.as_ptr() => *const c_char));
            call!(driver, cuModuleGetFunction(
                &mut kernel => *mut Handle,
                module => Handle,
                c"_Z5scalePfi".as_ptr() => *const c_char
            ));
            call!(driver, cuMemAlloc_v2(&mut values => *mut u64, bytes => usize));
            let mut parameters: [Handle; 2] = [(&raw mut values).cast(), (&raw mut count).cast()];
            call!(driver, cuLaunchKernel(
                kernel => Handle,
                COUNT.div_ceil(THREADS) => c_uint, 1 => c_uint, 1 => c_uint,
                THREADS => c_uint, 1 => c_uint, 1 => c_uint,
                0 => c_uint,
                null_mut() => Handle,
                parameters.as_mut_ptr() => *mut Handle,
                null_mut() => *mut Handle
            ));
            call!(driver, cuCtxSynchronize());
        }
        Ok(())
    }
}
