//! Copies and memsets, checked against exact bounds before they run.

use std::ffi::c_void;

use gpusafe_report::Operation::{self, Read, Write};
use smallvec::SmallVec;

use super::{MEMORY, Memory};
use crate::cuda::{
    BatchCopy3d, BatchSide, BatchWord, Copy2d, Copy3d, Side2d, Side3d, Status, Stream, memory_type,
};
use crate::findings::{self, Finder, Span, host};
use crate::interpose::{Call, hooks, read, slice};
use gpusafe_memory::objects::Registry;

fn side_span(operation: Operation, side: &Side3d, [width, height, depth]: [u64; 3]) -> Span {
    let start = match side.memory {
        memory_type::HOST => side.host,
        memory_type::DEVICE | memory_type::UNIFIED => side.device,
        _ => return Span::new(operation, 0, 0),
    };
    let row = side.z.wrapping_mul(side.height).wrapping_add(side.y);
    let first = start
        .wrapping_add(row.wrapping_mul(side.pitch))
        .wrapping_add(side.x);
    let rows = Span::rows(operation, 0, side.height, height, depth).length;
    Span::rows(operation, first, side.pitch, width, rows)
}

pub fn spans_3d(copy: &Copy3d) -> [Span; 2] {
    let extent = [copy.width, copy.height, copy.depth];
    [
        side_span(Read, &copy.source, extent),
        side_span(Write, &copy.destination, extent),
    ]
}

fn spans_2d(copy: &Copy2d) -> [Span; 2] {
    let side = |Side2d {
                    x,
                    y,
                    memory,
                    host,
                    device,
                    pitch,
                    ..
                }| Side3d {
        x,
        y,
        memory,
        host,
        device,
        pitch,
        ..Side3d::default()
    };
    spans_3d(&Copy3d {
        source: side(copy.source),
        destination: side(copy.destination),
        width: copy.width,
        height: copy.height,
        depth: 1,
    })
}

/// An element counts as one byte. In a copy to or from an array it may be more, which is missed.
fn spans_in_batch(copy: &BatchCopy3d) -> [Span; 2] {
    let [width, height, _] = copy.extent;
    [(Read, copy.source), (Write, copy.destination)].map(|(operation, side)| {
        let pointer = Side3d {
            memory: memory_type::UNIFIED,
            device: side.address,
            pitch: side.row_length.max(width),
            height: side.layer_height.max(height),
            ..Side3d::default()
        };
        let is_pointer = side.kind == BatchSide::POINTER;
        side_span(
            operation,
            &pointer,
            if is_pointer { copy.extent } else { [0; 3] },
        )
    })
}

fn word_in_batch(word: &BatchWord) -> Option<Span> {
    let (operation, length) = match word.kind {
        BatchWord::WAIT_32 => (Read, 4),
        BatchWord::WAIT_64 => (Read, 8),
        BatchWord::WRITE_32 => (Write, 4),
        BatchWord::WRITE_64 => (Write, 8),
        _ => return None,
    };
    Some(Span::new(operation, word.address, length))
}

fn linear(to: u64, from: u64, length: u64) -> [Span; 2] {
    [Span::new(Read, from, length), Span::new(Write, to, length)]
}

/// # Safety
/// The three arrays have `count` elements.
unsafe fn batch(to: *const u64, from: *const u64, lengths: *const u64, count: usize) -> Vec<Span> {
    // SAFETY: the caller's promise.
    let (to, from, lengths) =
        unsafe { (slice(to, count), slice(from, count), slice(lengths, count)) };
    to.iter()
        .zip(from)
        .zip(lengths)
        .flat_map(|((&to, &from), &length)| linear(to, from, length))
        .collect()
}

