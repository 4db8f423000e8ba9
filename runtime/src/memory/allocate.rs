//! Allocations: placed behind guard pages where possible, else made by CUDA and tracked.

use std::sync::atomic::Ordering;

use gpusafe_mmu::{Error, Guard, Request};
use gpusafe_options::GuardSide;

use super::{limbo, ordered_pools};
use crate::contexts::Context;
use crate::cuda::driver::cuDeviceGetMemPool;
use crate::cuda::{self, Pool, Relaxed, Status, Stream, device_attribute, get};
use crate::interpose::{Out, hooks};
use crate::objects::{Object, Source};
use crate::process::Runtime;

/// Added to the end of what CUDA allocates, so that the next object is not the next byte.
pub const PADDING: u64 = 512;

fn describe(context: &Context, base: u64, size: u64, source: Source) -> Object {
    // Stream-ordered memory belongs to its pool, and outlives a reset.
    let owner = (!matches!(source, Source::StreamOrdered(_))).then_some(context.handle);
    Object {
        context: owner,
        device: context.gpu.ordinal,
        ..Object::new(base, size, source, gpusafe_stacks::capture())
    }
}

/// Places an object behind guard pages, or says why CUDA must serve it.
fn place(runtime: &Runtime, context: &Context, size: u64, source: Source) -> Result<u64, Error> {
    if context.failed.load(Ordering::Relaxed) {
        return Err(Error::Unplaceable("the context has failed"));
    }
    let guard = match runtime.options.guard_side {
        GuardSide::End => Guard::End,
        GuardSide::Start => Guard::Start,
    };
    let request = Request {
        alignment: runtime.options.alignment,
        guard,
        ..Request::new(size)
    };
    let _relaxed = Relaxed::new();
    let attempt = || {
        let mut allocator = runtime.allocator.lock();
        allocator
            .allocate(context.gpu, request)
            .map(|placement| (placement, allocator.statistics()))
    };
    limbo::reap(runtime);
    let adopt = |base, extent, source| {
        let object = Object {
            extent,
            placed: true,
            ..describe(context, base, size, source)
        };
        runtime.canaries.add(&object);
        runtime.objects.write().insert(object);
        base
    };
    if matches!(source, Source::StreamOrdered(_)) {
        let (shape, quarantine) = ((context.gpu.ordinal, size), runtime.options.quarantine_size);
        let recycled = runtime.memory.recycler.lock().take(shape, quarantine);
        if let Some(block) = recycled {
            return Ok(adopt(block.base, block.extent, source));
        }
    }
    let (placement, held) = match attempt() {
        Err(Error::OutOfMemory | Error::OverQuota) if limbo::reclaim(runtime) => attempt(),
        outcome => outcome,
    }?;
    let base = adopt(placement.base, placement.mapped, source);
    let mut objects = runtime.objects.write();
    let overhead = held.physical_bytes.saturating_sub(held.requested_bytes);
    objects.stats.peak_overhead = objects.stats.peak_overhead.max(overhead);
    Ok(base)
}

/// Lets CUDA allocate `size` bytes and some padding, and tracks the result.
fn track(
    runtime: &Runtime,
    context: Option<&Context>,
    out: Out<u64>,
    size: u64,
    source: Source,
    allocate: impl Fn(u64) -> Status,
) -> Status {
    let Some(context) = context.filter(|_| size != 0) else {
        return allocate(size);
    };
    let link = runtime.link().filter(|_| source != Source::Pinned);
    let Ok(_admission) = link.map(|link| link.admit(size)).transpose() else {
        return Status::OUT_OF_MEMORY;
    };
    let mut taken = size.saturating_add(PADDING);
    let mut status = allocate(taken);
    if status == Status::OUT_OF_MEMORY {
        limbo::reclaim(runtime);
        taken = size;
        status = allocate(taken);
    }
    if let Some(base) = out.get().filter(|_| status.is_ok()) {
        let object = Object {
            extent: base..base + taken,
            ..describe(context, base, size, source)
        };
        runtime.objects.write().insert(object);
        if let Some(link) = link {
            link.allocated(context.gpu, base, size);
        }
    }
    status
}

fn note_unguarded(runtime: &Runtime, why: &Error) {
    runtime.note(format!("some allocations have no guard pages: {why}"));
}

