//! The allocator: keeps objects, windows and physical memory in step.

mod contents;
mod views;

use crate::mapper::{Block, Mapper};
use crate::pool::{Pool, Room};
use crate::request::{HUGE_PAGE_BYTES, SLAB_BYTES};
use crate::slab::{Choice, Shape, Slab};
use crate::space::{Space, secret_rng};
use crate::{
    Backing, Driver, DriverError, Error, Gpu, Granularity, Link, PagePolicy, PageTables, Piece,
    Placement, Policy, Request, Statistics, Vmm,
};
use gpusafe_uapi::address::{CLASS_SHIFT, CLASSES, REGION_BYTES};
use rand::rngs::StdRng;
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;
use std::ops::Range;

/// Empty slabs kept per device, since a new one costs an export and an import.
const SPARE_SLABS: usize = 4;

/// Up to so many live objects, no two have the same window. Those that do lie at distances that are not
/// random, so kernels that are given them may need slower checks.
const UNSHARED_OBJECTS: usize = 512;

const NO_SLOT: Error = Error::Unplaceable("no slot is free");

struct Object {
    size: u64,
    mapped: Range<u64>,
    window: u64,
    /// It has its physical memory to itself.
    exclusive: bool,
}

struct Window {
    block: Block,
    /// Its live objects, and one more while its slab may add others.
    users: u32,
}

/// Places the objects of one process, on all of its devices.
///
/// Dropping it calls neither CUDA nor the driver, and in a forked child no method does.
pub struct Allocator<V> {
    mapper: Mapper<V>,
    policy: Policy,
    space: Space,
    pools: FxHashMap<i32, Pool>,
    windows: BTreeMap<u64, Window>,
    views: BTreeMap<u64, views::View>,
    objects: FxHashMap<u64, Object>,
    link: Option<Link>,
    requested_bytes: u64,
    process: u32,
}

impl<V: Vmm> Allocator<V> {
    /// An allocator that programs this process's page tables itself. CUDA must be initialised.
    pub fn new(vmm: V, policy: Policy) -> Self {
        let tables = Driver::for_this_process().map(|driver| Box::new(driver) as _);
        Self::with_page_tables(vmm, policy, tables, secret_rng())
    }

    /// An allocator that uses `tables`, or coarse guards for the reason given in their place.
    pub fn with_page_tables(
        vmm: V,
        mut policy: Policy,
        tables: Result<Box<dyn PageTables>, DriverError>,
        rng: StdRng,
    ) -> Self {
        policy.largest_shared = policy.largest_shared.min(SLAB_BYTES / 2);
        let owned =
            CLASSES.filter(|class| vmm.reserve(class << CLASS_SHIFT, REGION_BYTES) == Ok(true));
        let space = Space::new(owned, rng);
        Self {
            mapper: Mapper::new(vmm, tables),
            policy,
            space,
            pools: FxHashMap::default(),
            windows: BTreeMap::new(),
            views: BTreeMap::new(),
            objects: FxHashMap::default(),
            link: None,
            requested_bytes: 0,
            process: std::process::id(),
        }
    }

    /// An allocator that a daemon's worker serves while `link` is attached. While it is not, the
    /// page tables that `open` gives take over.
    pub fn linked(
        vmm: V,
        policy: Policy,
        link: &Link,
        open: impl Fn() -> Result<Box<dyn PageTables>, DriverError> + Send + 'static,
    ) -> Self {
        let tables = Ok(link.page_tables(Box::new(open)));
        let mut this = Self::with_page_tables(vmm, policy, tables, secret_rng());
        this.space.follow(link.clone());
        Self {
            link: Some(link.clone()),
            ..this
        }
    }

    /// Makes guards coarse from the start, for the reason given.
    pub fn fall_back(&mut self, cause: DriverError) {
        self.mapper.fall_back(&cause.into());
    }

    /// Places and maps an object, in a slot whose table entry no live object has.
    pub fn allocate(&mut self, gpu: Gpu, request: Request) -> Result<Placement, Error> {
        self.check_process()?;
        let extent = request.extent()?;
        if self.space.is_full() {
            return Err(Error::Unplaceable("the slot table is full"));
        }
        let maps_pages =
            !self.is_exclusive(request, extent) && *self.mapper.granularity() == Granularity::Page;
        let _admission = (self.link.as_ref())
            .map(|link| link.admit_with_pages(request.size, maps_pages))
            .transpose()?;
        let object = match self.place(gpu, request, extent, SLAB_BYTES / 4) {
            Err(Error::Driver(DriverError::Interrupted)) => self.place(gpu, request, extent, 0),
            Err(error @ (Error::OutOfMemory | Error::Driver(_))) => {
                if matches!(error, Error::Driver(_)) {
                    self.mapper.fall_back(&error);
                }
                self.trim(gpu.ordinal);
                self.place(gpu, request, extent, 0)
            }
            placed => placed,
        };
        self.link.iter().for_each(Link::end_admission);
        let object = object?;
        let placement = Placement {
            base: request.guarded_part(&object.mapped, extent).start,
            size: object.size,
            mapped: object.mapped.clone(),
        };
        self.space.claim_entry(placement.base);
        self.requested_bytes += object.size;
        self.objects.insert(placement.base, object);
        if let Some(link) = &self.link {
            link.allocated(gpu, placement.base, placement.size);
        }
        Ok(placement)
    }

