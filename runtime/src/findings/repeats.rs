//! A site records its first failure and only counts the rest.
//!
//! When the program goes on after a finding, the runtime reads those counts and sets them back, so
//! that another bug which passes through the same device function gets a record of its own.

use std::sync::atomic::{AtomicU32, Ordering};

use gpusafe_memory::timeline::Waits;
use gpusafe_uapi::device::hit_counter;

use super::Findings;
use crate::contexts::Context;
use crate::cuda::Result;
use crate::cuda::driver::{cuMemcpyDtoHAsync_v2, cuMemcpyHtoDAsync_v2};

/// The count that a module keeps at `address` in GPU memory.
fn read_from_device(
    context: &Context,
    address: impl FnOnce() -> Result<u64>,
    resets: bool,
) -> Result<u32> {
    let mut hits = [0; size_of::<u32>()];
    context.aside(|stream| {
        let address = address()?;
        // SAFETY: the count has this length, and `hits` outlives the wait for the stream.
        unsafe {
            cuMemcpyDtoHAsync_v2(hits.as_mut_ptr(), address, hits.len(), stream)?;
            if resets {
                cuMemcpyHtoDAsync_v2(address, [0; size_of::<u32>()].as_ptr(), hits.len(), stream)
            } else {
                Ok(())
            }
        }
    })?;
    Ok(u32::from_le_bytes(hits))
}

/// The count that machine code keeps in the log.
pub(super) fn read_from_log(findings: &Findings, (tag, site): (u64, u32), resets: bool) -> u32 {
    // SAFETY: the log is mapped for good, and the host touches its counts only here.
    let hits = unsafe {
        AtomicU32::from_ptr(&raw mut (*findings.shared.log().as_ptr()).hits[hit_counter(tag, site)])
    };
    if resets {
        hits.swap(0, Ordering::Relaxed)
    } else {
        hits.load(Ordering::Relaxed)
    }
}

/// Adds to each finding's count the failures of its site since it was recorded.
pub fn count_repeats(findings: &Findings, context: &Context) {
    let verdicts = findings.log.lock().verdicts.clone();
    if verdicts.is_empty() {
        return;
    }
    for (&site, &verdict) in verdicts
        .iter()
        .filter(|(site, _)| findings.modules.catalog.is_machine_code(site.0))
    {
        let new = findings
            .log
            .lock()
            .tallies
            .entry(site)
            .or_default()
            .update(|resets| Ok(read_from_log(findings, site, resets)));
        if let Ok(new @ 1..) = new {
            findings.process.reporter.lock().repeat(verdict, new.into());
        }
    }
    for loaded in findings.modules.loaded() {
        let mut instances = loaded.instances.lock();
        let Some(instance) = instances
            .iter_mut()
            .find(|instance| instance.context == context.id)
        else {
            continue;
        };
        for (&(tag, site), &verdict) in &verdicts {
            let unit = loaded
                .units
                .iter()
                .flatten()
                .find(|unit| unit.plan.tag == tag);
            let Some(symbol) = unit.and_then(|unit| unit.plan.hits_symbol.as_ref()) else {
                continue;
            };
            let address =
                || Ok(loaded.variable(symbol)?.0 + u64::from(site) * size_of::<u32>() as u64);
            if let Ok(new @ 1..) = instance
                .tallies
                .entry((tag, site))
                .or_default()
                .update(|resets| read_from_device(context, address, resets))
            {
                findings.process.reporter.lock().repeat(verdict, new.into());
            }
        }
    }
}

/// As [`count_repeats`], in every context.
pub fn count_all_repeats(findings: &Findings) {
    for context in findings.contexts.all() {
        count_repeats(findings, &context);
    }
}

/// Reports what the work that the program has just waited for has found.
#[inline]
pub fn after_wait(findings: &Findings) {
    super::collect(findings);
    let spent = &findings.spent;
    // The counts can wait for a later call, and their copies could stand behind work that waits for this thread.
    if spent.load(Ordering::Relaxed)
        && findings.timeline.unfinished() <= Some(Waits::Never)
        && spent.swap(false, Ordering::Relaxed)
    {
        count_all_repeats(findings);
    }
}
