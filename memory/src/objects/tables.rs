//! Writes the tables that kernels read, and remembers which parts changed when.

use std::arch::x86_64::__m128i;
use std::mem::{offset_of, transmute};
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::atomic::{Ordering, fence};

use gpusafe_uapi::address::table_index;
use gpusafe_uapi::device::{
    ARRIVALS, Entry, FOREIGN_ENTRIES, LISTS, ListHeader, TAG_REACH_BYTES, Tables, TablesHeader,
};

use super::lists::Places;

/// Changes are tracked, and copied to the GPU, in parts of this size.
const PART_BYTES: usize = 4096;
/// Changes this near to each other are copied as one, since each copy costs as much as these bytes.
const MERGE_BYTES: usize = 64 << 10;
/// With more separate changes than this, one long copy is cheaper than many short ones.
const MAX_RUNS: usize = 32;
#[expect(clippy::cast_possible_truncation, reason = "it is 256 MiB")]
const ALL_BYTES: usize = LISTS.end as usize;

fn parts_of(bytes: Range<usize>) -> Range<usize> {
    bytes.start / PART_BYTES..bytes.end.div_ceil(PART_BYTES)
}

/// The only writer of a [`Tables`], which GPUs read at any time.
pub struct TableWriter {
    tables: NonNull<Tables>,
    /// The foreign entries, so that searching them never races with the GPU.
    foreign: Vec<Entry>,
    /// What was last written there.
    header: TablesHeader,
    /// Counts changes. Each part holds the count at its last change.
    clock: u64,
    changed: Vec<u64>,
    /// How many changes of foreign entries, one within the other, are under way.
    open_changes: u32,
    pub(super) places: Places,
    /// No pointer is taken for a biased one.
    pub(super) is_strict: bool,
}

// SAFETY: the tables are plain memory that outlives the writer, and all writes take `&mut self`.
unsafe impl Send for TableWriter {}
// SAFETY: as above.
unsafe impl Sync for TableWriter {}

/// Gives a field of the header a value that kernels read only from the host's tables.
macro_rules! set_uncopied {
    ($writer:ident . $field:ident = $value:expr) => {{
        $writer.header.$field = $value;
        fence(Ordering::Release);
        $writer.store(offset_of!(Tables, header.$field), $writer.header.$field);
    }};
}

impl TableWriter {
    /// A writer of empty tables.
    ///
    /// # Safety
    /// `tables` is zeroed up to the end of [`LISTS`], outlives the writer, and has no other writer on
    /// the host.
    pub unsafe fn new(tables: NonNull<Tables>, owned_classes: u64, strict: bool) -> Self {
        let changed = vec![0; size_of::<Tables>().div_ceil(PART_BYTES)];
        let mut writer = Self {
            tables,
            foreign: Vec::new(),
            header: TablesHeader::default(),
            clock: 0,
            changed,
            open_changes: 0,
            places: Places::default(),
            is_strict: strict,
        };
        writer.write(offset_of!(Tables, header.owned_classes), owned_classes);
        writer.write(offset_of!(Tables, header.strict), u32::from(strict));
        set_uncopied!(writer.pool_gap = TAG_REACH_BYTES);
        writer
    }

    fn write<T: Copy>(&mut self, offset: usize, value: T) {
        self.store(offset, value);
        self.touch(offset);
    }

    /// Writes without having the GPU's copy refreshed.
    fn store<T: Copy>(&mut self, offset: usize, value: T) {
        assert!(offset + size_of::<T>() <= ALL_BYTES);
        // SAFETY: in bounds as asserted; callers pass the offset of a field of type `T`.
        unsafe {
            self.tables
                .byte_add(offset)
                .cast::<T>()
                .write_volatile(value)
        };
    }

    /// Writes an entry with one store, so that a GPU never sees half of it.
    fn store_entry(&mut self, offset: usize, entry: Entry) {
        // SAFETY: both types are 16 plain bytes with the same alignment.
        self.store(offset, unsafe { transmute::<Entry, __m128i>(entry) });
    }

    fn write_entry(&mut self, offset: usize, entry: Entry) {
        self.store_entry(offset, entry);
        self.touch(offset);
    }

    /// Fills `bytes` with those of the tables from `offset` on.
    pub(crate) fn read(&self, offset: usize, bytes: &mut [u8]) {
        assert!(offset + bytes.len() <= ALL_BYTES);
        let from = self.tables.cast::<u8>().as_ptr();
        // SAFETY: in bounds as asserted. A stream may write a word meanwhile, of which either value will do.
        unsafe { std::ptr::copy_nonoverlapping(from.add(offset), bytes.as_mut_ptr(), bytes.len()) };
    }

