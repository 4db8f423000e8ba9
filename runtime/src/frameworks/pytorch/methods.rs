//! The allocator's methods that take or give an address, which must be turned from block to tensor.
//!
//! PyTorch's own may throw, as when memory runs out. So they are called with no lock held, and
//! outside any `catch_unwind`, which would abort on a C++ exception.

#![allow(clippy::missing_transmute_annotations)]

use std::ffi::c_void;
use std::mem::transmute;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::OnceLock;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::abi::*;
use super::statistics::Ledger;
use super::{CLASS, Symbols};
use crate::cuda::Stream;
use crate::frameworks::shape::{self, Block};
use crate::frameworks::tensors::{Request, Tensor};
use crate::process::{self, Runtime};

struct Torch {
    native: Native,
    /// The deleter of cached blocks.
    delete: Deleter,
    current_stream: unsafe extern "C-unwind" fn(i8) -> TorchStream,
    cuda_stream: unsafe extern "C-unwind" fn(&TorchStream) -> Stream,
    /// The private pools that allocations may be going to.
    open_pools: Mutex<Vec<(i8, PoolId)>>,
    ledgers: Mutex<FxHashMap<i8, Ledger>>,
}

static TORCH: OnceLock<Torch> = OnceLock::new();

fn torch() -> &'static Torch {
    TORCH.get().expect("set before any method is")
}

