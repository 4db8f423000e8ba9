//! Fills new memory with the pattern that checks know unwritten memory by, for `--uninitialised`.

use std::ops::Range;
use std::time::Duration;

use gpusafe_memory::objects::Source;
use gpusafe_memory::timeline::{Point, Waits};
use gpusafe_mmu::{Handle, Piece};
use gpusafe_report::Operation;
use gpusafe_uapi::device::unwritten::PATTERN;
use rangemap::RangeMap;

use super::{MEMORY, Memory};
use crate::contexts::Context;
use crate::cuda::driver::{cuMemsetD32Async, cuPointerGetAttribute};
use crate::cuda::vmm::Mapping;
use crate::cuda::{
    self, AllocationProp, HANDLE_POSIX_FD, Location, Protection, Result, Stream, device_attribute,
    get,
};
use crate::findings::Span;
use crate::interpose::{Out, hooks};

/// Filling commits memory, and a program may leave most of a huge managed allocation untouched.
const MAX_MANAGED_BYTES: u64 = 4 << 30;
/// How many the host writes at once.
const HOST_WORDS: usize = 1 << 14;
/// For so long work of an unknown kind may stand still before a memset is given up.
const PATIENCE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Fills {
    /// Those of frameworks' blocks that may not have run. Unlike an allocator, the program does not
    /// know that another stream must wait for them.
    queued: RangeMap<u64, Point>,
    /// The blocks of a pool that names no stream, which wait for the next work.
    due: Vec<Range<u64>>,
}

/// The first of the whole words in `range`, and how many there are.
fn words(range: &Range<u64>) -> (u64, u64) {
    let start = range.start.next_multiple_of(4);
    (start, range.end.saturating_sub(start) / 4)
}

fn fill(range: &Range<u64>, stream: Stream) -> Result<()> {
    let (start, count) = words(range);
    if count == 0 {
        return Ok(());
    }
    // SAFETY: the callers have just been given the range, and the program has not used it yet.
    unsafe { cuMemsetD32Async(start, PATTERN, count, stream) }
}

/// Fills memory that the program may use as soon as its call returns. On a busy GPU a memset may stand behind the
/// program's work, in a hardware queue that they share, and that work may be waiting for this thread.
fn fill_now(
    memory: &Memory,
    by_host: impl FnOnce(&[u8]) -> bool,
    by_memset: impl FnOnce() -> Result<()>,
) {
    let timeline = &memory.timeline;
    let ends = || timeline.await_unless_stalled([PATIENCE; 3], || timeline.waits() == Waits::Never);
    match timeline.unfinished() {
        Some(_) if by_host(&PATTERN.to_le_bytes().repeat(HOST_WORDS)) => {}
        Some(waits) if waits >= Waits::Perhaps || !ends() => memory.process.shortfall(
            "some memory is not checked for uninitialised reads, since it is made behind work that may wait for the \
             program; allocating it earlier avoids that"
                .into(),
        ),
        _ => complain(memory, by_memset()),
    }
}

/// Repeats `pattern` over `range`. False if the host cannot reach that memory.
fn write_all(memory: &Memory, range: &Range<u64>, pattern: &[u8]) -> bool {
    let (start, count) = words(range);
    let end = start + 4 * count;
    (start..end).step_by(pattern.len()).all(|at| {
        let bytes = &pattern[..(at..end).count().min(pattern.len())];
        memory.with_heap(|heap| heap.allocator().write(at, bytes).is_ok())
    })
}

fn complain(memory: &Memory, outcome: Result<()>) {
    if let Err(status) = outcome {
        memory.process.note(format!(
            "some memory is not checked for uninitialised reads: {status}"
        ));
    }
}

/// Fills an allocation that any stream may use at once. The others are [`ordered`].
pub fn allocated(memory: &Memory, context: &Context, source: &Source, range: Range<u64>) {
    if !memory.process.options.uninitialised {
        return;
    }
    let is_safe = || {
        cuda::attribute(
            context.gpu.ordinal,
            device_attribute::CONCURRENT_MANAGED_ACCESS,
        ) == Ok(1)
    };
    match source {
        Source::StreamOrdered(_) => {}
        Source::Managed if range.end - range.start > MAX_MANAGED_BYTES || !is_safe() => {}
        Source::Managed | Source::Pinned => {
            let (start, count) = words(&range);
            // SAFETY: the host may write the allocation, which the program does not know yet.
            let all = unsafe {
                std::slice::from_raw_parts_mut(start as *mut u32, count.try_into().unwrap_or(0))
            };
            all.fill(PATTERN);
        }
        _ => fill_now(
            memory,
            |pattern| write_all(memory, &range, pattern),
            || context.aside(|stream| fill(&range, stream)),
        ),
    }
}

