//! GPU code: swapped for checked code as it is loaded, and found again at launch.

mod ahead;
mod build;
mod cache;
mod catalog;
mod closed;
mod compiler;
mod entries;
mod frames;
mod frees;
mod functions;
mod gate;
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

use std::sync::Arc;

use gpusafe_memory::objects::Registry;
use gpusafe_memory::timeline::Timeline;
use parking_lot::{Mutex, RwLock};
use rustc_hash::{FxHashMap, FxHashSet};

pub use ahead::{likely_kernels, preloaded_kernels};
pub use build::halts;
pub use catalog::Unit;
pub use entries::{Among, Choice, Entry, Reads};
pub use gate::{Stake, pass};
pub use instance::ModuleInstance;
pub use kernel::{Kernel, Plan};
pub use lazy::graphs::{check_node, is_device_updatable, node_added, with_checked_nodes};
pub use load::unload;
pub use machine::{Details, checks_machine_code};
pub use tally::Tally;

use crate::captures::Captures;
use crate::contexts::stack::Frames;
use crate::contexts::{Context, Contexts};
use crate::cuda::{ContextHandle, Function, Graph, Image, Node, Status};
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

/// One load of a module or library.
pub struct Loaded {
    /// Its units (several if they were linked), or why it runs unchanged.
    pub units: Result<Vec<&'static Unit>, Arc<str>>,
    /// What checks make of its stack, if CUDA cannot tell how deep that gets.
    frames: Option<Frames>,
    /// The kernels that have variants.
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
}

/// What CUDA's handles stand for.
#[derive(Default)]
struct Handles {
    /// By module or library handle. A library's module in a context is here too.
    images: FxHashMap<Image, Arc<Loaded>>,
    entries: FxHashMap<Function, Arc<Entry>>,
    links: links::Links,
    /// The bodies of each conditional node, which CUDA tells only when the node is made.
    conditionals: FxHashMap<Node, Vec<Graph>>,
    /// By [`Context::id`].
    awaited: FxHashMap<u64, ahead::Awaited>,
    /// The images that CUDA has loaded all of, each with the id of that context.
    eager: FxHashSet<(Image, u64)>,
}

/// All code that the program has loaded.
pub struct Modules {
    pub process: &'static Process,
    pub shared: &'static SharedBlock,
    pub objects: &'static RwLock<Registry>,
    pub timeline: &'static Timeline,
    pub contexts: &'static Contexts,
    pub captures: &'static Captures,
    cache: Option<cache::Cache>,
    frees: frees::Search,
    pub catalog: catalog::Catalog,
    handles: RwLock<Handles>,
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
            frees: Default::default(),
            catalog: Default::default(),
            handles: RwLock::default(),
        }
    }

    /// Each load, once.
    pub fn loaded(&self) -> Vec<Arc<Loaded>> {
        let images = &self.handles.read().images;
        images
            .iter()
            .filter(|(image, loaded)| loaded.image == **image)
            .map(|(_, loaded)| loaded.clone())
            .collect()
    }
}

/// Forgets what died with `context`. CUDA reuses the handles, so a stale one would be harmful.
pub fn context_ended(modules: &Modules, context: &Context) {
    let mut handles = modules.handles.write();
    (handles.entries).retain(|_, entry| entry.context != Some(context.handle));
    handles.awaited.remove(&context.id);
    handles.eager.retain(|&(_, id)| id != context.id);
    drop(handles);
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
    modules
        .handles
        .write()
        .images
        .retain(|_, loaded| !is_dead(loaded));
}
