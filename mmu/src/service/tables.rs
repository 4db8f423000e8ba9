//! Page tables that the worker edits while it can, and this process otherwise.
//!
//! Pages stay mapped when the process that mapped them ends. Only its imports go with it, and each
//! is made again when next needed.

use super::link::{Link, State};
use crate::{DriverError, Gpu, Mapping, MemoryId, PageTables};
use gpusafe_uapi::nvidia::STATUS_NO_MEMORY;
use gpusafe_uapi::protocol::{Failure, Op, Pages};
use rustc_hash::FxHashMap;
use std::ops::Range;
use std::os::fd::BorrowedFd;

pub(super) type Opener = Box<dyn Fn() -> Result<Box<dyn PageTables>, DriverError> + Send>;

/// Who has imported a piece of memory.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Importer {
    Worker(u64),
    ThisProcess(MemoryId),
}

pub(super) struct LinkedTables {
    link: Link,
    open: Opener,
    own: Option<Box<dyn PageTables>>,
    importers: FxHashMap<MemoryId, Importer>,
    last_memory: u32,
}

/// Has the worker edit the page tables. If it cannot, this process does so from then on.
fn edit(state: &mut State, op: Op, exported: Option<BorrowedFd<'_>>) -> Result<(), DriverError> {
    match state.ask(op, exported) {
        Some(Ok(_)) => Ok(()),
        Some(Err(Failure::OverQuota)) => Err(DriverError::OverQuota),
        Some(Err(Failure::OutOfMemory)) => Err(DriverError::Status {
            call: "the worker's call",
            status: STATUS_NO_MEMORY,
        }),
        Some(Err(Failure::Other(cause))) => {
            state.no_tables = Some(cause);
            Err(DriverError::Interrupted)
        }
        None => Err(DriverError::Interrupted),
    }
}

impl LinkedTables {
    pub fn new(link: Link, open: Opener) -> Self {
        Self {
            link,
            open,
            own: None,
            importers: FxHashMap::default(),
            last_memory: 0,
        }
    }

    fn own(&mut self) -> Result<&mut Box<dyn PageTables>, DriverError> {
        let own = self.own.take().map_or_else(&self.open, Ok)?;
        Ok(self.own.insert(own))
    }
}

impl PageTables for LinkedTables {
    fn import(&mut self, gpu: Gpu, exported: BorrowedFd<'_>) -> Result<MemoryId, DriverError> {
        self.last_memory = self.last_memory.wrapping_add(1);
        let number = self.last_memory;
        let mut state = self.link.state();
        let by_worker = state.editor().map(|worker| {
            edit(&mut state, Op::Import(gpu.uuid, number), Some(exported)).map(|()| worker)
        });
        drop(state);
        let importer = match by_worker {
            None | Some(Err(DriverError::Interrupted)) => {
                Importer::ThisProcess(self.own()?.import(gpu, exported)?)
            }
            Some(worker) => Importer::Worker(worker?),
        };
        self.importers.insert(MemoryId(number), importer);
        Ok(MemoryId(number))
    }

    fn forget(&mut self, memory: MemoryId) -> Result<(), DriverError> {
        match self.importers.remove(&memory) {
            Some(Importer::ThisProcess(memory)) => self.own()?.forget(memory),
            // Waited for, since the next allocation may need this very memory.
            Some(Importer::Worker(_)) => {
                self.link.ask(Op::Forget(memory.0));
                Ok(())
            }
            None => Ok(()),
        }
    }

    fn map(&mut self, gpu: Gpu, mapping: Mapping) -> Result<(), DriverError> {
        self.map_all(gpu, &[mapping])
    }

    /// The mappings are all of one piece of memory.
    fn map_all(&mut self, gpu: Gpu, mappings: &[Mapping]) -> Result<(), DriverError> {
        let Some((last, earlier)) = mappings.split_last() else {
            return Ok(());
        };
        let mut state = self.link.state();
        match (self.importers.get(&last.memory), state.editor()) {
            (Some(&Importer::Worker(importer)), Some(editor)) if importer == editor => {
                let op = |mapping: &Mapping| {
                    let pages = Pages {
                        addresses: mapping.pages.clone(),
                        memory: mapping.memory.0,
                        offset: mapping.offset,
                        writable: mapping.writable,
                    };
                    Op::Map(gpu.uuid, pages)
                };
                let admit = state.unadmitted.map(|bytes| Op::Admit { bytes });
                for op in admit.into_iter().chain(earlier.iter().map(op)) {
                    state.push(op);
                }
                edit(&mut state, op(last), None)
            }
            (Some(&Importer::ThisProcess(memory)), None) => {
                drop(state);
                let own = self.own()?;
                (mappings.iter().cloned())
                    .try_for_each(|mapping| own.map(gpu, Mapping { memory, ..mapping }))
            }
            _ => Err(DriverError::Stale),
        }
    }

    /// The pages are unmapped even if the error is [`DriverError::Interrupted`].
    fn unmap(&mut self, gpu: Gpu, pages: Range<u64>) -> Result<(), DriverError> {
        let mut state = self.link.state();
        let by_worker =
            (state.editor()).map(|_| edit(&mut state, Op::Unmap(gpu.uuid, pages.clone()), None));
        drop(state);
        if matches!(by_worker, None | Some(Err(DriverError::Interrupted))) {
            self.own()?.unmap(gpu, pages)?;
        }
        by_worker.unwrap_or(Ok(()))
    }
}
