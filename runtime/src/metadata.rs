//! The block of host memory that every context shares with the runtime.

use std::ffi::c_void;
use std::mem::offset_of;
use std::num::NonZeroUsize;
use std::ptr::NonNull;

use gpusafe_uapi::address::{REGION_BYTES, WINDOW_BYTES};
use gpusafe_uapi::device::{DEFAULT_METADATA_ADDRESS, Log, Metadata, Tables};
use nix::sys::mman::{MapFlags, MmapAdvise, ProtFlags, madvise, mmap_anonymous, munmap};
use parking_lot::Mutex;
use rand::rngs::{StdRng, SysRng};
use rand::{RngExt, SeedableRng};

use crate::cuda::driver::{cuMemHostRegister_v2, cuMemHostUnregister};
use crate::cuda::{self, ContextHandle};

const TABLES_BYTES: u64 = size_of::<Tables>() as u64;
const LOG_OFFSET: u64 = offset_of!(Metadata, log) as u64;

/// [`Metadata`] at its fixed address. It is never unmapped, and so outlives a failed context.
pub struct SharedBlock {
    address: u64,
    /// The tables again, at a random address that no kernel is told. Streams write through it.
    alias: Option<u64>,
    /// CUDA drops a registration with the context that made it.
    registrar: Mutex<Option<ContextHandle>>,
}

/// A generator of secrets. `rand`'s own lives in thread-local storage, which destructors outlive.
pub fn random() -> StdRng {
    StdRng::try_from_rng(&mut SysRng).expect("Linux has random numbers")
}

/// A random 2 MiB-aligned address in an unused region, for memory that kernels must not find.
pub fn secret_address() -> u64 {
    DEFAULT_METADATA_ADDRESS
        + REGION_BYTES
        + random().random_range(0..REGION_BYTES / WINDOW_BYTES) * WINDOW_BYTES
}

fn map_at(address: u64) -> nix::Result<NonNull<c_void>> {
    let wanted = usize::try_from(address).ok().and_then(NonZeroUsize::new);
    let length = NonZeroUsize::new(size_of::<Metadata>()).expect("the block has a size");
    let flags = MapFlags::MAP_SHARED | MapFlags::MAP_FIXED_NOREPLACE;
    // SAFETY: without MAP_FIXED, no existing mapping is touched.
    let block = unsafe {
        mmap_anonymous(
            wanted,
            length,
            ProtFlags::PROT_READ | ProtFlags::PROT_WRITE,
            flags,
        )
    }?;
    if block.as_ptr() as u64 != address {
        // Kernels before Linux 4.17 take the address as a hint.
        // SAFETY: the mapping is ours and unused.
        unsafe { munmap(block, length.get()) }?;
        return Err(nix::Error::EEXIST);
    }
    // SAFETY: a forked child never touches the block.
    unsafe { madvise(block, length.get(), MmapAdvise::MADV_DONTFORK) }?;
    Ok(block)
}

/// Maps the tables of `block` a second time.
fn alias(block: NonNull<c_void>) -> Option<u64> {
    let target = map_at(secret_address()).ok()?;
    let flags = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;
    // SAFETY: an old size of zero duplicates a shared mapping, here over one that we just made.
    let alias = unsafe {
        libc::mremap(
            block.as_ptr(),
            0,
            size_of::<Tables>(),
            flags,
            target.as_ptr(),
        )
    };
    (alias != libc::MAP_FAILED).then_some(alias as u64)
}

impl SharedBlock {
    pub fn map() -> nix::Result<Self> {
        // The address is part of the cache key, so the choices are few and fixed.
        let mut tries = [0, 2, 3]
            .map(|region| DEFAULT_METADATA_ADDRESS + region * REGION_BYTES)
            .into_iter()
            .map(map_at);
        let block = tries
            .find(|outcome| *outcome != Err(nix::Error::EEXIST))
            .unwrap_or(Err(nix::Error::EEXIST))?;
        Ok(Self {
            address: block.as_ptr() as u64,
            alias: alias(block),
            registrar: Mutex::new(None),
        })
    }

    pub fn address(&self) -> u64 {
        self.address
    }

    pub fn tables(&self) -> NonNull<Tables> {
        NonNull::new(self.address as *mut Tables).expect("the block is mapped")
    }

    pub fn log(&self) -> NonNull<Log> {
        NonNull::new((self.address + LOG_OFFSET) as *mut Log).expect("the block is mapped")
    }

    /// Where a stream may write the tables.
    pub fn writable_tables(&self) -> Option<u64> {
        self.alias
    }

    /// Makes the block visible to all contexts, through the current one, `context`.
    pub fn register(&self, context: ContextHandle) -> cuda::Result<()> {
        const PORTABLE_AND_MAPPED: u32 = 0x3;
        const READ_ONLY: u32 = 0x8;
        let mut registrar = self.registrar.lock();
        if registrar.is_some() {
            return Ok(());
        }
        let register = |address, bytes, flags| {
            // SAFETY: the range is part of our mappings, which are never unmapped. A failed
            // attempt may have left it registered.
            unsafe {
                let _ = cuMemHostUnregister(address);
                cuMemHostRegister_v2(address, bytes, PORTABLE_AND_MAPPED | flags)
            }
        };
        register(self.address, TABLES_BYTES, READ_ONLY).or_else(|status| {
            tracing::debug!("the tables cannot be read-only on this device: {status}");
            register(self.address, TABLES_BYTES, 0)
        })?;
        register(self.address + LOG_OFFSET, size_of::<Log>() as u64, 0)?;
        if let Some(alias) = self.alias {
            register(alias, TABLES_BYTES, 0)?;
        }
        *registrar = Some(context);
        Ok(())
    }

    /// Notes that `context` is gone. True if the block must be registered anew.
    pub fn context_ended(&self, context: ContextHandle) -> bool {
        self.registrar
            .lock()
            .take_if(|registrar| *registrar == context)
            .is_some()
    }
}
