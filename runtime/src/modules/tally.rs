//! The count of one site's failures.

use crate::cuda::Result;

/// How often one site is set back. A bug in every launch must not cost a report for each.
const MAX_RESETS: u32 = 64;

/// What the runtime knows of one site's count in one context.
#[derive(Default)]
pub struct Tally {
    /// Failures since the last reset, beyond the recorded one, that the report has counted.
    counted: u32,
    resets: u32,
}

impl Tally {
    /// Gives the failures that are new. `read` gives the count, and sets it back if it is told to.
    pub fn update(&mut self, read: impl FnOnce(bool) -> Result<u32>) -> Result<u32> {
        let resets = self.resets < MAX_RESETS;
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