    /// Writes `entries` from the offset `first`, in the list whose `header` lies at `offset`. The caller
    /// touches those bytes.
    pub(super) fn store_list(
        &mut self,
        offset: usize,
        header: ListHeader,
        first: usize,
        entries: impl Iterator<Item = Entry>,
    ) {
        self.store(offset + offset_of!(ListHeader, version), header.version | 1);
        fence(Ordering::Release);
        for (at, entry) in (first..).step_by(size_of::<Entry>()).zip(entries) {
            self.store_entry(at, entry);
        }
        self.store(offset + offset_of!(ListHeader, count), header.count);
        self.store(offset + offset_of!(ListHeader, is_whole), header.is_whole);
        fence(Ordering::Release);
        self.store(offset + offset_of!(ListHeader, version), header.version);
    }

    pub(super) fn touch(&mut self, offset: usize) {
        self.touch_all(offset..offset + 1);
    }

    /// Has `bytes` copied to the GPU again.
    #[inline]
    pub(super) fn touch_all(&mut self, bytes: Range<usize>) {
        let parts = parts_of(bytes);
        if parts.end > self.changed.len() {
            self.changed.resize(parts.end, 0);
        }
        self.clock += 1;
        self.changed[parts].fill(self.clock);
    }

    pub(super) fn slot_offset(base: u64) -> usize {
        let index = table_index(base).and_then(|index| usize::try_from(index).ok());
        offset_of!(Tables, slots)
            + index.expect("a placed object lies in a class region") * size_of::<Entry>()
    }

    /// Tells kernels that bounds smaller than an object's may be a pooled object's.
    pub(super) fn announce_pools(&mut self, gap: u32) {
        set_uncopied!(self.pool_gap = gap);
        set_uncopied!(self.pools = 1);
    }

    /// Tells kernels that the bytes behind a part may be legal for another pointer.
    pub fn open_gaps(&mut self) {
        set_uncopied!(self.gaps_in_use = 1);
    }

    /// What kernels may assume of the gaps between pooled objects.
    pub fn pool_gap(&self) -> u32 {
        self.header.pool_gap
    }

    /// Lets the kernels that look things up in the tables at `reader` use the shadow at `address`.
    pub fn set_shadow(&mut self, address: u64, reader: u64) {
        if (self.header.shadow, self.header.shadow_reader) != (address, reader) {
            (self.header.shadow, self.header.shadow_reader) = (address, reader);
            // Kernels read the two at once.
            let pair = Entry {
                base: address,
                size: reader,
            };
            self.write_entry(offset_of!(Tables, header.shadow), pair);
        }
    }

    /// Tells kernels whether the shadow may be out of date for some of them.
    pub fn pause_shadow(&mut self, paused: bool) {
        set_uncopied!(self.shadow_paused = paused.into());
    }

    /// How many ranges have been added to the ring of arrivals.
    pub fn arrivals(&self) -> u32 {
        self.header.arrivals
    }

    pub(super) fn add_arrival(&mut self, range: Range<u64>) {
        let index = self.header.arrivals as usize % ARRIVALS;
        let entry = Entry::from(range);
        self.store(
            offset_of!(Tables, arrivals) + index * size_of::<Entry>(),
            entry,
        );
        set_uncopied!(self.arrivals = self.header.arrivals.wrapping_add(1));
    }

    /// Tells kernels that no launch which came before any arrival is still running.
    pub(super) fn settle_arrivals(&mut self) {
        set_uncopied!(self.arrivals_settled = self.header.arrivals);
    }

    /// Marks the live object of `entry` as one that has parts, with its shadow at `offset`.
    pub(super) fn set_parts(&mut self, entry: Entry, offset: u64, placed: bool) {
        if placed {
            self.write_entry(Self::slot_offset(entry.base), entry.with_parts(offset));
        } else if let Ok(index) = self.find_foreign(entry.base) {
            self.foreign[index] = entry.with_parts(offset);
            self.publish_foreign(index..index + 1);
        }
    }

    fn find_foreign(&self, base: u64) -> Result<usize, usize> {
        self.foreign
            .binary_search_by_key(&base, |entry| entry.base & !Entry::PARTS)
    }

