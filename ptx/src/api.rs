//! What instrumentation takes and gives: the contract with the runtime and the tools.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

pub use gpusafe_plan::{Counts, Launch, Operation, Param, Resolved, Site, SourceLine};
use serde::{Deserialize, Serialize};

use crate::range::{Proof, Tier};
use crate::{Layout, Link};

/// How to instrument one PTX module.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// Address of [`gpusafe_uapi::device::Metadata`].
    pub metadata_address: u64,
    /// Names the module in records, and makes its added symbols unique among linked modules.
    pub tag: u64,
    /// The module will be linked with others, which may call its visible functions.
    pub relocatable: bool,
    /// Though relocatable, it is the only unit of its link, so all its callers and callees are known.
    pub linked_alone: bool,
    /// What is known of its whole link. Without that, the other units count as machine code.
    pub link: Option<Arc<Link>>,
    /// The first finding stops the program, so a thread that makes one may just end. Checks are
    /// then much cheaper than if the access must be suppressed and the thread go on.
    pub halt: bool,
    /// A bad access that cannot fault is recorded and happens, since the host may suppress its finding.
    pub permissive: bool,
    /// Reads of memory that nothing has written are findings: [`gpusafe_uapi::device::unwritten`].
    pub uninitialised: bool,
    /// Kernels to leave unchecked, by mangled name.
    pub skip: BTreeSet<String>,
    /// Which entries to write for each kernel.
    pub entries: Entries,
    /// The kernels that cannot leave their module, so that [`Entries::Lookups`] must add their variants.
    pub tied: BTreeSet<String>,
    /// Registers per thread of the original kernels, by mangled name. No variant may fit fewer
    /// threads in a block, or fewer blocks of a cooperative grid, than the original.
    pub registers: BTreeMap<String, u32>,
    /// Kernels in which nothing changes are held to those too.
    pub caps_all: bool,
    /// The newest version of PTX that the compiler takes, or zeros for the module's own.
    pub newest_version: (u32, u32),
    /// The architecture of the GPU that will run it, or zero for the module's own.
    pub device_sm: u32,
}

impl Options {
    /// Whether other modules may call this one's functions, or replace its weak ones.
    pub(crate) fn has_neighbours(&self) -> bool {
        self.relocatable && !self.linked_alone
    }
}

/// Which entries a module gets.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Entries {
    /// All that gain anything, for a plan by which they are compiled one at a time.
    #[default]
    All,
    /// Each kernel's [`Entry::Lookup`], for a module that takes the place of the program's.
    Lookups,
    /// This one, under the kernel's own name. The module is one that [`crate::split::Split::text`]
    /// gave, and imports its variables.
    Only(Entry),
}

/// The forms in which a kernel can be written.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Entry {
    /// It has the original's signature, and looks all bounds up on the device.
    Lookup,
    /// A [`Variant`].
    Variant {
        /// As [`Variant::tier`].
        tier: Option<Tier>,
        /// It is only for launches whose pointers surely belong to the objects that they lie in.
        vouched: bool,
    },
}

impl Variant {
    /// What to ask for, to have it written by itself.
    pub fn entry(&self) -> Entry {
        Entry::Variant {
            tier: self.tier,
            vouched: self.layout.is_vouched(),
        }
    }
}

/// An instrumented module.
#[derive(Clone, Debug)]
pub struct Instrumented {
    /// The new PTX. Every kernel keeps its name and signature, and may gain variants.
    pub ptx: String,
    /// What the runtime needs to launch it and to read its records.
    pub plan: ModulePlan,
}

/// The host's view of an instrumented module.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ModulePlan {
    /// [`Options::tag`].
    pub tag: u64,
    /// One for each kernel of the original.
    pub kernels: Vec<KernelPlan>,
    /// Indexed by [`gpusafe_uapi::device::Record::site`].
    pub sites: Vec<Site>,
    /// The module's own `__device__` and `__managed__` variables, by mangled name.
    pub globals: Vec<String>,
    /// Those of `globals` that are [`crate::PADDING_BYTES`] larger than the program declared.
    pub padded: BTreeSet<String>,
    /// The constant [`gpusafe_uapi::device::Env`] to fill in for each context, if there is one.
    pub env_symbol: Option<String>,
    /// The global array that counts failures, a `u32` for each site, if there is one.
    pub hits_symbol: Option<String>,
    /// The module calls in-kernel `malloc` or `free`, so its `Env` needs a heap.
    pub uses_heap: bool,
    /// The driver cannot tell how much stack its kernels need, as they recurse, call indirectly or
    /// use `alloca`. Checks make frames larger, so the context's stack limit must grow.
    pub unbounded_stack: bool,
    /// The functions of its link of which a stack may hold any number of frames.
    pub recursive: BTreeSet<String>,
    /// Some device function has an `alloca`, so no frame size tells how much stack it takes.
    pub has_alloca: bool,
    /// The variables that it takes from the module which it was cut out of.
    pub imports: Option<Imports>,
}

/// A constant array that the host must fill with the addresses of some variables.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Imports {
    /// The array's name.
    pub symbol: String,
    /// The variable of each element.
    pub variables: Vec<String>,
}

/// One kernel and its variants.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct KernelPlan {
    /// Mangled name. The entry of this name looks all bounds up on the device.
    pub name: String,
    /// Where each original parameter lies in the packed parameter buffer.
    pub params: Vec<Param>,
    /// Entries that take the original parameters and, if `extra` has a size, one more.
    pub variants: Vec<Variant>,
    /// The entry named `name` reads [`gpusafe_uapi::device::Env::tables`].
    pub uses_table: bool,
    /// No launch needs a check, so the original kernel can stand in for that entry.
    pub is_original: bool,
    /// It may wait for another kernel, or for the host.
    pub polls: bool,
    /// It may see what is written after its launch.
    pub reads_afresh: bool,
    /// What it reads may be the distance from an argument to another object.
    pub loads_offsets: bool,
    /// How its accesses, and those of the functions it can call, are checked.
    pub counts: Counts,
    /// The test that lets a launch use a proved variant.
    pub proof: Option<Proof>,
    /// Why the kernel has no checks at all, if so.
    pub unchecked_reason: Option<String>,
}

/// A faster entry for launches that the runtime sees.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Variant {
    /// Name of the entry.
    pub name: String,
    /// The appended parameter, which [`KernelPlan::prepare`] fills.
    pub extra: Param,
    /// It relies on a proof made at launch.
    pub proved: bool,
    /// It reads [`gpusafe_uapi::device::Env::tables`].
    pub uses_table: bool,
    /// It has no check left, so the original kernel can stand in for it.
    pub is_original: bool,
    /// How much of [`KernelPlan::proof`] a launch must pass, if it is `proved`.
    pub tier: Option<Tier>,
    /// What the appended parameter holds.
    pub layout: Layout,
}
