//! Views: further addresses for physical memory that an allocator cuts into blocks.
//!
//! A view is alone in its slot, and costs no memory but page tables. It shows pieces of memory
//! whole, or only the pages of one block, which then has guard pages of its own.

use super::Allocator;
use crate::mapper::Block;
use crate::{Error, Gpu, Piece, Vmm};
use std::collections::BTreeMap;
use std::ops::Range;

/// Size classes that a view may draw from. The few slots above are left to real objects.
const CLASSES_TRIED: usize = 2;

/// What is mapped in a view, by address.
pub(super) type View = BTreeMap<u64, Block>;

impl<V: Vmm> Allocator<V> {
    /// Physical memory that only views will show. It counts against the quota.
    pub fn create(&mut self, gpu: Gpu, bytes: u64) -> Result<Piece, Error> {
        self.check_process()?;
        let _admission = self
            .link
            .as_ref()
            .map(|link| link.admit(bytes))
            .transpose()?;
        let handle = self.mapper.create(gpu, bytes)?.handle;
        if let Some(link) = &self.link {
            link.allocated(gpu, handle.0, bytes);
        }
        Ok(Piece { gpu, handle, bytes })
    }

    /// Undoes [`Self::create`]. No view may show the piece.
    pub fn release(&mut self, piece: Piece) {
        if self.check_process().is_ok() {
            let _release = self.link.as_ref().map(|link| link.freed(piece.handle.0));
            self.mapper.release(piece.into());
        }
    }

    /// Lets go of a piece that is the program's. No view may show it.
    pub fn forget(&mut self, piece: Piece) {
        if self.check_process().is_ok() {
            self.mapper.forget(piece.into());
        }
    }

    /// Takes addresses for a view of `bytes`, and gives the first. Nothing is mapped there yet.
    pub fn open_view(&mut self, bytes: u64) -> Result<u64, Error> {
        self.check_process()?;
        if self.space.is_full() {
            return Err(Error::Unplaceable("the slot table is full"));
        }
        let view = self.space.lone_window(bytes, CLASSES_TRIED);
        let view = view.ok_or(super::NO_SLOT)?;
        self.space.claim_entry(view);
        self.views.insert(view, View::new());
        Ok(view)
    }

    /// Maps `piece` at `address` in `view`: all of it, or only its part of the addresses `pages`.
    pub fn map_in_view(
        &mut self,
        view: u64,
        address: u64,
        piece: Piece,
        pages: Option<Range<u64>>,
    ) -> Result<(), Error> {
        self.check_process()?;
        let mapped = self.views.get_mut(&view).ok_or(Error::UnknownObject)?;
        let mut block = Block::from(piece);
        let whole = address..address + piece.bytes;
        let pages = pages.map_or(whole.clone(), |pages| {
            pages.start.max(whole.start)..pages.end.min(whole.end)
        });
        if pages != whole {
            self.mapper.make_paged(&mut block)?;
        }
        self.mapper.open_window(block, address)?;
        (self.mapper.show(block, address, &pages, true))
            .inspect_err(|_| self.mapper.close_window(block, address))?;
        mapped.insert(address, block);
        Ok(())
    }

    /// Unmaps the pieces that start at `addresses` in `view`.
    pub fn unmap_in_view(&mut self, view: u64, addresses: Range<u64>) {
        let is_own = self.check_process().is_ok();
        let Some(mapped) = self.views.get_mut(&view).filter(|_| is_own) else {
            return;
        };
        while let Some((&address, &block)) = mapped.range(addresses.clone()).next() {
            self.mapper.close_window(block, address);
            mapped.remove(&address);
        }
    }

    /// Unmaps all of `view`, and gives up its addresses.
    pub fn close_view(&mut self, view: u64) {
        self.unmap_in_view(view, view..u64::MAX);
        if self.check_process().is_ok() && self.views.remove(&view).is_some() {
            self.space.release_entry(view);
            self.space.release_window(view);
        }
    }
}
