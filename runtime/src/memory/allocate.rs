//! Allocations: placed by the heap where possible, else made by CUDA and tracked.

use std::sync::atomic::Ordering;

use gpusafe_memory::heap::Request;
use gpusafe_mmu::Error;

use super::{MEMORY, Memory};
use super::{fills, ordered_pools, release};
use crate::contexts::Context;
use crate::cuda::driver::cuDeviceGetMemPool;
use crate::cuda::{self, ContextHandle, Pool, Status, Stream, StreamInfo, device_attribute, get};
use crate::history::{PADDING, padded};
use crate::interpose::{Out, hooks};
use gpusafe_memory::objects::{Object, Source};

/// The context that an object dies with. Stream-ordered memory belongs to its pool, and outlives a reset.
fn owner(context: &Context, source: &Source) -> Option<ContextHandle> {
    (!matches!(source, Source::StreamOrdered(_))).then_some(context.handle)
}

fn describe(context: &Context, base: u64, size: u64, source: Source) -> Object {
    Object {
        context: owner(context, &source),
        device: context.gpu.ordinal,
        ..Object::new(base, size, source, gpusafe_stacks::capture())
    }
}

/// Has the heap place an object, or says why CUDA must serve it.
fn place(
    memory: &Memory,
    context: &Context,
    size: u64,
    source: Source,
    stream: Option<StreamInfo>,
) -> Result<u64, Error> {
    if context.failed.load(Ordering::Relaxed) {
        return Err(Error::Unplaceable("the context has failed"));
    }
    if size > context.total_bytes {
        return Err(Error::OutOfMemory);
    }
    let request = Request {
        gpu: context.gpu,
        size,
        context: owner(context, &source),
        source,
        stack: gpusafe_stacks::capture(),
        stream,
    };
    let attempt = || memory.with_heap(|heap| heap.allocate(&request));
    match attempt() {
        Err(Error::OutOfMemory | Error::OverQuota)
            if release::reclaim(memory, context.gpu.ordinal, &request.source, size) =>
        {
            attempt()
        }
        outcome => outcome,
    }
}

/// Lets CUDA allocate `size` bytes and some padding, and tracks the result.
fn track(
    memory: &Memory,
    context: Option<&Context>,
    out: Out<u64>,
    size: u64,
    source: Source,
    allocate: impl Fn(u64) -> Status,
) -> Status {
    let Some(context) = context.filter(|_| size != 0) else {
        return allocate(size);
    };
    let link = memory
        .process
        .link
        .as_ref()
        .filter(|_| source != Source::Pinned);
    let Ok(_admission) = link.map(|link| link.admit(size)).transpose() else {
        return Status::OUT_OF_MEMORY;
    };
    let is_limited =
        matches!(source, Source::StreamOrdered(pool) if ordered_pools::is_limited(memory, pool));
    let mut taken = size.saturating_add(if is_limited { 0 } else { PADDING });
    let mut status = allocate(taken);
    if status == Status::OUT_OF_MEMORY {
        release::reclaim(memory, context.gpu.ordinal, &source, size);
        taken = size;
        status = allocate(taken);
    }
    if let Some(base) = out.get().filter(|_| status.is_ok()) {
        let object = Object {
            extent: base..base + taken,
            ..describe(context, base, size, source)
        };
        fills::allocated(memory, context, &object.source, base..base + size);
        let (mut objects, is_node) = (memory.objects.write(), object.is_node());
        objects.insert(object);
        if is_node {
            objects.add_node(base..base + size, Some(context.handle));
        }
        drop(objects);
        if let Some(link) = link {
            link.allocated(context.gpu, base, size);
        }
    }
    status
}

fn note_unguarded(memory: &Memory, why: &Error) {
    memory
        .process
        .shortfall(format!("some allocations have no guard pages: {why}"));
}

/// Serves device memory. Whatever gpusafe cannot place goes to `native`, so that errors, out of
/// memory among them, are CUDA's own.
fn serve(
    memory: &Memory,
    context: Option<&Context>,
    out: Out<u64>,
    size: u64,
    (source, stream): (Source, Option<StreamInfo>),
    native: impl Fn(u64) -> Status,
) -> Status {
    let Some(context) = context.filter(|_| size != 0 && !out.is_null()) else {
        return native(size);
    };
    match place(memory, context, size, source.clone(), stream) {
        Ok(base) => {
            fills::allocated(memory, context, &source, base..base + size);
            out.set(base);
            Status::SUCCESS
        }
        Err(Error::OverQuota) => Status::OUT_OF_MEMORY,
        Err(why) => {
            let status = track(memory, Some(context), out, size, source, native);
            if status.is_ok() {
                note_unguarded(memory, &why);
            }
            status
        }
    }
}

/// The pitch that CUDA would give, and the bytes in all; none if CUDA would refuse.
fn pitched(context: &Context, width: u64, height: u64, element: u32) -> Option<(u64, u64)> {
    let alignment =
        cuda::attribute(context.gpu.ordinal, device_attribute::TEXTURE_ALIGNMENT).ok()?;
    let pitch = width.checked_next_multiple_of(alignment.into())?;
    let size = pitch
        .checked_mul(height)
        .filter(|&size| size != 0 && matches!(element, 4 | 8 | 16))?;
    Some((pitch, size))
}

