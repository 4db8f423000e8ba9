//! A graph's copy between GPUs that cannot be peers: a child graph of two copies, through the host.

use std::ffi::c_void;

use crate::cuda::driver::*;
use crate::cuda::{
    ContextHandle, Copy3d, Graph, Node, Relaxed, Result, Side3d, Status, Stream, get, memory_type,
};
use crate::interpose::slice;

/// Host memory that lasts as long as `graph` and all that is made from it. It is pageable, since
/// the callback that frees it may not call CUDA.
fn buffer(graph: Graph, bytes: u64) -> Result<u64> {
    const NO_DESTRUCTOR_SYNC: u32 = 1;
    // SAFETY: no preconditions.
    let buffer: *mut c_void = unsafe { libc::malloc(bytes.try_into().unwrap_or(usize::MAX)) };
    if buffer.is_null() {
        return Err(Status::OUT_OF_MEMORY);
    }
    // SAFETY: the buffer is freed once: by CUDA if it takes it, and else here.
    let object = unsafe {
        get(|object| cuUserObjectCreate(object, buffer, libc::free, 1, NO_DESTRUCTOR_SYNC))
            .inspect_err(|_| libc::free(buffer))
    }?;
    let retained = cuGraphRetainUserObject(graph, object, 1, 0);
    (cuUserObjectRelease(object, 1).and(retained)).map(|()| buffer as u64)
}

/// Fills `child` with the two halves of the peer copy `copy`. Each runs in the context of its side.
///
/// # Safety
/// As for [`add_node`].
unsafe fn fill(child: Graph, copy: &Copy3d) -> Result<()> {
    let bytes = (copy.width.saturating_mul(copy.height)).saturating_mul(copy.depth);
    let host = Side3d {
        memory: memory_type::HOST,
        host: buffer(child, bytes)?,
        pitch: copy.width,
        height: copy.height,
        ..Side3d::default()
    };
    let half = |after: &[Node], source, destination, context| {
        let half = Copy3d {
            source: Side3d {
                context: 0,
                ..source
            },
            destination: Side3d {
                context: 0,
                ..destination
            },
            ..*copy
        };
        let (after, count, context) = (after.as_ptr(), after.len(), ContextHandle(context));
        // SAFETY: one side is the program's, and the other is a buffer of the copy's size.
        get(|node| unsafe { cuGraphAddMemcpyNode(node, child, after, count, &half, context) })
    };
    let first = half(&[], copy.source, host, copy.source.context)?;
    half(&[first], host, copy.destination, copy.destination.context).map(drop)
}

/// Adds a node to `graph` that does the peer copy `copy`.
///
/// # Safety
/// The program has asked for a node that copies the same bytes.
pub unsafe fn add_node(graph: Graph, after: &[Node], copy: &Copy3d) -> Result<Node> {
    let _relaxed = Relaxed::new();
    let child = get(|child| cuGraphCreate(child, 0))?;
    // SAFETY: the caller's promise, and `after` has this length. CUDA clones the child.
    let node = unsafe {
        fill(child, copy).and_then(|()| {
            get(|node| cuGraphAddChildGraphNode(node, graph, after.as_ptr(), after.len(), child))
        })
    };
    let _ = cuGraphDestroy(child);
    node
}

/// Adds such a node to the capture of `stream`.
///
/// # Safety
/// As for [`add_node`].
pub unsafe fn capture(stream: Stream, copy: &Copy3d) -> Result<()> {
    const REPLACE: u32 = 1;
    let (mut graph, mut after, mut count) = (Graph::default(), std::ptr::null(), 0);
    cuStreamGetCaptureInfo_v2(stream, &mut 0, &mut 0, &mut graph, &mut after, &mut count)?;
    // SAFETY: the caller's promise. CUDA's list holds until the next call on the stream.
    unsafe {
        let node = add_node(graph, slice(after, count), copy)?;
        cuStreamUpdateCaptureDependencies(stream, &node, 1, REPLACE)
    }
}
