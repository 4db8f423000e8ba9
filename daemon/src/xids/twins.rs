//! Pairs the two sightings of one Xid. The sources share no sequence number, so they are counted.

use std::collections::BTreeMap;

use gpusafe_control::Source;
use serde::{Deserialize, Serialize};

use super::Sighting;

const MAX_KINDS: usize = 256;
/// Of each kind, the batches that are kept apart from its latest.
const MAX_EARLIER: usize = 8;
/// The driver tells both sources within microseconds. This allows for their clocks.
const SLACK_MS: u64 = 1000;

/// For each GPU and Xid number, the sightings that the other source has yet to match.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Twins(BTreeMap<String, Surplus>);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Surplus {
    source: Source,
    #[serde(flatten)]
    latest: Batch,
    /// Oldest first.
    #[serde(default)]
    earlier: Vec<Batch>,
}

/// Sightings that were read at about the same time.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
struct Batch {
    count: u64,
    /// When the last was read. What happens later is no twin of these.
    until_ms: u64,
}

impl Surplus {
    fn add(&mut self, now_ms: u64) {
        if self.latest.until_ms / SLACK_MS != now_ms / SLACK_MS {
            self.earlier.retain(|batch| batch.count > 0);
            self.earlier.push(self.latest);
            self.latest.count = 0;
        }
        if self.earlier.len() > MAX_EARLIER {
            // Their twins may still be unread, so they join the next batch.
            let oldest = self.earlier.remove(0);
            self.earlier[0].count += oldest.count;
        }
        self.latest.count += 1;
        self.latest.until_ms = now_ms;
    }

    /// Takes the oldest that can be the twin of what happened at `boot_ms`. False if none can.
    fn take_twin(&mut self, boot_ms: u64) -> bool {
        let mut batches = self.earlier.iter_mut().chain([&mut self.latest]);
        let twin = batches.find(|batch| batch.count > 0 && boot_ms <= batch.until_ms + SLACK_MS);
        twin.map(|batch| batch.count -= 1).is_some()
    }
}

impl Twins {
    /// False if the other source has already given this Xid.
    pub fn is_first(&mut self, sighting: &Sighting, now_ms: u64) -> bool {
        let Some(boot_ms) = sighting.when.boot_ms else {
            return true;
        };
        let kind = format!("{} {}", sighting.xid.pci, sighting.xid.xid);
        if let Some(surplus) = self.0.get_mut(&kind) {
            if surplus.source == sighting.source {
                surplus.add(now_ms);
                return true;
            }
            if surplus.take_twin(boot_ms) {
                return false;
            }
        } else {
            self.make_room();
        }
        let surplus = Surplus {
            source: sighting.source,
            latest: Batch {
                count: 1,
                until_ms: now_ms,
            },
            earlier: Vec::new(),
        };
        self.0.insert(kind, surplus);
        true
    }

    fn make_room(&mut self) {
        if self.0.len() >= MAX_KINDS {
            let oldest = self
                .0
                .iter()
                .min_by_key(|(_, surplus)| surplus.latest.until_ms);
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
                twins.is_first(&Sighting::of(xid, source, boot_ms), boot_ms),
                first
            );
        }
    }

    fn sees(twins: &mut Twins, source: Source, boot_ms: u64, now_ms: u64) -> bool {
        let xid = Xid::from_driver("0000:3b:00".parse().unwrap(), 31, "");
        twins.is_first(&Sighting::of(xid, source, boot_ms), now_ms)
    }

    #[test]
    fn old_sightings_do_not_live_on_through_new_ones() {
        let mut twins = Twins::default();
        for time in (1..=100).map(|minute| minute * 60_000) {
            assert!(sees(&mut twins, KernelLog, time, time));
        }
        assert!(serde_json::to_string(&twins).unwrap().len() < 500);
        assert!(!sees(&mut twins, Shim, 6_000_000, 6_000_050));
        assert!(sees(&mut twins, Shim, 6_000_100, 6_000_150));
    }

    #[test]
    fn a_source_that_is_read_much_later_still_finds_each_twin() {
        let mut twins = Twins::default();
        let times = (1..=100).map(|minute| minute * 60_000);
        assert!(
            times
                .clone()
                .all(|time| sees(&mut twins, KernelLog, time, time))
        );
        assert!(
            !times
                .clone()
                .any(|time| sees(&mut twins, Shim, time, 9_000_000))
        );
    }

    #[test]
    fn a_stored_surplus_needs_only_its_latest_batch() {
        let stored = r#"{"0000:3b:00 31":{"source":"shim","count":1,"until_ms":10}}"#;
        let mut twins = serde_json::from_str(stored).unwrap();
        assert!(!sees(&mut twins, KernelLog, 10, 20));
    }
}
