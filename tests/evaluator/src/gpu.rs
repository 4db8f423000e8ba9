//! Global memory, with the tables and the log that the runtime keeps.

use std::collections::BTreeMap;
use std::mem::offset_of;
use std::ops::Range;
use std::rc::Rc;

use gpusafe_uapi::address::{CLASS_SHIFT, PAGE_BYTES, REGION_BYTES, WINDOW_BYTES};
use gpusafe_uapi::address::{class_of, slot_bytes};
use gpusafe_uapi::device::{
    DEFAULT_METADATA_ADDRESS, LISTS, LOG_RECORDS, Metadata, Record, Tables,
};
use gpusafe_uapi::heap::Heap;

use super::host::{Event, Host};
use super::memory::{Bytes, holds, to_generic};
use gpusafe_ptx::Resolved;
use gpusafe_ptx::ir::StateSpace;

/// Where the driver's own memory starts: above the class regions.
const DRIVER_MEMORY: u64 = 0x7e00_0000_0000;
/// The class of small objects. Its slots are a window each, so no two objects are neighbours.
const SMALL_CLASS: u64 = 9;
const ALIGNMENT: u64 = 512;

/// The address of a field of the metadata block.
macro_rules! metadata {
    ($($field:ident).+) => {
        DEFAULT_METADATA_ADDRESS + offset_of!(Metadata, $($field).+) as u64
    };
}

/// An object in global memory that the host knows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Object {
    /// Its first byte.
    pub base: u64,
    /// Its size.
    pub size: u64,
    /// It has not been freed.
    pub live: bool,
}

/// One context's memory. It starts as zeroes, and a clone is a snapshot.
#[derive(Clone, Debug)]
pub struct Gpu {
    pub(crate) bytes: Bytes,
    /// The end of each range that kernels can reach, by its start.
    mapped: BTreeMap<u64, u64>,
    /// What the oracle goes by.
    objects: BTreeMap<u64, Object>,
    /// What writes the tables, and answers about a launch's arguments.
    host: Rc<Host>,
    /// Generic addresses of module variables. Modules share those of the same name, so that an
    /// instrumented module finds its original's.
    pub(crate) symbols: BTreeMap<String, Range<u64>>,
    /// The device heap, or zero.
    pub heap: u64,
    next_driver: u64,
    next_constant: u64,
}

impl Default for Gpu {
    fn default() -> Self {
        let mut gpu = Self {
            bytes: Bytes::filled(0),
            mapped: BTreeMap::new(),
            objects: BTreeMap::new(),
            host: Rc::default(),
            symbols: BTreeMap::new(),
            heap: 0,
            next_driver: DRIVER_MEMORY,
            next_constant: to_generic(StateSpace::Const, 0),
        };
        gpu.map(Self::METADATA, size_of::<Metadata>() as u64);
        gpu.refresh_tables();
        gpu
    }
}

impl Gpu {
    /// Where the metadata block lies.
    pub const METADATA: u64 = DEFAULT_METADATA_ADDRESS;

    /// Places an object as `cudaMalloc` does under gpusafe, far from all others.
    pub fn alloc(&mut self, size: u64) -> u64 {
        let class = (SMALL_CLASS..)
            .find(|&class| slot_bytes(class) >= 4 * size)
            .unwrap_or_default();
        let slots = REGION_BYTES / slot_bytes(class);
        let scattered = (self.objects.len() as u64 + 1).wrapping_mul(0x9e37_79b9);
        let slot =
            (class << CLASS_SHIFT) + (slots / 4 + scattered % (slots / 2)) * slot_bytes(class);
        let base = slot + slot_bytes(class) / 2 - size.next_multiple_of(ALIGNMENT);
        self.alloc_at(base, size)
    }

    /// Makes an object at `base`: a placed one inside a class region, else a foreign one.
    pub fn alloc_at(&mut self, base: u64, size: u64) -> u64 {
        let first_page = base - base % PAGE_BYTES;
        self.map(
            first_page,
            (base + size).next_multiple_of(PAGE_BYTES) - first_page,
        );
        self.publish(Object {
            base,
            size,
            live: true,
        });
        base
    }

