//! Calls that wait for the GPU, or order its streams. Findings are reported before the program can use
//! the results.

use std::ffi::c_void;

use gpusafe_memory::driver::Event;

use super::{LAUNCHES, Launches};
use crate::cuda::driver::cuStreamSynchronize;
use crate::cuda::{self, ContextHandle, IpcHandle, Status, Stream};
use crate::findings;
use crate::interpose::{Call, Out, hooks};

/// Runs `wait` inside `track`, which tells the timeline, and then lets go of what has become free.
fn waiting(
    launches: &Launches,
    wait: impl Fn() -> Status,
    track: impl FnOnce(&mut dyn FnMut() -> bool),
) -> Status {
    let mut status = Status::SUCCESS;
    track(&mut || {
        status = wait();
        // First, since a finding is told by the launches that may still run.
        status
            .is_ok()
            .then(|| findings::after_wait(launches.findings))
            .is_some()
    });
    if status.is_ok() {
        findings::collect(launches.findings);
        launches.pools.catch_up();
        launches.memory.with_heap(|heap| heap.after_wait());
    }
    status
}

fn for_context(
    launches: &Launches,
    context: Option<ContextHandle>,
    wait: impl Fn() -> Status,
) -> Status {
    waiting(launches, wait, |wait| {
        launches
            .timeline
            .wait_for_context(context.unwrap_or_default(), wait)
    })
}

fn for_stream(launches: &Launches, stream: Stream, wait: impl Fn() -> Status) -> Status {
    let id = cuda::stream_id(stream).unwrap_or_default();
    waiting(launches, wait, |wait| {
        launches.timeline.wait_for_stream(id, wait)
    })
}

/// Waits for the launch just made, if the user asked for that.
#[inline]
pub fn after_launch(launches: &Launches, stream: Stream) -> Status {
    if !launches.process.options.blocking_launches {
        return Status::SUCCESS;
    }
    let _relaxed = cuda::Relaxed::new();
    for_stream(launches, stream, || cuStreamSynchronize(stream).into())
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

fn record<F: Copy>(
    launches: &Launches,
    call: &Call<'_, F>,
    event: Event,
    stream: Stream,
) -> Status {
    let id = cuda::stream_id(call.stream(stream)).ok();
    tracking(
        || call.forward(),
        |record| launches.timeline.record(event, id, record),
    )
}

/// Passes on a call that gives `stream` work which touches memory, or waits, out of gpusafe's sight.
fn queued<F: Copy>(launches: &Launches, call: &Call<'_, F>, stream: Stream) -> Status {
    (launches.modules).with_waiting_stream(call.stream(stream), || call.forward())
}

hooks! {
    for LAUNCHES;
    fn cuCtxSynchronize() = |launches, call| for_context(launches, cuda::current_context(), || call.forward());
    fn cuCtxSynchronize_v2(context: ContextHandle) = |launches, call| {
        let context = Some(context).filter(|context| context.0 != 0).or_else(cuda::current_context);
        for_context(launches, context, || call.forward())
    };
    fn cuStreamSynchronize | cuStreamSynchronize_ptsz | cuStreamQuery | cuStreamQuery_ptsz(stream: Stream) =
        |launches, call| for_stream(launches, call.stream(stream), || call.forward());
    fn cuEventSynchronize | cuEventQuery(event: Event) =
        |launches, call| waiting(launches, || call.forward(), |wait| launches.timeline.wait_for_event(event, wait));
    fn cuEventCreate(event: Out<Event>, flags: u32) = |_launches, call| {
        // After a stop it seems to succeed. CUDA refuses a null event without harm.
        event.set(Event::default());
        call.forward()
    };
    fn cuEventRecord | cuEventRecord_ptsz(event: Event, stream: Stream) = |launches, call| record(launches, call, event, stream);
    fn cuEventRecordWithFlags | cuEventRecordWithFlags_ptsz(event: Event, stream: Stream, flags: u32) =
        |launches, call| record(launches, call, event, stream);
    fn cuCtxRecordEvent | cuGreenCtxRecordEvent(context: *mut c_void, event: Event) =
        |launches, call| tracking(|| call.forward(), |record| launches.timeline.record(event, None, record));
    fn cuIpcGetEventHandle(handle: *mut IpcHandle, event: Event) =
        |launches, call| call.then(|| launches.timeline.share_event(event, true));
    fn cuIpcOpenEventHandle(event: Out<Event>, handle: IpcHandle) =
        |launches, call| call.then(|| launches.timeline.share_event(event.get().unwrap_or_default(), true));
    fn cuEventDestroy | cuEventDestroy_v2(event: Event) = |launches, call| {
        launches.timeline.share_event(event, false);
        call.forward()
    };
    fn cuStreamWaitEvent | cuStreamWaitEvent_ptsz(stream: Stream, event: Event, flags: u32) = |launches, call| {
        // The stream may be joining a capture.
        if launches.captures.any() {
            let status = launches.timeline.may_capture(call.stream(stream), || call.forward());
            launches.timeline.may_be_ordered();
            return status;
        }
        let id = cuda::stream_id(call.stream(stream)).unwrap_or_default();
        tracking(|| call.forward(), |order| launches.timeline.order_after(id, event, order))
    };
    fn cuCtxWaitEvent | cuGreenCtxWaitEvent(context: *mut c_void, event: Event) =
        |launches, call| call.then(|| launches.timeline.may_be_ordered());
    fn cuLaunchHostFunc | cuLaunchHostFunc_ptsz(stream: Stream, function: usize, argument: *mut c_void) =
        |launches, call| queued(launches, call, stream);
    fn cuLaunchHostFunc_v2 | cuLaunchHostFunc_v2_ptsz(stream: Stream, function: usize, argument: *mut c_void, mode: u32) =
        |launches, call| queued(launches, call, stream);
    fn cuWaitExternalSemaphoresAsync | cuWaitExternalSemaphoresAsync_ptsz(semaphores: *const c_void, values: *const c_void, count: u32, stream: Stream) =
        |launches, call| queued(launches, call, stream);
    fn cuStreamAddCallback | cuStreamAddCallback_ptsz(stream: Stream, function: usize, argument: *mut c_void, flags: u32) =
        |launches, call| queued(launches, call, stream);
}
