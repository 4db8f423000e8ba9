//! Makes findings of the faults that a client does not live to report.
//!
//! The client hears the same faults and knows the stacks, so its own finding is the better one.

use std::time::{Duration, Instant};

use gpusafe_mmu::{Access, Fault, FaultKind};
use gpusafe_report::{Detector, Finding, Kind, Object, Operation, Space};
use gpusafe_uapi::address::PAGE_BYTES;

use super::ledger::Ledger;

/// How long a living client has to report a fault, and how long one fault's echoes go on.
const PATIENCE: Duration = Duration::from_secs(5);
/// No memory lies below this address.
const NULL_BYTES: u64 = 1 << 16;

#[derive(Default)]
pub struct Witness {
    unreported: Option<Finding>,
    /// Until then, faults are part of the latest one.
    episode_ends: Option<Instant>,
}

impl Witness {
    /// Resolves `faults` now, before the client frees anything.
    pub fn hear(&mut self, faults: &[Fault], ledger: &Ledger, now: Instant) {
        // Many threads may have run off the end at once. The nearest page says the most.
        let suspect = faults.first().and_then(|it| ledger.suspect(it.address));
        let distance = |it: &&Fault| suspect.map(|(object, _)| object.distance(it.address));
        if let Some(&fault) = faults.iter().min_by_key(distance)
            && self.unreported.is_none()
            && self.episode_ends.is_none_or(|end| end <= now)
        {
            self.unreported = Some(describe(fault, ledger));
            self.episode_ends = Some(now + PATIENCE);
        }
    }

    /// Notes a finding that the client sent.
    pub fn reported(&mut self, finding: &Finding, now: Instant) {
        if finding.detector == Detector::GuardPage {
            (self.unreported, self.episode_ends) = (None, Some(now + PATIENCE));
        }
    }

    /// When to stop waiting for the client.
    pub fn deadline(&self) -> Option<Instant> {
        self.unreported.as_ref().and(self.episode_ends)
    }

    pub fn take(&mut self) -> Option<Finding> {
        self.unreported.take()
    }
}

fn describe(fault: Fault, ledger: &Ledger) -> Finding {
    let address = fault.address;
    let suspect = ledger
        .suspect(address)
        .filter(|_| address >= NULL_BYTES && fault.kind != FaultKind::Permission);
    let kind = match suspect {
        Some((object, false))
            if address < object.base.saturating_add(object.size)
                && object.base < address.saturating_add(PAGE_BYTES) =>
        {
            Kind::UseAfterFree
        }
        Some(_) => Kind::OutOfBounds,
        None if address < NULL_BYTES => Kind::NullAccess,
        None => Kind::WildAccess,
    };
    Finding {
        address: Some(address),
        space: Some(Space::Global),
        operation: match fault.access {
            Access::Read => Some(Operation::Read),
            Access::Write => Some(Operation::Write),
            Access::Atomic => Some(Operation::Atomic),
            Access::Other => None,
        },
        object: suspect.map(|(object, _)| Object {
            base: object.base,
            size: object.size,
            ..Object::default()
        }),
        notes: vec!["the process did not report this fault, so no stacks are known".into()],
        ..Finding::new(kind, Detector::GuardPage)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use gpusafe_uapi::address::CLASS_SHIFT;
    use gpusafe_uapi::protocol::Allocation;

    const LIVE: u64 = (4 << CLASS_SHIFT) + 0x1_1e00;
    const FREED: u64 = LIVE + 0x1_0000;

    fn ledger() -> Ledger {
        let mut ledger = Ledger::default();
        for base in [LIVE, FREED] {
            let (gpu, size) = ([0; 16], 500);
            ledger.add(Allocation { gpu, base, size }).unwrap();
        }
        ledger.remove(FREED);
        ledger
    }

    fn write_to(address: u64) -> Fault {
        Fault {
            address: address & !(PAGE_BYTES - 1),
            access: Access::Write,
            kind: FaultKind::Unmapped,
        }
    }

    #[test]
    fn a_fault_is_named_after_the_allocation_of_its_slot_or_the_nearest() {
        for (address, kind, base) in [
            (LIVE + 512, Kind::OutOfBounds, Some(LIVE)),
            (LIVE - PAGE_BYTES, Kind::OutOfBounds, Some(LIVE)),
            (LIVE + (1 << 30), Kind::OutOfBounds, Some(LIVE)),
            (FREED, Kind::UseAfterFree, Some(FREED)),
            (FREED + 512, Kind::OutOfBounds, Some(FREED)),
            (8, Kind::NullAccess, None),
            (u64::MAX, Kind::WildAccess, None),
        ] {
            let finding = describe(write_to(address), &ledger());
            let named = finding.object.map(|object| object.base);
            assert_eq!((finding.kind, named), (kind, base), "{address:#x}");
        }
    }

    #[test]
    fn a_fault_gives_one_finding_unless_the_client_reports_it() {
        let (mut witness, ledger, now) = (Witness::default(), ledger(), Instant::now());
        let faults = [LIVE + 9000, LIVE + 512].map(write_to);
        witness.hear(&faults, &ledger, now);
        assert_eq!(witness.deadline(), Some(now + PATIENCE));
        let finding = witness.take().unwrap();
        assert_eq!(finding.address, Some(LIVE + 512));
        witness.hear(&faults, &ledger, now);
        assert_eq!(witness.take(), None);

        let later = now + PATIENCE;
        witness.hear(&faults, &ledger, later);
        witness.reported(&finding, later);
        witness.hear(&faults, &ledger, later);
        assert_eq!((witness.deadline(), witness.take()), (None, None));
    }
}
