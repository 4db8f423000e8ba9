//! The heap that checked kernels' `malloc` uses.

use gpusafe_uapi::heap::Heap;
use rand::RngExt;

use super::Context;
use crate::cuda::driver::*;
use crate::cuda::{Result, get, limit};
use crate::metadata::random;

/// A context's heap for in-kernel `malloc`. It dies with the context.
pub struct DeviceHeap {
    pub address: u64,
    /// Its header before the first `malloc`.
    fresh: Vec<u8>,
}

impl DeviceHeap {
    pub fn new(context: &Context) -> Result<Self> {
        let limit = get(|value| cuCtxGetLimit(value, limit::MALLOC_HEAP_SIZE))?;
        let bytes = Heap::bytes_for(limit);
        let address = get(|address| cuMemAlloc_v2(address, bytes))?;
        // SAFETY: the range was just allocated.
        context.set_up(|stream| unsafe { cuMemsetD8Async(address, 0, bytes, stream) })?;
        let fresh = Heap::new(address, bytes, limit, random().random()).to_bytes();
        context.upload(address, &fresh)?;
        Ok(Self { address, fresh })
    }

    /// Whether a kernel has allocated from it. The caller has waited for the context.
    pub fn is_used(&self, context: &Context) -> bool {
        let mut header = vec![0; self.fresh.len()];
        // SAFETY: `header` has this length, and outlives the wait for the stream.
        let read = context.aside(|stream| unsafe {
            cuMemcpyDtoHAsync_v2(header.as_mut_ptr(), self.address, header.len(), stream)
        });
        read.is_err() || header != self.fresh
    }
}
