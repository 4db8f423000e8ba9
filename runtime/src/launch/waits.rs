//! Calls that wait for the GPU. Findings are reported before the program can use the results.

use crate::cuda::driver::cuStreamSynchronize;
use crate::cuda::{self, ContextHandle, Status, Stream};
use crate::interpose::hooks;
use crate::process::Runtime;
use crate::{findings, memory};

fn for_context(
    runtime: &Runtime,
    context: Option<ContextHandle>,
    wait: impl FnOnce() -> Status,
) -> Status {
    let launched = runtime.history.lock().position();
    let status = wait();
    if let Some(context) = context.filter(|_| status.is_ok()) {
        findings::after_wait(runtime);
        runtime.history.lock().context_done(context, launched);
        memory::reap(runtime);
        runtime.tensors.catch_up(runtime);
    }
    status
}

fn for_stream(runtime: &Runtime, stream: Stream, wait: impl FnOnce() -> Status) -> Status {
    let launched = runtime.history.lock().position();
    let status = wait();
    if status.is_ok() {
        findings::after_wait(runtime);
        if let Ok(context) = runtime.context_of(stream) {
            runtime
                .history
                .lock()
                .stream_done(context.handle, stream, launched);
        }
        memory::reap(runtime);
        runtime.tensors.catch_up(runtime);
    }
    status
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

hooks! {
    fn cuCtxSynchronize() = |runtime, call| for_context(runtime, cuda::current_context(), || call.forward());
    fn cuCtxSynchronize_v2(context: ContextHandle) = |runtime, call| {
        let context = Some(context).filter(|context| context.0 != 0).or_else(cuda::current_context);
        for_context(runtime, context, || call.forward())
    };
    fn cuStreamSynchronize | cuStreamSynchronize_ptsz | cuStreamQuery | cuStreamQuery_ptsz(stream: Stream) =
        |runtime, call| for_stream(runtime, call.stream(stream), || call.forward());
    fn cuEventSynchronize | cuEventQuery(event: usize) = |runtime, call| call.then(|| findings::collect(runtime));
}