/// As [`serve`], for `height` rows. What CUDA serves has CUDA's pitch, and no padding.
fn serve_rows(
    memory: &Memory,
    context: &Context,
    [out, pitch]: [Out<u64>; 2],
    (width, height, element): (u64, u64, u32),
    native: impl FnOnce() -> Status,
) -> Status {
    // An empty object cannot be placed, so CUDA judges what it is expected to refuse.
    let (row, size) = pitched(context, width, height, element).unwrap_or_default();
    let why = match place(memory, context, size, Source::Pitched, None) {
        Ok(base) => {
            fills::allocated(memory, context, &Source::Pitched, base..base + size);
            out.set(base);
            pitch.set(row);
            return Status::SUCCESS;
        }
        Err(Error::OverQuota) => return Status::OUT_OF_MEMORY,
        Err(why) => why,
    };
    let asked = memory.process.link.as_ref().filter(|_| size != 0);
    let Ok(_admission) = asked.map(|link| link.admit(size)).transpose() else {
        return Status::OUT_OF_MEMORY;
    };
    let status = native();
    if status.is_ok()
        && let (Some(base @ 1..), Some(row)) = (out.get(), pitch.get())
    {
        let object = describe(context, base, row * height, Source::Pitched);
        fills::allocated(memory, context, &Source::Pitched, object.extent.clone());
        memory.objects.write().insert(object);
        if let Some(link) = memory.process.link.as_ref() {
            link.allocated(context.gpu, base, row * height);
        }
        note_unguarded(memory, &why);
    }
    status
}

/// As [`stream_ordered`], with what `--uninitialised` adds.
fn ordered_and_filled(
    memory: &Memory,
    out: Out<u64>,
    size: u64,
    pool: Option<Pool>,
    stream: Stream,
    native: impl Fn(u64) -> Status,
) -> Status {
    let status = stream_ordered(memory, out, size, pool, stream, native);
    if let Some(base) = out.get().filter(|_| status.is_ok()) {
        fills::ordered(memory, base..base + size, stream);
    }
    status
}

fn stream_ordered(
    memory: &Memory,
    out: Out<u64>,
    size: u64,
    pool: Option<Pool>,
    stream: Stream,
    native: impl Fn(u64) -> Status,
) -> Status {
    if cuda::is_captured(stream) {
        let status = native(padded(size));
        if let Some(base) = out.get().filter(|_| status.is_ok()) {
            memory.history.allocation_nodes.added(base, size);
        }
        return status;
    }
    let Ok((context, stream)) = memory.contexts.stream(stream) else {
        return native(size);
    };
    let device = context.gpu.ordinal;
    let Some(pool) = pool.or_else(|| get(|pool| cuDeviceGetMemPool(pool, device)).ok()) else {
        return native(size);
    };
    let source = Source::StreamOrdered(pool);
    if ordered_pools::served(memory, pool, |usage| usage.device) != Some(device) {
        return track(memory, Some(&context), out, size, source, native);
    }
    serve(
        memory,
        Some(&context),
        out,
        size,
        (source, Some(stream)),
        native,
    )
}

hooks! {
    for MEMORY;
    fn cuMemAlloc_v2(out: Out<u64>, size: u64) = |memory, call| {
        (memory.before_allocation)(memory.process);
        // SAFETY: the program's own call, for another size.
        let native = |size| call.with(|driver| unsafe { driver(out, size) });
        serve(memory, memory.contexts.current().ok().as_deref(), out, size, (Source::Device, None), native)
    };
    fn cuMemAllocPitch_v2(out: Out<u64>, pitch: Out<u64>, width: u64, height: u64, element: u32) = |memory, call| {
        let Some(context) = memory.contexts.current().ok().filter(|_| !out.is_null() && !pitch.is_null()) else {
            return call.forward();
        };
        serve_rows(memory, &context, [out, pitch], (width, height, element), || call.forward())
    };
    fn cuMemAllocAsync | cuMemAllocAsync_ptsz(out: Out<u64>, size: u64, stream: Stream) = |memory, call| {
        // SAFETY: the program's own call, for another size.
        let native = |size| call.with(|driver| unsafe { driver(out, size, stream) });
        ordered_and_filled(memory, out, size, None, call.stream(stream), native)
    };
    fn cuMemAllocFromPoolAsync | cuMemAllocFromPoolAsync_ptsz(out: Out<u64>, size: u64, pool: Pool, stream: Stream) = |memory, call| {
        // SAFETY: the program's own call, for another size.
        let native = |size| call.with(|driver| unsafe { driver(out, size, pool, stream) });
        ordered_and_filled(memory, out, size, Some(pool), call.stream(stream), native)
    };
    fn cuMemAllocManaged(out: Out<u64>, size: u64, flags: u32) = |memory, call| {
        // SAFETY: the program's own call, for another size.
        let native = |size| call.with(|driver| unsafe { driver(out, size, flags) });
        track(memory, memory.contexts.current().ok().as_deref(), out, size, Source::Managed, native)
    };
    fn cuMemHostAlloc(out: Out<u64>, size: u64, flags: u32) = |memory, call| {
        // SAFETY: the program's own call, for another size.
        let native = |size| call.with(|driver| unsafe { driver(out, size, flags) });
        track(memory, memory.contexts.current().ok().as_deref(), out, size, Source::Pinned, native)
    };
    fn cuMemAllocHost_v2(out: Out<u64>, size: u64) = |memory, call| {
        // SAFETY: the program's own call, for another size.
        let native = |size| call.with(|driver| unsafe { driver(out, size) });
        track(memory, memory.contexts.current().ok().as_deref(), out, size, Source::Pinned, native)
    };
}
