//! Just enough of CUDA's driver API, loaded at run time.

use gpusafe_mmu::{CudaError, Gpu, Handle, Vmm};
use std::ffi::{CStr, CString};
use std::os::fd::{FromRawFd, OwnedFd};
use std::ptr::{from_mut, from_ref};
use std::sync::LazyLock;

const KERNELS: &str = concat!(include_str!("kernels.ptx"), "\0");
const ON_DEVICE: u32 = 1;
const PINNED: u32 = 1;
const POSIX_FD: u32 = 1;
const READ_WRITE: u32 = 3;

pub type Result<T> = std::result::Result<T, CudaError>;

/// Calls a function of CUDA, all of whose arguments are integers or pointers.
macro_rules! cuda {
    ($name:ident($($argument:expr),*)) => {{
        static FUNCTION: LazyLock<usize> = LazyLock::new(|| symbol(stringify!($name)));
        type Function = unsafe extern "C" fn($(cuda!(@word $argument)),*) -> u32;
        // SAFETY: each use passes what the function takes, and each argument fills one register.
        let status = crate::timed!(stringify!($name), unsafe {
            std::mem::transmute::<usize, Function>(*FUNCTION)($($argument as u64),*)
        });
        if status == 0 { Ok(()) } else { Err(CudaError(status)) }
    }};
    (@word $argument:expr) => { u64 };
}

fn symbol(name: &str) -> usize {
    let name = CString::new(name).expect("a function's name");
    // SAFETY: both strings end in NUL.
    let address = unsafe {
        let library = libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_NOW);
        assert!(!library.is_null(), "the probe needs an NVIDIA driver");
        libc::dlsym(library, name.as_ptr())
    };
    assert!(!address.is_null(), "libcuda lacks {name:?}");
    address.addr()
}

/// The primary context of the first GPU, with the probe's kernels loaded.
pub struct Context {
    pub gpu: Gpu,
    module: u64,
}

impl Context {
    pub fn open() -> Result<Self> {
        let (mut uuid, mut context, mut module) = ([0; 16], 0_u64, 0_u64);
        cuda!(cuInit(0))?;
        cuda!(cuDeviceGetUuid_v2(from_mut(&mut uuid), 0))?;
        cuda!(cuDevicePrimaryCtxRetain(from_mut(&mut context), 0))?;
        cuda!(cuCtxSetCurrent(context))?;
        cuda!(cuModuleLoadData(from_mut(&mut module), KERNELS.as_ptr()))?;
        Ok(Self {
            gpu: Gpu { ordinal: 0, uuid },
            module,
        })
    }

    pub fn reset(self) -> Result<()> {
        cuda!(cuDevicePrimaryCtxReset_v2(self.gpu.ordinal))
    }

    /// Runs a kernel and waits for it.
    pub fn run(&self, kernel: &CStr, threads: u64, arguments: &[u64]) -> Result<()> {
        let mut function = 0_u64;
        cuda!(cuModuleGetFunction(
            from_mut(&mut function),
            self.module,
            kernel.as_ptr()
        ))?;
        let pointers: Vec<_> = arguments.iter().map(from_ref).collect();
        cuda!(cuLaunchKernel(
            function,
            threads.div_ceil(256),
            1,
            1,
            256,
            1,
            1,
            0,
            0,
            pointers.as_ptr(),
            0
        ))?;
        cuda!(cuCtxSynchronize())
    }
}

pub fn malloc(bytes: u64) -> Result<u64> {
    let mut address = 0_u64;
    cuda!(cuMemAlloc_v2(from_mut(&mut address), bytes)).map(|()| address)
}

pub fn free(address: u64) -> Result<()> {
    cuda!(cuMemFree_v2(address))
}

pub fn free_memory() -> Result<u64> {
    let (mut free, mut total) = (0_u64, 0_u64);
    cuda!(cuMemGetInfo_v2(from_mut(&mut free), from_mut(&mut total))).map(|()| free)
}

pub fn upload(address: u64, words: &[u64]) -> Result<()> {
    cuda!(cuMemcpyHtoD_v2(address, words.as_ptr(), size_of_val(words)))
}

pub fn download(address: u64, count: u64) -> Result<Vec<u32>> {
    let mut words: Vec<u32> = (0..count).map(|_| 0).collect();
    cuda!(cuMemcpyDtoH_v2(words.as_mut_ptr(), address, 4 * count)).map(|()| words)
}

pub fn copy(to: u64, from: u64, bytes: u64) -> Result<()> {
    cuda!(cuMemcpyDtoD_v2(to, from, bytes))
}

pub fn clear(address: u64, bytes: u64) -> Result<()> {
    cuda!(cuMemsetD8_v2(address, 0, bytes))
}

/// CUDA's mapping calls. Allocators that follow one another in the probe share their regions.
pub struct MappingCalls;

impl Vmm for MappingCalls {
    fn reserve(&self, address: u64, bytes: u64) -> Result<bool> {
        // An earlier allocator's reservation, if any.
        let _ = cuda!(cuMemAddressFree(address, bytes));
        let mut given = 0_u64;
        cuda!(cuMemAddressReserve(
            from_mut(&mut given),
            bytes,
            0,
            address,
            0
        ))?;
        if given != address {
            cuda!(cuMemAddressFree(given, bytes))?;
        }
        Ok(given == address)
    }

    fn create(&self, ordinal: i32, bytes: u64) -> Result<Handle> {
        let properties = [
            PINNED,
            POSIX_FD,
            ON_DEVICE,
            ordinal.cast_unsigned(),
            0,
            0,
            0,
            0,
        ];
        let mut handle = 0_u64;
        cuda!(cuMemCreate(
            from_mut(&mut handle),
            bytes,
            properties.as_ptr(),
            0
        ))
        .map(|()| Handle(handle))
    }

    fn release(&self, handle: Handle) -> Result<()> {
        cuda!(cuMemRelease(handle.0))
    }

    fn map(&self, address: u64, bytes: u64, handle: Handle) -> Result<()> {
        cuda!(cuMemMap(address, bytes, 0, handle.0, 0))
    }

    fn set_access(&self, address: u64, bytes: u64, ordinal: i32, allow: bool) -> Result<()> {
        let access = [
            ON_DEVICE,
            ordinal.cast_unsigned(),
            if allow { READ_WRITE } else { 0 },
        ];
        cuda!(cuMemSetAccess(address, bytes, access.as_ptr(), 1))
    }

    fn unmap(&self, address: u64, bytes: u64) -> Result<()> {
        cuda!(cuMemUnmap(address, bytes))
    }

    fn export(&self, handle: Handle) -> Result<OwnedFd> {
        let mut descriptor = -1_i32;
        cuda!(cuMemExportToShareableHandle(
            from_mut(&mut descriptor),
            handle.0,
            POSIX_FD,
            0
        ))?;
        // SAFETY: CUDA has opened the descriptor for the caller.
        Ok(unsafe { OwnedFd::from_raw_fd(descriptor) })
    }
}