    /// Opens a window, in which [`Gpu::alloc_at`] makes tagged objects. Its list keeps all that are
    /// freed, as while the GPU is behind.
    pub fn open_window(&mut self, start: u64) {
        self.map(Self::METADATA + LISTS.start, LISTS.end - LISTS.start);
        self.map(start, WINDOW_BYTES);
        Rc::make_mut(&mut self.host).tell(Event::WindowOpened { start });
    }

    /// Makes an object that gpusafe did not place, such as managed memory, next to the last one.
    pub fn alloc_foreign(&mut self, size: u64) -> u64 {
        let base = self.alloc_untracked(size);
        self.alloc_at(base, size)
    }

    /// Maps memory that is in no table.
    pub fn alloc_untracked(&mut self, size: u64) -> u64 {
        self.reserve(StateSpace::Global, size, ALIGNMENT)
    }

    /// Makes an object that holds `words`.
    pub fn alloc_words(&mut self, words: &[u32]) -> u64 {
        let base = self.alloc(size_of_val(words) as u64);
        self.write_words(base, words);
        base
    }

    /// Makes a device heap for modules that call `malloc`, and gives its address.
    pub fn alloc_heap(&mut self, bytes: u64, limit: u64) -> u64 {
        self.heap = self.alloc_untracked(bytes);
        let header = Heap::new(self.heap, bytes, limit, 0x5eed_0fa1_1ea7);
        self.write(self.heap, &header.to_bytes());
        self.heap
    }

    /// Frees the object at `base`. Its pages stay, so that a missed check shows as a wrong result.
    pub fn free(&mut self, base: u64) {
        self.publish(Object {
            live: false,
            ..self.objects[&base]
        });
    }

    /// Sets `provenance=strict`.
    pub fn set_strict(&mut self, strict: bool) {
        self.write_words(metadata!(tables.header.strict), &[strict.into()]);
    }

    /// Tells kernels that the program has pools, which leave no gap between their objects.
    pub fn announce_pools(&mut self) {
        self.write_words(metadata!(tables.header.pools), &[1]);
        self.write_words(metadata!(tables.header.pool_gap), &[0]);
    }

    /// The objects, freed ones too, by address.
    pub fn objects(&self) -> impl Iterator<Item = &Object> {
        self.objects.values()
    }

    /// The generic address of a loaded module's `.global` or `.const` variable.
    pub fn symbol(&self, name: &str) -> Option<u64> {
        self.symbols.get(name).map(|range| range.start)
    }

    /// Copies bytes in.
    pub fn write(&mut self, address: u64, bytes: &[u8]) {
        self.bytes.write(address, bytes);
    }

    /// Copies 32-bit words in.
    pub fn write_words(&mut self, address: u64, words: &[u32]) {
        let bytes: Vec<u8> = words.iter().flat_map(|word| word.to_le_bytes()).collect();
        self.write(address, &bytes);
    }

    /// Copies bytes out.
    pub fn read(&self, address: u64, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        self.bytes.read(address, &mut bytes);
        bytes
    }

    /// Copies 32-bit words out.
    pub fn read_words(&self, address: u64, count: usize) -> Vec<u32> {
        (address..)
            .step_by(4)
            .take(count)
            .map(|at| self.read_u32(at))
            .collect()
    }

    /// Copies one 32-bit word out.
    pub fn read_u32(&self, address: u64) -> u32 {
        let mut bytes = [0; 4];
        self.bytes.read(address, &mut bytes);
        u32::from_le_bytes(bytes)
    }

    /// Copies one 64-bit word out.
    pub fn read_u64(&self, address: u64) -> u64 {
        u64::from(self.read_u32(address)) | u64::from(self.read_u32(address + 4)) << 32
    }