    /// Writes the entry of the slot that holds `address`.
    pub(super) fn set_entry(&mut self, address: u64, entry: Entry) {
        self.write_entry(Self::slot_offset(address), entry);
    }

    /// Reads the entry of the slot that holds `base`.
    pub fn slot(&self, base: u64) -> Entry {
        // SAFETY: the offset is that of an entry. Volatile, since a stream may write it.
        unsafe {
            self.tables
                .byte_add(Self::slot_offset(base))
                .cast::<Entry>()
                .read_volatile()
        }
    }

    /// Announces that a stream will write the size in the entry of `base`, and gives that field's
    /// offset in the tables.
    pub(crate) fn size_for_stream(&mut self, base: u64) -> usize {
        let offset = Self::slot_offset(base) + offset_of!(Entry, size);
        self.touch(offset);
        offset
    }

    /// Announces that a stream will pass a new stamp. Gives an offset, and what it must store there.
    pub(crate) fn stamp_for_stream(&mut self) -> (usize, u64) {
        let next = (self.header.passed | Entry::UNSTAMPED).wrapping_add(1);
        self.header.passed = next.max(1 << Entry::STAMP_SHIFT) | Entry::UNSTAMPED;
        let offset = offset_of!(Tables, header.passed);
        self.touch(offset);
        (offset, self.header.passed)
    }

    /// Adds or replaces the foreign entry at `base`. If the table is full, the object stays
    /// unknown to kernels, and the result is false.
    pub(super) fn set_foreign(&mut self, base: u64, size: u64) -> bool {
        let entry = Entry { base, size };
        match self.find_foreign(base) {
            Ok(index) => {
                self.foreign[index] = entry;
                self.publish_foreign(index..index + 1);
            }
            Err(_) if self.foreign.len() == FOREIGN_ENTRIES => return false,
            Err(index) => {
                self.foreign.insert(index, entry);
                self.publish_foreign(index..self.foreign.len());
            }
        }
        true
    }

    pub(super) fn remove_foreign(&mut self, base: u64) {
        if let Ok(index) = self.find_foreign(base) {
            self.foreign.remove(index);
            self.publish_foreign(index..self.foreign.len());
        }
    }

    fn publish_foreign(&mut self, indexes: Range<usize>) {
        self.begin_change();
        if self.header.foreign_version.is_multiple_of(2) {
            self.step_foreign_version();
        }
        for index in indexes {
            self.write_entry(
                offset_of!(Tables, foreign) + index * size_of::<Entry>(),
                self.foreign[index],
            );
        }
        let count = u32::try_from(self.foreign.len()).expect("the table's length fits");
        self.write(offset_of!(Tables, header.foreign_count), count);
        self.end_change();
    }

    pub(super) fn begin_change(&mut self) {
        self.open_changes += 1;
    }

    pub(super) fn end_change(&mut self) {
        self.open_changes -= 1;
        if self.open_changes == 0 && !self.header.foreign_version.is_multiple_of(2) {
            self.step_foreign_version();
        }
    }

    fn step_foreign_version(&mut self) {
        self.header.foreign_version = self.header.foreign_version.wrapping_add(1);
        fence(Ordering::Release);
        self.write(
            offset_of!(Tables, header.foreign_version),
            self.header.foreign_version,
        );
        fence(Ordering::Release);
    }

    /// Grows with every change.
    pub fn clock(&self) -> u64 {
        self.clock
    }

    /// Whether some of `bytes` may have changed since it read `then`.
    pub(crate) fn has_changed(&self, bytes: Range<usize>, then: u64) -> bool {
        self.changed[parts_of(bytes)].iter().any(|&at| at > then)
    }

    /// Byte ranges that cover all changes since the clock read `then`.
    pub fn changes_since(&self, then: u64) -> Vec<Range<usize>> {
        let mut runs: Vec<Range<usize>> = Vec::new();
        for part in (0..self.changed.len()).filter(|&part| self.changed[part] > then) {
            let bytes = part * PART_BYTES..(part + 1) * PART_BYTES;
            let crowded = runs.len() >= MAX_RUNS;
            // The log lies between the tables and the lists.
            let adjoins = |last: &Range<usize>| {
                (last.start < size_of::<Tables>()) == (bytes.start < size_of::<Tables>())
                    && (crowded || bytes.start - last.end < MERGE_BYTES)
            };
            match runs.last_mut() {
                Some(last) if adjoins(last) => last.end = bytes.end,
                _ => runs.push(bytes),
            }
        }
        runs
    }
}
