//! Findings, from their three sources: the checks in kernels, the hardware, and host calls.

mod checks;
mod faults;
pub mod host;
mod repeats;

use std::fmt::Display;
use std::os::fd::AsFd;
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use gpusafe_mmu::FaultListener;
use gpusafe_options::OnError;
use gpusafe_report::{
    self as report, Finding, Kind, Launch, Name, Origin, Reporter, Space, Verdict,
};
use gpusafe_stacks::resolve;
use nix::poll::{PollFd, PollFlags, poll};
use parking_lot::{Mutex, MutexGuard, RwLock, RwLockReadGuard};
use rustc_hash::FxHashSet;

pub use checks::collect;
pub use repeats::{Tally, after_wait, count_repeats};

use crate::launch::Launched;
use crate::process::{self, Runtime};
use gpusafe_memory::objects::{Object, Source, State};

/// How often the watcher looks for findings of kernels that the program is not waiting for.
const TICK_MS: u8 = 20;
/// How often it verifies some canaries.
const SCAN_EVERY: Duration = Duration::from_millis(100);
/// How often it saves the summary, in case the process is killed.
const CHECKPOINT_EVERY: Duration = Duration::from_secs(1);

pub struct Findings {
    reporter: Mutex<Reporter>,
    /// Some site has written its one record since the counts were last set back.
    spent: AtomicBool,
    log: Mutex<checks::LogReader>,
    listener: OnceLock<Option<FaultListener>>,
    /// Whether a hardware fault has been reported. The first ends its context, so it is the last.
    faulted: Mutex<bool>,
    /// Whether the watcher may call CUDA. It holds this while it does.
    background: Mutex<bool>,
    /// Shared by the threads that have taken a changed canary from the heap to report it.
    reporting: RwLock<()>,
}

impl Findings {
    pub fn new(reporter: Reporter) -> Self {
        Self {
            reporter: Mutex::new(reporter),
            background: Mutex::new(true),
            reporting: RwLock::default(),
            spent: AtomicBool::new(false),
            log: Mutex::default(),
            listener: OnceLock::new(),
            faulted: Mutex::new(false),
        }
    }

    /// This does not queue behind a waiting writer, as it must not while the heap is locked.
    pub fn reporting(&self) -> RwLockReadGuard<'_, ()> {
        self.reporting.read_recursive()
    }

    /// Waits until other threads have reported what they found, so that the program cannot end first.
    pub fn await_reports(&self) {
        drop(self.reporting.write());
    }

    /// Holds the watcher off CUDA while a context may be ending.
    pub fn pause_background(&self) -> MutexGuard<'_, bool> {
        self.background.lock()
    }

    /// Likewise for good, before CUDA shuts down.
    pub fn stop_background(&self) {
        if let Some(mut allowed) = self.background.try_lock_for(Duration::from_secs(1)) {
            *allowed = false;
        }
    }

    pub fn warn(&self, message: impl Display) {
        self.reporter.lock().warn(message);
    }
}

/// Reports `finding`, and by default ends the process.
fn raise(runtime: &Runtime, finding: Finding) -> Verdict {
    let stops = runtime.options.on_error == OnError::Stop && finding.kind != Kind::Leak;
    let activity = stops.then(|| runtime.activity());
    let mut reporter = runtime.findings.reporter.lock();
    let verdict = reporter.report(finding);
    if let (Some(service), Verdict::Reported(id)) = (&runtime.service, verdict)
        && let Some(finding) = reporter.printed(id)
    {
        service.record(runtime, finding);
    }
    if let Some(activity) = activity.filter(|_| verdict != Verdict::Suppressed) {
        process::terminate(
            reporter
                .finish(&activity)
                .unwrap_or(runtime.options.report.error_exitcode),
        );
    }
    verdict
}

/// Reports what is left and the summary. Gives the status to exit with, if not the program's.
pub fn conclude(runtime: &Runtime) -> Option<u8> {
    collect(runtime);
    runtime.findings.await_reports();
    if runtime.options.leak_check {
        let live: Vec<Object> = runtime.objects.read().live().cloned().collect();
        host::leaks(runtime, &live);
    }
    let activity = runtime.activity();
    runtime.findings.reporter.lock().finish(&activity)
}

