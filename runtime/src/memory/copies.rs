//! Copies and memsets, checked against exact bounds before they run.

use gpusafe_memory::objects::Registry;
use gpusafe_report::Verdict;
use smallvec::SmallVec;

use super::crossings::{self, Timing};
use super::transfers::Transfer;
use super::{MEMORY, Memory};
use crate::cuda::{
    self, BatchCopy3d, BatchWord, Copy2d, Copy3d, CopyAttributes, SOURCE_READ_DURING_CALL, Status,
    Stream,
};
use crate::findings::{self, Finder, Span, host};
use crate::interpose::{Call, hooks, read, slice};

/// Reports the first bad span that is not suppressed. False if there is one. `name` is the call.
pub fn check(
    memory: &Memory,
    name: &str,
    find: Finder,
    spans: impl IntoIterator<Item = Span>,
) -> bool {
    spans.into_iter().all(|span| {
        let violation = span.violation(&memory.objects.read(), find);
        violation.is_none_or(|object| {
            let verdict = host::bad_span(memory.findings, name, span, object.as_ref());
            verdict == Verdict::Suppressed && !crate::stop::has_begun()
        })
    })
}

/// Runs the call unless it is out of bounds. A copy may have waited for kernels, so their findings
/// come before it returns. What goes into a graph is checked when the graph is launched.
fn submit<F: Copy>(
    memory: &Memory,
    call: &Call<'_, F>,
    stream: Stream,
    timing: Timing,
    transfers: impl IntoIterator<Item = Transfer>,
) -> Status {
    let stream = call.stream(stream);
    let transfers: SmallVec<[Transfer; 1]> = transfers.into_iter().collect();
    if timing != Timing::Blocking && cuda::is_captured(stream) {
        return crossings::capture(memory, call, stream, &transfers);
    }
    let spans: SmallVec<[Span; 2]> = transfers.iter().flat_map(Transfer::spans).collect();
    if !check(
        memory,
        call.name(),
        Registry::innermost,
        spans.iter().copied(),
    ) {
        return Status::INVALID_VALUE;
    }
    super::fills::before_copy(memory, stream, &spans);
    let run = || crossings::run(memory, call, stream, timing, &transfers);
    let status = if timing == Timing::Conditional {
        memory.modules.with_waiting_stream(stream, run)
    } else {
        let mut queuing = memory.captures.queue(stream);
        if let Some(queuing) = &mut queuing {
            memory.before_use(queuing, spans.iter().map(|span| span.address));
        }
        run()
    };
    if status.is_ok() {
        findings::after_wait(memory.findings);
        if timing != Timing::Blocking {
            memory.pinned.copied(memory, call.name(), stream, &spans);
        }
    }
    status
}

fn queued<F: Copy>(
    memory: &Memory,
    call: &Call<'_, F>,
    stream: Stream,
    transfers: impl IntoIterator<Item = Transfer>,
) -> Status {
    submit(memory, call, stream, Timing::Queued, transfers)
}

/// That of a batch whose sources are read in these `orders`.
fn timing(mut orders: impl Iterator<Item = u32>) -> Timing {
    if orders.any(|order| order == SOURCE_READ_DURING_CALL) {
        Timing::Awaited
    } else {
        Timing::Queued
    }
}

fn batch<F: Copy>(
    memory: &Memory,
    call: &Call<'_, F>,
    stream: Stream,
    attributes: &[CopyAttributes],
    transfers: impl IntoIterator<Item = Transfer>,
) -> Status {
    let timing = timing(attributes.iter().map(|attributes| attributes.order));
    submit(memory, call, stream, timing, transfers)
}

fn batch_3d<F: Copy>(
    memory: &Memory,
    call: &Call<'_, F>,
    stream: Stream,
    copies: &[BatchCopy3d],
) -> Status {
    let timing = timing(copies.iter().map(|copy| copy.order));
    let transfers = copies.iter().copied().map(Transfer::in_batch);
    submit(memory, call, stream, timing, transfers)
}

/// # Safety
/// The three arrays have `count` elements, for as long as the result is used.
unsafe fn linear_batch(
    to: *const u64,
    from: *const u64,
    lengths: *const u64,
    count: usize,
) -> impl Iterator<Item = Transfer> {
    // SAFETY: the caller's promise.
    let (to, from, lengths) =
        unsafe { (slice(to, count), slice(from, count), slice(lengths, count)) };
    let copies = to.iter().zip(from).zip(lengths);
    copies.map(|((&to, &from), &length)| Transfer::linear(to, from, length))
}

