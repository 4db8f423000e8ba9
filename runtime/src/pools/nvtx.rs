//! NVTX's memory-pool annotations. NVTX finds this library through `NVTX_INJECTION64_PATH`.
//!
//! A region's handle is its address. A heap's handle is a number that names its range.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::ops::Range;

use parking_lot::Mutex;

use super::{enter, range, register, release};
use crate::interpose::{read, slice};
use gpusafe_memory::objects::State;

/// `NVTX_EXT_MODULEID_MEM`, and the version of its structures that those below mirror.
const MEMORY_MODULE: (u16, u16) = (1, 0x0102);
/// `NVTX_MEM_TYPE_VIRTUAL_ADDRESS`.
const VIRTUAL_ADDRESS: u32 = 1;

#[repr(C)]
#[derive(Clone, Copy)]
struct Module {
    version: u16,
    size: u16,
    id: u16,
    compatibility: u16,
    segment_count: usize,
    segments: *const Segment,
}

#[repr(C)]
#[derive(Clone, Copy)]
struct Segment {
    id: usize,
    slot_count: usize,
    slots: *mut *const (),
}

#[repr(C)]
#[derive(Clone, Copy)]
struct Region {
    size: u64,
    address: u64,
}

#[repr(C)]
#[derive(Clone, Copy)]
struct HeapDescription {
    header: [u32; 2],
    usage: u32,
    kind: u32,
    region_size: usize,
    region: *const Region,
}

/// An array whose elements may grow in later versions.
#[repr(C)]
#[derive(Clone, Copy)]
struct Elements {
    count: usize,
    stride: usize,
    first: *const u8,
}

impl Elements {
    /// # Safety
    /// The array is valid, and its elements start with a `T`.
    unsafe fn read<T: Copy>(self) -> Vec<T> {
        let stride = self.stride.max(size_of::<T>());
        // SAFETY: the caller's promise.
        let element = |index| unsafe { read(self.first.wrapping_add(index * stride).cast()) };
        (0..self.count).map_while(element).collect()
    }
}

#[repr(C)]
#[derive(Clone, Copy)]
struct RegisterBatch {
    header: u32,
    kind: u32,
    heap: u64,
    regions: Elements,
    handles: *mut u64,
}

/// A batch of regions to resize, or of references to regions to unregister.
#[repr(C)]
#[derive(Clone, Copy)]
struct Batch {
    header: u32,
    kind: u32,
    elements: Elements,
}

static HEAPS: Mutex<BTreeMap<u64, Range<u64>>> = Mutex::new(BTreeMap::new());

type Domain = *const c_void;

unsafe extern "C" fn heap_register(_: Domain, description: *const HeapDescription) -> u64 {
    // SAFETY: NVTX's argument; a heap of this kind is described by a region.
    let heap = unsafe { read(description) }.filter(|heap| heap.kind == VIRTUAL_ADDRESS);
    // SAFETY: as above.
    let region = heap.and_then(|heap| unsafe { read(heap.region) });
    let mut heaps = HEAPS.lock();
    let handle = heaps.last_key_value().map_or(1, |(last, _)| last + 1);
    heaps.insert(
        handle,
        region.map_or(0..0, |region| range(region.address, region.size)),
    );
    handle
}

extern "C" fn heap_unregister(_: Domain, heap: u64) {
    if let Some(range) = HEAPS.lock().remove(&heap) {
        enter(|pools| pools.objects.write().uncarve(range));
    }
}

extern "C" fn heap_reset(_: Domain, heap: u64) {
    if let Some(range) = HEAPS.lock().get(&heap).cloned() {
        let state = State::Freed(gpusafe_stacks::capture());
        enter(|pools| pools.objects.write().release_all(range, state));
    }
}

unsafe extern "C" fn regions_register(_: Domain, batch: *const RegisterBatch) {
    // SAFETY: NVTX's argument.
    let Some(batch) = unsafe { read(batch) }.filter(|batch| batch.kind == VIRTUAL_ADDRESS) else {
        return;
    };
    // SAFETY: regions of this kind are described so.
    for (index, region) in unsafe { batch.regions.read::<Region>() }
        .into_iter()
        .enumerate()
    {
        enter(|pools| register(pools, region.address, region.size));
        if !batch.handles.is_null() {
            // SAFETY: the program gave room for a handle for each region.
            unsafe { batch.handles.add(index).write(region.address) };
        }
    }
}

unsafe extern "C" fn regions_resize(_: Domain, batch: *const Batch) {
    // SAFETY: NVTX's argument.
    if let Some(batch) = unsafe { read(batch) }.filter(|batch| batch.kind == VIRTUAL_ADDRESS) {
        // SAFETY: regions of this kind are described so.
        for region in unsafe { batch.elements.read::<Region>() } {
            enter(|pools| register(pools, region.address, region.size));
        }
    }
}

unsafe extern "C" fn regions_unregister(_: Domain, batch: *const Batch) {
    // SAFETY: NVTX's argument; a reference is a pointer or a handle, and both are the address.
    let addresses = unsafe { read(batch).map(|batch| batch.elements.read::<u64>()) };
    for address in addresses.unwrap_or_default() {
        enter(|pools| release(pools, "nvtxMemRegionsUnregister", address));
    }
}

/// Fills in the functions of NVTX's memory extension. Zero declines any other.
#[unsafe(export_name = "InitializeInjectionNvtxExtension")]
unsafe extern "C" fn initialise(module: *const Module) -> c_int {
    // In the order of `NVTX3EXT_CBID_nvtxMem*`.
    let functions = [
        heap_register as *const (),
        heap_unregister as _,
        heap_reset as _,
        regions_register as _,
        regions_resize as _,
        regions_unregister as _,
    ];
    // SAFETY: NVTX's argument.
    let module = unsafe { read(module) }.filter(|module| {
        (module.id, module.compatibility) == MEMORY_MODULE && crate::process::wanted()
    });
    // SAFETY: it has this many segments.
    let segment =
        module.and_then(|module| unsafe { slice(module.segments, module.segment_count) }.first());
    let Some(segment) = segment.filter(|segment| segment.slot_count >= functions.len()) else {
        return 0;
    };
    // SAFETY: the segment has at least this many slots.
    unsafe {
        segment
            .slots
            .copy_from_nonoverlapping(functions.as_ptr(), functions.len())
    };
    1
}
