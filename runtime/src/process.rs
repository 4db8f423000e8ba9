//! The runtime's life in one process: start at `cuInit`, `fork`, and exit.

use std::collections::BTreeSet;
use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering};
use std::sync::{Arc, Once, OnceLock, mpsc};
use std::time::Duration;

use gpusafe_memory::heap::{Heap, Notice, Settings};
use gpusafe_memory::objects::{Registry, TableWriter};
use gpusafe_memory::timeline::Timeline;
use gpusafe_mmu::{Granularity, Guard, Link};
use gpusafe_options::{GuardSide, Mode, Options, Provenance, Switch};
use gpusafe_report::{Activity, Reporter, Stderr, without_sigpipe};
use parking_lot::{Mutex, RwLock};
use rand::RngExt;

use crate::contexts::{self, Contexts};
use crate::cuda::vmm::DriverVmm;
use crate::findings::{self, Findings};
use crate::frameworks;
use crate::gpus::Gpus;
use crate::launch::{Captures, Graphs, History};
use crate::memory::Memory;
use crate::metadata::{SharedBlock, random};
use crate::modules::{self, Modules};
use crate::service::{self, Service};

/// How long exit waits for running kernels. One that never ends must not hang it.
const EXIT_PATIENCE: Duration = Duration::from_secs(5);

/// All state. `objects` is the innermost lock, and is never held across a CUDA call.
pub struct Runtime {
    pub options: Options,
    pub shared: &'static SharedBlock,
    heap: Mutex<Heap<DriverVmm>>,
    pub timeline: Arc<Timeline>,
    pub objects: Arc<RwLock<Registry>>,
    pub memory: Memory,
    pub contexts: &'static Contexts,
    pub modules: Modules,
    pub history: Mutex<History>,
    pub captures: Captures,
    pub graphs: Graphs,
    pub findings: Findings,
    pub service: Option<Service>,
    notes: Mutex<BTreeSet<String>>,
    exiting: AtomicBool,
}

static RUNTIME: AtomicPtr<Runtime> = AtomicPtr::new(std::ptr::null_mut());

/// The runtime, once it has started. A forked child, which cannot use CUDA, has none.
#[inline]
pub fn runtime() -> Option<&'static Runtime> {
    // SAFETY: the pointer is null or a leaked box.
    unsafe { RUNTIME.load(Ordering::Acquire).as_ref() }
}

/// Whether the user asked for gpusafe. A bad value counts, so that [`start`] can complain.
pub fn wanted() -> bool {
    static WANTED: OnceLock<bool> = OnceLock::new();
    // SAFETY: no preconditions. A setuid program must not obey its caller's variables.
    *WANTED.get_or_init(|| unsafe { libc::getauxval(libc::AT_SECURE) } == 0 && !matches!(Switch::from_env(), Ok(Switch::Off)))
}

/// Ends the process at once, with the program's buffered output written if that cannot block.
pub fn terminate(status: u8) -> ! {
    unsafe extern "C" {
        static stdout: *mut libc::FILE;
        fn ftrylockfile(file: *mut libc::FILE) -> c_int;
    }
    service::leave();
    // SAFETY: `stdout` is libc's, and is flushed only under its lock.
    unsafe {
        if ftrylockfile(stdout) == 0 {
            without_sigpipe(|| libc::fflush(stdout));
        }
        libc::_exit(status.into())
    }
}

fn refuse(error: impl std::fmt::Display) -> ! {
    gpusafe_report::complain(error);
    terminate(gpusafe_report::exit::USAGE)
}

/// Starts the runtime, after the first `cuInit` that succeeded.
pub fn start() {
    static START: Once = Once::new();
    if wanted() {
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
        Ok(shared) => &*Box::leak(Box::new(shared)),
        Err(error) => {
            return reporter.warn(format_args!(
                "cannot map its tables ({error}); this process runs unchecked"
            ));
        }
    };
    let (allocator, service) = service::start(&mut options);
    let owned = allocator.owned_classes();
    // SAFETY: the block is fresh and never unmapped, and this is its one writer.
    let tables = unsafe {
        TableWriter::new(
            shared.tables(),
            owned,
            options.provenance == Provenance::Strict,
        )
    };
    let contexts = &*Box::leak(Box::new(Contexts::new(shared)));
    let gpus = Arc::new(Gpus { shared, contexts });
    let timeline = Arc::new(Timeline::new(gpus.clone()));
    let objects = Arc::new(RwLock::new(Registry::new(
        tables,
        owned,
        timeline.positions().clone(),
    )));
    let heap = Heap::new(
        gpus,
        timeline.clone(),
        objects.clone(),
        allocator,
        heap_settings(&options),
    );
    let runtime = Box::leak(Box::new(Runtime {
        heap: Mutex::new(heap),
        timeline,
        objects,
        memory: Memory::default(),
        contexts,
        modules: Modules::new(&options),
        history: Mutex::default(),
        captures: Captures::default(),
        graphs: Graphs::default(),
        findings: Findings::new(reporter),
        service,
        notes: Mutex::default(),
        exiting: AtomicBool::new(false),
        options,
        shared,
    }));
    RUNTIME.store(runtime, Ordering::Release);
    // SAFETY: both handlers are plain functions of this library, which is never unloaded.
    unsafe {
        libc::pthread_atfork(None, None, Some(forked));
        libc::atexit(begin_exit);
    }
    findings::watch(runtime);
    service::keep_in_touch(runtime);
    frameworks::attach(runtime);
    tracing::debug!("started; size classes {owned:#x}");
}

/// Starts a thread that none of the program's signals is delivered to.
pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> std::io::Result<()> {
    let thread = std::thread::Builder::new().name(name.to_owned());
    without_signals(|| thread.spawn(work)).map(drop)
}

