//! A context's copy of the tables in GPU memory, for lookups on the hot path.

use gpusafe_memory::driver::StreamId;
use gpusafe_memory::objects::{INITIAL_TABLE_BYTES, Registry};
use gpusafe_uapi::device::LISTS;
use parking_lot::RwLock;
use rustc_hash::FxHashMap;

use crate::cuda::driver::{cuMemcpyHtoDAsync_v2, cuMemsetD8Async};
use crate::cuda::vmm::ReadOnlyMemory;
use crate::cuda::{Result, Stream};
use crate::metadata::{SharedBlock, secret_address};

/// Streams whose last copy is remembered. The others copy a little more than they need.
const MAX_STREAMS: usize = 64;

pub struct Mirror {
    memory: ReadOnlyMemory,
    /// The tables' clock as of a copy that is done.
    complete: u64,
    /// The same for a later one, and the position of the launch that it came before.
    awaited: Option<(u64, u64)>,
    /// The clock as of each stream's own last copy. Another stream's may not have run yet.
    queued: FxHashMap<StreamId, u64>,
}

impl Mirror {
    /// Makes a copy of the tables on `device`, which is ready when `stream` is.
    pub fn new(
        shared: &SharedBlock,
        objects: &RwLock<Registry>,
        device: i32,
        stream: Stream,
    ) -> Result<Self> {
        let mut mirror = Self {
            memory: ReadOnlyMemory::new(device, LISTS.end, secret_address())?,
            complete: 0,
            awaited: None,
            queued: FxHashMap::default(),
        };
        mirror.grow(shared.readable_bytes(), stream)?;
        mirror.complete = mirror.copy(shared, objects, 0, stream)?;
        Ok(mirror)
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

    /// Brings it up to date for the launch at `position` in `stream`. All before `settled` are done.
    pub fn refresh(
        &mut self,
        shared: &SharedBlock,
        objects: &RwLock<Registry>,
        (id, stream): (StreamId, Stream),
        [position, settled]: [u64; 2],
    ) -> Result<()> {
        if let Some((clock, _)) = self.awaited.take_if(|(_, launch)| *launch < settled) {
            self.complete = clock;
        }
        let since = self
            .queued
            .get(&id)
            .map_or(self.complete, |&own| own.max(self.complete));
        let now = self.copy(shared, objects, since, stream)?;
        if now != self.complete {
            self.awaited.get_or_insert((now, position));
            if self.queued.len() == MAX_STREAMS {
                self.queued.clear();
            }
            self.queued.insert(id, now);
        }
        Ok(())
    }

    /// Queues copies of what has changed `since` a clock, and gives the clock now. They read the host's
    /// tables when they run, so their order among streams does not matter, and the host never waits.
    fn copy(
        &self,
        shared: &SharedBlock,
        objects: &RwLock<Registry>,
        since: u64,
        stream: Stream,
    ) -> Result<u64> {
        let (changes, now) = {
            let tables = &objects.read().tables;
            if tables.clock() == since {
                return Ok(since);
            }
            (tables.changes_since(since), tables.clock())
        };
        for run in changes {
            let (mut offset, end) = (run.start as u64, run.end as u64);
            while offset < end {
                let stop = end.min((offset + 1).next_power_of_two().max(INITIAL_TABLE_BYTES));
                let (from, bytes) = (
                    shared.address() + offset,
                    usize::try_from(stop - offset).unwrap_or(0),
                );
                // SAFETY: the run lies within the tables, which both sides hold for good.
                unsafe {
                    cuMemcpyHtoDAsync_v2(
                        self.memory.writable() + offset,
                        from as *const u8,
                        bytes,
                        stream,
                    )
                }?;
                offset = stop;
            }
        }
        Ok(now)
    }
}
