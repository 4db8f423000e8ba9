//! Aliases: second views of some pages of a large object, each with guards of its own.
//!
//! A caching allocator packs tensors into one object with no gaps. An alias shows one tensor's
//! pages at an address where its neighbours are missing, and costs no memory but page tables.

use super::{Allocator, Holding, Object};
use crate::slab::Choice;
use crate::{Error, Vmm};
use gpusafe_uapi::address::PAGE_BYTES;
use std::ops::Range;

/// Size classes that an alias may draw from. The few slots above are left to real objects.
const CLASSES_TRIED: usize = 2;

impl<V: Vmm> Allocator<V> {
    /// Maps `pages` of the exclusive object at `owner` again, and gives their new addresses.
    ///
    /// The first of those names the alias to [`Self::free`], which must come before its owner's.
    pub fn alias(&mut self, owner: u64, pages: Range<u64>) -> Result<Range<u64>, Error> {
        self.check_process()?;
        let object = self.objects.get(&owner).ok_or(Error::UnknownObject)?;
        let whole = (pages.start | pages.end).is_multiple_of(PAGE_BYTES) && !pages.is_empty();
        let inside = object.mapped.start <= pages.start && pages.end <= object.mapped.end;
        if object.holding != Holding::Exclusive || !whole || !inside {
            return Err(Error::Unplaceable("no large object has those pages"));
        }
        if self.space.is_full() {
            return Err(Error::Unplaceable("the slot table is full"));
        }
        let offsets = pages.start - object.window..pages.end - object.window;
        let original = self.windows.get_mut(&object.window);
        let block = &mut original.ok_or(Error::UnknownObject)?.block;
        self.mapper.make_paged(block)?;
        let block = *block;
        let choice = self.space.lone_window(block.bytes, CLASSES_TRIED);
        let (window, mapped) = self.show(block, choice.map(Choice::Lone), &offsets)?;
        self.space.claim_entry(mapped.start);
        let alias = Object {
            size: 0,
            mapped: mapped.clone(),
            window,
            holding: Holding::Alias,
        };
        self.objects.insert(mapped.start, alias);
        Ok(mapped)
    }

    /// Unmaps an alias without calling CUDA, which knows its addresses until it is freed.
    pub fn conceal(&mut self, alias: u64) -> Result<(), Error> {
        self.check_process()?;
        let object = self.objects.get(&alias);
        let object = object.filter(|object| object.holding == Holding::Alias);
        let object = object.ok_or(Error::UnknownObject)?;
        let block = self.windows[&object.window].block;
        self.mapper.hide(block, object.mapped.clone())
    }
}