    /// Unmaps an object at once, so no queued work may still use it. It is gone even on an error.
    pub fn free(&mut self, base: u64) -> Result<(), Error> {
        self.check_process()?;
        let object = self.objects.remove(&base).ok_or(Error::UnknownObject)?;
        let _release = self.link.as_ref().map(|link| link.freed(base));
        self.space.release_entry(base);
        self.requested_bytes -= object.size;
        let block = self.windows[&object.window].block;
        if object.exclusive {
            self.leave_window(object.window);
            self.mapper.release(block);
            return Ok(());
        }
        let freed = self.with_slab(block, |this, slab| this.free_in_slab(slab, &object));
        self.release_empty_slabs(block.gpu.ordinal, SPARE_SLABS);
        freed.unwrap_or(Err(Error::UnknownObject))
    }

    /// Gives back all memory of a device that no live object needs.
    pub fn trim(&mut self, ordinal: i32) {
        if self.check_process().is_ok() {
            self.release_empty_slabs(ordinal, 0);
        }
    }

    /// Likewise for all devices.
    pub fn trim_all(&mut self) {
        for ordinal in self.pools.keys().copied().collect::<Vec<_>>() {
            self.trim(ordinal);
        }
    }

    /// Lets `peer` reach the present and future objects of `owner`, or stops that.
    ///
    /// A peer sees whole windows, so it meets no guard between small objects.
    pub fn set_peer_access(&mut self, owner: i32, peer: i32, allow: bool) -> Result<(), Error> {
        self.check_process()?;
        if owner == peer || self.mapper.is_peer(owner, peer) == allow {
            return Ok(());
        }
        let windows = (self.windows.iter()).map(|(start, window)| (start, &window.block));
        for (&start, &block) in windows.chain(self.views.values().flatten()) {
            if block.gpu.ordinal == owner {
                self.mapper.set_access(block, start, peer, allow)?;
            }
        }
        self.mapper.set_peer(owner, peer, allow);
        Ok(())
    }

    /// The physical memory behind the live object at `base`.
    pub fn backing(&self, base: u64) -> Option<Backing> {
        let object = self.objects.get(&base)?;
        let Block {
            gpu, handle, bytes, ..
        } = self.windows.get(&object.window)?.block;
        Some(Backing {
            piece: Piece { gpu, handle, bytes },
            start: object.window,
            exclusive: object.exclusive,
        })
    }

    /// The pages of the object or the view at `start`, unless guards are coarse. Others may unmap them
    /// before that is freed.
    pub fn pages_of(&self, start: u64) -> Option<Vec<(Gpu, Range<u64>)>> {
        (self.granularity() == Granularity::Page).then_some(())?;
        if let Some(view) = self.views.get(&start) {
            let pages = |(&at, block): (&u64, &Block)| (block.gpu, at..at + block.bytes);
            return Some(view.iter().map(pages).collect());
        }
        let object = self.objects.get(&start)?;
        let gpu = self.windows.get(&object.window)?.block.gpu;
        Some(vec![(gpu, object.mapped.clone())])
    }

    /// The regions that hold nothing but placed objects: bit `c` stands for class `c`.
    pub fn owned_classes(&self) -> u64 {
        CLASSES
            .filter(|&class| self.space.owns(class))
            .map(|class| 1 << class)
            .sum()
    }

    /// How fine the guards are. They turn coarse when the driver first refuses a call.
    pub fn granularity(&self) -> Granularity {
        self.mapper.granularity().clone()
    }

    /// What is held now.
    pub fn statistics(&self) -> Statistics {
        Statistics {
            objects: self.objects.len() as u64,
            requested_bytes: self.requested_bytes,
            physical_bytes: self.mapper.physical_bytes(),
            windows: self.windows.len() as u64,
        }
    }

    /// A forked child inherits descriptors that would edit its parent's page tables.
    fn check_process(&self) -> Result<(), Error> {
        if self.process == std::process::id() {
            Ok(())
        } else {
            Err(Error::Unplaceable(
                "the GPU belongs to the process that forked this one",
            ))
        }
    }

    fn is_exclusive(&self, request: Request, extent: u64) -> bool {
        request.exclusive || extent > self.policy.largest_shared
    }

    fn place(
        &mut self,
        gpu: Gpu,
        request: Request,
        extent: u64,
        worth_a_lap: u64,
    ) -> Result<Object, Error> {
        let exclusive = self.is_exclusive(request, extent);
        let (window, mapped) = if exclusive {
            self.place_alone(gpu, extent.next_multiple_of(HUGE_PAGE_BYTES))?
        } else {
            self.place_in_slab(gpu, Shape::new(extent, request.alignment), worth_a_lap)?
        };
        Ok(Object {
            size: request.size,
            mapped,
            window,
            exclusive,
        })
    }

