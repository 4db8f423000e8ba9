//! The real driver, for [`gpusafe_memory`].

use std::ffi::c_void;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::OnceLock;

use gpusafe_memory::driver::{Driver, Event, StreamInfo};
use gpusafe_mmu::{AddressSpace, DriverError, Gpu};

use crate::contexts::Contexts;
use crate::cuda::driver::*;
use crate::cuda::{self, Entered, Relaxed};
use crate::metadata::SharedBlock;

pub struct Gpus {
    shared: &'static SharedBlock,
    contexts: &'static Contexts,
    address_space: OnceLock<Result<AddressSpace, DriverError>>,
}

impl Gpus {
    pub fn new(shared: &'static SharedBlock, contexts: &'static Contexts) -> Self {
        Self {
            shared,
            contexts,
            address_space: OnceLock::new(),
        }
    }

    fn address_space(&self) -> Option<&AddressSpace> {
        let found = self
            .address_space
            .get_or_init(AddressSpace::of_this_process);
        found.as_ref().ok()
    }
}

type HostFunction = Box<dyn FnOnce() + Send>;

/// # Safety
/// `function` is from [`Box::into_raw`], and is called once.
unsafe extern "C" fn call_boxed(function: *mut c_void) {
    // SAFETY: the caller's promise.
    let function = unsafe { Box::<HostFunction>::from_raw(function.cast()) };
    let _ = catch_unwind(AssertUnwindSafe(function));
}

/// Runs `call` in the context of `stream`, unless that is being captured.
fn outside_capture<T>(stream: StreamInfo, call: impl FnOnce() -> cuda::Result<T>) -> Option<T> {
    let (_entered, _relaxed) = (Entered::new(stream.context).ok()?, Relaxed::new());
    (!cuda::is_capturing(stream.handle)).then(call)?.ok()
}

impl Driver for Gpus {
    fn is_idle(&self, stream: StreamInfo) -> bool {
        outside_capture(stream, || cuStreamQuery(stream.handle)).is_some()
            && self.shared.log_is_read()
    }

    fn record(&self, stream: StreamInfo, event: Option<Event>) -> Option<Event> {
        outside_capture(stream, || {
            let event = event.map_or_else(cuda::new_event, Ok)?;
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

    fn own_stream(&self, device: i32) -> Option<StreamInfo> {
        let stream = self.contexts.on(device)?.background().ok()?;
        Some(self.contexts.stream(stream).ok()?.1)
    }

    fn write_in(&self, stream: StreamInfo, runs: &[(u64, Vec<u8>)]) -> bool {
        // SAFETY: each run has this length. CUDA takes so few pageable bytes at once, and does not wait.
        let write = |(address, bytes): &(u64, Vec<u8>)| unsafe {
            cuMemcpyHtoDAsync_v2(*address, bytes.as_ptr(), bytes.len(), stream.handle)
        };
        outside_capture(stream, || runs.iter().try_for_each(write)).is_some()
    }

    fn copy_in(&self, stream: StreamInfo, to: u64, from: Range<u64>) -> bool {
        let bytes = from.end - from.start;
        // SAFETY: both places are gpusafe's own, and stay mapped until the stream has passed this.
        let copy = || unsafe { cuMemcpyDtoDAsync_v2(to, from.start, bytes, stream.handle) };
        outside_capture(stream, copy).is_some()
    }

    fn call_in(&self, stream: StreamInfo, function: HostFunction) -> bool {
        // CUDA may never call it, as after a fault. It is leaked then.
        let function = || Box::into_raw(Box::new(function)).cast();
        // SAFETY: CUDA calls it at most once.
        let call = || unsafe { cuLaunchHostFunc(stream.handle, call_boxed, function()) };
        self.address_space().is_some() && outside_capture(stream, call).is_some()
    }

    fn unmap(&self, gpu: Gpu, pages: Range<u64>) {
        if let Some(Err(error)) = self.address_space().map(|own| own.unmap(gpu, pages)) {
            tracing::debug!("cannot unmap a freed object: {error}");
        }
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
