//! Faults that the hardware raises, named after the allocation and the launches in flight.

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use gpusafe_mmu::{Access, Fault, FaultKind};
use gpusafe_report::{Detector, Finding, Kind, Operation};
use gpusafe_uapi::address::PAGE_BYTES;

use super::Findings;
use super::{assertions, attach, blame, classify, raise, under_way};
use crate::cuda::{self, Status};
use crate::stop;
use gpusafe_memory::objects::Object;

/// How long after CUDA's error the fault's address may still arrive.
const PATIENCE: Duration = Duration::from_millis(250);

fn describe(findings: &Findings, fault: Fault) -> Finding {
    let object = findings
        .objects
        .read()
        .suspect(fault.address, PAGE_BYTES)
        .cloned();
    let kind = if fault.kind == FaultKind::Permission {
        Kind::WildAccess
    } else {
        classify(fault.address, PAGE_BYTES, object.as_ref())
    };
    let mut finding = Finding::new(kind, Detector::GuardPage);
    finding.address = Some(fault.address);
    finding.operation = match fault.access {
        Access::Read => Some(Operation::Read),
        Access::Write => Some(Operation::Write),
        Access::Atomic => Some(Operation::Atomic),
        Access::Other => None,
    };
    if fault.kind == FaultKind::Permission {
        finding
            .notes
            .push("the page is mapped, but does not allow this access".into());
    }
    attach(
        &mut finding,
        object
            .as_ref()
            .filter(|_| matches!(kind, Kind::OutOfBounds | Kind::UseAfterFree)),
    );
    finding
}

/// The freed object that the latest launch with such an argument was given a pointer into.
fn freed_argument(findings: &Findings) -> Option<Object> {
    let launches = under_way(findings);
    let unchecked = launches
        .iter()
        .rev()
        .filter(|one| one.kernel().plan.is_err());
    let mut pointers = unchecked.flat_map(|one| one.invocation.pointers.iter().copied());
    let objects = findings.objects.read();
    let freed = |pointer| {
        objects
            .owner(pointer)
            .filter(|object| !object.is_live() && object.holds(pointer, 1))
    };
    pointers.find_map(freed).cloned()
}

fn report(findings: &Findings, mut finding: Finding) {
    // Checks know only the objects as they were at the launch, so memory can go from under any kernel.
    let is_any = finding.kind == Kind::UseAfterFree;
    blame(&mut finding, under_way(findings), |one| {
        is_any || one.kernel().is_unchecked()
    });
    raise(findings, finding);
}

/// Reports the first fault that the driver has heard. True if there were any new ones.
pub fn collect(findings: &Findings) -> bool {
    let mut faulted = findings.faulted.lock();
    let faults = findings
        .listener
        .as_ref()
        .map(|listener| listener.drain())
        .unwrap_or_default();
    let Some(&first) = faults.first() else {
        return false;
    };
    if !std::mem::replace(&mut *faulted, true) {
        // A check may have seen the same access.
        super::collect(findings);
        // Many threads may have run off the end at once. The nearest page says the most.
        let nearest = findings
            .objects
            .read()
            .owner(first.address)
            .and_then(|object| {
                faults
                    .iter()
                    .copied()
                    .min_by_key(|fault| object.distance(fault.address))
            });
        report(findings, describe(findings, nearest.unwrap_or(first)));
    }
    true
}

impl Findings {
    /// Runs `change`, which may make a running kernel fault, before any such fault is described.
    pub fn before_faults<T>(&self, change: impl FnOnce() -> T) -> T {
        let _faulted = self.faulted.lock();
        change()
    }

    /// Reports what is behind a failed call, before the program hears of it.
    #[cold]
    pub fn explain(&self, status: Status) {
        super::collect(self);
        if status.is_sticky()
            && let Some(context) = cuda::current_context()
                .and_then(|handle| self.contexts.find(self.contexts.whole(handle)))
        {
            context.failed.store(true, Ordering::Relaxed);
        }
        let kind = match status {
            _ if stop::has_begun() => return,
            Status::ASSERT => return assertions::explain(self),
            Status::ILLEGAL_ADDRESS | Status::INVALID_ADDRESS_SPACE => Kind::WildAccess,
            Status::MISALIGNED_ADDRESS => Kind::Misaligned,
            _ => return,
        };
        let start = Instant::now();
        while !collect(self)
            && !*self.faulted.lock()
            && status == Status::ILLEGAL_ADDRESS
            && start.elapsed() < PATIENCE
        {
            std::thread::sleep(Duration::from_millis(2));
        }
        let mut faulted = self.faulted.lock();
        if !std::mem::replace(&mut *faulted, true) {
            let freed = (status == Status::ILLEGAL_ADDRESS)
                .then(|| freed_argument(self))
                .flatten();
            let mut finding = Finding::new(
                if freed.is_some() {
                    Kind::UseAfterFree
                } else {
                    kind
                },
                Detector::GuardPage,
            );
            let hint = match &freed {
                Some(object) => {
                    attach(&mut finding, Some(object));
                    "the evidence is a pointer argument into freed memory"
                }
                None => "that is usual for shared and local memory, and for misalignment",
            };
            finding
                .notes
                .push(format!("the hardware gave no address ({status}); {hint}"));
            report(self, finding);
        }
    }
}