    /// The finished records in the log, oldest first.
    pub fn records(&self) -> Vec<Record> {
        let tickets = self.read_u32(metadata!(log.tickets)) as usize;
        let record = |ticket: usize| {
            let start =
                metadata!(log.records) + (ticket % LOG_RECORDS * size_of::<Record>()) as u64;
            macro_rules! field {
                ($read:ident $name:ident $(+ $extra:expr)?) => {
                    self.$read(start + offset_of!(Record, $name) as u64 $(+ $extra)?)
                };
            }
            Record {
                launch: field!(read_u64 launch),
                sequence: field!(read_u32 sequence),
                site: field!(read_u32 site),
                module: field!(read_u64 module),
                address: field!(read_u64 address),
                length: field!(read_u64 length),
                object_base: field!(read_u64 object_base),
                object_size: field!(read_u64 object_size),
                thread: [0, 4, 8].map(|axis| field!(read_u32 thread + axis)),
                block: [0, 4, 8].map(|axis| field!(read_u32 block + axis)),
                cause: field!(read_u32 cause),
                space: field!(read_u32 space),
            }
        };
        let kept =
            (tickets.saturating_sub(LOG_RECORDS)..tickets).map(|ticket| (ticket, record(ticket)));
        kept.filter(|(ticket, record)| record.sequence as usize == ticket + 1)
            .map(|(_, record)| record)
            .collect()
    }

    /// What the runtime answers about a pointer argument.
    pub fn resolve(&self, pointer: u64) -> Resolved {
        self.host.resolve(pointer)
    }

    /// Tables that list nothing, as a copy that lags may.
    pub fn empty_tables(&mut self) -> u64 {
        let tables = self.reserve(StateSpace::Global, size_of::<Tables>() as u64, WINDOW_BYTES);
        let owned = offset_of!(Tables, header.owned_classes) as u64;
        self.write(tables + owned, &self.read(metadata!(tables) + owned, 8));
        tables
    }

    /// Maps the next free bytes of the driver's memory or of the constant bank.
    pub(crate) fn reserve(&mut self, space: StateSpace, size: u64, align: u64) -> u64 {
        let next = if space == StateSpace::Const {
            &mut self.next_constant
        } else {
            &mut self.next_driver
        };
        let base = next.next_multiple_of(align);
        *next = base + size;
        self.map(base, size);
        base
    }

    /// Whether the hardware allows this access.
    pub(crate) fn allows(&self, address: u64, length: u64, write: bool) -> bool {
        let tables = metadata!(tables)..metadata!(tables) + size_of::<Tables>() as u64;
        let mut ranges = self.mapped.range(..=address).rev();
        ranges.any(|(&start, &end)| holds(&(start..end), address, length))
            && !(write && tables.contains(&address))
    }

    /// Whether a correct program may make this access, if nothing is known of its pointer.
    pub(crate) fn is_legal(&self, address: u64, length: u64) -> bool {
        match self
            .at_or_below(address)
            .filter(|object| address < object.base + object.size)
        {
            Some(object) => object.live && address + length <= object.base + object.size,
            None => class_of(address).is_none() && self.allows(address, length, false),
        }
    }

    fn at_or_below(&self, address: u64) -> Option<&Object> {
        self.objects
            .range(..=address)
            .next_back()
            .map(|(_, object)| object)
    }

    fn map(&mut self, base: u64, size: u64) {
        let end = self.mapped.entry(base).or_default();
        *end = (base + size).max(*end);
    }

    fn publish(&mut self, object: Object) {
        let Object { base, size, live } = object;
        self.objects.insert(base, object);
        let event = if live {
            Event::Allocated { base, size }
        } else {
            Event::Freed { base }
        };
        Rc::make_mut(&mut self.host).tell(event);
        self.refresh_tables();
    }

    fn refresh_tables(&mut self) {
        let write = |offset, byte| self.bytes.write(metadata!(tables) + offset, &[byte]);
        Rc::make_mut(&mut self.host).publish(write);
    }
}
