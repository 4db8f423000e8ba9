//! The GPU memory that holds a context's copy of the tables.

use std::ops::Range;

use gpusafe_memory::mirror::{BUFFER_BYTES, Target};
use gpusafe_memory::objects::INITIAL_TABLE_BYTES;
use gpusafe_uapi::device::LISTS;

use crate::cuda::driver::{cuMemcpyHtoDAsync_v2, cuMemsetD8Async};
use crate::cuda::vmm::ReadOnlyMemory;
use crate::cuda::{Entered, Relaxed, Result, Stream, StreamInfo};
use crate::metadata::{Pinned, SharedBlock, secret_address};

pub struct MirrorMemory {
    shared: &'static SharedBlock,
    memory: ReadOnlyMemory,
    /// Where the next buffer goes. They lie side by side, and so share page tables.
    next_buffer: u64,
}

impl MirrorMemory {
    /// As much on `device` as kernels can read of the tables. It is zero when `stream` is done.
    pub fn new(shared: &'static SharedBlock, device: i32, stream: Stream) -> Result<Self> {
        let memory = ReadOnlyMemory::new(device, LISTS.end, secret_address())?;
        let mut made = Self {
            shared,
            memory,
            next_buffer: secret_address(),
        };
        made.grow(shared.readable_bytes(), stream)?;
        Ok(made)
    }

    pub fn address(&self) -> u64 {
        self.memory.readable()
    }

    /// Grows to `bytes`, which are zero when `stream` is done.
    pub fn grow(&mut self, bytes: u64, stream: Stream) -> Result<()> {
        // In the steps that the host's tables are registered in, since no copy may span two.
        while let old = self.memory.bytes()
            && old < bytes
        {
            let new = (2 * old).max(INITIAL_TABLE_BYTES);
            self.memory.grow(new)?;
            // SAFETY: the range is the mirror's own.
            unsafe { cuMemsetD8Async(self.memory.writable() + old, 0, new - old, stream) }?;
        }
        Ok(())
    }

    /// Has `stream` fill its bytes at `offsets` from the host's at `from`.
    ///
    /// # Safety
    /// Those stay pinned until the stream has got there.
    unsafe fn copy(&self, stream: Stream, offsets: Range<usize>, from: *const u8) {
        let mut offset = offsets.start;
        while offset < offsets.end {
            let step = (offset as u64 + 1).next_power_of_two();
            let step = usize::try_from(step.max(INITIAL_TABLE_BYTES));
            let stop = step.map_or(offsets.end, |step| step.min(offsets.end));
            let to = self.memory.writable() + offset as u64;
            let from = from.wrapping_add(offset - offsets.start);
            // SAFETY: the caller's promise, and the mirror is as large as the tables.
            if let Err(status) = unsafe { cuMemcpyHtoDAsync_v2(to, from, stop - offset, stream) } {
                return tracing::debug!("cannot refresh the device tables: {status}");
            }
            offset = stop;
        }
    }
}

impl Target for MirrorMemory {
    type Buffer = Pinned;

    fn new_buffer(&mut self, stream: StreamInfo) -> Option<Pinned> {
        let (_entered, _relaxed) = (Entered::new(stream.parent).ok()?, Relaxed::new());
        self.next_buffer += BUFFER_BYTES as u64;
        Pinned::new(self.next_buffer, BUFFER_BYTES)
    }

    fn copy_bytes(&self, stream: Stream, offset: usize, bytes: &[u8]) {
        // SAFETY: the mirror keeps its buffers until its context ends.
        unsafe { self.copy(stream, offset..offset + bytes.len(), bytes.as_ptr()) }
    }

    fn copy_tables(&self, stream: Stream, offsets: Range<usize>) {
        let from = self.shared.address() + offsets.start as u64;
        // SAFETY: the tables are pinned for good.
        unsafe { self.copy(stream, offsets, from as *const u8) }
    }
}
