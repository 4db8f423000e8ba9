//! Gives objects their addresses, and holds freed memory until the GPU is done with it.
//!
//! An object is protected in one of two ways. With *guard pages* it has addresses of its own, which
//! takes several ioctls. With a *tag* it lies in one of the windows of its segment, which takes none.
//! Tags stop only what is checked, so [`first_seen`] picks the objects that get guard pages anyway.

mod allocate;
mod announce;
mod arena;
mod arrays;
mod canaries;
mod first_seen;
mod free;
mod free_ranges;
mod guards;
mod loans;
mod moves;
mod pools;
mod reuse;
mod segments;
mod tag_map;
mod tags;
mod unmapping;
mod watches;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use gpusafe_mmu::{Allocator, Guard, Piece, Vmm};
use gpusafe_stacks::StackId;
use parking_lot::RwLock;
use rustc_hash::{FxHashMap, FxHashSet};

pub use allocate::Request;
pub use canaries::Damage;
pub use free::When;
pub use loans::{Borrower, Loan, Plan};
pub use pools::PoolUsage;
pub use watches::Suspect;

use crate::driver::{Driver, Pool};
use crate::objects::{Object, Registry};
use crate::timeline::Timeline;
use first_seen::FirstSeen;

/// Blocks start at multiples of this, as linear textures need.
pub const BLOCK_BYTES: u64 = 512;
/// Larger allocations do not share slabs, here or in PyTorch.
pub const LARGEST_SMALL: u64 = 1 << 20;

/// What the user and the machine decide.
#[derive(Clone, Copy, Debug)]
pub struct Settings {
    /// Kernels are checked even without PTX, so that most objects need only a tag.
    pub tags: bool,
    /// Of objects with guard pages.
    pub alignment: u64,
    /// Their side that touches one.
    pub guard: Guard,
    /// The secret of the canaries, if there are to be any.
    pub canary_key: Option<[u8; 32]>,
    /// Freed memory to hold back from reuse, where it stays mapped.
    pub quarantine_bytes: u64,
}

/// What the heap leaves to its caller, for when it is no longer locked.
#[derive(Debug)]
pub enum Notice {
    /// This object of CUDA's no longer counts against the quota.
    Refund(u64),
    /// A finding.
    Damage(Damage),
    /// A limit has cost some protection. Each is told once, with what to do.
    Shortfall(String),
}

/// The memory of one process, on all of its GPUs.
pub struct Heap<V> {
    driver: Arc<dyn Driver>,
    timeline: Arc<Timeline>,
    objects: Arc<RwLock<Registry>>,
    settings: Settings,
    allocator: Allocator<V>,
    /// By their first address, as are the pieces.
    segments: BTreeMap<u64, segments::Segment>,
    pieces: BTreeMap<u64, Piece>,
    arenas: Vec<arena::Arena>,
    moves: Vec<moves::Move>,
    /// A block was refused only since no event follows its free, in another thread's own stream.
    lacked_event: bool,
    /// The blocks of live objects, by their address. A tagged one's record tells its block, unless
    /// that is permanent.
    loans: FxHashMap<u64, Loan>,
    /// Freed tensors that last for graphs, by the start of their blocks.
    graphed: BTreeMap<u64, arrays::Graphed>,
    idle_views: guards::IdleViews,
    pending: VecDeque<free::Pending>,
    /// The block of one of those may have gone to a tensor that has not been used yet.
    has_reuses: bool,
    quarantine: free::Quarantine,
    /// Objects of CUDA's that have left the quarantine.
    releases: Vec<Object>,
    pools: FxHashMap<Pool, PoolUsage>,
    canaries: canaries::Canaries,
    watches: watches::Watches,
    first_small: FirstSeen<StackId>,
    first_large: FirstSeen<StackId>,
    first_tensors: FirstSeen<StackId>,
    first_frees: FirstSeen<[StackId; 2]>,
    /// The timeline's progress when the pending frees were last looked at.
    progress: u64,
    shortfalls: FxHashSet<&'static str>,
    notices: Vec<Notice>,
}

impl<V: Vmm> Heap<V> {
    /// A heap that holds nothing.
    pub fn new(
        driver: Arc<dyn Driver>,
        timeline: Arc<Timeline>,
        objects: Arc<RwLock<Registry>>,
        allocator: Allocator<V>,
        settings: Settings,
    ) -> Self {
        Self {
            driver,
            timeline,
            objects,
            settings,
            allocator,
            segments: BTreeMap::new(),
            pieces: BTreeMap::new(),
            arenas: Vec::new(),
            moves: Vec::new(),
            lacked_event: false,
            loans: FxHashMap::default(),
            graphed: BTreeMap::new(),
            idle_views: guards::IdleViews::default(),
            pending: VecDeque::new(),
            has_reuses: false,
            quarantine: free::Quarantine::default(),
            releases: Vec::new(),
            pools: FxHashMap::default(),
            canaries: canaries::Canaries::default(),
            watches: watches::Watches::default(),
            first_small: FirstSeen::new(256),
            first_large: FirstSeen::new(16),
            first_tensors: FirstSeen::new(64),
            first_frees: FirstSeen::new(256),
            progress: 0,
            shortfalls: FxHashSet::default(),
            notices: Vec::new(),
        }
    }

    /// What places its objects.
    pub fn allocator(&mut self) -> &mut Allocator<V> {
        &mut self.allocator
    }

    /// Takes what the calls so far have left to do.
    #[inline]
    pub fn take_notices(&mut self) -> Vec<Notice> {
        std::mem::take(&mut self.notices)
    }

    #[cold]
    fn shortfall(&mut self, what: &'static str, why: impl std::fmt::Display, cure: &str) {
        if self.shortfalls.insert(what) {
            (self.notices).push(Notice::Shortfall(format!("{what}: {why}; {cure}")));
        }
    }
}
