//! The runtime's own registry and table writer, at work on memory of the test.

use std::ptr::NonNull;

use gpusafe_memory::heap::BLOCK_BYTES;
use gpusafe_memory::objects::{Object, Registry, Source, State, TableWriter};
use gpusafe_ptx::Resolved;
use gpusafe_uapi::address::{CLASSES, WINDOW_BYTES, class_of};
use gpusafe_uapi::device::{LISTS, TablesHeader};
use memmap2::MmapMut;

use crate::memory::Bytes;

/// The tables are compared in pieces of this size.
const PIECE_BYTES: usize = 256;

/// What the program has done to an object.
#[derive(Clone, Copy, Debug)]
pub enum Event {
    Allocated { base: u64, size: u64 },
    Freed { base: u64 },
    WindowOpened { start: u64 },
}

pub struct Host {
    /// Comes first, so that it is dropped before the memory that it writes.
    registry: Registry,
    tables: MmapMut,
    events: Vec<Event>,
    /// The tables as [`Host::publish`] saw them last, and the writer's clock then.
    published: Bytes,
    clock: u64,
}

impl Default for Host {
    fn default() -> Self {
        let bytes = usize::try_from(LISTS.end).expect("a 64-bit host");
        let mut tables = MmapMut::map_anon(bytes).expect("addresses for the tables");
        let owned = CLASSES.map(|class| 1 << class).sum();
        let start = NonNull::from(&mut tables[..]).cast();
        // SAFETY: the mapping is zeroed, has this length, and outlives the registry.
        let writer = unsafe { TableWriter::new(start, owned, false) };
        Self {
            registry: Registry::new(writer, owned, Default::default()),
            tables,
            events: Vec::new(),
            published: Bytes::filled(0),
            clock: 0,
        }
    }
}

/// A registry cannot be copied, so a clone is told the same events.
impl Clone for Host {
    fn clone(&self) -> Self {
        let mut clone = Self::default();
        self.events.iter().for_each(|&event| clone.tell(event));
        Self {
            published: self.published.clone(),
            clock: self.clock,
            ..clone
        }
    }
}

impl std::fmt::Debug for Host {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.events.fmt(f)
    }
}

impl Host {
    pub fn tell(&mut self, event: Event) {
        self.events.push(event);
        match event {
            Event::WindowOpened { start } => {
                (self.registry).open_window(start..start + WINDOW_BYTES, 0, true);
            }
            Event::Allocated { base, size } if self.registry.is_tagged(base) => {
                self.registry
                    .reserve_entry(base)
                    .expect("room in the tables");
                self.registry.insert_tagged(Object {
                    placed: true,
                    extent: base..base + size.next_multiple_of(BLOCK_BYTES),
                    ..Object::new(base, size, Source::Device, Default::default())
                });
            }
            Event::Allocated { base, size } => self.registry.insert(Object {
                placed: class_of(base).is_some(),
                ..Object::new(base, size, Source::Device, Default::default())
            }),
            Event::Freed { base } => {
                self.registry.end(base, State::Freed(Default::default()));
                self.registry.withdraw(base);
            }
        }
    }

    pub fn resolve(&self, pointer: u64) -> Resolved {
        self.registry.resolve(pointer)
    }

    /// Gives `write` the offset and value of each byte that has changed. What a test has written to
    /// the other bytes stays.
    pub fn publish(&mut self, mut write: impl FnMut(u64, u8)) {
        let writer = &self.registry.tables;
        let header = 0..size_of::<TablesHeader>();
        for run in writer.changes_since(self.clock).into_iter().chain([header]) {
            for start in run.step_by(PIECE_BYTES) {
                let (now, mut before) = (&self.tables[start..][..PIECE_BYTES], [0; PIECE_BYTES]);
                self.published.read(start as u64, &mut before);
                if now != before {
                    let bytes = (start as u64..).zip(now).zip(before);
                    bytes
                        .filter(|&((_, &now), before)| now != before)
                        .for_each(|((at, &now), _)| write(at, now));
                    self.published.write(start as u64, now);
                }
            }
        }
        self.clock = writer.clock();
    }
}
