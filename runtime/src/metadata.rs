//! The block of host memory that every context shares with the runtime.

use std::ffi::c_void;
use std::mem::offset_of;
use std::num::{NonZeroU64, NonZeroUsize};
use std::ops::{Deref, DerefMut, Range};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use gpusafe_memory::objects::INITIAL_TABLE_BYTES;
use gpusafe_uapi::address::{REGION_BYTES, WINDOW_BYTES};
use gpusafe_uapi::device::{
    DEFAULT_METADATA_ADDRESS, LISTS, Log, Metadata, PROGRESS_MARKS, Tables,
};
use nix::sys::mman::{MapFlags, MmapAdvise, ProtFlags, madvise, mmap_anonymous, munmap};
use parking_lot::Mutex;
use rand::rngs::{StdRng, SysRng};
use rand::{RngExt, SeedableRng};

use crate::cuda::driver::{cuMemHostRegister_v2, cuMemHostUnregister, cuStreamWriteValue64_v2};
use crate::cuda::{self, ContextHandle, Stream, device_attribute};

const TABLES_BYTES: u64 = size_of::<Tables>() as u64;
const LOG_OFFSET: u64 = offset_of!(Metadata, log) as u64;

/// [`Metadata`] at its fixed address. It is never unmapped, and so outlives a failed context.
pub struct SharedBlock {
    address: u64,
    /// GPUs have registered memory at the host's addresses. Under WSL they do not.
    is_reachable: bool,
    /// The tables again, at a random address that no kernel is told. Streams write through it.
    alias: Option<u64>,
    /// CUDA drops a registration with the context that made it.
    registrar: Mutex<Option<ContextHandle>>,
    /// Kernels can read the tables up to here. It changes under the `registrar`'s lock.
    readable: AtomicU64,
    /// Records of the log that have been dealt with.
    pub records_taken: AtomicU32,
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

fn map_at(address: u64, bytes: u64) -> nix::Result<NonNull<c_void>> {
    let wanted = usize::try_from(address).ok().and_then(NonZeroUsize::new);
    let length = usize::try_from(bytes)
        .ok()
        .and_then(NonZeroUsize::new)
        .expect("the block has a size");
    let flags = MapFlags::MAP_SHARED | MapFlags::MAP_FIXED_NOREPLACE | MapFlags::MAP_NORESERVE;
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
    let target = map_at(secret_address(), TABLES_BYTES).ok()?;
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

/// Makes some of our host memory visible to all contexts.
fn register(address: u64, bytes: u64, flags: u32) -> cuda::Result<()> {
    const PORTABLE_AND_MAPPED: u32 = 0x3;
    // SAFETY: the range stays mapped while it is registered. A failed attempt may have left it so.
    unsafe {
        let _ = cuMemHostUnregister(address);
        cuMemHostRegister_v2(address, bytes, PORTABLE_AND_MAPPED | flags)
    }
}

/// Likewise, so that kernels cannot write it, where the device allows that.
fn register_read_only(address: u64, bytes: u64) -> cuda::Result<()> {
    const READ_ONLY: u32 = 0x8;
    register(address, bytes, READ_ONLY).or_else(|status| {
        tracing::debug!("the tables cannot be read-only on this device: {status}");
        register(address, bytes, 0)
    })
}

/// Host memory that streams can read.
pub struct Pinned(NonNull<[u8]>);

// SAFETY: it owns its bytes.
unsafe impl Send for Pinned {}

impl Pinned {
    /// It must be dropped by the end of the current context.
    pub fn new(address: u64, bytes: usize) -> Option<Self> {
        let start = map_at(address, bytes as u64).ok()?.cast();
        let pinned = Self(NonNull::slice_from_raw_parts(start, bytes));
        register_read_only(address, bytes as u64).ok()?;
        Some(pinned)
    }
}

impl Deref for Pinned {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the mapping is its own, and GPUs only read it.
        unsafe { self.0.as_ref() }
    }
}

impl DerefMut for Pinned {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above.
        unsafe { self.0.as_mut() }
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        let _relaxed = cuda::Relaxed::new();
        // SAFETY: the mapping is its own. The first call fails without harm if its context has ended.
        unsafe {
            let _ = cuMemHostUnregister(self.0.addr().get() as u64);
            let _ = munmap(self.0.cast(), self.0.len());
        }
    }
}

