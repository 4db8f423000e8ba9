//! Findings, from their sources: the checks and assertions in kernels, the hardware, and host calls.

mod assertions;
mod checks;
mod excused;
mod faults;
pub mod host;
mod repeats;
mod span;

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use gpusafe_memory::heap::Heap;
use gpusafe_memory::objects::{Object, Registry, Source, State};
use gpusafe_memory::timeline::Timeline;
use gpusafe_mmu::{FaultListener, Granularity};
use gpusafe_options::OnError;
use gpusafe_report::{
    self as report, Activity, Finding, Kind, Launch, Name, Origin, Space, Verdict,
};
use gpusafe_stacks::resolve;
use parking_lot::{Mutex, RwLock, RwLockReadGuard};
use rustc_hash::FxHashSet;

pub use assertions::collect as collect_assertion;
pub use checks::collect;
pub use faults::collect as collect_faults;
pub use repeats::{after_wait, count_all_repeats, count_repeats};
pub use span::{Finder, Span};

use crate::captures::Captures;
use crate::contexts::{Context, Contexts};
use crate::cuda::driver::cuCtxSynchronize;
use crate::cuda::vmm::DriverVmm;
use crate::cuda::{self, Entered, Result, Status, device_attribute};
use crate::history::{History, Launched};
use crate::metadata::SharedBlock;
use crate::modules::{Modules, halts};
use crate::process::{Part, Process};
use crate::service::Service;
use crate::stop;

pub static FINDINGS: Part<Findings> = Part::new();

pub struct Findings {
    pub process: &'static Process,
    pub shared: &'static SharedBlock,
    pub objects: &'static RwLock<Registry>,
    pub timeline: &'static Timeline,
    pub contexts: &'static Contexts,
    pub captures: &'static Captures,
    pub modules: &'static Modules,
    pub history: &'static History,
    /// Only for the summary.
    heap: &'static Mutex<Heap<DriverVmm>>,
    service: Option<&'static Service>,
    /// Some site has written its one record since the counts were last set back.
    spent: AtomicBool,
    log: Mutex<checks::LogReader>,
    /// The launches before this position were done when the log was last looked at.
    looked_at: AtomicU64,
    listener: Option<FaultListener>,
    /// Whether a hardware fault or an assertion has been reported. The first ends its context, so it is the last.
    faulted: Mutex<bool>,
    /// Shared by the threads that have taken a changed canary from the heap to report it.
    reporting: RwLock<()>,
}

