//! Carries out the allocator's decisions: makes physical memory, windows and pages.

use crate::request::{BIG_PAGE_BYTES, HUGE_PAGE_BYTES};
use crate::{
    Aperture, DriverError, Error, Gpu, Granularity, Handle, Mapping, MemoryId, PageTables, Piece,
    Vmm,
};
use gpusafe_uapi::address::PAGE_BYTES;
use rustc_hash::FxHashMap;
use std::collections::BTreeSet;
use std::collections::hash_map::Entry;
use std::ops::Range;
use std::os::fd::AsFd;

/// One piece of physical memory.
#[derive(Clone, Copy)]
pub(crate) struct Block {
    pub gpu: Gpu,
    pub handle: Handle,
    pub bytes: u64,
    /// Whether its windows show single pages. Otherwise each window shows all of it.
    pub paged: bool,
}

impl From<Piece> for Block {
    fn from(Piece { gpu, handle, bytes }: Piece) -> Self {
        Self {
            gpu,
            handle,
            bytes,
            paged: false,
        }
    }
}

pub(crate) struct Mapper<V> {
    vmm: V,
    tables: Option<Box<dyn PageTables>>,
    imports: FxHashMap<Handle, MemoryId>,
    aperture: Option<Box<dyn Aperture>>,
    /// What that has imported.
    exposed: FxHashMap<Handle, MemoryId>,
    granularity: Granularity,
    /// Pairs of a device and a peer that may reach its memory.
    peers: BTreeSet<(i32, i32)>,
    physical_bytes: u64,
}

impl<V: Vmm> Mapper<V> {
    pub fn new(vmm: V, tables: Result<Box<dyn PageTables>, DriverError>) -> Self {
        let granularity = match &tables {
            Ok(_) => Granularity::Page,
            Err(error) => Granularity::Coarse(error.to_string()),
        };
        Self {
            vmm,
            tables: tables.ok(),
            imports: FxHashMap::default(),
            aperture: None,
            exposed: FxHashMap::default(),
            granularity,
            peers: BTreeSet::new(),
            physical_bytes: 0,
        }
    }

    pub fn granularity(&self) -> &Granularity {
        &self.granularity
    }

    pub fn physical_bytes(&self) -> u64 {
        self.physical_bytes
    }

    /// Makes all further blocks without page-table programming.
    pub fn fall_back(&mut self, cause: &Error) {
        if self.granularity == Granularity::Page {
            self.granularity = Granularity::Coarse(cause.to_string());
        }
    }

    /// New memory whose windows show all of it.
    pub fn create(&mut self, gpu: Gpu, bytes: u64) -> Result<Block, Error> {
        let handle = self.vmm.create(gpu.ordinal, bytes)?;
        self.physical_bytes += bytes;
        Ok(Block {
            gpu,
            handle,
            bytes,
            paged: false,
        })
    }

    /// New memory whose windows start with nothing mapped, if the driver allows that.
    pub fn create_paged(&mut self, gpu: Gpu, bytes: u64) -> Result<Block, Error> {
        let mut block = self.create(gpu, bytes)?;
        match self.import(block) {
            Ok(paged) => block.paged = paged,
            Err(Error::OutOfMemory) => {
                self.release(block);
                return Err(Error::OutOfMemory);
            }
            Err(cause) => self.fall_back(&cause),
        }
        Ok(block)
    }

    /// Lets the windows of `block` that are opened from now on show single pages.
    pub fn make_paged(&mut self, block: &mut Block) -> Result<(), Error> {
        block.paged = block.paged || self.import(*block)?;
        (block.paged.then_some(())).ok_or(Error::Unplaceable("this driver's guards are too coarse"))
    }

    /// Takes `block` into the page tables, unless guards are coarse.
    fn import(&mut self, block: Block) -> Result<bool, Error> {
        let fine = self.granularity == Granularity::Page;
        Ok(fine && self.memory(block)?.is_some())
    }

    /// The page tables' name for `block`, which is imported if need be.
    fn memory(&mut self, block: Block) -> Result<Option<MemoryId>, Error> {
        let Some(tables) = &mut self.tables else {
            return Ok(None);
        };
        if let Some(&memory) = self.imports.get(&block.handle) {
            return Ok(Some(memory));
        }
        let exported = self.vmm.export(block.handle)?;
        let memory = tables.import(block.gpu, exported.as_fd())?;
        self.imports.insert(block.handle, memory);
        // An export takes a millisecond, so a process that uses the aperture shares each with that.
        if let Some(aperture) = self.aperture.as_mut().filter(|_| !self.exposed.is_empty())
            && let Entry::Vacant(entry) = self.exposed.entry(block.handle)
            && let Ok(memory) = aperture.import(block.gpu, exported.as_fd())
        {
            entry.insert(memory);
        }
        Ok(Some(memory))
    }

    pub fn use_aperture(&mut self, aperture: Box<dyn Aperture>) {
        self.aperture = Some(aperture);
    }

    /// The aperture and its name for `block`, which is imported if need be.
    pub fn expose(&mut self, block: Block) -> Result<(&mut dyn Aperture, MemoryId), Error> {
        const NONE: Error = Error::Unplaceable("this driver does not let the host map GPU memory");
        if !self.exposed.contains_key(&block.handle) {
            let is_fine = self.granularity == Granularity::Page;
            let aperture = self.aperture.as_mut().filter(|_| is_fine).ok_or(NONE)?;
            let exported = self.vmm.export(block.handle)?;
            // One that takes nothing in is given up, since each try costs an export.
            let memory = (aperture.import(block.gpu, exported.as_fd()))
                .inspect_err(|_| _ = self.aperture.take_if(|_| self.exposed.is_empty()))?;
            self.exposed.insert(block.handle, memory);
        }
        let aperture = self.aperture.as_deref_mut().ok_or(NONE)?;
        Ok((aperture, self.exposed[&block.handle]))
    }

