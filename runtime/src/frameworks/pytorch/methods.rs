//! The allocator's methods that take or give an address, which must be turned from block to tensor.

#![allow(clippy::missing_transmute_annotations)]

use std::ffi::c_void;
use std::mem::transmute;

use super::abi::*;
use super::bridge::{block_of, find, torch};
use super::statistics::Ledger;
use super::{CLASS, Symbols, checkpoints};
use crate::cuda::Stream;
use crate::frameworks::with_memory;

/// The deleter of tensors.
unsafe extern "C-unwind" fn delete(address: u64) {
    if !torch().free(address) {
        // SAFETY: PyTorch checks the address.
        unsafe { (torch().delete)(address) }
    }
}

fn with_ledger(device: i8, change: impl FnOnce(&mut Ledger)) {
    with_memory(|_| {
        change(torch().books.lock().ledger(device.into()));
        Some(())
    });
}

/// Declares the replaced methods: each one's mangled name, its signature with the hidden arguments
/// spelled out, and its body, in which `native` is PyTorch's own. Older versions may lack one that
/// says `since`.
macro_rules! methods {
    ($($(since $version:literal)? $prefix:literal $mangled:literal fn $name:ident($($arg:ident: $ty:ty),*) $(-> $result:ty)? = |$native:pat_param| $body:expr;)*) => {
        /// PyTorch's own methods.
        pub struct Native {
            $(pub $name: unsafe extern "C-unwind" fn($($ty),*) $(-> $result)?,)*
        }

        /// Puts gpusafe's methods in `table`, and gives those that were there.
        pub fn swap(symbols: &Symbols, table: &mut [usize]) -> Result<Native, String> {
            Ok(Native {$($name: {
                #[allow(unused_unsafe)]
                unsafe extern "C-unwind" fn replacement($($arg: $ty),*) $(-> $result)? {
                    let $native = torch().native.$name;
                    // SAFETY: PyTorch passes what its header declares. A body passes that on, with
                    // blocks in place of tensors, and touches results only once they are made.
                    unsafe { $body }
                }
                let (ours, since) = (replacement as *const () as usize, concat!($($version)?));
                let address = match symbols.slot(table, &format!("{}{CLASS}{}", $prefix, $mangled)) {
                    Ok(slot) => std::mem::replace(slot, ours),
                    Err(why) if since.is_empty() => return Err(why),
                    Err(_) => ours,
                };
                // SAFETY: the mangled name spells out this signature.
                unsafe { transmute(address) }
            },)*})
        }
    };
}

