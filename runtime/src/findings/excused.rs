//! The accesses that kernels let through on the word of the host's tables.
//!
//! Those cover all queued launches at once. Only the host knows whether they held more than a launch may use.

use std::sync::atomic::{AtomicU32, Ordering};

use super::Findings;

/// Tells the user if some queued launch may have gone unchecked so. Costs a few reads if none was excused.
#[inline]
pub fn look(findings: &Findings) {
    // SAFETY: the log is mapped for good, and the host touches this word only here.
    let word = unsafe { AtomicU32::from_ptr(&raw mut (*findings.shared.log().as_ptr()).excused) };
    let settled = findings.timeline.positions().settled();
    let since = findings.looked_at.load(Ordering::Relaxed);
    if word.load(Ordering::Acquire) != 0 && word.swap(0, Ordering::Relaxed) != 0 {
        judge(findings, since);
    }
    if settled > since {
        findings.looked_at.store(settled, Ordering::Relaxed);
    }
}

/// For accesses by the launches at the position `since` and later.
#[cold]
fn judge(findings: &Findings, since: u64) {
    let launches = (findings.history.launches.lock()).select(|end| end.position > since);
    let checked =
        (launches.iter()).filter(|one| one.kernel().plan.is_ok() && !one.invocation.has_no_checks);
    let Some(first) = checked.map(|one| one.position()).min() else {
        return;
    };
    let objects = findings.objects.read();
    let has_freed = objects.has_kept_freed(first);
    // Where launches overlap, the heap warns of later objects.
    let has_later = objects.has_gained_later(first) && !objects.has_shown_later();
    drop(objects);
    if has_freed || has_later && !findings.timeline.are_held(first) {
        findings.process.shortfall(
            "an access was let through, into an object that may be only an earlier or a later \
             launch's; --blocking-launches tells whether it is a bug"
                .into(),
        );
    } else if has_later {
        findings.process.note(
            "a kernel that waited for the program may have used an object that was made after its \
             launch, which counts as live"
                .into(),
        );
    }
}
