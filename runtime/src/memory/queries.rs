//! Calls that ask about memory, answered as if CUDA had allocated it.

use std::ffi::{c_char, c_void};

use super::{MEMORY, Memory};
use crate::cuda::{self, Image, Status, Stream};
use crate::interpose::{Out, hooks, slice};
use gpusafe_memory::objects::{Object, Source};

/// `CUpointer_attribute` values.
mod attribute {
    pub const CONTEXT: u32 = 1;
    pub const DEVICE_POINTER: u32 = 3;
    pub const SYNC_MEMOPS: u32 = 6;
    pub const BUFFER_ID: u32 = 7;
    pub const IPC_CAPABLE: u32 = 10;
    pub const RANGE_START: u32 = 11;
    pub const RANGE_SIZE: u32 = 12;
    pub const HANDLE_TYPES: u32 = 14;
    pub const POOL: u32 = 17;
}

/// An address at which CUDA knows nothing. It stands in for those that the program has freed.
const NOWHERE: u64 = 4096;

/// The address to ask CUDA about, and the allocation to correct its answer by.
fn subject(memory: &Memory, address: u64) -> (u64, Option<Object>) {
    let objects = memory.objects.read();
    match objects.owner(address).filter(|object| {
        object.source.is_allocation()
            || matches!(object.source, Source::Imported | Source::Tensor(_))
    }) {
        Some(object) if object.is_live() && object.holds(address, 1) => {
            (address, Some(object.clone()))
        }
        // Without gpusafe, CUDA would know the segment around it.
        Some(object) if object.source.is_tensor() => (address, None),
        Some(_) => (NOWHERE, None),
        None if objects.owns(address) && !objects.is_tagged(address) => (NOWHERE, None),
        None => (address, None),
    }
}

/// Takes gpusafe's padding off the `size` that CUDA gave for the variable or graph allocation at `address`.
fn unpad(memory: &Memory, address: u64, size: Out<u64>) {
    if let Some(object) = memory.objects.read().owner(address)
        && matches!(object.source, Source::Graph | Source::Variable(_))
        && size.get() == Some(object.extent.end - object.base)
    {
        size.set(object.size);
    }
}

fn is_freed_tensor(memory: &Memory, address: u64) -> bool {
    let objects = memory.objects.read();
    (objects.owner(address)).is_some_and(|object| object.source.is_tensor() && !object.is_live())
}

fn correct(object: &Object, attribute: u32, value: Out<c_void>) {
    let pool = match object.source {
        Source::StreamOrdered(pool) => Some(pool),
        _ => None,
    };
    match attribute {
        attribute::RANGE_START => value.cast().set(object.base),
        attribute::RANGE_SIZE => value.cast().set(object.size),
        _ if !object.placed => {}
        attribute::CONTEXT => value.cast().set(object.context.unwrap_or_default()),
        // Clear of the numbers that CUDA counts up.
        attribute::BUFFER_ID => value.cast().set(object.id | 1 << 48),
        attribute::IPC_CAPABLE => value.cast().set(u8::from(pool.is_none())),
        attribute::HANDLE_TYPES => value.cast().set(0_u32),
        attribute::POOL => value.cast().set(pool.unwrap_or_default()),
        _ => {}
    }
}

hooks! {
    for MEMORY;
    fn cuMemGetAddressRange_v2(base: Out<u64>, size: Out<u64>, address: u64) = |memory, call| match subject(memory, address) {
        (_, Some(object)) => {
            base.set(object.base);
            size.set(object.size);
            Status::SUCCESS
        }
        (address, None) => {
            // SAFETY: the program's own call, about another address.
            let status = call.with(|driver| unsafe { driver(base, size, address) });
            if status.is_ok() {
                unpad(memory, address, size);
            }
            status
        }
    };
    fn cuPointerGetAttribute(value: Out<c_void>, attribute: u32, address: u64) = |memory, call| {
        let (address, object) = subject(memory, address);
        // SAFETY: the program's own call, perhaps about another address.
        let status = call.with(|driver| unsafe { driver(value, attribute, address) });
        if let Some(object) = object.filter(|_| status.is_ok()) {
            correct(&object, attribute, value);
        } else if status.is_ok() && attribute == attribute::RANGE_SIZE {
            unpad(memory, address, value.cast());
        } else if !status.is_ok() && attribute == attribute::DEVICE_POINTER && is_freed_tensor(memory, address) {
            // Triton asks before each launch, and its own error would hide the use after free.
            value.cast().set(address);
            return Status::SUCCESS;
        }
        status
    };
    fn cuPointerGetAttributes(count: u32, attributes: *const u32, values: *const Out<c_void>, address: u64) = |memory, call| {
        let (address, object) = subject(memory, address);
        // SAFETY: the program's own call, perhaps about another address.
        let status = call.with(|driver| unsafe { driver(count, attributes, values, address) });
        if status.is_ok() {
            // SAFETY: pointer arguments.
            let (attributes, values) = unsafe { (slice(attributes, count as usize), slice(values, count as usize)) };
            for (&attribute, &value) in attributes.iter().zip(values) {
                match &object {
                    Some(object) => correct(object, attribute, value),
                    None if attribute == attribute::RANGE_SIZE => unpad(memory, address, value.cast()),
                    None => {}
                }
            }
        }
        status
    };
    fn cuModuleGetGlobal_v2 | cuLibraryGetGlobal | cuLibraryGetManaged(address: Out<u64>, size: Out<u64>, image: Image, name: *const c_char) =
        // SAFETY: a pointer argument.
        |memory, call| call.then(|| if let Some((taken, name)) = size.get().zip(unsafe { cuda::string(name) }) {
            size.set(taken.saturating_sub(memory.modules.padding(image, &name)));
        });
    // A length must be that of the whole allocation, which has padding. Zero says the same.
    fn cuStreamAttachMemAsync | cuStreamAttachMemAsync_ptsz(stream: Stream, address: u64, length: u64, flags: u32) = |memory, call| {
        let whole = |object: Object| (&object.source, object.base, object.size) == (&Source::Managed, address, length);
        let length = if subject(memory, address).1.is_some_and(whole) { 0 } else { length };
        // SAFETY: the program's own call, for the same allocation.
        call.with(|driver| unsafe { driver(stream, address, length, flags) })
    };
    // RDMA libraries set this on every buffer, and CUDA refuses it for mapped memory.
    fn cuPointerSetAttribute(value: *const c_void, attribute: u32, address: u64) = |memory, call| {
        let placed = subject(memory, address).1.is_some_and(|object| object.placed);
        if placed && attribute == attribute::SYNC_MEMOPS { cuda::sync_memops().into() } else { call.forward() }
    };
    // Libraries call this to learn whether memory came from `cuMemCreate`.
    fn cuMemRetainAllocationHandle(handle: Out<u64>, address: u64) = |memory, call| {
        let placed = memory.objects.read().owns(address);
        if placed { Status::INVALID_VALUE } else { call.forward() }
    };
    // Programs size their buffers by the answer, so memory held only for speed goes back first.
    fn cuMemGetInfo_v2(available: Out<u64>, total: Out<u64>) = |memory, call| {
        memory.with_heap(|heap| {
            heap.poll();
            heap.trim_to_thresholds(false);
            heap.allocator().trim_all();
        });
        call.forward()
    };
}
