//! A context's copy of the tables in GPU memory, for lookups on the hot path.

use gpusafe_uapi::address::WINDOW_BYTES;
use gpusafe_uapi::device::Tables;

use crate::cuda::driver::{cuMemRelease, cuMemcpyHtoDAsync_v2, cuMemsetD8Async};
use crate::cuda::vmm::{self, Mapping};
use crate::cuda::{Protection, Result, Stream};
use crate::metadata::secret_address;
use crate::process::Runtime;

const BYTES: u64 = (size_of::<Tables>() as u64).next_multiple_of(WINDOW_BYTES);

/// The same memory mapped twice: read-only where kernels look, writable at a secret address.
pub struct Mirror {
    readable: Mapping,
    writable: Mapping,
    /// The tables' clock when the last copy was queued.
    copied: u64,
}

impl Mirror {
    /// Makes empty tables on `device`, which are ready when `stream` is.
    pub fn new(device: i32, stream: Stream) -> Result<Self> {
        let handle = vmm::create(device, BYTES)?;
        let readable = Mapping::new(handle, BYTES, 0, device, Protection::Read);
        let writable = Mapping::new(
            handle,
            BYTES,
            secret_address(),
            device,
            Protection::ReadWrite,
        );
        cuMemRelease(handle)?;
        let mirror = Self {
            readable: readable?,
            writable: writable?,
            copied: 0,
        };
        // SAFETY: the range is the mirror's own.
        unsafe { cuMemsetD8Async(mirror.writable.address(), 0, BYTES, stream) }?;
        Ok(mirror)
    }

    pub fn address(&self) -> u64 {
        self.readable.address()
    }

    /// Queues copies of what has changed. They read the host's tables when they run, so their
    /// order among streams does not matter, and the host never waits.
    pub fn refresh(&mut self, runtime: &Runtime, stream: Stream) -> Result<()> {
        let (changes, now) = {
            let tables = &runtime.objects.read().tables;
            if tables.clock() == self.copied {
                return Ok(());
            }
            (tables.changes_since(self.copied), tables.clock())
        };
        for run in changes {
            let (offset, from) = (run.start as u64, runtime.shared.address() as *const u8);
            // SAFETY: the run lies within the tables, which both sides hold for good.
            unsafe {
                cuMemcpyHtoDAsync_v2(
                    self.writable.address() + offset,
                    from.add(run.start),
                    run.len(),
                    stream,
                )
            }?;
        }
        self.copied = now;
        Ok(())
    }
}
