//! The worker's half of the allocator: draws a client's windows, and edits its page tables.

use crate::request::{HUGE_PAGE_BYTES, SLAB_BYTES};
use crate::space::{Space, secret_rng};
use crate::{DriverError, Error, Gpu, Mapping, MemoryId, PageTables};
use gpusafe_uapi::address::{CLASSES, PAGE_BYTES, REGION_BYTES, SLOT_ENTRIES};
use gpusafe_uapi::protocol::{Answer, Failure, Need, Op, Uuid};
use std::collections::HashMap;
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};

/// Each object has one window, and each slab keeps a few more open.
const MAX_WINDOWS: u64 = 4 * SLOT_ENTRIES;
const MAX_IMPORTS: u64 = SLOT_ENTRIES;

/// Serves one client, and trusts none of its numbers.
pub struct Placer {
    space: Space,
    tables: Option<Box<dyn PageTables>>,
    /// By the client's numbers. The driver's handles stay here.
    imports: HashMap<u32, MemoryId>,
}

fn refusal(reason: &str) -> Failure {
    Failure::Other(reason.to_owned())
}

fn failure(error: DriverError) -> Failure {
    match error.into() {
        Error::OutOfMemory => Failure::OutOfMemory,
        other => Failure::Other(other.to_string()),
    }
}

fn whole_pages(range: &Range<u64>) -> Result<Range<u64>, Failure> {
    let whole = !range.is_empty() && (range.start | range.end).is_multiple_of(PAGE_BYTES);
    (whole.then(|| range.clone())).ok_or_else(|| refusal("a range is not of whole pages"))
}

/// The driver goes by the UUID. The ordinal means something only to the client's CUDA.
fn gpu(uuid: Uuid) -> Gpu {
    Gpu { ordinal: 0, uuid }
}

impl Placer {
    /// For a client that has reserved the regions of `classes`, a bit each.
    pub fn new(classes: u64, tables: Option<Box<dyn PageTables>>) -> Self {
        let classes = CLASSES.filter(|class| classes >> class & 1 == 1);
        Self {
            space: Space::new(classes, secret_rng()),
            tables,
            imports: HashMap::new(),
        }
    }

    /// Does what `op` asks about addresses and pages. `descriptor` gives what an import needs.
    pub fn apply(&mut self, op: &Op, descriptor: impl FnOnce() -> Option<OwnedFd>) -> Answer {
        match op {
            Op::Draw(need) => return self.draw(need),
            Op::Opened(_) if self.space.windows() as u64 >= MAX_WINDOWS => {
                return Err(refusal("too many windows"));
            }
            Op::Opened(window) => _ = self.space.claim_window(*window),
            Op::Closed(window) => self.space.release_window(*window),
            Op::Allocated(allocation) => self.space.claim_entry(allocation.base),
            Op::Freed(base) => self.space.release_entry(*base),
            Op::Import(uuid, number) => self.import(gpu(*uuid), *number, descriptor())?,
            Op::Forget(number) => {
                if let Some(memory) = self.imports.remove(number) {
                    self.tables()?.forget(memory).map_err(failure)?;
                }
            }
            Op::Map(uuid, pages) => {
                let memory = self.imports.get(&pages.memory);
                let mapping = Mapping {
                    pages: whole_pages(&pages.addresses)?,
                    memory: *memory.ok_or_else(|| refusal("no memory has this number"))?,
                    offset: pages.offset,
                    writable: pages.writable,
                };
                self.tables()?.map(gpu(*uuid), mapping).map_err(failure)?;
            }
            Op::Unmap(uuid, pages) => {
                let pages = whole_pages(pages)?;
                self.tables()?.unmap(gpu(*uuid), pages).map_err(failure)?;
            }
            Op::Admit { .. } | Op::Finding(_) | Op::Activity(_) => {}
        }
        Ok(None)
    }

    /// Lets go of the client's address space and memory. Its pages stay as they are.
    pub fn release(&mut self) {
        self.tables = None;
        self.imports.clear();
    }

    fn tables(&mut self) -> Result<&mut Box<dyn PageTables>, Failure> {
        (self.tables.as_mut()).ok_or_else(|| refusal("the worker has no page tables to edit"))
    }

    /// The window stays free until the client says that it has opened it.
    fn draw(&mut self, need: &Need) -> Answer {
        let window = match *need {
            Need::Alone {
                bytes: bytes @ 1..=REGION_BYTES,
            } if bytes.is_multiple_of(HUGE_PAGE_BYTES) => self.space.lone_window(bytes, usize::MAX),
            Need::Slab(ref offsets) if offsets.end <= SLAB_BYTES => {
                self.space.shared_window(&whole_pages(offsets)?)
            }
            _ => return Err(refusal("no window has this size")),
        };
        Ok(window.inspect(|&window| self.space.release_window(window)))
    }

    fn import(&mut self, gpu: Gpu, number: u32, exported: Option<OwnedFd>) -> Result<(), Failure> {
        let exported = exported.ok_or_else(|| refusal("an import came without a descriptor"))?;
        if self.imports.contains_key(&number) || self.imports.len() as u64 >= MAX_IMPORTS {
            return Err(refusal("this number is taken, or too many are"));
        }
        let memory = self.tables()?.import(gpu, exported.as_fd());
        self.imports.insert(number, memory.map_err(failure)?);
        Ok(())
    }
}