/// Fills `piece`, which has just been made with `prop` on the device of `context`.
fn created(memory: &Memory, context: &Context, piece: Piece, prop: &AllocationProp) {
    let is_reachable = prop.handle_types & HANDLE_POSIX_FD != 0 && prop.compression == 0;
    let by_host = |pattern: &[u8]| {
        is_reachable && memory.with_heap(|heap| heap.allocator().fill(piece, pattern).is_ok())
    };
    fill_now(memory, by_host, || {
        let (Handle(handle), device) = (piece.handle, piece.gpu.ordinal);
        let mapping = Mapping::new(handle, piece.bytes, 0, device, Protection::ReadWrite)?;
        let start = mapping.address();
        context.aside(|stream| fill(&(start..start + piece.bytes), stream))
    });
}

/// False if `address` is on another GPU than `stream`, which may have no access to it.
fn is_local(memory: &Memory, address: u64, stream: Stream) -> bool {
    const DEVICE_ORDINAL: u32 = 9;
    // SAFETY: that attribute is one word.
    let owner = get(|owner| unsafe { cuPointerGetAttribute(owner, DEVICE_ORDINAL, address) });
    memory.contexts.of_stream(stream).is_ok_and(|context| {
        owner
            .ok()
            .is_none_or(|owner| owner.cast_signed() == context.gpu.ordinal)
    })
}

/// Fills a stream-ordered allocation. In a capture, each launch of the graph does.
pub fn ordered(memory: &Memory, range: Range<u64>, stream: Stream) {
    if memory.process.options.uninitialised
        && (cuda::is_captured(stream) || is_local(memory, range.start, stream))
    {
        let _queuing = memory.captures.queue(stream);
        complain(memory, fill(&range, stream));
    }
}

/// Fills a block that a framework's pool has handed out in `stream`. What is made during a capture is
/// not, since the program may write that between launches of the graph.
pub fn lent(memory: &Memory, range: Range<u64>, stream: Stream) {
    memory.fills.lock().queue(memory, range, stream);
}

impl Fills {
    fn queue(&mut self, memory: &Memory, range: Range<u64>, stream: Stream) {
        let Some(queuing) = memory.captures.queue(stream) else {
            return;
        };
        complain(memory, fill(&range, stream));
        self.queued.insert(range, queuing.point());
        if self.queued.len().is_multiple_of(1 << 12) {
            let all = std::mem::take(&mut self.queued).into_iter();
            self.queued = all
                .filter(|&(_, point)| !memory.timeline.has_passed(point))
                .collect();
        }
    }
}

/// Likewise for a pool that names no stream.
pub fn lent_for_next_work(memory: &Memory, range: Range<u64>) {
    let due = &mut memory.fills.lock().due;
    due.retain(|other| other.start != range.start);
    due.push(range);
}

/// Notes that the block at `base` has gone back to such a pool.
pub fn taken_back(memory: &Memory, base: u64) {
    (memory.fills.lock().due).retain(|range| range.start != base);
}

/// Orders the work that `stream` is given next after the fills of the memory at `addresses`.
pub fn before_work(memory: &Memory, stream: Stream, addresses: impl IntoIterator<Item = u64>) {
    let Ok((context, stream)) = memory.contexts.stream(stream) else {
        return;
    };
    // Held until they are queued, so that another thread's work does not come first.
    let mut fills = memory.fills.lock();
    let due = std::mem::take(&mut fills.due);
    // Work in another stream may still use what those blocks were.
    if !due.is_empty() && memory.timeline.follows_all(stream.id) {
        let is_here = |range: &Range<u64>| {
            let objects = memory.objects.read();
            objects
                .owner(range.start)
                .is_some_and(|pool| pool.device == context.gpu.ordinal)
        };
        for range in due.into_iter().filter(is_here) {
            fills.queue(memory, range, stream.handle);
        }
    }
    for &point in addresses
        .into_iter()
        .filter_map(|address| fills.queued.get(&address))
    {
        if !memory.timeline.precedes(point, stream.id) {
            memory.timeline.insert_dependency(point, stream);
        }
    }
}

/// Likewise for a copy or memset, and notes what that writes.
pub fn before_copy(memory: &Memory, stream: Stream, spans: &[Span]) {
    if !memory.process.options.uninitialised {
        return;
    }
    before_work(memory, stream, spans.iter().map(|span| span.address));
    let (objects, position) = (memory.objects.read(), memory.timeline.positions().now());
    for span in spans
        .iter()
        .filter(|span| span.operation == Operation::Write && span.length != 0)
    {
        let range = span.address..span.address.saturating_add(span.length);
        memory.history.writes.copied(&objects, range, position);
    }
}

hooks! {
    for MEMORY;
    fn cuMemCreate(out: Out<u64>, bytes: u64, prop: *const AllocationProp, flags: u64) = |memory, call| call.then(|| {
        // SAFETY: a pointer argument.
        if let Some(prop) = unsafe { prop.as_ref() }.filter(|_| memory.process.options.uninitialised)
            && let Location { kind: Location::DEVICE, id } = prop.location
            && let (Some(handle), Ok(context)) = (out.get(), memory.contexts.current())
            && context.gpu.ordinal == id
        {
            created(memory, &context, Piece { gpu: context.gpu, handle: Handle(handle), bytes }, prop);
        }
    });
}