    /// The spare pages stay mapped. Taking them away needs an export, at ten times the cost.
    fn place_alone(&mut self, gpu: Gpu, bytes: u64) -> Result<(u64, Range<u64>), Error> {
        let block = self.mapper.create(gpu, bytes)?;
        let choice = self.space.lone_window(bytes, usize::MAX).map(Choice::Lone);
        self.show(block, choice, &(0..bytes))
            .inspect_err(|_| self.mapper.release(block))
    }

    fn place_in_slab(
        &mut self,
        gpu: Gpu,
        shape: Shape,
        worth_a_lap: u64,
    ) -> Result<(u64, Range<u64>), Error> {
        let pool = self.pools.entry(gpu.ordinal).or_default();
        let room = match pool.find(shape, worth_a_lap) {
            Some(room) => room,
            None => {
                let block = self.mapper.create_paged(gpu, SLAB_BYTES)?;
                pool.insert(block, Slab::new());
                Room {
                    block,
                    offsets: 0..shape.bytes,
                    needs_rewind: false,
                }
            }
        };
        let placed = self.with_slab(room.block, |this, slab| {
            if room.needs_rewind {
                this.rewind(slab);
            }
            let may_share = this.objects.len() >= UNSHARED_OBJECTS;
            let allowed = |start| may_share || this.windows[&start].users == 1;
            let choice = slab.choose_window(&room.offsets, &mut this.space, allowed);
            let is_lone = matches!(choice, Some(Choice::Lone(_)));
            let shown = this.show(room.block, choice, &room.offsets);
            // The worker may yet act on those addresses, so no object may get them.
            if matches!(shown, Err(Error::Driver(DriverError::Interrupted))) {
                this.rewind(slab);
            }
            let (window, mapped) = shown?;
            slab.take(&room.offsets);
            if !is_lone {
                slab.use_window(window, &room.offsets);
            }
            Ok((window, mapped))
        });
        placed.unwrap_or(Err(NO_SLOT))
    }

    /// Maps `offsets` of `block` in the chosen window. Returns the window and the pages.
    fn show(
        &mut self,
        block: Block,
        choice: Option<Choice>,
        offsets: &Range<u64>,
    ) -> Result<(u64, Range<u64>), Error> {
        let choice = choice.ok_or(NO_SLOT)?;
        let (Choice::Open(start) | Choice::Shared(start) | Choice::Lone(start)) = choice;
        if !matches!(choice, Choice::Open(_)) {
            self.mapper
                .open_window(block, start)
                .inspect_err(|_| self.space.release_window(start))?;
        }
        let pages = start + offsets.start..start + offsets.end;
        let shown = self
            .mapper
            .show(block, start, &pages, self.policy.pages == PagePolicy::Split);
        let window = self
            .windows
            .entry(start)
            .or_insert(Window { block, users: 0 });
        window.users += 1;
        if let Err(error) = shown {
            self.leave_window(start);
            return Err(error);
        }
        window.users += u32::from(matches!(choice, Choice::Shared(_)));
        Ok((start, pages))
    }

    fn free_in_slab(&mut self, slab: &mut Slab, object: &Object) -> Result<(), Error> {
        let Object {
            window, ref mapped, ..
        } = *object;
        let Window { block, users } = self.windows[&window];
        if users == 2 && slab.claim_anchor(window) {
            self.mapper.anchor(block, window);
        }
        // The last user closes the window, which unmaps all of it.
        let hidden = if users > 1 {
            self.mapper.hide(block, mapped.clone())
        } else {
            Ok(())
        };
        self.leave_window(window);
        // Pages that a dangling pointer can still reach go to no other object.
        hidden.map(|()| slab.give_back(&(mapped.start - window..mapped.end - window)))
    }

    fn leave_window(&mut self, start: u64) {
        let Some(window) = self.windows.get_mut(&start) else {
            return;
        };
        window.users -= 1;
        if window.users == 0 {
            self.mapper.close_window(window.block, start);
            self.space.release_window(start);
            self.windows.remove(&start);
        }
    }

    fn rewind(&mut self, slab: &mut Slab) {
        for window in slab.rewind() {
            self.leave_window(window);
        }
    }

    fn with_slab<T>(
        &mut self,
        block: Block,
        change: impl FnOnce(&mut Self, &mut Slab) -> T,
    ) -> Option<T> {
        let mut slab = self.pools.get_mut(&block.gpu.ordinal)?.remove(block)?;
        let result = change(self, &mut slab);
        self.pools.get_mut(&block.gpu.ordinal)?.insert(block, slab);
        Some(result)
    }

    fn release_empty_slabs(&mut self, ordinal: i32, keep: usize) {
        while let Some(pool) = self.pools.get_mut(&ordinal)
            && let Some(block) = { pool.empty_slabs().nth(keep) }
            && let Some(mut slab) = pool.remove(block)
        {
            self.rewind(&mut slab);
            self.mapper.release(block);
        }
    }
}
