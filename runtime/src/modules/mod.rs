//! GPU code: swapped for checked code as it is loaded, and found again at launch.

mod ahead;
mod build;
mod cache;
mod closed;
mod compiler;
mod entries;
mod frames;
mod frees;
mod functions;
mod image;
mod instance;
mod job;
mod kernel;
mod key;
mod lazy;
mod limits;
mod links;
mod load;
mod machine;
mod occupancy;
mod presets;
mod relink;
mod settings;
mod tally;
mod threads;
pub mod tuning;

use std::collections::BTreeMap;
use std::sync::Arc;

use gpusafe_memory::objects::Registry;
use gpusafe_memory::timeline::Timeline;
use gpusafe_plan::Site;
use gpusafe_ptx::{KernelPlan, ModulePlan};
use gpusafe_report::KernelCoverage;
use parking_lot::{Mutex, RwLock};
use rustc_hash::{FxHashMap, FxHashSet};

pub use build::halts;
pub use entries::{Choice, Entry, Reads};
pub use instance::ModuleInstance;
pub use kernel::{Kernel, Plan};
pub use lazy::graphs::{check_node, is_device_updatable, with_checked_nodes};
pub use load::unload;
pub use machine::{Details, checks_machine_code};
pub use tally::Tally;

use crate::captures::Captures;
use crate::contexts::stack::Frames;
use crate::contexts::{Context, Contexts};
use crate::cuda::{ContextHandle, Function, Image, Status};
use crate::interpose::Hooks;
use crate::metadata::SharedBlock;
use crate::process::{Part, Process};

pub static MODULES: Part<Modules> = Part::new();

pub const HOOKS: &[Hooks] = &[
    functions::HOOKS,
    links::HOOKS,
    load::HOOKS,
    limits::HOOKS,
    presets::HOOKS,
];

/// Why no kernel has checks, if the user wants none.
const GUARD_MODE: &str = "guard mode";

/// Why a kernel has no checks, if CUDA refused them with `status`.
fn not_loaded(status: Status) -> String {
    format!("the checked code did not load: {status}")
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
    /// What checks make of its stack, if CUDA cannot tell how deep that gets.
    frames: Option<Frames>,
    /// The kernels that are compiled apart from it, when they are launched.
    lazy: Option<lazy::LazyModule>,
    /// For the kernels that neither of those checks.
    machine: Option<machine::MachineCode>,
    image: Image,
    is_library: bool,
    /// The context that it dies with. A library has none.
    home: Option<ContextHandle>,
    /// CUDA may read a library's code at any time until it is unloaded.
    _cubin: Vec<u8>,
    pub instances: Mutex<Vec<ModuleInstance>>,
    /// The contexts, by id, into which CUDA has loaded all of it.
    loaded_into: Mutex<FxHashSet<u64>>,
}

/// Tells kernels of one name apart: by the unit that checks it, or by why none does.
type KernelKey = (String, Result<u64, Arc<str>>);

/// All code that the program has loaded.
pub struct Modules {
    pub process: &'static Process,
    pub shared: &'static SharedBlock,
    pub objects: &'static RwLock<Registry>,
    pub timeline: &'static Timeline,
    pub contexts: &'static Contexts,
    pub captures: &'static Captures,
    cache: Option<cache::Cache>,
    links: Mutex<links::Links>,
    frees: frees::Search,
    gates: lazy::Gates,
    pub conditionals: lazy::graphs::Conditionals,
    units: RwLock<FxHashMap<u64, &'static Unit>>,
    /// The kernels that are checked in their machine code, by tag.
    rewritten: RwLock<FxHashMap<u64, (&'static Kernel, &'static gpusafe_sass::Plan)>>,
    kernels: Mutex<FxHashMap<KernelKey, &'static Kernel>>,
    /// By module or library handle. A library's module in a context is here too.
    images: RwLock<FxHashMap<Image, Arc<Loaded>>>,
    entries: RwLock<FxHashMap<Function, Arc<Entry>>>,
}

