//! Writes the tables that kernels read, and remembers which parts changed when.

use std::mem::offset_of;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::atomic::{Ordering, fence};

use gpusafe_uapi::address::table_index;
use gpusafe_uapi::device::{ARRIVALS, Entry, FOREIGN_ENTRIES, Tables, TablesHeader};

/// Changes are tracked, and copied to the GPU, in parts of this size.
const PART_BYTES: usize = 4096;
/// With more separate changes than this, one long copy is cheaper than many short ones.
const MOST_RUNS: usize = 32;
/// The most that kernels are told of the gaps between pooled objects.
const WIDEST_GAP: u32 = 256;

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
    /// # Safety
    /// `tables` is zeroed, outlives the writer, and has no other writer on the host.
    pub unsafe fn new(tables: NonNull<Tables>, owned_classes: u64, strict: bool) -> Self {
        let changed = vec![0; size_of::<Tables>().div_ceil(PART_BYTES)];
        let mut writer = Self {
            tables,
            foreign: Vec::new(),
            header: TablesHeader::default(),
            clock: 0,
            changed,
        };
        writer.write(offset_of!(Tables, header.owned_classes), owned_classes);
        writer.write(offset_of!(Tables, header.strict), u32::from(strict));
        writer
    }

    fn write<T: Copy>(&mut self, offset: usize, value: T) {
        self.store(offset, value);
        self.touch(offset);
    }

    /// Writes without having the GPU's copy refreshed.
    fn store<T: Copy>(&mut self, offset: usize, value: T) {
        assert!(offset + size_of::<T>() <= size_of::<Tables>());
        // SAFETY: in bounds as asserted; callers pass the offset of a field of type `T`.
        unsafe {
            self.tables
                .byte_add(offset)
                .cast::<T>()
                .write_volatile(value)
        };
    }

    /// Writes an entry with one store, so that a GPU never sees half of it.
    fn write_entry(&mut self, offset: usize, entry: Entry) {
        // SAFETY: both types are 16 plain bytes with the same alignment.
        self.write(offset, unsafe {
            std::mem::transmute::<Entry, std::arch::x86_64::__m128i>(entry)
        });
    }

    fn touch(&mut self, offset: usize) {
        self.clock += 1;
        self.changed[offset / PART_BYTES] = self.clock;
    }

    fn slot_offset(base: u64) -> usize {
        let index = table_index(base).and_then(|index| usize::try_from(index).ok());
        offset_of!(Tables, slots)
            + index.expect("a placed object lies in a class region") * size_of::<Entry>()
    }

    /// Tells kernels that bounds smaller than an object's may be a pooled object's.
    pub fn announce_pools(&mut self, gap: u32) {
        set_uncopied!(self.pool_gap = gap);
        set_uncopied!(self.pools = 1);
    }

    /// Tells kernels that the bytes behind a part may be legal for another pointer.
    pub fn open_gaps(&mut self) {
        set_uncopied!(self.gaps_in_use = 1);
    }

    /// What kernels may assume of the gaps between pooled objects.
    pub fn pool_gap(&self) -> u32 {
        if self.header.pools == 0 {
            WIDEST_GAP
        } else {
            self.header.pool_gap
        }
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

    pub fn pause_shadow(&mut self, paused: bool) {
        set_uncopied!(self.shadow_paused = paused.into());
    }

    pub fn arrivals(&self) -> u32 {
        self.header.arrivals
    }

    pub fn add_arrival(&mut self, range: Range<u64>) {
        let index = self.header.arrivals as usize % ARRIVALS;
        let entry = Entry {
            base: range.start,
            size: range.end - range.start,
        };
        self.store(
            offset_of!(Tables, arrivals) + index * size_of::<Entry>(),
            entry,
        );
        set_uncopied!(self.arrivals = self.header.arrivals.wrapping_add(1));
    }

    /// Tells kernels that no launch which came before any arrival is still running.
    pub fn settle_arrivals(&mut self) {
        set_uncopied!(self.arrivals_settled = self.header.arrivals);
    }

    /// Marks the live object of `entry` as one that has parts, with its shadow at `offset`.
    pub fn set_parts(&mut self, entry: Entry, offset: u64, placed: bool) {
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

    pub fn set_slot(&mut self, base: u64, size: u64) {
        self.write_entry(Self::slot_offset(base), Entry { base, size });
    }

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
    pub fn lend_slot(&mut self, base: u64) -> usize {
        let offset = Self::slot_offset(base) + offset_of!(Entry, size);
        self.touch(offset);
        offset
    }

    /// Adds or replaces the foreign entry at `base`. If the table is full, the object stays
    /// unknown to kernels, and the result is false.
    pub fn set_foreign(&mut self, base: u64, size: u64) -> bool {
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

    pub fn remove_foreign(&mut self, base: u64) {
        if let Ok(index) = self.find_foreign(base) {
            self.foreign.remove(index);
            self.publish_foreign(index..self.foreign.len());
        }
    }

    fn publish_foreign(&mut self, indexes: Range<usize>) {
        self.step_foreign_version();
        for index in indexes {
            self.write_entry(
                offset_of!(Tables, foreign) + index * size_of::<Entry>(),
                self.foreign[index],
            );
        }
        let count = u32::try_from(self.foreign.len()).expect("the table's length fits");
        self.write(offset_of!(Tables, header.foreign_count), count);
        self.step_foreign_version();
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

    /// Byte ranges that cover all changes since the clock read `then`.
    pub fn changes_since(&self, then: u64) -> Vec<Range<usize>> {
        let mut runs: Vec<Range<usize>> = Vec::new();
        for part in (0..self.changed.len()).filter(|&part| self.changed[part] > then) {
            let bytes = part * PART_BYTES..((part + 1) * PART_BYTES).min(size_of::<Tables>());
            let crowded = runs.len() == MOST_RUNS;
            match runs.last_mut() {
                Some(last) if crowded || last.end == bytes.start => last.end = bytes.end,
                _ => runs.push(bytes),
            }
        }
        runs
    }
}