/// Starts the thread that notices findings while the program is busy, or hung.
pub fn watch(runtime: &'static Runtime) {
    let listener = FaultListener::open().map_err(|error| {
        runtime.note(format!(
            "hardware faults cannot be traced to an address: {error}"
        ))
    });
    let listener = runtime.findings.listener.get_or_init(|| listener.ok());
    let watching = process::spawn("gpusafe-watch", move || {
        let (mut scanned, mut saved, mut launches) = (Instant::now(), Instant::now(), 0);
        loop {
            let mut fds: Vec<_> = listener
                .iter()
                .map(|listener| PollFd::new(listener.as_fd(), PollFlags::POLLIN))
                .collect();
            let woken = poll(&mut fds, TICK_MS) != Ok(0);
            collect(runtime);
            // A program that closes every descriptor must not make this loop spin.
            if woken && !faults::collect(runtime) {
                std::thread::sleep(Duration::from_millis(TICK_MS.into()));
            }
            let scans = scanned.elapsed() > SCAN_EVERY;
            if let allowed = runtime.findings.background.lock()
                && *allowed
            {
                runtime.with_heap(|heap| {
                    // Guard pages must also come while the program is in one long wait.
                    heap.has_pending().then(|| heap.poll());
                    scans.then(|| heap.scan_canaries());
                });
            }
            if scans {
                scanned = Instant::now();
            }
            let position = runtime.history.lock().launches();
            if position != launches && (launches == 0 || saved.elapsed() > CHECKPOINT_EVERY) {
                let activity = runtime.activity();
                runtime.findings.reporter.lock().checkpoint(&activity);
                (saved, launches) = (Instant::now(), position);
            }
        }
    });
    if let Err(error) = watching {
        runtime.note(format!(
            "findings are noticed only when the program waits for the GPU: {error}"
        ));
    }
}

fn space_of(object: &Object) -> Space {
    match object.source {
        Source::Managed => Space::Managed,
        Source::Pinned | Source::Registered => Space::Host,
        _ => Space::Global,
    }
}

/// Adds `object` to a finding. Where it was freed is told only if that bears on the finding: an
/// overflow may come to light in the very call that frees the object.
fn attach(finding: &mut Finding, object: Option<&Object>) {
    finding.space = Some(object.map_or(Space::Global, space_of));
    finding.object = object.map(|object| report::Object {
        base: object.base,
        size: object.size,
        allocator: object.source.allocator().map(str::to_owned),
        variable: match &object.source {
            Source::Variable(name) => Some(report::demangle(name)),
            _ => None,
        },
        allocated: resolve(object.allocated),
        freed: match (object.state, finding.kind) {
            (
                State::Freed(stack) | State::Destroyed(stack),
                Kind::UseAfterFree | Kind::DoubleFree | Kind::InvalidFree,
            ) => resolve(stack),
            _ => Vec::new(),
        },
    });
}

/// What an access that no live object holds was, given the object that it was likely meant for.
/// It began somewhere in `known` bytes at `address`: a fault's address is known only to the page.
fn classify(address: u64, known: u64, object: Option<&Object>) -> Kind {
    match object {
        _ if address < gpusafe_uapi::device::NULL_BYTES => Kind::NullAccess,
        Some(object)
            if !object.is_live()
                && address < object.end()
                && object.base < address.saturating_add(known) =>
        {
            Kind::UseAfterFree
        }
        Some(_) => Kind::OutOfBounds,
        None => Kind::WildAccess,
    }
}

/// The kernels that may still be running, the oldest first.
fn running(runtime: &Runtime) -> Vec<Launched> {
    (runtime.history.lock()).select(|end| !runtime.timeline.has_passed(end))
}

/// Names the first few of the `launches` that may be behind a finding.
fn blame(finding: &mut Finding, launches: impl IntoIterator<Item = Launched>) {
    const MAX_NAMED: usize = 8;
    let mut seen = FxHashSet::default();
    let mut distinct = (launches.into_iter())
        .filter(|one| seen.insert((std::ptr::from_ref(one.kernel()), one.stack)));
    let named = distinct.by_ref().take(MAX_NAMED).map(|one| Launch {
        kernel: Name::new(&one.kernel().name),
        stack: resolve(one.stack),
    });
    let launches: Vec<Launch> = named.collect();
    if !launches.is_empty() {
        finding.origin = Origin::Candidates { launches };
    }
    if let more @ 1.. = distinct.count() {
        finding.notes.push(format!(
            "{more} less likely launches are not listed; --blocking-launches tells which it was"
        ));
    }
}