methods! {
    "_ZN" "8allocateEm" fn allocate(out: *mut DataPtr, this: This, size: u64) -> *mut DataPtr = |native| {
        let cut = |bytes| (*native(out, this, bytes)).data;
        let Some((address, device)) = torch().allocate(size, None, cut) else { return native(out, this, size) };
        out.write(DataPtr::new(address, device, delete));
        out
    };
    "_ZN" "9raw_allocEm" fn raw_alloc(this: This, size: u64) -> u64 = |native| {
        let cut = |bytes| native(this, bytes);
        torch().allocate(size, None, cut).map_or_else(|| cut(size), |(address, _)| address)
    };
    "_ZN" "21raw_alloc_with_streamEmP11CUstream_st" fn raw_alloc_with_stream(this: This, size: u64, stream: Stream) -> u64 = |native| {
        let cut = |bytes| native(this, bytes, stream);
        torch().allocate(size, Some(stream), cut).map_or_else(|| cut(size), |(address, _)| address)
    };
    "_ZN" "10raw_deleteEPv" fn raw_delete(this: This, address: u64) = |native| if !torch().free(address) {
        native(this, address)
    };
    "_ZNK" "11raw_deleterEv" fn raw_deleter(this: This) -> usize = |native| match native(this) {
        cached if cached == torch().delete as usize => delete as *const () as usize,
        uncached => uncached,
    };
    "_ZN" "12recordStreamERKNS_7DataPtrENS0_10CUDAStreamE" fn record_stream(this: This, tensor: &DataPtr, stream: TorchStream) = |native| {
        if tensor.deleter != delete as *const () as usize {
            return native(this, tensor, stream);
        }
        native(this, &DataPtr::new(block_of(tensor.data), tensor.device, torch().delete), stream)
    };
    // Callers find a tensor's offset by subtracting, so a tensor must pass for a segment.
    "_ZN" "17getBaseAllocationEPvPm" fn base_allocation(this: This, address: u64, size: Option<&mut u64>) -> u64 =
        |native| match find(address).filter(|tensor| tensor.block.start != address) {
            Some(tensor) => {
                if let Some(size) = size {
                    *size = tensor.size;
                }
                address
            }
            None => native(this, address, size),
        };
    "_ZN" "14shareIpcHandleEPv" fn share(out: *mut ShareableHandle, this: This, address: u64) -> *mut ShareableHandle = |native| {
        (*native(out, this, block_of(address))).offset += find(address).map_or(0, |tensor| tensor.offset);
        out
    };

    since "2.12" "_ZN" "20getContextForPointerEPKv" fn context_for(out: usize, this: This, address: u64) -> usize =
        |native| native(out, this, block_of(address));
    since "2.14" "_ZN" "14annotateMemoryEPKvRK*" fn annotate(this: This, address: u64, text: usize) =
        |native| native(this, block_of(address), text);
    since "2.16" "_ZNK" "22allocation_stream_infoEPKv" fn stream_info(out: usize, this: This, address: u64) -> usize =
        |native| native(out, this, block_of(address));

    "_ZN" "19beginAllocateToPoolEaSt4pairIyyESt8functionIFbP11CUstream_stEE"
    fn begin_pool(this: This, device: i8, pool: PoolId, filter: *mut c_void) = |native| {
        // A checkpoint or a graph must not miss a tensor that another thread allocates meanwhile.
        torch().books.lock().open_pools.push((device, pool));
        native(this, device, pool, filter)
    };
    "_ZN" "17endAllocateToPoolEaSt4pairIyyE" fn end_pool(this: This, device: i8, pool: PoolId) = |native| {
        native(this, device, pool);
        torch().books.lock().open_pools.retain(|&open| open != (device, pool))
    };
    "_ZN" "24checkPoolLiveAllocationsEaSt4pairIyyERKSt13unordered_setIPvSt4hashIS7_ESt8equal_toIS7_ESaIS7_EE"
    fn check_pool(this: This, device: i8, pool: PoolId, expected: &PointerSet) -> bool =
        |native| PointerSet::with(expected.values().map(block_of), |blocks| native(this, device, pool, blocks));
    "_ZN" "18getCheckpointStateEaSt4pairIyyE"
    fn checkpoint(out: *mut SharedPtr, this: This, device: i8, pool: PoolId) -> *mut SharedPtr = |native| {
        let name = (*native(out, this, device, pool)).object;
        with_memory(|memory| {
            checkpoints::save(memory, name);
            Some(())
        });
        out
    };
    "_ZN" "22setCheckpointPoolStateEaSt10shared_ptrINS1_14AllocatorStateEE"
    fn restore(out: *mut CheckpointDelta, this: This, device: i8, state: *mut SharedPtr) -> *mut CheckpointDelta = |native| {
        let name = (*state).object;
        let CheckpointDelta { freed, taken } = &mut *native(out, this, device, state);
        let blocks = taken.items().iter_mut().map(|block| &mut block.data);
        with_memory(|memory| {
            checkpoints::restore(memory, name, freed.items().iter_mut(), blocks);
            Some(())
        });
        taken.items().iter_mut().for_each(|tensor| *tensor = DataPtr::new(tensor.data, tensor.device, delete));
        out
    };

    "_ZN" "14getDeviceStatsEa" fn stats(out: *mut DeviceStats, this: This, device: i8) -> *mut DeviceStats = |native| {
        let stats = &mut *native(out, this, device);
        with_ledger(device, |ledger| ledger.correct(stats));
        out
    };
    "_ZN" "14resetPeakStatsEa" fn reset_peaks(this: This, device: i8) = |native| {
        native(this, device);
        with_ledger(device, |ledger| ledger.reset(|stat| stat.peak = stat.current))
    };
    "_ZN" "21resetAccumulatedStatsEa" fn reset_totals(this: This, device: i8) = |native| {
        native(this, device);
        with_ledger(device, |ledger| ledger.reset(|stat| (stat.allocated, stat.freed) = (0, 0)))
    };
}
