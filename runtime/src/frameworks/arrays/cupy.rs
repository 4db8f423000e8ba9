//! What `adapt.py` calls for the arrays of CuPy's pools, which get tags as PyTorch's tensors do.

use gpusafe_memory::heap::{Borrower, Plan};
use gpusafe_memory::objects::Framework;

use super::builtins::{Method, Object, call};
use crate::cuda::{self, Stream};
use crate::frameworks::{reusing_stream, with_memory};
use crate::memory::{MEMORY, Memory, fills};

/// Gives what `work` does, or zero.
#[inline]
fn enter(work: impl FnOnce(&'static Memory) -> Option<u64>) -> u64 {
    with_memory(work).unwrap_or(0)
}

/// A small block for a pool to cut arrays from, or zero. One from `cudaMalloc` would share its
/// segment with others, and so could have no tags inside it.
#[unsafe(no_mangle)]
extern "C" fn gpusafe_take_block(size: u64) -> u64 {
    enter(|memory| {
        let gpu = memory.contexts.current().ok()?.gpu;
        memory.with_heap(|heap| heap.take_for_framework(gpu, size))
    })
}

/// Undoes that, and waits for the GPU as `cudaFree` would.
#[unsafe(no_mangle)]
extern "C" fn gpusafe_return_block(start: u64, size: u64, device: i32) -> u64 {
    enter(|memory| {
        let context = memory.contexts.on(device);
        let _ = context.map(|context| memory.findings.synchronize(&context));
        memory.with_heap(|heap| {
            heap.return_from_framework(start, size);
            heap.after_wait();
        });
        None
    })
}

/// The bytes that a block should have for an array with guard pages, or zero if it is to have a tag.
fn plan_array(size: u64, stream: Stream) -> u64 {
    enter(|memory| {
        let (stack, permanent) = (gpusafe_stacks::capture_script(), cuda::is_captured(stream));
        let plan = memory.with_heap(|heap| heap.plan(size, stack, permanent))?;
        plan.guarded.then_some(plan.bytes)
    })
}

/// Makes an array of `size` bytes in the block at `start`, and gives its address, or zero if it
/// needs other memory. The block has `guarded_bytes`, unless the array is to have a tag.
fn lend_array(start: u64, size: u64, guarded_bytes: u64, device: i32, stream: Stream) -> u64 {
    // A forked child has no runtime, and no use for the address.
    if MEMORY.get().is_none() {
        return start;
    }
    enter(|memory| {
        let (stack, permanent) = (gpusafe_stacks::capture_script(), cuda::is_captured(stream));
        let base = memory.with_heap(|heap| {
            let plan = Plan {
                bytes: guarded_bytes.max(size),
                wants_stream: guarded_bytes != 0 || heap.has_pending(),
                guarded: guarded_bytes != 0,
            };
            let borrower = Borrower {
                framework: Framework::CuPy,
                size,
                stack,
                permanent,
                stream: plan
                    .wants_stream
                    .then(|| reusing_stream(memory, stream))
                    .flatten(),
            };
            heap.lend(start, device, plan, borrower)
        })?;
        if memory.process.options.uninitialised {
            fills::lent(memory, base..base + size, stream);
        }
        Some(base)
    })
}

/// Ends the array at `address`, before its block goes back to the pool.
fn end_array(address: u64) -> u64 {
    enter(|memory| {
        let stack = gpusafe_stacks::capture_script();
        memory.with_heap(|heap| heap.take_back_unless_graphed(address, stack));
        None
    })
}

unsafe extern "C" fn plan(_: Object, arguments: *const Object, count: isize) -> Object {
    // SAFETY: the interpreter's own call.
    unsafe {
        call(arguments, count, |[size, stream]| {
            plan_array(size, handle(stream))
        })
    }
}

unsafe extern "C" fn lend(_: Object, arguments: *const Object, count: isize) -> Object {
    let body = |[start, size, guarded_bytes, device, stream]: [u64; 5]| {
        lend_array(
            start,
            size,
            guarded_bytes,
            device.try_into().unwrap_or(0),
            handle(stream),
        )
    };
    // SAFETY: the interpreter's own call.
    unsafe { call(arguments, count, body) }
}

unsafe extern "C" fn end(_: Object, arguments: *const Object, count: isize) -> Object {
    // SAFETY: the interpreter's own call.
    unsafe { call(arguments, count, |[address]| end_array(address)) }
}

fn handle(stream: u64) -> Stream {
    Stream(stream.try_into().unwrap_or(0))
}

/// One of the functions that each array needs, or zero.
#[unsafe(no_mangle)]
extern "C" fn gpusafe_array_method(index: usize) -> usize {
    static METHODS: [Method; 3] = [
        Method::new(c"plan", plan),
        Method::new(c"lend", lend),
        Method::new(c"end", end),
    ];
    METHODS.get(index).map_or(0, Method::address)
}