/// Serves device memory. Whatever gpusafe cannot place goes to `native`, so that errors, out of
/// memory among them, are CUDA's own.
fn serve(
    runtime: &Runtime,
    context: Option<&Context>,
    out: Out<u64>,
    size: u64,
    source: Source,
    native: impl Fn(u64) -> Status,
) -> Status {
    let Some(context) = context.filter(|_| size != 0 && !out.is_null()) else {
        return native(size);
    };
    match place(runtime, context, size, source.clone()) {
        Ok(base) => {
            out.set(base);
            Status::SUCCESS
        }
        Err(Error::OverQuota) => Status::OUT_OF_MEMORY,
        Err(why) => {
            let status = track(runtime, Some(context), out, size, source, native);
            if status.is_ok() {
                note_unguarded(runtime, &why);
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
    runtime: &Runtime,
    context: &Context,
    [out, pitch]: [Out<u64>; 2],
    (width, height, element): (u64, u64, u32),
    native: impl FnOnce() -> Status,
) -> Status {
    // An empty object cannot be placed, so CUDA judges what it is expected to refuse.
    let (row, size) = pitched(context, width, height, element).unwrap_or_default();
    let why = match place(runtime, context, size, Source::Pitched) {
        Ok(base) => {
            out.set(base);
            pitch.set(row);
            return Status::SUCCESS;
        }
        Err(Error::OverQuota) => return Status::OUT_OF_MEMORY,
        Err(why) => why,
    };
    let asked = runtime.link().filter(|_| size != 0);
    let Ok(_admission) = asked.map(|link| link.admit(size)).transpose() else {
        return Status::OUT_OF_MEMORY;
    };
    let status = native();
    if status.is_ok()
        && let (Some(base @ 1..), Some(row)) = (out.get(), pitch.get())
    {
        let object = describe(context, base, row * height, Source::Pitched);
        runtime.objects.write().insert(object);
        if let Some(link) = runtime.link() {
            link.allocated(context.gpu, base, row * height);
        }
        note_unguarded(runtime, &why);
    }
    status
}

fn stream_ordered(
    runtime: &Runtime,
    out: Out<u64>,
    size: u64,
    pool: Option<Pool>,
    stream: Stream,
    native: impl Fn(u64) -> Status,
) -> Status {
    if runtime.captures.holds(stream) {
        let status = native(crate::launch::padded(size));
        if let Some(base) = out.get().filter(|_| status.is_ok()) {
            runtime.graphs.allocations.added(base, size);
        }
        return status;
    }
    let Ok(context) = runtime.context_of(stream) else {
        return native(size);
    };
    let device = context.gpu.ordinal;
    let Some(pool) = pool.or_else(|| get(|pool| cuDeviceGetMemPool(pool, device)).ok()) else {
        return native(size);
    };
    let source = Source::StreamOrdered(pool);
    if !ordered_pools::is_plain(runtime, pool, device) {
        return track(runtime, Some(&context), out, size, source, native);
    }
    let status = serve(runtime, Some(&context), out, size, source, native);
    if out
        .get()
        .is_some_and(|base| status.is_ok() && runtime.objects.read().owns(base))
    {
        ordered_pools::taken(runtime, pool, size);
    }
    status
}

hooks! {
    fn cuMemAlloc_v2(out: Out<u64>, size: u64) = |runtime, call| {
        crate::frameworks::attach(runtime);
        // SAFETY: the program's own call, for another size.
        let native = |size| call.with(|driver| unsafe { driver(out, size) });
        let status = serve(runtime, runtime.context().ok().as_deref(), out, size, Source::Device, native);
        if status == Status::OUT_OF_MEMORY {
            // PyTorch frees its empty segments next, and tries again.
            crate::frameworks::return_stock();
        }
        status
    };
    fn cuMemAllocPitch_v2(out: Out<u64>, pitch: Out<u64>, width: u64, height: u64, element: u32) = |runtime, call| {
        let Some(context) = runtime.context().ok().filter(|_| !out.is_null() && !pitch.is_null()) else {
            return call.forward();
        };
        serve_rows(runtime, &context, [out, pitch], (width, height, element), || call.forward())
    };
    fn cuMemAllocAsync | cuMemAllocAsync_ptsz(out: Out<u64>, size: u64, stream: Stream) = |runtime, call| {
        // SAFETY: the program's own call, for another size.
        let native = |size| call.with(|driver| unsafe { driver(out, size, stream) });
        stream_ordered(runtime, out, size, None, call.stream(stream), native)
    };
    fn cuMemAllocFromPoolAsync | cuMemAllocFromPoolAsync_ptsz(out: Out<u64>, size: u64, pool: Pool, stream: Stream) = |runtime, call| {
        // SAFETY: the program's own call, for another size.
        let native = |size| call.with(|driver| unsafe { driver(out, size, pool, stream) });
        stream_ordered(runtime, out, size, Some(pool), call.stream(stream), native)
    };
    fn cuMemAllocManaged(out: Out<u64>, size: u64, flags: u32) = |runtime, call| {
        // SAFETY: the program's own call, for another size.
        let native = |size| call.with(|driver| unsafe { driver(out, size, flags) });
        track(runtime, runtime.context().ok().as_deref(), out, size, Source::Managed, native)
    };
    fn cuMemHostAlloc(out: Out<u64>, size: u64, flags: u32) = |runtime, call| {
        // SAFETY: the program's own call, for another size.
        let native = |size| call.with(|driver| unsafe { driver(out, size, flags) });
        track(runtime, runtime.context().ok().as_deref(), out, size, Source::Pinned, native)
    };
    fn cuMemAllocHost_v2(out: Out<u64>, size: u64) = |runtime, call| {
        // SAFETY: the program's own call, for another size.
        let native = |size| call.with(|driver| unsafe { driver(out, size) });
        track(runtime, runtime.context().ok().as_deref(), out, size, Source::Pinned, native)
    };
}
