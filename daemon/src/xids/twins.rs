//! Pairs the two sightings of one Xid. The sources share no sequence number, so they are counted.

use std::collections::BTreeMap;

use gpusafe_control::Source;
use serde::{Deserialize, Serialize};

use super::Sighting;

const MAX_KINDS: usize = 256;
/// The driver tells both sources within microseconds. This allows for their clocks.
const SLACK_MS: u64 = 1000;

/// For each GPU and Xid number, the sightings that the other source has yet to match.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Twins(BTreeMap<String, Surplus>);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Surplus {
    source: Source,
    count: u64,
    /// When the last was read. What happens later is no twin of these.
    until_ms: u64,
}

impl Twins {
    /// False if the other source has already given this Xid.
    pub fn is_first(&mut self, sighting: &Sighting, now_ms: u64) -> bool {
        let kind = format!("{} {}", sighting.xid.pci, sighting.xid.xid);
        let mut count = 1;
        match self.0.get_mut(&kind) {
            Some(surplus) if surplus.source == sighting.source => count += surplus.count,
            Some(surplus)
                if surplus.count > 0 && sighting.boot_ms <= surplus.until_ms + SLACK_MS =>
            {
                surplus.count -= 1;
                return false;
            }
            Some(_) => {}
            None => self.make_room(),
        }
        let surplus = Surplus {
            source: sighting.source,
            count,
            until_ms: now_ms,
        };
        self.0.insert(kind, surplus);
        true
    }

    fn make_room(&mut self) {
        if self.0.len() >= MAX_KINDS {
            let oldest = self.0.iter().min_by_key(|(_, surplus)| surplus.until_ms);
            let oldest = oldest.map(|(kind, _)| kind.clone()).unwrap_or_default();
            self.0.remove(&oldest);
        }
    }
}

#[cfg(test)]
mod tests {
    use gpusafe_control::Source::{KernelLog, Shim};
    use gpusafe_report::xid::Xid;

    use super::*;

    #[test]
    fn an_xid_counts_once_whichever_sources_give_it() {
        let mut twins = Twins::default();
        for (source, number, boot_ms, first) in [
            (KernelLog, 31, 10, true),
            (KernelLog, 31, 10, true),
            (Shim, 13, 10, true),
            (Shim, 31, 10, false),
            (Shim, 31, 10, false),
            (Shim, 31, 10, true),
            (KernelLog, 31, 10, false),
            (KernelLog, 13, 9000, true),
        ] {
            let xid = Xid::from_driver("0000:3b:00".parse().unwrap(), number, "");
            assert_eq!(
                twins.is_first(
                    &Sighting {
                        xid,
                        source,
                        boot_ms
                    },
                    boot_ms
                ),
                first
            );
        }
    }
}
