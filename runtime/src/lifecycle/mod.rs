//! The runtime's life in one process: the parts are put together at `cuInit`, and end with it.

mod context_ends;
mod exit;
mod watcher;

use std::sync::{Arc, Once};

use gpusafe_memory::heap::{Heap, Settings};
use gpusafe_memory::objects::{Registry, TableWriter};
use gpusafe_memory::timeline::{Positions, Timeline};
use gpusafe_mmu::Guard;
use gpusafe_options::{GuardSide, Mode, Options, Provenance};
use gpusafe_report::{Reporter, Stderr, without_sigpipe};
use parking_lot::{Mutex, RwLock};
use rand::RngExt;

pub use context_ends::HOOKS;

use crate::captures::{CAPTURES, Captures};
use crate::contexts::{CONTEXTS, Contexts};
use crate::findings::{FINDINGS, Findings};
use crate::gpus::Gpus;
use crate::history::History;
use crate::launch::{LAUNCHES, Launches};
use crate::memory::{MEMORY, Memory};
use crate::metadata::{SharedBlock, random};
use crate::modules::{self, MODULES, Modules};
use crate::pools::{POOLS, Pools};
use crate::process::{self, PROCESS, Process};
use crate::{frameworks, interpose, service};

fn refuse(error: impl std::fmt::Display) -> ! {
    gpusafe_report::complain(error);
    process::terminate(gpusafe_report::exit::USAGE)
}

/// Starts the runtime, after the first `cuInit` that succeeded.
pub fn start() {
    static START: Once = Once::new();
    if process::wanted() {
        START.call_once(|| match Options::from_env() {
            Ok(Some(options)) => start_with(options),
            Ok(None) => {}
            Err(error) => refuse(error),
        });
    }
}

/// The log's buffer is thread-local, and a program's destructors outlive that. So a thread's log
/// ends when a thread-local of our own does.
fn start_log() {
    use tracing_subscriber::prelude::*;
    thread_local!(static ALIVE: Box<()> = Box::default());
    let alive =
        tracing_subscriber::filter::dynamic_filter_fn(|_, _| ALIVE.try_with(|_| ()).is_ok());
    let log = tracing_subscriber::fmt()
        .with_max_level(tracing::Level::DEBUG)
        .with_writer(|| Stderr);
    let _ = log.finish().with(alive).try_init();
}

fn heap_settings(options: &Options) -> Settings {
    Settings {
        tags: options.mode == Mode::Full && modules::checks_machine_code(options),
        alignment: options.alignment,
        guard: match options.guard_side {
            GuardSide::End => Guard::End,
            GuardSide::Start => Guard::Start,
        },
        canary_key: options.canaries.then(|| random().random()),
        quarantine_bytes: options.quarantine_size,
    }
}

fn leak<T>(value: T) -> &'static T {
    Box::leak(Box::new(value))
}

fn start_with(mut options: Options) {
    // This library has a copy of `std` to itself, so no hook of the program's is touched.
    let tell_of_panic = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        without_sigpipe(|| tell_of_panic(panic))
    }));
    if options.verbose {
        start_log();
    }
    let reporter = Reporter::new(options.report.clone()).unwrap_or_else(|error| refuse(error));
    let shared = match SharedBlock::map() {
        Ok(shared) => leak(shared),
        Err(error) => {
            return reporter.warn(format_args!(
                "cannot map its tables ({error}); this process runs unchecked"
            ));
        }
    };
    let (allocator, service) = service::start(&mut options);
    let cannot_check = options.mode == Mode::Full && !shared.is_reachable();
    if cannot_check {
        options.mode = Mode::Guard;
    }
    let owned = allocator.owned_classes();
    // SAFETY: the block is fresh and never unmapped, and this is its one writer.
    let tables = unsafe {
        TableWriter::new(
            shared.tables(),
            owned,
            options.provenance == Provenance::Strict,
        )
    };
    let positions = Arc::<Positions>::default();
    let registry = Registry::new(tables, owned, positions.clone());
    let objects = leak(Arc::new(RwLock::new(registry)));
    let contexts = CONTEXTS.set(Contexts::new(shared, objects));
    let gpus = Arc::new(Gpus::new(shared, contexts));
    let timeline = leak(Arc::new(Timeline::new(gpus.clone(), positions)));
    let settings = heap_settings(&options);
    let heap = Heap::new(gpus, timeline.clone(), objects.clone(), allocator, settings);
    let heap = leak(Mutex::new(heap));

    let service = service.map(leak);
    let link = service.map(|service| service.link.clone());
    let process = PROCESS.set(Process::new(options, reporter, link));
    if cannot_check {
        process.note(
            "kernels have guard pages only, since the GPU cannot reach host memory at its own \
             addresses, as under WSL; exact checks need native Linux"
                .into(),
        );
    }
    let captures = CAPTURES.set(Captures::new(contexts, timeline));
    let modules = MODULES.set(Modules::new(process, captures));
    let history = leak(History::default());
    let findings = FINDINGS.set(Findings::new(modules, history, heap, service));
    let memory = MEMORY.set(Memory::new(findings, heap, frameworks::attach));
    let pools = POOLS.set(Pools::new(memory));
    LAUNCHES.set(Launches::new(pools));
    let explain = |status| _ = FINDINGS.get().inspect(|findings| findings.explain(status));
    let _ = interpose::ON_FAILURE.set(explain);

    process::set_active(true);
    exit::register();
    watcher::start(memory);
    if let Some(service) = service {
        service.keep_in_touch(process, || findings.activity());
    }
    frameworks::attach(process);
    tracing::debug!("started; size classes {owned:#x}");
}