/// Reports the first bad span, if there is one. `name` is the call.
pub fn check(
    memory: &Memory,
    name: &str,
    find: Finder,
    spans: impl IntoIterator<Item = Span>,
) -> bool {
    let objects = memory.objects.read();
    let Some((span, object)) = spans
        .into_iter()
        .find_map(|span| Some((span, span.violation(&objects, find)?)))
    else {
        return true;
    };
    drop(objects);
    host::bad_span(memory.findings, name, span, object.as_ref());
    false
}

/// Runs the call unless it is out of bounds. A copy may have waited for kernels, so their
/// findings come before it returns.
fn checked<F: Copy>(
    memory: &Memory,
    call: &Call<'_, F>,
    stream: Stream,
    spans: impl IntoIterator<Item = Span>,
) -> Status {
    let spans: SmallVec<[Span; 2]> = spans.into_iter().collect();
    if !check(
        memory,
        call.name(),
        Registry::innermost,
        spans.iter().copied(),
    ) {
        return Status::INVALID_VALUE;
    }
    super::fills::before_copy(memory, call.stream(stream), &spans);
    let queuing = memory.captures.queue(call.stream(stream));
    let status = call.forward();
    drop(queuing);
    if status.is_ok() {
        findings::after_wait(memory.findings);
    }
    status
}

/// As [`checked`]. What goes into a graph is checked when the graph is launched.
fn queued<F: Copy>(
    memory: &Memory,
    call: &Call<'_, F>,
    stream: Stream,
    spans: impl IntoIterator<Item = Span>,
) -> Status {
    if memory.captures.holds(call.stream(stream)) {
        return call.forward();
    }
    let spans: SmallVec<[Span; 2]> = spans.into_iter().collect();
    let status = checked(memory, call, stream, spans.iter().copied());
    if status.is_ok() {
        memory
            .pinned
            .copied(memory, call.name(), call.stream(stream), &spans);
    }
    status
}

