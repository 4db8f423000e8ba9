//! What the replaced methods share: PyTorch's own functions, and the ways between block and tensor.
//!
//! PyTorch's functions may throw, as when memory runs out. So they are called with no lock held,
//! and outside any `catch_unwind`, which would abort on a C++ exception.

use std::mem::transmute;
use std::sync::{Once, OnceLock};

use gpusafe_memory::heap::{Borrower, Loan};
use gpusafe_memory::objects::Framework;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::abi::{Deleter, PoolId, This, TorchStream};
use super::methods::{self, Native};
use super::statistics::Ledger;
use super::{Symbols, pinned};
use crate::cuda::Stream;
use crate::frameworks::{reusing_stream, with_memory};
use crate::memory::{MEMORY, fills};

pub struct Torch {
    pub native: Native,
    /// The deleter of cached blocks.
    pub delete: Deleter,
    this: usize,
    current_stream: extern "C-unwind" fn(i8) -> TorchStream,
    cuda_stream: extern "C-unwind" fn(&TorchStream) -> Stream,
    pub books: Mutex<Books>,
}

#[derive(Default)]
pub struct Books {
    /// The private pools that allocations may be going to.
    pub open_pools: Vec<(i8, PoolId)>,
    /// By device.
    ledgers: Vec<Ledger>,
    /// The tensors in pools that were live at each of PyTorch's checkpoints, by their addresses.
    pub checkpoints: FxHashMap<usize, Vec<(u64, Loan)>>,
    /// The address of each live pinned tensor, by what its deleter is given.
    pub pinned: FxHashMap<u64, u64>,
}

impl Books {
    pub fn ledger(&mut self, device: i32) -> &mut Ledger {
        let index = device.unsigned_abs() as usize;
        if index >= self.ledgers.len() {
            self.ledgers.resize_with(index + 1, Ledger::default);
        }
        &mut self.ledgers[index]
    }
}

static TORCH: OnceLock<Torch> = OnceLock::new();

pub fn torch() -> &'static Torch {
    TORCH.get().expect("set before any method is")
}

pub fn find(address: u64) -> Option<Loan> {
    with_memory(|memory| memory.with_heap(|heap| heap.loan(address)))
}

/// The address that PyTorch knows for the tensor at `address`.
pub fn block_of(address: u64) -> u64 {
    find(address).map_or(address, |loan| loan.block.start)
}

/// Puts gpusafe's methods in `table`, a copy of that of the allocator `this`.
#[allow(clippy::missing_transmute_annotations)]
pub fn take_over(symbols: &Symbols, this: This, table: &mut [usize]) -> Result<(), String> {
    let address = |name: &str| symbols.find(name).map(|place| place.start);
    // SAFETY: the mangled names spell out these signatures.
    let torch = unsafe {
        Torch {
            native: methods::swap(symbols, table)?,
            delete: transmute(address(
                "_ZN3c104cuda20CUDACachingAllocator6NativeL16local_raw_deleteEPv",
            )?),
            this: this as usize,
            current_stream: transmute(address("_ZN3c104cuda20getCurrentCUDAStreamEa")?),
            cuda_stream: transmute(address("_ZNK3c104cuda10CUDAStream6streamEv")?),
            books: Mutex::default(),
        }
    };
    TORCH.set(torch).map_err(|_| "it is loaded twice".into())
}

impl Torch {
    /// Allocates a tensor in a block that `cut` gets from PyTorch. Gives its address and device; none
    /// if it needs no help, as when the cache is off and each tensor is an allocation of CUDA's.
    #[inline]
    pub fn allocate(
        &self,
        size: u64,
        stream: Option<Stream>,
        cut: impl FnOnce(u64) -> u64,
    ) -> Option<(u64, i8)> {
        const CURRENT_DEVICE: i8 = -1;
        // SAFETY: `this` is the allocator.
        let caching =
            unsafe { (self.native.raw_deleter)(self.this as This) } == self.delete as usize;
        if !caching || size == 0 || MEMORY.get().is_none() {
            return None;
        }
        static FIRST: Once = Once::new();
        FIRST.call_once(|| _ = pinned::watch());
        let current = (self.current_stream)(CURRENT_DEVICE);
        let device = current.device;
        let (plan, mut borrower) = with_memory(|memory| {
            let stack = gpusafe_stacks::capture_script();
            let permanent = self
                .books
                .lock()
                .open_pools
                .iter()
                .any(|&(open, _)| open == device);
            let plan = memory.with_heap(|heap| heap.plan(size, stack, permanent))?;
            Some((
                plan,
                Borrower {
                    framework: Framework::PyTorch,
                    size,
                    stack,
                    permanent,
                    stream: None,
                },
            ))
        })?;
        let stream = || stream.unwrap_or_else(|| (self.cuda_stream)(&current));
        if plan.wants_stream {
            let stream = stream();
            borrower.stream = with_memory(|memory| reusing_stream(memory, stream));
        }
        let start = cut(plan.bytes);
        let lent = with_memory(|memory| {
            self.books
                .lock()
                .ledger(device.into())
                .allocated(size, plan.bytes);
            memory.with_heap(|heap| heap.lend(start, device.into(), plan, borrower))
        });
        let base = lent.unwrap_or(start);
        if MEMORY
            .get()
            .is_some_and(|memory| memory.process.options.uninitialised)
        {
            let stream = stream();
            with_memory(|memory| {
                fills::lent(memory, base..base + size, stream);
                Some(())
            });
        }
        Some((base, device))
    }

    /// Frees a tensor. False if the address is not one that gpusafe gave out. A forked child has
    /// no GPU memory to free.
    #[inline]
    pub fn free(&self, address: u64) -> bool {
        if MEMORY.get().is_none() {
            return true;
        }
        let block = with_memory(|memory| {
            let stack = gpusafe_stacks::capture_script();
            let loan = memory.with_heap(|heap| heap.take_back(address, stack))?;
            self.books
                .lock()
                .ledger(loan.device)
                .freed(loan.size, loan.requested());
            Some(loan.block.start)
        });
        // SAFETY: PyTorch gave this block out, and no tensor has it.
        block.map(|block| unsafe { (self.delete)(block) }).is_some()
    }
}
