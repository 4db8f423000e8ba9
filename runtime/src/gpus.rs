//! The real driver, for [`gpusafe_memory`].

use std::ops::Range;

use gpusafe_memory::driver::{Driver, Event, Stream, StreamInfo};

use crate::contexts::Contexts;
use crate::cuda::driver::*;
use crate::cuda::{self, Entered, Relaxed, get};
use crate::metadata::SharedBlock;

pub struct Gpus {
    pub shared: &'static SharedBlock,
    pub contexts: &'static Contexts,
}

/// Runs `call` in the context of `stream`, unless that is being captured.
fn outside_capture<T>(stream: StreamInfo, call: impl FnOnce() -> cuda::Result<T>) -> Option<T> {
    let (_entered, _relaxed) = (Entered::new(stream.context).ok()?, Relaxed::new());
    (!cuda::is_capturing(stream.handle)).then(call)?.ok()
}

fn write(stream: Stream, runs: &[(u64, Vec<u8>)]) -> cuda::Result<()> {
    // SAFETY: each run has this length. CUDA takes so few pageable bytes at once, and does not wait.
    runs.iter().try_for_each(|(address, bytes)| unsafe {
        cuMemcpyHtoDAsync_v2(*address, bytes.as_ptr(), bytes.len(), stream)
    })
}

impl Driver for Gpus {
    fn is_idle(&self, stream: StreamInfo) -> bool {
        outside_capture(stream, || cuStreamQuery(stream.handle)).is_some()
            && self.shared.log_is_read()
    }

    fn record(&self, stream: StreamInfo, event: Option<Event>) -> Option<Event> {
        const WITHOUT_TIMING: u32 = 2;
        outside_capture(stream, || {
            let event =
                event.map_or_else(|| get(|event| cuEventCreate(event, WITHOUT_TIMING)), Ok)?;
            cuEventRecord(event, stream.handle).map(|()| event)
        })
    }

    fn has_fired(&self, event: Event) -> bool {
        let _relaxed = Relaxed::new();
        cuEventQuery(event).is_ok() && self.shared.log_is_read()
    }

    fn order_after(&self, stream: StreamInfo, event: Event) -> bool {
        outside_capture(stream, || cuStreamWaitEvent(stream.handle, event, 0)).is_some()
    }

    fn store_in_tables(&self, stream: StreamInfo, offset: u64, value: u64) {
        self.shared.store(stream.handle, offset, value);
    }

    fn grow_tables(&self, bytes: u64) -> bool {
        self.shared.grow(bytes).is_ok()
            && (self.contexts.all().iter()).all(|context| context.grow_mirror(bytes).is_ok())
    }

    fn write(&self, device: i32, runs: &[(u64, Vec<u8>)]) -> bool {
        (self.contexts.on(device))
            .is_some_and(|context| context.aside(|stream| write(stream, runs)).is_ok())
    }

    fn write_in(&self, stream: StreamInfo, runs: &[(u64, Vec<u8>)]) -> bool {
        outside_capture(stream, || write(stream.handle, runs)).is_some()
    }

    fn copy_in(&self, stream: StreamInfo, to: u64, from: Range<u64>) -> bool {
        let bytes = from.end - from.start;
        // SAFETY: both places are gpusafe's own, and stay mapped until the stream has passed this.
        let copy = || unsafe { cuMemcpyDtoDAsync_v2(to, from.start, bytes, stream.handle) };
        outside_capture(stream, copy).is_some()
    }

    fn read(&self, device: i32, address: u64, bytes: &mut [u8]) -> bool {
        self.contexts.on(device).is_some_and(|context| {
            // SAFETY: `bytes` has this length, and outlives the wait for the stream.
            let read = context.aside(|stream| unsafe {
                cuMemcpyDtoHAsync_v2(bytes.as_mut_ptr(), address, bytes.len(), stream)
            });
            read.is_ok()
        })
    }
}