/// Runs `start` with all signals blocked, as they stay in the thread that it starts.
pub fn without_signals<T>(start: impl FnOnce() -> std::io::Result<T>) -> std::io::Result<T> {
    use nix::sys::signal::{SigSet, SigmaskHow};
    let before = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
    let thread = start();
    before.thread_set_mask()?;
    thread
}

impl Runtime {
    /// Runs `work` on the heap, and then does what that has left to do.
    #[inline]
    pub fn with_heap<T>(&self, work: impl FnOnce(&mut Heap<DriverVmm>) -> T) -> T {
        let mut heap = self.heap.lock();
        let result = work(&mut heap);
        let notices = heap.take_notices();
        if !notices.is_empty() {
            let _reporting = self.findings.reporting();
            drop(heap);
            self.heed(notices);
        }
        result
    }

    #[cold]
    fn heed(&self, notices: Vec<Notice>) {
        for notice in notices {
            match notice {
                Notice::Refund(base) => crate::memory::refund(self, base),
                Notice::Damage(damage) => findings::host::bad_canary(self, &damage),
                Notice::Shortfall(text) => self.findings.warn(text),
            }
        }
    }

    pub fn checks_kernels(&self) -> bool {
        self.options.mode == Mode::Full
    }

    /// What leads to the daemon's worker, on a machine that has the service.
    pub fn link(&self) -> Option<&Link> {
        self.service.as_ref().map(|service| &service.link)
    }

    pub fn is_exiting(&self) -> bool {
        self.exiting.load(Ordering::Relaxed)
    }

    /// Tells the user, in the summary, of a limit to the protection.
    pub fn note(&self, note: String) {
        const MOST_NOTES: usize = 32;
        let mut notes = self.notes.lock();
        if notes.len() < MOST_NOTES {
            notes.insert(note);
        }
    }

    /// What the process has done so far.
    pub fn activity(&self) -> Activity {
        let mut notes = self.notes.lock().clone();
        notes.extend(self.service.iter().flat_map(Service::notes));
        // The allocator may be stuck in a driver call that waits for a failed GPU.
        let granularity = self
            .heap
            .try_lock_for(Duration::from_millis(50))
            .map(|mut heap| heap.allocator().granularity());
        if let Some(Granularity::Coarse(why)) = granularity {
            notes.insert(format!("guards are 2 MiB coarse, not 4 KiB: {why}"));
        }
        let kernels = self.modules.coverage();
        let objects = self.objects.read();
        if objects.overflowed {
            notes.insert("too many managed, pinned and mapped objects: some are checked only as launch arguments".into());
        }
        Activity {
            kernels,
            notes,
            memory: objects.stats,
        }
    }
}

extern "C" fn forked() {
    RUNTIME.store(std::ptr::null_mut(), Ordering::Release);
}

/// Registered after `cuInit`, so it runs while CUDA is still whole.
extern "C" fn begin_exit() {
    let _ = std::panic::catch_unwind(|| runtime().map(wind_down));
}

/// Waits for every context's work and reports what it found. False if that outlasts `patience`,
/// or if an earlier wait is still not over.
fn settle(runtime: &'static Runtime, patience: Duration) -> bool {
    static WAITING: AtomicBool = AtomicBool::new(false);
    if WAITING.swap(true, Ordering::Acquire) {
        return false;
    }
    let (done, wait) = mpsc::channel();
    let waiter = spawn("gpusafe-settle", move || {
        let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            for context in runtime.contexts.all() {
                contexts::settle(runtime, &context);
            }
        }));
        WAITING.store(false, Ordering::Release);
        let _ = done.send(());
    });
    if waiter.is_err() {
        WAITING.store(false, Ordering::Release);
        return true;
    }
    wait.recv_timeout(patience).is_ok()
}

/// For test harnesses, between tests. False if a kernel is still running after `patience_ms`.
#[unsafe(no_mangle)]
extern "C" fn gpusafe_settle_v1(patience_ms: u64) -> bool {
    let patience = Duration::from_millis(patience_ms);
    std::panic::catch_unwind(|| runtime().is_none_or(|runtime| settle(runtime, patience)))
        .unwrap_or(true)
}

fn wind_down(runtime: &'static Runtime) {
    if !settle(runtime, EXIT_PATIENCE) {
        runtime.note("a kernel was still running at exit".into());
    }
    runtime.exiting.store(true, Ordering::Relaxed);
    runtime.findings.stop_background();
}

/// Destructors may free memory, or misuse it, so the summary waits for the last of them: a
/// handler that is registered while libraries are being finalised runs after them all.
extern "C" fn finalise() {
    unsafe extern "C" {
        fn __cxa_atexit(
            handler: extern "C" fn(*mut c_void),
            argument: *mut c_void,
            owner: *mut c_void,
        ) -> c_int;
    }
    let null = std::ptr::null_mut();
    // SAFETY: without an owner, the handler is not tied to this library's own finalisation.
    if runtime().is_some() && unsafe { __cxa_atexit(finish_exit, null, null) } != 0 {
        finish_exit(null);
    }
}

#[used]
#[unsafe(link_section = ".fini_array")]
static FINALISE: extern "C" fn() = finalise;

extern "C" fn finish_exit(_: *mut c_void) {
    let status = std::panic::catch_unwind(|| findings::conclude(runtime()?));
    service::leave();
    if let Ok(Some(status)) = status {
        // SAFETY: a null stream means all, as `exit` would flush next.
        without_sigpipe(|| unsafe { libc::fflush(std::ptr::null_mut()) });
        terminate(status);
    }
}