impl Findings {
    pub fn new(
        modules: &'static Modules,
        history: &'static History,
        heap: &'static Mutex<Heap<DriverVmm>>,
        service: Option<&'static Service>,
    ) -> Self {
        let listener = FaultListener::open().map_err(|error| {
            let note = format!("hardware faults cannot be traced to an address: {error}");
            modules.process.note(note)
        });
        // Under MPS a trap would end the other clients' work too.
        let is_shared = cuda::attribute(0, device_attribute::MPS_ENABLED) == Ok(1);
        if halts(&modules.process.options) && !is_shared {
            // SAFETY: the log is mapped for good, and no kernel runs yet.
            unsafe { (*modules.shared.log().as_ptr()).traps = 1 };
        }
        Self {
            modules,
            history,
            heap,
            service,
            process: modules.process,
            shared: modules.shared,
            objects: modules.objects,
            timeline: modules.timeline,
            contexts: modules.contexts,
            captures: modules.captures,
            reporting: RwLock::default(),
            spent: AtomicBool::new(false),
            log: Mutex::default(),
            looked_at: AtomicU64::new(0),
            listener: listener.ok(),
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

    /// The descriptor that hardware faults make readable.
    pub fn fault_descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.listener.as_ref().map(AsFd::as_fd)
    }

    /// Waits for all work of `context`, and reports what that found. Refused during a capture.
    pub fn synchronize(&self, context: &Context) -> Result<()> {
        let _entered = Entered::new(context.handle)?;
        let mut outcome = Ok(());
        self.timeline.wait_for_context(context.handle, || {
            outcome = self.captures.exclude(cuCtxSynchronize);
            outcome.map(|()| after_wait(self)).is_ok()
        });
        outcome
    }

    /// What the process has done so far.
    pub fn activity(&self) -> Activity {
        let mut notes = self.process.notes();
        notes.extend(self.service.into_iter().flat_map(Service::notes));
        // The allocator may be stuck in a driver call that waits for a failed GPU.
        let granularity = self
            .heap
            .try_lock_for(Duration::from_millis(50))
            .map(|mut heap| heap.allocator().granularity());
        if let Some(Granularity::Coarse(why)) = granularity {
            notes.insert(format!("guards are 2 MiB coarse, not 4 KiB: {why}"));
        }
        let kernels = self.modules.catalog.coverage();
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

    /// Reports what is left and the summary. Gives the status to exit with, if not the program's.
    pub fn conclude(&self) -> Option<u8> {
        collect(self);
        self.await_reports();
        if self.process.options.leak_check {
            let live: Vec<Object> = self.objects.read().live().cloned().collect();
            host::leaks(self, &live);
        }
        let activity = self.activity();
        self.process.reporter.lock().finish(&activity)
    }
}

/// Reports `finding`, and by default stops the program. What comes after that only follows from it.
fn raise(findings: &Findings, finding: Finding) -> Verdict {
    let stops = findings.process.options.on_error == OnError::Stop && finding.kind != Kind::Leak;
    let activity = stops.then(|| findings.activity());
    let mut reporter = findings.process.reporter.lock();
    if stop::has_begun() {
        return Verdict::Suppressed;
    }
    let status = match finding.kind {
        Kind::DeviceAssert => Status::ASSERT,
        Kind::Misaligned => Status::MISALIGNED_ADDRESS,
        _ => Status::ILLEGAL_ADDRESS,
    };
    let verdict = reporter.report(finding);
    if let (Some(service), Verdict::Reported(id)) = (&findings.service, verdict)
        && let Some(finding) = reporter.printed(id)
    {
        service.record(findings.process, finding);
    }
    if let Some(activity) = activity.filter(|_| verdict != Verdict::Suppressed) {
        stop::begin(status, reporter.finish(&activity));
    }
    verdict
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
fn running(findings: &Findings) -> Vec<Launched> {
    (findings.history.launches.lock()).select(|end| !findings.timeline.has_passed(end))
}

/// Those of them that were under way when their context ended.
fn under_way(findings: &Findings) -> Vec<Launched> {
    let launches = findings.history.launches.lock();
    let is_reached = |mark| findings.shared.has_reached(mark);
    let windows = launches.under_way(is_reached);
    launches.select(|end| windows.holds(end) && !findings.timeline.has_passed(end))
}

/// Names the likeliest of the `launches` that may be behind a finding, and else the first.
/// `is_suspect` says which could have done it unnoticed by their own checks.
fn blame(
    finding: &mut Finding,
    mut launches: Vec<Launched>,
    is_suspect: impl Fn(&Launched) -> bool,
) {
    const MAX_NAMED: usize = 8;
    let object = (finding.object.as_ref()).map(|object| object.base..=object.base + object.size);
    let is_given = |one: &Launched| object.as_ref().is_some_and(|object| one.was_given(object));
    launches.sort_by_key(|one| (!is_suspect(one), !is_given(one)));
    let is_one_call = launches.iter().all(|one| one.end == launches[0].end);
    let mut seen = FxHashSet::default();
    let mut distinct = (launches.into_iter())
        .filter(|one| seen.insert((std::ptr::from_ref(one.kernel()), one.stack)));
    let named = distinct.by_ref().take(MAX_NAMED).map(|one| Launch {
        kernel: Name::new(&one.kernel().name),
        stack: resolve(one.stack),
        was_given: is_given(&one),
    });
    let launches: Vec<Launch> = named.collect();
    if !launches.is_empty() {
        finding.origin = Origin::Candidates { launches };
    }
    if let more @ 1.. = distinct.count() {
        finding
            .notes
            .push(format!("{more} less likely launches are not listed"));
    }
    if seen.len() > 1 && !is_one_call {
        finding
            .notes
            .push("--blocking-launches tells which it was".into());
    }
}