/// Declares the hooks of each operation: blocking, and with a stream as one more argument.
macro_rules! operations {
    ($($($now:ident)|+, $($later:ident)|+ ($($arg:ident: $ty:ty),*) => $spans:expr;)* @and $($rest:tt)*) => {
        hooks! {
            for MEMORY;
            $(
                fn $($now)|+($($arg: $ty),*) = |memory, call| checked(memory, call, Stream::default(), $spans);
                fn $($later)|+($($arg: $ty,)* stream: Stream) = |memory, call| queued(memory, call, stream, $spans);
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
        (to: u64, from: u64, length: u64) => linear(to, from, length);
    cuMemcpyPeer | cuMemcpyPeer_ptds, cuMemcpyPeerAsync | cuMemcpyPeerAsync_ptsz
        (to: u64, to_context: usize, from: u64, from_context: usize, length: u64) => linear(to, from, length);
    cuMemcpyHtoA_v2 | cuMemcpyHtoA_v2_ptds | cuMemcpyDtoA_v2 | cuMemcpyDtoA_v2_ptds,
    cuMemcpyHtoAAsync_v2 | cuMemcpyHtoAAsync_v2_ptsz
        (array: usize, offset: u64, from: u64, length: u64) => [Span::new(Read, from, length)];
    cuMemcpyAtoH_v2 | cuMemcpyAtoH_v2_ptds | cuMemcpyAtoD_v2 | cuMemcpyAtoD_v2_ptds,
    cuMemcpyAtoHAsync_v2 | cuMemcpyAtoHAsync_v2_ptsz
        (to: u64, array: usize, offset: u64, length: u64) => [Span::new(Write, to, length)];
    cuMemcpy2D_v2 | cuMemcpy2D_v2_ptds | cuMemcpy2DUnaligned_v2 | cuMemcpy2DUnaligned_v2_ptds,
    cuMemcpy2DAsync_v2 | cuMemcpy2DAsync_v2_ptsz
        // SAFETY: a pointer argument.
        (copy: *const Copy2d) => unsafe { read(copy) }.iter().flat_map(spans_2d);
    cuMemcpy3D_v2 | cuMemcpy3D_v2_ptds | cuMemcpy3DPeer | cuMemcpy3DPeer_ptds,
    cuMemcpy3DAsync_v2 | cuMemcpy3DAsync_v2_ptsz | cuMemcpy3DPeerAsync | cuMemcpy3DPeerAsync_ptsz
        // SAFETY: a pointer argument.
        (copy: *const Copy3d) => unsafe { read(copy) }.iter().flat_map(spans_3d);
    cuMemsetD8_v2 | cuMemsetD8_v2_ptds, cuMemsetD8Async | cuMemsetD8Async_ptsz
        (to: u64, value: u8, count: u64) => [Span::new(Write, to, count)];
    cuMemsetD16_v2 | cuMemsetD16_v2_ptds, cuMemsetD16Async | cuMemsetD16Async_ptsz
        (to: u64, value: u16, count: u64) => [Span::new(Write, to, count.saturating_mul(2))];
    cuMemsetD32_v2 | cuMemsetD32_v2_ptds, cuMemsetD32Async | cuMemsetD32Async_ptsz
        (to: u64, value: u32, count: u64) => [Span::new(Write, to, count.saturating_mul(4))];
    cuMemsetD2D8_v2 | cuMemsetD2D8_v2_ptds, cuMemsetD2D8Async | cuMemsetD2D8Async_ptsz
        (to: u64, pitch: u64, value: u8, width: u64, height: u64) => [Span::rows(Write, to, pitch, width, height)];
    cuMemsetD2D16_v2 | cuMemsetD2D16_v2_ptds, cuMemsetD2D16Async | cuMemsetD2D16Async_ptsz
        (to: u64, pitch: u64, value: u16, width: u64, height: u64) => [Span::rows(Write, to, pitch, width.saturating_mul(2), height)];
    cuMemsetD2D32_v2 | cuMemsetD2D32_v2_ptds, cuMemsetD2D32Async | cuMemsetD2D32Async_ptsz
        (to: u64, pitch: u64, value: u32, width: u64, height: u64) => [Span::rows(Write, to, pitch, width.saturating_mul(4), height)];
    @and
    fn cuMemcpyBatchAsync | cuMemcpyBatchAsync_ptsz(
        to: *const u64, from: *const u64, lengths: *const u64, count: usize,
        attributes: *mut c_void, indexes: *mut usize, attribute_count: usize, failed: *mut usize, stream: Stream
    // SAFETY: pointer arguments.
    ) = |memory, call| queued(memory, call, stream, unsafe { batch(to, from, lengths, count) });
    fn cuMemcpyBatchAsync_v2 | cuMemcpyBatchAsync_v2_ptsz(
        to: *const u64, from: *const u64, lengths: *const u64, count: usize,
        attributes: *mut c_void, indexes: *mut usize, attribute_count: usize, stream: Stream
    // SAFETY: pointer arguments.
    ) = |memory, call| queued(memory, call, stream, unsafe { batch(to, from, lengths, count) });
    fn cuMemcpy3DBatchAsync | cuMemcpy3DBatchAsync_ptsz(count: usize, copies: *const BatchCopy3d, failed: *mut usize, flags: u64, stream: Stream) =
        // SAFETY: a pointer argument.
        |memory, call| queued(memory, call, stream, unsafe { slice(copies, count) }.iter().flat_map(spans_in_batch));
    fn cuMemcpy3DBatchAsync_v2 | cuMemcpy3DBatchAsync_v2_ptsz(count: usize, copies: *const BatchCopy3d, flags: u64, stream: Stream) =
        // SAFETY: a pointer argument.
        |memory, call| queued(memory, call, stream, unsafe { slice(copies, count) }.iter().flat_map(spans_in_batch));
    fn cuMemcpyWithAttributesAsync | cuMemcpyWithAttributesAsync_ptsz(to: u64, from: u64, length: u64, attributes: *mut c_void, stream: Stream) =
        |memory, call| queued(memory, call, stream, linear(to, from, length));
    fn cuMemcpy3DWithAttributesAsync | cuMemcpy3DWithAttributesAsync_ptsz(copy: *const BatchCopy3d, flags: u64, stream: Stream) =
        // SAFETY: a pointer argument.
        |memory, call| queued(memory, call, stream, unsafe { read(copy) }.iter().flat_map(spans_in_batch));
    fn cuStreamWriteValue32 | cuStreamWriteValue32_ptsz | cuStreamWriteValue32_v2 | cuStreamWriteValue32_v2_ptsz(stream: Stream, to: u64, value: u32, flags: u32) =
        |memory, call| queued(memory, call, stream, [Span::new(Write, to, 4)]);
    fn cuStreamWriteValue64 | cuStreamWriteValue64_ptsz | cuStreamWriteValue64_v2 | cuStreamWriteValue64_v2_ptsz(stream: Stream, to: u64, value: u64, flags: u32) =
        |memory, call| queued(memory, call, stream, [Span::new(Write, to, 8)]);
    fn cuStreamWaitValue32 | cuStreamWaitValue32_ptsz | cuStreamWaitValue32_v2 | cuStreamWaitValue32_v2_ptsz(stream: Stream, at: u64, value: u32, flags: u32) =
        |memory, call| queued(memory, call, stream, [Span::new(Read, at, 4)]);
    fn cuStreamWaitValue64 | cuStreamWaitValue64_ptsz | cuStreamWaitValue64_v2 | cuStreamWaitValue64_v2_ptsz(stream: Stream, at: u64, value: u64, flags: u32) =
        |memory, call| queued(memory, call, stream, [Span::new(Read, at, 8)]);
    fn cuStreamBatchMemOp | cuStreamBatchMemOp_ptsz | cuStreamBatchMemOp_v2 | cuStreamBatchMemOp_v2_ptsz(stream: Stream, count: u32, words: *const BatchWord, flags: u32) =
        // SAFETY: a pointer argument.
        |memory, call| queued(memory, call, stream, unsafe { slice(words, count as usize) }.iter().filter_map(word_in_batch));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_row_needs_no_padding() {
        assert_eq!(Span::rows(Write, 0, 512, 100, 3).length, 1124);
        assert_eq!(Span::rows(Write, 0, 512, 100, 0).length, 0);
        assert_eq!(Span::rows(Write, 0, u64::MAX, 100, 3).length, u64::MAX);
    }

    #[test]
    fn a_batched_box_is_tightly_packed_unless_it_says_otherwise() {
        let packed = BatchSide {
            kind: BatchSide::POINTER,
            address: 1000,
            ..BatchSide::default()
        };
        let padded = BatchSide {
            row_length: 100,
            layer_height: 10,
            ..packed
        };
        let lengths = |source, destination| {
            spans_in_batch(&BatchCopy3d {
                source,
                destination,
                extent: [8, 2, 3],
                order: 1,
                flags: 0,
            })
            .map(|span| span.length)
        };
        assert_eq!(lengths(packed, padded), [48, 2108]);
        assert_eq!(lengths(BatchSide { kind: 2, ..padded }, packed), [0, 48]);
    }

    #[test]
    fn a_box_spans_from_its_first_byte_to_its_last() {
        let device = Side3d {
            x: 4,
            y: 1,
            z: 2,
            memory: memory_type::DEVICE,
            device: 10_000,
            pitch: 100,
            height: 10,
            ..Side3d::default()
        };
        let array = Side3d {
            memory: 3,
            ..device
        };
        let [from, to] = spans_3d(&Copy3d {
            source: array,
            destination: device,
            width: 8,
            height: 2,
            depth: 3,
        });
        assert_eq!(from.length, 0);
        assert_eq!(to, Span::new(Write, 12_104, 2108));
    }
}
