//! The life of each tensor: which address it gets, and what becomes of that when it is freed.

mod aliases;
mod checkpoints;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use gpusafe_stacks::StackId;
use parking_lot::Mutex;
use rustc_hash::{FxHashMap, FxHashSet};

use super::bounds;
use super::budget::{Budget, Need};
use super::novelty::Novelty;
use super::revocations::{self, Revocations};
use super::shape::Block;
use super::shelf::{Alias, Resting, Shelf};
use super::stock::{Class, Stock};
use crate::cuda::Stream;
use crate::objects::State;
use crate::process::Runtime;

/// A block that the framework has just taken for a tensor.
#[derive(Clone, Copy, Debug)]
pub struct Request {
    pub block: Block,
    pub size: u64,
    pub device: i8,
    pub stream: Stream,
    /// It may belong to a graph's pool, and so be used by replays long after its free.
    pub in_pool: bool,
    /// Its free need not reach the framework.
    pub stockable: bool,
}

/// A live tensor.
#[derive(Clone, Copy, Debug)]
pub struct Tensor {
    /// What the program was given.
    pub address: u64,
    pub request: Request,
    alias: Option<Alias>,
    allocated: StackId,
    has_canaries: bool,
    /// How many pools had been opened when it was made.
    pools_before: u64,
}

impl Tensor {
    /// Where the framework has the bytes at [`Self::address`], from the start of the block.
    pub fn offset_in_block(&self) -> u64 {
        let block = self.request.block;
        self.alias.map_or(0, |alias| {
            self.address - alias.start + block.pages().start - block.start
        })
    }
}

/// What a free leaves for the framework to do.
pub struct Freed {
    pub tensor: Tensor,
    /// Its block stays with gpusafe.
    pub stocked: bool,
    /// Other blocks that go back now.
    pub surplus: Vec<Alias>,
}

#[derive(Default)]
struct Book {
    live: FxHashMap<u64, Tensor>,
    shelf: Shelf,
    stock: Stock,
    /// The aliases of tensors in pools, by block and size. Each is live until its segment goes.
    pinned: BTreeMap<(Block, u64), Alias>,
    /// The tensors in pools that were live at each of the framework's checkpoints.
    checkpoints: FxHashMap<usize, Vec<Tensor>>,
    /// Streams that tensors were allocated for, and that still exist.
    streams: FxHashSet<Stream>,
    budget: Budget,
    allocations: Novelty,
    frees: Novelty,
    /// Queued work may still use a block that has been freed.
    unsettled: bool,
    /// Each capture of a graph opens a pool.
    pools_opened: u64,
}

impl Book {
    /// Whether a new tensor's slack is to hold canaries. They are written out of stream order, so
    /// the block must have no earlier user left, and its pages no other.
    fn takes_canaries(&mut self, runtime: &Runtime, request: Request, allocated: StackId) -> bool {
        let Request { block, stream, .. } = request;
        let wanted = !request.in_pool
            && block.pages() == (block.start..block.end())
            && self.allocations.is_novel([allocated; 2], block.bytes)
            && self.budget.affords(Need::Quarantine);
        if wanted && self.unsettled {
            let _ = runtime.captures.exclude(|| {
                self.unsettled = !revocations::all_idle(runtime, stream);
                Ok(())
            });
        }
        wanted && !self.unsettled
    }
}

/// All tensors. The book is locked before the allocator, and never across a call of the framework.
#[derive(Default)]
pub struct Tensors {
    book: Mutex<Book>,
    pub(super) revocations: Revocations,
    any_condemned: AtomicBool,
    count: AtomicU64,
    unguarded: AtomicU64,
    aliases_made: AtomicU64,
}

impl Tensors {
    /// Makes a tensor of `size` bytes from a block in stock, if one has rested. Returns its address.
    pub(super) fn recycle(&self, runtime: &Runtime, class: Class, size: u64) -> Option<u64> {
        let mut guard = self.book.lock();
        let book = &mut *guard;
        let ready =
            |freed_at| book.shelf.has_rested(freed_at) || !book.budget.affords(Need::Quarantine);
        let alias = book.stock.take(class, ready)?;
        let Class { device, stream, .. } = class;
        let request = Request {
            block: alias.block,
            size,
            device,
            stream,
            in_pool: false,
            stockable: true,
        };
        Some(self.enter(runtime, book, request, Some(alias)))
    }

    /// Makes a tensor from a new block, with an alias if possible. Returns its address.
    pub(super) fn adopt(&self, runtime: &Runtime, request: Request) -> u64 {
        let mut book = self.book.lock();
        book.streams.insert(request.stream);
        let usual = !request.in_pool && !book.shelf.any_condemned();
        let alias = usual
            .then(|| book.shelf.take(request.block, true))
            .flatten()
            .or_else(|| self.alias(runtime, &mut book, request));
        self.enter(runtime, &mut book, request, alias)
    }

