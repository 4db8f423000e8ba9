//! Calls that wait for the GPU, or order its streams. Findings are reported before the program can use
//! the results.

use std::ffi::c_void;

use gpusafe_memory::driver::Event;

use crate::cuda::driver::cuStreamSynchronize;
use crate::cuda::{self, ContextHandle, Status, Stream};
use crate::findings;
use crate::interpose::{Call, hooks};
use crate::process::Runtime;

/// Runs `wait` inside `track`, which tells the timeline, and then lets go of what has become free.
fn waiting(
    runtime: &Runtime,
    wait: impl Fn() -> Status,
    track: impl FnOnce(&mut dyn FnMut() -> bool),
) -> Status {
    let mut status = Status::SUCCESS;
    track(&mut || {
        status = wait();
        // First, since a finding is told by the launches that may still run.
        status
            .is_ok()
            .then(|| findings::after_wait(runtime))
            .is_some()
    });
    if status.is_ok() {
        runtime.memory.shadow.catch_up(runtime);
        runtime.with_heap(|heap| heap.after_wait());
    }
    status
}

fn for_context(
    runtime: &Runtime,
    context: Option<ContextHandle>,
    wait: impl Fn() -> Status,
) -> Status {
    waiting(runtime, wait, |wait| {
        runtime
            .timeline
            .wait_for_context(context.unwrap_or_default(), wait)
    })
}

fn for_stream(runtime: &Runtime, stream: Stream, wait: impl Fn() -> Status) -> Status {
    let id = cuda::stream_id(stream).unwrap_or_default();
    waiting(runtime, wait, |wait| {
        runtime.timeline.wait_for_stream(id, wait)
    })
}

/// Waits for the launch just made, if the user asked for that.
#[inline]
pub fn after_launch(runtime: &Runtime, stream: Stream) -> Status {
    if !runtime.options.blocking_launches {
        return Status::SUCCESS;
    }
    let _relaxed = cuda::Relaxed::new();
    for_stream(runtime, stream, || cuStreamSynchronize(stream).into())
}

/// Runs `call` inside `track`, and gives its status.
fn tracking(call: impl Fn() -> Status, track: impl FnOnce(&mut dyn FnMut() -> bool)) -> Status {
    let mut status = Status::SUCCESS;
    track(&mut || {
        status = call();
        status.is_ok()
    });
    status
}

fn record<F: Copy>(runtime: &Runtime, call: &Call<'_, F>, event: Event, stream: Stream) -> Status {
    let stream = Some(call.stream(stream)).filter(|&stream| !runtime.captures.holds(stream));
    let id = stream.and_then(|stream| cuda::stream_id(stream).ok());
    tracking(
        || call.forward(),
        |record| runtime.timeline.record(event, id, record),
    )
}

/// Passes on a call that gives `stream` work which touches memory out of gpusafe's sight.
pub fn queued<F: Copy>(runtime: &Runtime, call: &Call<'_, F>, stream: Stream) -> Status {
    let stream = Some(call.stream(stream)).filter(|&stream| !runtime.captures.holds(stream));
    let known = stream.and_then(|stream| runtime.contexts.stream(stream).ok());
    let _queuing = known.map(|(_, stream)| runtime.timeline.queue(stream));
    call.forward()
}

hooks! {
    fn cuCtxSynchronize() = |runtime, call| for_context(runtime, cuda::current_context(), || call.forward());
    fn cuCtxSynchronize_v2(context: ContextHandle) = |runtime, call| {
        let context = Some(context).filter(|context| context.0 != 0).or_else(cuda::current_context);
        for_context(runtime, context, || call.forward())
    };
    fn cuStreamSynchronize | cuStreamSynchronize_ptsz | cuStreamQuery | cuStreamQuery_ptsz(stream: Stream) =
        |runtime, call| for_stream(runtime, call.stream(stream), || call.forward());
    fn cuEventSynchronize | cuEventQuery(event: Event) =
        |runtime, call| waiting(runtime, || call.forward(), |wait| runtime.timeline.wait_for_event(event, wait));
    fn cuEventRecord | cuEventRecord_ptsz(event: Event, stream: Stream) = |runtime, call| record(runtime, call, event, stream);
    fn cuEventRecordWithFlags | cuEventRecordWithFlags_ptsz(event: Event, stream: Stream, flags: u32) =
        |runtime, call| record(runtime, call, event, stream);
    fn cuEventDestroy | cuEventDestroy_v2(event: Event) =
        |runtime, call| tracking(|| call.forward(), |destroy| runtime.timeline.record(event, None, destroy));
    fn cuStreamWaitEvent | cuStreamWaitEvent_ptsz(stream: Stream, event: Event, flags: u32) = |runtime, call| {
        // The stream may be joining a capture.
        if runtime.captures.any() {
            return runtime.timeline.undisturbed(|| call.forward());
        }
        let id = cuda::stream_id(call.stream(stream)).unwrap_or_default();
        tracking(|| call.forward(), |order| runtime.timeline.order_after(id, event, order))
    };
    fn cuLaunchHostFunc | cuLaunchHostFunc_ptsz(stream: Stream, function: usize, argument: *mut c_void) =
        |runtime, call| queued(runtime, call, stream);
    fn cuStreamAddCallback | cuStreamAddCallback_ptsz(stream: Stream, function: usize, argument: *mut c_void, flags: u32) =
        |runtime, call| queued(runtime, call, stream);
}
