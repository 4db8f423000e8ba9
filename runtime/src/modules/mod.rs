//! GPU code: swapped for checked code as it is loaded, and found again at launch.

mod build;
mod cache;
mod compiler;
mod costs;
mod entries;
mod functions;
mod image;
mod key;
mod limits;
mod links;
mod load;
mod parts;
mod residence;
mod threads;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use gpusafe_options::Options;
use gpusafe_ptx::{KernelPlan, ModulePlan};
use gpusafe_report::{Accesses, KernelCoverage};
use parking_lot::{Mutex, RwLock};
use rustc_hash::FxHashMap;

pub use entries::Entry;
pub use residence::{DeviceHeap, Residence};

use crate::contexts::Context;
use crate::cuda::{Function, Image, Status};
use crate::interpose::Hooks;
use crate::process::Runtime;

pub const HOOKS: &[Hooks] = &[functions::HOOKS, links::HOOKS, load::HOOKS, limits::HOOKS];

/// Why no kernel has checks, if the user wants none.
const GUARD_MODE: &str = "guard mode";

/// Why a kernel has no checks, if CUDA refused them with `status`.
fn not_loaded(status: Status) -> String {
    format!("the checked code did not load: {status}")
}

/// How one launch was checked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Checking {
    Proved,
    Exact,
    Partial,
    Guarded,
}

/// A kernel, however often its module is loaded. Lives as long as the process, since reports and
/// the summary outlive modules.
pub struct Kernel {
    pub name: String,
    /// Its plan, or why it has no checks.
    pub plan: Result<&'static KernelPlan, Arc<str>>,
    /// Launches, by [`Checking`].
    launches: [AtomicU64; 4],
}

impl Kernel {
    pub fn checking(&self, proved: bool) -> Checking {
        match self.plan {
            Err(_) => Checking::Guarded,
            Ok(plan) if plan.counts.unchecked > 0 => Checking::Partial,
            Ok(_) if proved => Checking::Proved,
            Ok(_) => Checking::Exact,
        }
    }

    /// Whether it can write where no exact check looks.
    pub fn is_unchecked(&self) -> bool {
        matches!(self.checking(false), Checking::Partial | Checking::Guarded)
    }

    pub fn count_launch(&self, proved: bool) {
        self.launches[self.checking(proved) as usize].fetch_add(1, Ordering::Relaxed);
    }

    fn coverage(&self) -> KernelCoverage {
        let [proved, exact, partial, guarded] = self
            .launches
            .each_ref()
            .map(|count| count.load(Ordering::Relaxed));
        let counts = self.plan.as_ref().ok().map(|plan| plan.counts);
        let reason = match &self.plan {
            Err(reason) => Some(reason.to_string()),
            Ok(_) => (partial > 0).then(|| {
                "some memory instructions are of a kind that gpusafe does not check".to_owned()
            }),
        };
        let accesses = counts.map(|counts| Accesses {
            safe: counts.safe,
            checked: counts.checked,
            hoisted: counts.hoisted,
            unchecked: counts.unchecked,
            provable: counts.provable,
        });
        KernelCoverage {
            proved,
            exact,
            partial,
            guarded,
            reason,
            accesses,
        }
    }
}

/// One instrumented PTX module. Lives as long as the process.
pub struct Unit {
    pub plan: ModulePlan,
    /// The index in `plan.kernels`, by name.
    kernels: FxHashMap<String, usize>,
}

impl Unit {
    fn kernel(&'static self, name: &str) -> Option<&'static KernelPlan> {
        self.plan.kernels.get(*self.kernels.get(name)?)
    }
}

/// One load of a module or library.
pub struct Loaded {
    /// Its units (several if they were linked), or why it runs unchanged.
    pub units: Result<Vec<&'static Unit>, Arc<str>>,
    /// Its kernels, if they are checked one at a time instead.
    parts: Option<parts::Parts>,
    image: Image,
    is_library: bool,
    /// CUDA may read a library's code at any time until it is unloaded.
    _cubin: Vec<u8>,
    pub residences: Mutex<Vec<Residence>>,
}

/// Tells kernels of one name apart: by the unit that checks it, or by why none does.
type KernelKey = (String, Result<u64, Arc<str>>);

/// All code that the program has loaded.
pub struct Modules {
    cache: Option<cache::Cache>,
    links: Mutex<links::Links>,
    units: RwLock<FxHashMap<u64, &'static Unit>>,
    kernels: Mutex<FxHashMap<KernelKey, &'static Kernel>>,
    /// By module or library handle. A library's module in a context is here too.
    images: RwLock<FxHashMap<Image, Arc<Loaded>>>,
    entries: RwLock<FxHashMap<Function, Arc<Entry>>>,
}

impl Modules {
    pub fn new(options: &Options) -> Self {
        Self {
            cache: cache::Cache::locate(options.cache_dir.as_deref()),
            links: Mutex::default(),
            units: RwLock::default(),
            kernels: Mutex::default(),
            images: RwLock::default(),
            entries: RwLock::default(),
        }
    }

    pub fn unit(&self, tag: u64) -> Option<&'static Unit> {
        self.units.read().get(&tag).copied()
    }

    fn intern_unit(&self, plan: ModulePlan) -> &'static Unit {
        self.units.write().entry(plan.tag).or_insert_with(|| {
            let kernels = plan
                .kernels
                .iter()
                .enumerate()
                .map(|(index, kernel)| (kernel.name.clone(), index))
                .collect();
            Box::leak(Box::new(Unit { plan, kernels }))
        })
    }

    pub fn intern_kernel(
        &self,
        name: &str,
        checked_by: Result<(u64, &'static KernelPlan), Arc<str>>,
    ) -> &'static Kernel {
        let key = (name.to_owned(), checked_by.clone().map(|(tag, _)| tag));
        self.kernels.lock().entry(key).or_insert_with(|| {
            let plan = checked_by.map(|(_, plan)| plan);
            Box::leak(Box::new(Kernel {
                name: name.to_owned(),
                plan,
                launches: Default::default(),
            }))
        })
    }

    /// Each load, once.
    pub fn loaded(&self) -> Vec<Arc<Loaded>> {
        let images = self.images.read();
        images
            .iter()
            .filter(|(image, loaded)| loaded.image == **image)
            .map(|(_, loaded)| loaded.clone())
            .collect()
    }

    /// How the kernels that were launched were checked.
    pub fn coverage(&self) -> BTreeMap<String, KernelCoverage> {
        let mut all = BTreeMap::<String, KernelCoverage>::new();
        for kernel in self.kernels.lock().values() {
            if kernel
                .launches
                .iter()
                .any(|count| count.load(Ordering::Relaxed) > 0)
            {
                all.entry(kernel.name.clone())
                    .or_default()
                    .merge(&kernel.coverage());
            }
        }
        all
    }
}

/// Forgets what died with `context`. CUDA reuses the handles, so a stale one would be harmful.
pub fn context_ended(runtime: &Runtime, context: &Context) {
    let modules = &runtime.modules;
    modules
        .entries
        .write()
        .retain(|_, entry| entry.context != Some(context.handle));
    for loaded in modules.loaded() {
        loaded
            .residences
            .lock()
            .retain(|residence| residence.context != context.id);
    }
}