impl SharedBlock {
    pub fn map() -> nix::Result<Self> {
        // The address is part of the cache key, so the choices are few and fixed.
        let mut tries = [0, 2, 3]
            .map(|region| DEFAULT_METADATA_ADDRESS + region * REGION_BYTES)
            .into_iter()
            .map(|address| map_at(address, LISTS.end));
        let block = tries
            .find(|outcome| *outcome != Err(nix::Error::EEXIST))
            .unwrap_or(Err(nix::Error::EEXIST))?;
        let is_reachable = cuda::devices().all(|device| {
            cuda::attribute(device, device_attribute::HOST_POINTERS_FOR_REGISTERED) != Ok(0)
        });
        Ok(Self {
            address: block.as_ptr() as u64,
            is_reachable,
            alias: is_reachable.then(|| alias(block)).flatten(),
            registrar: Mutex::new(None),
            readable: AtomicU64::new(INITIAL_TABLE_BYTES),
            records_taken: AtomicU32::new(0),
        })
    }

    pub fn address(&self) -> u64 {
        self.address
    }

    /// Whether kernels can use the block at its address, as all checks do.
    pub fn is_reachable(&self) -> bool {
        self.is_reachable
    }

    pub fn tables(&self) -> NonNull<Tables> {
        NonNull::new(self.address as *mut Tables).expect("the block is mapped")
    }

    pub fn log(&self) -> NonNull<Log> {
        NonNull::new((self.address + LOG_OFFSET) as *mut Log).expect("the block is mapped")
    }

    /// Whether every record in the log has been dealt with. Costs one read.
    #[inline]
    pub fn log_is_read(&self) -> bool {
        // SAFETY: the log is mapped for good. Volatile, since GPUs write it.
        let tickets = unsafe { (&raw const (*self.log().as_ptr()).tickets).read_volatile() };
        tickets == self.records_taken.load(Ordering::Acquire)
    }

    fn progress(&self, mark: NonZeroU64) -> u64 {
        let index = mark.get() % PROGRESS_MARKS as u64;
        self.address
            + LOG_OFFSET
            + offset_of!(Log, progress) as u64
            + index * size_of::<u64>() as u64
    }

    /// Has `stream` leave `mark` in the log when it comes this far. Unlike an event, that outlasts a fault.
    pub fn mark_progress(&self, stream: Stream, mark: NonZeroU64) -> cuda::Result<()> {
        if !self.is_reachable {
            return Err(cuda::Status::INVALID_VALUE);
        }
        // SAFETY: the word is in the log, which every context has.
        unsafe { cuStreamWriteValue64_v2(stream, self.progress(mark), mark.get(), 0) }
    }

    pub fn has_reached(&self, mark: NonZeroU64) -> bool {
        // SAFETY: the log is mapped for good. Volatile, since GPUs write it.
        unsafe { (self.progress(mark) as *const u64).read_volatile() == mark.get() }
    }

    pub fn readable_bytes(&self) -> u64 {
        self.readable.load(Ordering::Acquire)
    }

    /// Has `stream` store `value` at `offset` in the tables.
    pub fn store(&self, stream: Stream, offset: u64, value: u64) {
        if let Some(tables) = self.alias {
            // SAFETY: the offset is that of a field of the tables, which are never unmapped.
            let _ = unsafe { cuStreamWriteValue64_v2(stream, tables + offset, value, 0) };
        }
    }

    /// Makes the block visible to all contexts, through the current one, `context`.
    pub fn register(&self, context: ContextHandle) -> cuda::Result<()> {
        let mut registrar = self.registrar.lock();
        if registrar.is_some() || !self.is_reachable {
            return Ok(());
        }
        self.register_tables(0..TABLES_BYTES)?;
        self.register_tables(LISTS.start..INITIAL_TABLE_BYTES)?;
        self.register_lists(INITIAL_TABLE_BYTES, self.readable_bytes())?;
        register(self.address + LOG_OFFSET, size_of::<Log>() as u64, 0)?;
        if let Some(alias) = self.alias {
            register(alias, TABLES_BYTES, 0)?;
        }
        *registrar = Some(context);
        Ok(())
    }

    /// Lets kernels read the tables up to `bytes`, a power of two.
    pub fn grow(&self, bytes: u64) -> cuda::Result<()> {
        let registrar = self.registrar.lock();
        if let Some(context) = *registrar {
            let (_entered, _relaxed) = (cuda::Entered::new(context)?, cuda::Relaxed::new());
            self.register_lists(self.readable_bytes(), bytes)?;
        }
        self.readable.fetch_max(bytes, Ordering::Release);
        Ok(())
    }

    /// Each step doubles them.
    fn register_lists(&self, from: u64, to: u64) -> cuda::Result<()> {
        let mut starts = (from.ilog2()..to.ilog2()).map(|bits| 1 << bits);
        starts.try_for_each(|start| self.register_tables(start..2 * start))
    }

    fn register_tables(&self, offsets: Range<u64>) -> cuda::Result<()> {
        register_read_only(self.address + offsets.start, offsets.end - offsets.start)
    }

    /// Notes that `context` is gone. True if the block must be registered anew.
    pub fn context_ended(&self, context: ContextHandle) -> bool {
        self.registrar
            .lock()
            .take_if(|registrar| *registrar == context)
            .is_some()
    }
}