impl Modules {
    pub fn new(process: &'static Process, captures: &'static Captures) -> Self {
        Self {
            process,
            captures,
            shared: captures.contexts.shared,
            objects: captures.contexts.objects,
            timeline: captures.timeline,
            contexts: captures.contexts,
            cache: cache::Cache::locate(process.options.cache_dir.as_deref()),
            links: Mutex::default(),
            frees: Default::default(),
            gates: Default::default(),
            conditionals: Default::default(),
            units: RwLock::default(),
            rewritten: RwLock::default(),
            kernels: Mutex::default(),
            images: RwLock::default(),
            entries: RwLock::default(),
        }
    }

    /// The site that a record names, and the kernels that can reach it.
    pub fn site(&self, tag: u64, number: u32) -> Option<(Site, Vec<&'static str>)> {
        if let Some(&(kernel, plan)) = self.rewritten.read().get(&tag) {
            return Some((plan.site(number)?, vec![&kernel.name]));
        }
        let plan = &self.units.read().get(&tag).copied()?.plan;
        let site = plan.sites.get(number as usize)?;
        let reaching = site
            .kernels
            .iter()
            .filter_map(|&index| plan.kernels.get(index as usize));
        Some((
            site.clone(),
            reaching.map(|kernel| kernel.name.as_str()).collect(),
        ))
    }

    /// The kernels whose checks were made with `tag`.
    pub fn kernels_of(&self, tag: u64) -> Vec<&'static str> {
        if let Some(&(kernel, _)) = self.rewritten.read().get(&tag) {
            return vec![&kernel.name];
        }
        let unit = self.units.read().get(&tag).copied();
        let kernels = unit.into_iter().flat_map(|unit| &unit.plan.kernels);
        kernels.map(|kernel| kernel.name.as_str()).collect()
    }

    /// Whether `tag` is that of a kernel that is checked in its machine code.
    pub fn is_machine_code(&self, tag: u64) -> bool {
        self.rewritten.read().contains_key(&tag)
    }

    fn intern_machine_kernel(
        &self,
        name: &str,
        tag: u64,
        plan: gpusafe_sass::Plan,
    ) -> (&'static Kernel, &'static gpusafe_sass::Plan) {
        *self.rewritten.write().entry(tag).or_insert_with(|| {
            let plan = &*Box::leak(Box::new(plan));
            (
                self.intern_kernel(name, Ok((tag, Plan::MachineCode(plan)))),
                plan,
            )
        })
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
        checked_by: Result<(u64, Plan), Arc<str>>,
    ) -> &'static Kernel {
        let key = (name.to_owned(), checked_by.clone().map(|(tag, _)| tag));
        self.kernels.lock().entry(key).or_insert_with(|| {
            Box::leak(Box::new(Kernel::new(
                name,
                checked_by.map(|(_, plan)| plan),
            )))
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
            if kernel.was_launched() {
                all.entry(kernel.name.clone())
                    .or_default()
                    .merge(&kernel.coverage());
            }
        }
        all
    }
}

/// Forgets what died with `context`. CUDA reuses the handles, so a stale one would be harmful.
pub fn context_ended(modules: &Modules, context: &Context) {
    modules
        .entries
        .write()
        .retain(|_, entry| entry.context != Some(context.handle));
    modules.gates.context_ended(context);
    for loaded in modules.loaded() {
        if let Some(lazy) = &loaded.lazy {
            lazy.context_ended(modules, context);
        }
        loaded
            .machine
            .iter()
            .for_each(|code| code.context_ended(context));
        loaded
            .instances
            .lock()
            .retain(|instance| instance.context != context.id);
    }
    let is_dead = |loaded: &Loaded| loaded.home == Some(context.handle);
    modules.images.write().retain(|_, loaded| !is_dead(loaded));
}