/// Does gpusafe's part, unless this is a forked child. A panic must not reach C++.
fn guarded<T>(work: impl FnOnce(&'static Runtime) -> Option<T>) -> Option<T> {
    catch_unwind(AssertUnwindSafe(|| work(process::runtime()?))).ok()?
}

fn find(address: u64) -> Option<Tensor> {
    guarded(|runtime| runtime.tensors.find(address))
}

/// The address that PyTorch knows for the tensor at `address`.
fn block_of(address: u64) -> u64 {
    find(address).map_or(address, |tensor| tensor.request.block.start)
}

impl Torch {
    fn ledger(&self, device: i8, change: impl FnOnce(&mut Ledger)) {
        guarded(|_| {
            change(self.ledgers.lock().entry(device).or_default());
            Some(())
        });
    }

    /// The bytes to ask for in place of `size`. With its cache off, PyTorch allocates each tensor
    /// from CUDA, and gpusafe need not step in.
    ///
    /// # Safety
    /// `this` is the allocator.
    unsafe fn padded(&self, this: This, size: u64) -> Option<u64> {
        // SAFETY: the caller's promise.
        let caching = unsafe { (self.native.raw_deleter)(this) } == self.delete as usize;
        shape::padded(size).filter(|_| caching && process::runtime().is_some())
    }

    fn adopt(&self, block: Block, size: u64, device: Option<i8>, stream: Option<Stream>) -> u64 {
        let current = || {
            crate::cuda::get(crate::cuda::driver::cuCtxGetDevice)
                .ok()?
                .try_into()
                .ok()
        };
        let device = device.or_else(current).unwrap_or(0);
        // SAFETY: PyTorch has just made the same calls for this allocation.
        let stream =
            stream.unwrap_or_else(|| unsafe { (self.cuda_stream)(&(self.current_stream)(device)) });
        let adopted = guarded(|runtime| {
            let in_pool = self
                .open_pools
                .lock()
                .iter()
                .any(|&(open, _)| open == device);
            let request = Request {
                block,
                size,
                device,
                stream,
                in_pool,
            };
            self.ledger(device, |ledger| ledger.allocated(&request));
            Some(runtime.tensors.adopt(runtime, request))
        });
        adopted.unwrap_or(block.start)
    }

    /// Ends a tensor, and gives the block to free. A forked child has no GPU memory to free.
    fn release(&self, address: u64) -> u64 {
        if address == 0 || process::runtime().is_none() {
            return 0;
        }
        let Some(Tensor { request, .. }) =
            guarded(|runtime| runtime.tensors.release(runtime, address))
        else {
            return address;
        };
        self.ledger(request.device, |ledger| ledger.freed(&request));
        request.block.start
    }
}

/// The deleter of tensors.
unsafe extern "C-unwind" fn delete(address: u64) {
    // SAFETY: the block is the one behind the tensor that PyTorch is deleting.
    unsafe { (torch().delete)(torch().release(address)) }
}

impl DataPtr {
    fn point(&mut self, address: u64, deleter: Deleter) {
        (self.data, self.context, self.deleter) = (address, address, deleter as usize);
    }
}

/// Declares the replaced methods: each one's mangled name, its signature with the hidden arguments
/// spelled out, and its body, in which `native` is PyTorch's own.
macro_rules! methods {
    ($($prefix:literal $mangled:literal fn $name:ident($($arg:ident: $ty:ty),*) $(-> $result:ty)? = |$native:pat_param| $body:expr;)*) => {
        struct Native {
            $($name: unsafe extern "C-unwind" fn($($ty),*) $(-> $result)?,)*
        }

        /// Puts gpusafe's methods in `table`, and gives those that were there.
        fn swap(symbols: &Symbols, table: &mut [usize]) -> Result<Native, String> {
            Ok(Native {$($name: {
                #[allow(unused_unsafe)]
                unsafe extern "C-unwind" fn replacement($($arg: $ty),*) $(-> $result)? {
                    let $native = torch().native.$name;
                    // SAFETY: PyTorch passes what its header declares. A body passes that on, with
                    // blocks in place of tensors, and touches results only once they are made.
                    unsafe { $body }
                }
                let address = symbols.find(&format!("{}{CLASS}{}", $prefix, $mangled))?.start;
                let slot = table.iter_mut().find(|slot| **slot == address);
                *slot.ok_or(concat!("its allocator's ", stringify!($name), " is not virtual"))? = replacement as *const () as usize;
                // SAFETY: the mangled name spells out this signature.
                unsafe { transmute(address) }
            },)*})
        }
    };
}

methods! {
    "_ZN" "8allocateEm" fn allocate(out: *mut DataPtr, this: This, size: u64) -> *mut DataPtr = |native| {
        let Some(bytes) = torch().padded(this, size) else { return native(out, this, size) };
        let made = &mut *native(out, this, bytes);
        if made.deleter == torch().delete as usize && made.data == made.context {
            made.point(torch().adopt(Block { start: made.data, bytes }, size, Some(made.device), None), delete);
        }
        out
    };
    "_ZN" "9raw_allocEm" fn raw_alloc(this: This, size: u64) -> u64 = |native| match torch().padded(this, size) {
        Some(bytes) => torch().adopt(Block { start: native(this, bytes), bytes }, size, None, None),
        None => native(this, size),
    };
    "_ZN" "21raw_alloc_with_streamEmP11CUstream_st" fn raw_alloc_with_stream(this: This, size: u64, stream: Stream) -> u64 =
        |native| match torch().padded(this, size) {
            Some(bytes) => torch().adopt(Block { start: native(this, bytes, stream), bytes }, size, None, Some(stream)),
            None => native(this, size, stream),
        };
    "_ZN" "10raw_deleteEPv" fn raw_delete(this: This, address: u64) = |native| native(this, torch().release(address));
    "_ZNK" "11raw_deleterEv" fn raw_deleter(this: This) -> usize = |native| match native(this) {
        cached if cached == torch().delete as usize => delete as *const () as usize,
        uncached => uncached,
    };
    "_ZN" "12recordStreamERKNS_7DataPtrENS0_10CUDAStreamE" fn record_stream(this: This, tensor: &DataPtr, stream: TorchStream) = |native| {
        let mut block = *tensor;
        if tensor.deleter == delete as *const () as usize {
            block.point(block_of(tensor.data), torch().delete);
        }
        native(this, &block, stream)
    };
    // Callers find a tensor's offset by subtracting, so an alias must pass for a segment.
    "_ZN" "17getBaseAllocationEPvPm" fn base_allocation(this: This, address: u64, size: Option<&mut u64>) -> u64 =
        |native| match find(address).filter(|tensor| tensor.request.block.start != address) {
            Some(tensor) => {
                if let Some(size) = size {
                    *size = tensor.request.size;
                }
                address
            }
            None => native(this, address, size),
        };
    "_ZN" "14shareIpcHandleEPv" fn share(out: *mut ShareableHandle, this: This, address: u64) -> *mut ShareableHandle = |native| {
        (*native(out, this, block_of(address))).offset += find(address).map_or(0, |tensor| tensor.offset_in_block());
        out
    };

    "_ZN" "19beginAllocateToPoolEaSt4pairIyyESt8functionIFbP11CUstream_stEE"
    fn begin_pool(this: This, device: i8, pool: PoolId, filter: *mut c_void) = |native| {
        // A checkpoint or a graph must not miss a tensor that another thread allocates meanwhile.
        torch().open_pools.lock().push((device, pool));
        native(this, device, pool, filter)
    };
    "_ZN" "17endAllocateToPoolEaSt4pairIyyE" fn end_pool(this: This, device: i8, pool: PoolId) = |native| {
        native(this, device, pool);
        torch().open_pools.lock().retain(|&open| open != (device, pool))
    };
    "_ZN" "24checkPoolLiveAllocationsEaSt4pairIyyERKSt13unordered_setIPvSt4hashIS7_ESt8equal_toIS7_ESaIS7_EE"
    fn check_pool(this: This, device: i8, pool: PoolId, expected: &PointerSet) -> bool =
        |native| PointerSet::with(expected.values().map(block_of), |blocks| native(this, device, pool, blocks));
    "_ZN" "18getCheckpointStateEaSt4pairIyyE"
    fn checkpoint(out: *mut SharedPtr, this: This, device: i8, pool: PoolId) -> *mut SharedPtr = |native| {
        let name = (*native(out, this, device, pool)).object;
        if let Some(runtime) = process::runtime() {
            runtime.tensors.checkpoint(name);
        }
        out
    };
    "_ZN" "22setCheckpointPoolStateEaSt10shared_ptrINS1_14AllocatorStateEE"
    fn restore(out: *mut CheckpointDelta, this: This, device: i8, state: *mut SharedPtr) -> *mut CheckpointDelta = |native| {
        let name = (*state).object;
        let CheckpointDelta { freed, taken } = &mut *native(out, this, device, state);
        let blocks = taken.items().iter_mut().map(|block| &mut block.data);
        let [ended, revived] = guarded(|runtime| Some(runtime.tensors.restore(name, freed.items().iter_mut(), blocks))).unwrap_or_default();
        taken.items().iter_mut().for_each(|tensor| tensor.point(tensor.data, delete));
        torch().ledger(device, |ledger| {
            ended.iter().for_each(|tensor| ledger.freed(&tensor.request));
            revived.iter().for_each(|tensor| ledger.allocated(&tensor.request));
        });
        out
    };

    "_ZN" "14getDeviceStatsEa" fn stats(out: *mut DeviceStats, this: This, device: i8) -> *mut DeviceStats = |native| {
        let stats = &mut *native(out, this, device);
        torch().ledger(device, |ledger| ledger.correct(stats));
        out
    };
    "_ZN" "14resetPeakStatsEa" fn reset_peaks(this: This, device: i8) = |native| {
        native(this, device);
        torch().ledger(device, |ledger| ledger.reset(|stat| stat.peak = stat.current))
    };
    "_ZN" "21resetAccumulatedStatsEa" fn reset_totals(this: This, device: i8) = |native| {
        native(this, device);
        torch().ledger(device, |ledger| ledger.reset(|stat| (stat.allocated, stat.freed) = (0, 0)))
    };
}

/// Puts gpusafe's methods in `table`, a copy of the allocator's.
pub fn take_over(symbols: &Symbols, table: &mut [usize]) -> Result<(), String> {
    let address = |name| symbols.find(name).map(|place| place.start);
    // SAFETY: the mangled names spell out these signatures.
    let torch = unsafe {
        Torch {
            native: swap(symbols, table)?,
            delete: transmute(address(
                "_ZN3c104cuda20CUDACachingAllocator6NativeL16local_raw_deleteEPv",
            )?),
            current_stream: transmute(address("_ZN3c104cuda20getCurrentCUDAStreamEa")?),
            cuda_stream: transmute(address("_ZNK3c104cuda10CUDAStream6streamEv")?),
            open_pools: Mutex::default(),
            ledgers: Mutex::default(),
        }
    };
    TORCH.set(torch).map_err(|_| "it is loaded twice".into())
}
