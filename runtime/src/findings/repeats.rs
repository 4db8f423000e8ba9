//! A site records its first failure and only counts the rest.
//!
//! When the program goes on after a finding, the runtime reads those counts and sets them back, so
//! that another bug which passes through the same device function gets a record of its own.

use std::sync::atomic::{AtomicU32, Ordering};

use gpusafe_uapi::device::hit_counter;

use crate::contexts::Context;
use crate::cuda::Result;
use crate::cuda::driver::{cuMemcpyDtoHAsync_v2, cuMemcpyHtoDAsync_v2};
use crate::modules::Loaded;
use crate::process::Runtime;

/// How often one site is set back. A bug in every launch must not cost a report for each.
const MOST_RESETS: u32 = 64;

/// What the runtime knows of one site's count in one context.
#[derive(Default)]
pub struct Tally {
    /// Failures since the last reset, beyond the recorded one, that the report has counted.
    counted: u32,
    resets: u32,
}

impl Tally {
    /// Gives the failures that are new. `read` gives the count, and sets it back if it is told to.
    fn update(&mut self, read: impl FnOnce(bool) -> Result<u32>) -> Result<u32> {
        let resets = self.resets < MOST_RESETS;
        let hits = read(resets)?;
        let new = hits.saturating_sub(1).saturating_sub(self.counted);
        if resets {
            self.resets += u32::from(hits > 0);
        } else {
            self.counted += new;
        }
        Ok(new)
    }
}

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
pub(super) fn read_from_log(runtime: &Runtime, (tag, site): (u64, u32), resets: bool) -> u32 {
    // SAFETY: the log is mapped for good, and the host touches its counts only here.
    let hits = unsafe {
        AtomicU32::from_ptr(&raw mut (*runtime.shared.log().as_ptr()).hits[hit_counter(tag, site)])
    };
    if resets {
        hits.swap(0, Ordering::Relaxed)
    } else {
        hits.load(Ordering::Relaxed)
    }
}

/// Adds to each finding's count the failures of its site since it was recorded.
pub fn count_repeats(runtime: &Runtime, context: &Context, wanted: impl Fn(&Loaded) -> bool) {
    let verdicts = runtime.findings.log.lock().verdicts.clone();
    if verdicts.is_empty() {
        return;
    }
    for (&site, &verdict) in verdicts
        .iter()
        .filter(|(site, _)| runtime.modules.is_machine_code(site.0))
    {
        let new = runtime
            .findings
            .log
            .lock()
            .tallies
            .entry(site)
            .or_default()
            .update(|resets| Ok(read_from_log(runtime, site, resets)));
        if let Ok(new @ 1..) = new {
            runtime.findings.reporter.lock().repeat(verdict, new.into());
        }
    }
    for loaded in runtime
        .modules
        .loaded()
        .iter()
        .filter(|loaded| wanted(loaded))
    {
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
                runtime.findings.reporter.lock().repeat(verdict, new.into());
            }
        }
    }
}

/// Reports what the work that the program has just waited for has found.
#[inline]
pub fn after_wait(runtime: &Runtime) {
    super::collect(runtime);
    let spent = &runtime.findings.spent;
    if spent.load(Ordering::Relaxed) && spent.swap(false, Ordering::Relaxed) {
        for context in runtime.contexts.all() {
            count_repeats(runtime, &context, |_| true);
        }
    }
}