    fn enter(
        &self,
        runtime: &Runtime,
        book: &mut Book,
        request: Request,
        alias: Option<Alias>,
    ) -> u64 {
        let Request { block, size, .. } = request;
        let allocated = gpusafe_stacks::capture_script();
        let has_canaries = alias.is_some() && book.takes_canaries(runtime, request, allocated);
        let address = match alias {
            Some(alias) => {
                let tensor = bounds::at_alias(runtime, alias, size, allocated);
                if has_canaries {
                    runtime.canaries.add(&tensor);
                }
                tensor.base
            }
            None => {
                self.unguarded.fetch_add(1, Relaxed);
                let mut objects = runtime.objects.write();
                objects.uncarve(block.start..block.end());
                if !request.in_pool {
                    objects.carve(block.start, size, allocated);
                }
                block.start
            }
        };
        self.count.fetch_add(1, Relaxed);
        book.live.insert(
            address,
            Tensor {
                address,
                request,
                alias: alias.map(|alias| Alias {
                    published: true,
                    ..alias
                }),
                allocated,
                has_canaries,
                pools_before: book.pools_opened,
            },
        );
        address
    }

    /// Ends the tensor at `address`, if there is one.
    pub(super) fn release(&self, runtime: &Runtime, address: u64) -> Option<Freed> {
        let stack = gpusafe_stacks::capture_script();
        let mut book = self.book.lock();
        let tensor = book.live.remove(&address)?;
        book.unsettled = true;
        if tensor.has_canaries {
            book.budget
                .spend(|| runtime.canaries.remove(runtime, address));
        }
        let mut freed = Freed {
            tensor,
            stocked: false,
            surplus: Vec::new(),
        };
        match tensor.alias {
            _ if tensor.request.in_pool => {}
            None => {
                _ = runtime
                    .objects
                    .write()
                    .release(address, State::Freed(stack))
            }
            Some(alias) => {
                runtime.objects.write().end(address, State::Freed(stack));
                let in_a_graph = tensor.pools_before != book.pools_opened;
                let novel = book
                    .frees
                    .is_novel([tensor.allocated, stack], alias.block.bytes);
                let is_final = (novel || in_a_graph) && book.budget.affords(Need::Quarantine);
                let now = book.shelf.count_free();
                let mut condemned = is_final;
                if is_final {
                    book.shelf.condemn(alias);
                } else if tensor.request.stockable && Stock::accepts(&alias) {
                    let surplus = book.stock.add((alias, now));
                    (freed.stocked, freed.surplus) = (true, self.unstock(&mut book, surplus));
                } else {
                    condemned = book.shelf.park((alias, now));
                }
                if condemned {
                    self.revoke_unused(runtime, &mut book);
                }
            }
        }
        Some(freed)
    }

    fn unstock(&self, book: &mut Book, surplus: Vec<Resting>) -> Vec<Alias> {
        let park = |resting: Resting| {
            self.any_condemned
                .fetch_or(book.shelf.park(resting), Relaxed);
            resting.0
        };
        surplus.into_iter().map(park).collect()
    }

    /// Takes all blocks from the stock, for the framework to free.
    pub(super) fn empty_stock(&self) -> Vec<Alias> {
        let mut book = self.book.lock();
        let all = book.stock.remove(|_| true);
        self.unstock(&mut book, all)
    }

    /// Notes that a graph may be about to capture the addresses of the tensors that are live now.
    pub(super) fn pool_opened(&self) {
        self.book.lock().pools_opened += 1;
    }

    /// Notes that other streams use the tensor at `address`. Only the framework knows how long.
    pub(super) fn share(&self, address: u64) -> Option<Tensor> {
        let mut book = self.book.lock();
        let tensor = book.live.get_mut(&address)?;
        tensor.request.stockable = false;
        Some(*tensor)
    }

    /// The live tensor at `address`.
    pub(super) fn find(&self, address: u64) -> Option<Tensor> {
        self.book.lock().live.get(&address).copied()
    }

    /// What the summary must say about tensors.
    pub fn shortfall(&self, runtime: &Runtime) -> Option<String> {
        let [count, unguarded, made] =
            [&self.count, &self.unguarded, &self.aliases_made].map(|counter| counter.load(Relaxed));
        if count > 0 && !runtime.is_exiting() {
            tracing::debug!("{count} tensors, {unguarded} unguarded, {made} aliases made");
        }
        (unguarded > 0)
            .then(|| format!("{unguarded} of {count} tensors had no guard pages of their own"))
    }
}