    pub fn forget(&mut self, block: Block) {
        if let Some((aperture, memory)) =
            (self.aperture.as_mut()).zip(self.exposed.remove(&block.handle))
        {
            log_failure("forget memory", aperture.forget(memory));
        }
        if let (Some(tables), Some(memory)) = (&mut self.tables, self.imports.remove(&block.handle))
        {
            log_failure("forget memory", tables.forget(memory));
        }
    }

    pub fn release(&mut self, block: Block) {
        self.forget(block);
        log_failure("release memory", self.vmm.release(block.handle));
        self.physical_bytes -= block.bytes;
    }

    pub fn open_window(&mut self, block: Block, window: u64) -> Result<(), Error> {
        self.vmm.map(window, block.bytes, block.handle)?;
        self.grant_access(block, window)
            .and_then(|()| self.unmap(block, window..window + block.bytes))
            .inspect_err(|_| self.close_window(block, window))
    }

    fn grant_access(&self, block: Block, window: u64) -> Result<(), Error> {
        let owner = block.gpu.ordinal;
        let peers = self
            .peers
            .iter()
            .filter(|pair| pair.0 == owner)
            .map(|pair| pair.1);
        std::iter::once(owner)
            .chain(peers)
            .try_for_each(|ordinal| self.set_access(block, window, ordinal, true))
    }

    pub fn set_access(
        &self,
        block: Block,
        window: u64,
        ordinal: i32,
        allow: bool,
    ) -> Result<(), Error> {
        Ok(self.vmm.set_access(window, block.bytes, ordinal, allow)?)
    }

    pub fn is_peer(&self, owner: i32, peer: i32) -> bool {
        self.peers.contains(&(owner, peer))
    }

    /// Sets whether windows of `owner` that are opened from now on let `peer` in.
    pub fn set_peer(&mut self, owner: i32, peer: i32, allow: bool) {
        if allow {
            self.peers.insert((owner, peer));
        } else {
            self.peers.remove(&(owner, peer));
        }
    }

    pub fn close_window(&self, block: Block, window: u64) {
        log_failure("close a window", self.vmm.unmap(window, block.bytes));
    }

    /// Maps `pages` to the very memory that CUDA believes is there.
    pub fn show(
        &mut self,
        block: Block,
        window: u64,
        pages: &Range<u64>,
        split: bool,
    ) -> Result<(), Error> {
        let run = |start: u64| match split {
            _ if start == pages.end => None,
            true => Some(start..end_of_run(start, pages.end)),
            false => Some(start..pages.end),
        };
        let runs = std::iter::successors(run(pages.start), |last| run(last.end));
        self.map(block, window, runs, true)
            .inspect_err(|_| log_failure("undo a mapping", self.hide(block, pages.clone())))
    }

    /// Maps a window's first page, which is never an object's, for reading.
    ///
    /// The driver frees a page table with its last page, and making it anew doubles the time that
    /// the next mapping takes.
    pub fn anchor(&mut self, block: Block, window: u64) {
        let page = std::iter::once(window..window + PAGE_BYTES);
        log_failure("anchor a window", self.map(block, window, page, false));
    }

    /// Unmaps pages that will not be shown again, so that a late repeat of the call is harmless.
    pub fn hide(&mut self, block: Block, pages: Range<u64>) -> Result<(), Error> {
        match self.unmap(block, pages) {
            Err(Error::Driver(DriverError::Interrupted)) => Ok(()),
            unmapped => unmapped,
        }
    }

    fn unmap(&mut self, block: Block, pages: Range<u64>) -> Result<(), Error> {
        match &mut self.tables {
            Some(tables) if block.paged => Ok(tables.unmap(block.gpu, pages)?),
            _ => Ok(()),
        }
    }

    fn map(
        &mut self,
        block: Block,
        window: u64,
        runs: impl Iterator<Item = Range<u64>> + Clone,
        writable: bool,
    ) -> Result<(), Error> {
        let attempt = |this: &mut Self| {
            let (Some(memory), Some(tables)) = (this.memory(block)?, &mut this.tables) else {
                return Ok(());
            };
            let mapping = |pages: Range<u64>| Mapping {
                offset: pages.start - window,
                pages,
                memory,
                writable,
            };
            let mappings: Vec<_> = runs.clone().map(mapping).collect();
            Ok(tables.map_all(block.gpu, &mappings)?)
        };
        if !block.paged {
            return Ok(());
        }
        match attempt(self) {
            Err(Error::Driver(DriverError::Stale)) => {
                self.forget(block);
                attempt(self)
            }
            mapped => mapped,
        }
    }
}

/// Where the page size changes next, if `start..end` is mapped with the largest pages that fit.
fn end_of_run(start: u64, end: u64) -> u64 {
    let mut run_end = end;
    for page in [BIG_PAGE_BYTES, HUGE_PAGE_BYTES] {
        let whole = start.next_multiple_of(page)..end - end % page;
        if whole.is_empty() {
            break;
        } else if start < whole.start {
            return whole.start;
        }
        run_end = whole.end;
    }
    run_end
}

/// Clean-up fails once a fault has ended the context, and nothing more can be done about it.
fn log_failure(action: &str, result: Result<(), impl std::fmt::Display>) {
    if let Err(error) = result {
        tracing::debug!("could not {action}: {error}");
    }
}