/// Declares the hooks of each operation: blocking, and with a stream as one more argument.
macro_rules! operations {
    ($($($now:ident)|+, $($later:ident)|+ ($($arg:ident: $ty:ty),*) => $transfers:expr;)* @and $($rest:tt)*) => {
        hooks! {
            for MEMORY;
            $(
                fn $($now)|+($($arg: $ty),*) = |memory, call| submit(memory, call, Stream::default(), Timing::Blocking, $transfers);
                fn $($later)|+($($arg: $ty,)* stream: Stream) = |memory, call| queued(memory, call, stream, $transfers);
            )*
            $($rest)*
        }
    };
}

operations! {
    cuMemcpy | cuMemcpy_ptds | cuMemcpyHtoD_v2 | cuMemcpyHtoD_v2_ptds | cuMemcpyDtoH_v2 | cuMemcpyDtoH_v2_ptds
        | cuMemcpyDtoD_v2 | cuMemcpyDtoD_v2_ptds,
    cuMemcpyAsync | cuMemcpyAsync_ptsz | cuMemcpyHtoDAsync_v2 | cuMemcpyHtoDAsync_v2_ptsz | cuMemcpyDtoHAsync_v2
        | cuMemcpyDtoHAsync_v2_ptsz | cuMemcpyDtoDAsync_v2 | cuMemcpyDtoDAsync_v2_ptsz
        (to: u64, from: u64, length: u64) => [Transfer::linear(to, from, length)];
    cuMemcpyPeer | cuMemcpyPeer_ptds, cuMemcpyPeerAsync | cuMemcpyPeerAsync_ptsz
        (to: u64, to_context: usize, from: u64, from_context: usize, length: u64) => [Transfer::linear_peer((to, to_context), (from, from_context), length)];
    cuMemcpyHtoA_v2 | cuMemcpyHtoA_v2_ptds | cuMemcpyDtoA_v2 | cuMemcpyDtoA_v2_ptds,
    cuMemcpyHtoAAsync_v2 | cuMemcpyHtoAAsync_v2_ptsz
        (array: usize, offset: u64, from: u64, length: u64) => [Transfer::read(from, length)];
    cuMemcpyAtoH_v2 | cuMemcpyAtoH_v2_ptds | cuMemcpyAtoD_v2 | cuMemcpyAtoD_v2_ptds,
    cuMemcpyAtoHAsync_v2 | cuMemcpyAtoHAsync_v2_ptsz
        (to: u64, array: usize, offset: u64, length: u64) => [Transfer::write(to, length)];
    cuMemcpy2D_v2 | cuMemcpy2D_v2_ptds | cuMemcpy2DUnaligned_v2 | cuMemcpy2DUnaligned_v2_ptds,
    cuMemcpy2DAsync_v2 | cuMemcpy2DAsync_v2_ptsz
        // SAFETY: a pointer argument.
        (copy: *const Copy2d) => unsafe { read(copy) }.map(Transfer::rows);
    cuMemcpy3D_v2 | cuMemcpy3D_v2_ptds | cuMemcpy3DPeer | cuMemcpy3DPeer_ptds,
    cuMemcpy3DAsync_v2 | cuMemcpy3DAsync_v2_ptsz | cuMemcpy3DPeerAsync | cuMemcpy3DPeerAsync_ptsz
        // SAFETY: a pointer argument.
        (copy: *const Copy3d) => unsafe { read(copy) }.map(Transfer::Copy);
    cuMemsetD8_v2 | cuMemsetD8_v2_ptds, cuMemsetD8Async | cuMemsetD8Async_ptsz
        (to: u64, value: u8, count: u64) => [Transfer::write(to, count)];
    cuMemsetD16_v2 | cuMemsetD16_v2_ptds, cuMemsetD16Async | cuMemsetD16Async_ptsz
        (to: u64, value: u16, count: u64) => [Transfer::write(to, count.saturating_mul(2))];
    cuMemsetD32_v2 | cuMemsetD32_v2_ptds, cuMemsetD32Async | cuMemsetD32Async_ptsz
        (to: u64, value: u32, count: u64) => [Transfer::write(to, count.saturating_mul(4))];
    cuMemsetD2D8_v2 | cuMemsetD2D8_v2_ptds, cuMemsetD2D8Async | cuMemsetD2D8Async_ptsz
        (to: u64, pitch: u64, value: u8, width: u64, height: u64) => [Transfer::write_rows(to, pitch, width, height)];
    cuMemsetD2D16_v2 | cuMemsetD2D16_v2_ptds, cuMemsetD2D16Async | cuMemsetD2D16Async_ptsz
        (to: u64, pitch: u64, value: u16, width: u64, height: u64) => [Transfer::write_rows(to, pitch, width.saturating_mul(2), height)];
    cuMemsetD2D32_v2 | cuMemsetD2D32_v2_ptds, cuMemsetD2D32Async | cuMemsetD2D32Async_ptsz
        (to: u64, pitch: u64, value: u32, width: u64, height: u64) => [Transfer::write_rows(to, pitch, width.saturating_mul(4), height)];
    @and
    fn cuMemcpyBatchAsync | cuMemcpyBatchAsync_ptsz(
        to: *const u64, from: *const u64, lengths: *const u64, count: usize,
        attributes: *const CopyAttributes, indexes: *mut usize, attribute_count: usize, failed: *mut usize, stream: Stream
    // SAFETY: pointer arguments.
    ) = |memory, call| unsafe { batch(memory, call, stream, slice(attributes, attribute_count), linear_batch(to, from, lengths, count)) };
    fn cuMemcpyBatchAsync_v2 | cuMemcpyBatchAsync_v2_ptsz(
        to: *const u64, from: *const u64, lengths: *const u64, count: usize,
        attributes: *const CopyAttributes, indexes: *mut usize, attribute_count: usize, stream: Stream
    // SAFETY: pointer arguments.
    ) = |memory, call| unsafe { batch(memory, call, stream, slice(attributes, attribute_count), linear_batch(to, from, lengths, count)) };
    fn cuMemcpy3DBatchAsync | cuMemcpy3DBatchAsync_ptsz(count: usize, copies: *const BatchCopy3d, failed: *mut usize, flags: u64, stream: Stream) =
        // SAFETY: a pointer argument.
        |memory, call| batch_3d(memory, call, stream, unsafe { slice(copies, count) });
    fn cuMemcpy3DBatchAsync_v2 | cuMemcpy3DBatchAsync_v2_ptsz(count: usize, copies: *const BatchCopy3d, flags: u64, stream: Stream) =
        // SAFETY: a pointer argument.
        |memory, call| batch_3d(memory, call, stream, unsafe { slice(copies, count) });
    fn cuMemcpyWithAttributesAsync | cuMemcpyWithAttributesAsync_ptsz(to: u64, from: u64, length: u64, attributes: *const CopyAttributes, stream: Stream) =
        // SAFETY: a pointer argument.
        |memory, call| batch(memory, call, stream, unsafe { read(attributes) }.as_slice(), [Transfer::linear(to, from, length)]);
    fn cuMemcpy3DWithAttributesAsync | cuMemcpy3DWithAttributesAsync_ptsz(copy: *const BatchCopy3d, flags: u64, stream: Stream) =
        // SAFETY: a pointer argument.
        |memory, call| batch_3d(memory, call, stream, unsafe { read(copy) }.as_slice());
    fn cuMemBatchDecompressAsync | cuMemBatchDecompressAsync_ptsz(parts: *mut u8, count: usize, flags: u32, failed: *mut usize, stream: Stream) =
        // Its operands are not checked, but no free may overtake it.
        |memory, call| queued(memory, call, stream, []);
    fn cuStreamWriteValue32 | cuStreamWriteValue32_ptsz | cuStreamWriteValue32_v2 | cuStreamWriteValue32_v2_ptsz(stream: Stream, to: u64, value: u32, flags: u32) =
        |memory, call| queued(memory, call, stream, [Transfer::write(to, 4)]);
    fn cuStreamWriteValue64 | cuStreamWriteValue64_ptsz | cuStreamWriteValue64_v2 | cuStreamWriteValue64_v2_ptsz(stream: Stream, to: u64, value: u64, flags: u32) =
        |memory, call| queued(memory, call, stream, [Transfer::write(to, 8)]);
    fn cuStreamWaitValue32 | cuStreamWaitValue32_ptsz | cuStreamWaitValue32_v2 | cuStreamWaitValue32_v2_ptsz(stream: Stream, at: u64, value: u32, flags: u32) =
        |memory, call| submit(memory, call, stream, Timing::Conditional, [Transfer::read(at, 4)]);
    fn cuStreamWaitValue64 | cuStreamWaitValue64_ptsz | cuStreamWaitValue64_v2 | cuStreamWaitValue64_v2_ptsz(stream: Stream, at: u64, value: u64, flags: u32) =
        |memory, call| submit(memory, call, stream, Timing::Conditional, [Transfer::read(at, 8)]);
    fn cuStreamBatchMemOp | cuStreamBatchMemOp_ptsz | cuStreamBatchMemOp_v2 | cuStreamBatchMemOp_v2_ptsz(stream: Stream, count: u32, words: *const BatchWord, flags: u32) =
        // SAFETY: a pointer argument.
        |memory, call| submit(memory, call, stream, Timing::Conditional, unsafe { slice(words, count as usize) }.iter().filter_map(Transfer::word));
}
