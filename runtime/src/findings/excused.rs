//! The accesses that left their object, and that kernels let through for want of exact tables.
//!
//! A window's list and a pool's arrivals cover all queued launches at once. Only the host knows
//! whether what they held at an address was there for each.

use std::sync::atomic::{AtomicU64, Ordering};

use super::Findings;

/// Warns if some queued launch may have gone unchecked so. Costs a few reads if none was excused.
#[inline]
pub fn look(findings: &Findings) {
    // SAFETY: the log is mapped for good, and the host touches this word only here.
    let word = unsafe { AtomicU64::from_ptr(&raw mut (*findings.shared.log().as_ptr()).excused) };
    let settled = findings.timeline.positions().settled();
    let since = findings.looked_at.load(Ordering::Relaxed);
    if word.load(Ordering::Acquire) != 0 {
        judge(findings, word.swap(0, Ordering::Relaxed), since);
    }
    if settled > since {
        findings.looked_at.store(settled, Ordering::Relaxed);
    }
}

/// For an access at `address`, by a launch at the position `since` or later.
#[cold]
fn judge(findings: &Findings, address: u64, since: u64) {
    let launches = (findings.history.launches.lock()).select(|end| end.position > since);
    let checked =
        (launches.iter()).filter(|one| one.kernel().plan.is_ok() && !one.invocation.proved);
    let positions = checked.map(|one| one.position());
    if let Some((first, last)) = positions.clone().min().zip(positions.max())
        && address != 0
        && !findings.objects.read().was_held(address, first..=last)
    {
        findings.process.shortfall(
            "an access that left its object was let through: those bytes are another's for some of the \
             launches that were queued; --blocking-launches tells whether it is a bug"
                .into(),
        );
    }
}
