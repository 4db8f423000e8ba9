//! Memory that the program maps or registers itself.
//!
//! A program may build one buffer from many pieces, so pieces that touch count as one object.

use std::collections::BTreeMap;
use std::ops::Range;

use rangemap::RangeSet;

use super::peers::{self, Pair};
use super::{MEMORY, Memory};
use crate::contexts::Context;
use crate::cuda::driver::{
    cuDeviceTotalMem_v2, cuMemGetAllocationPropertiesFromHandle, cuMemHostGetDevicePointer_v2,
};
use crate::cuda::{self, AccessDesc, AllocationProp, ContextHandle, Location, get};
use crate::interpose::{Out, hooks, slice};
use gpusafe_memory::objects::{Object, Registry, Source, State};
use gpusafe_mmu::{Handle, Piece};
use gpusafe_stacks::StackId;

#[derive(Default)]
pub struct Ranges {
    /// End by start. A reservation that the program put right behind another extends that one.
    reservations: BTreeMap<u64, u64>,
    mapped: RangeSet<u64>,
    /// By host address: where the GPU sees it, and the context that it dies with.
    registrations: BTreeMap<u64, (Range<u64>, ContextHandle)>,
    registered: RangeSet<u64>,
}

/// What one call of the program's changes, and where it was made.
struct Change<'a> {
    objects: &'a mut Registry,
    stack: StackId,
}

impl Change<'_> {
    fn set(&mut self, bytes: &Range<u64>, source: Source) {
        let object = Object::new(bytes.start, bytes.end - bytes.start, source, self.stack);
        self.objects.resize(object);
    }

    fn end(&mut self, base: u64) {
        self.objects.end(base, State::Freed(self.stack));
    }
}

impl Ranges {
    fn reservation(&self, address: u64) -> Option<Range<u64>> {
        let (&start, &end) = self.reservations.range(..=address).next_back()?;
        (address < end).then_some(start..end)
    }

    fn reserve(&mut self, range: Range<u64>, asked_for_there: bool) {
        let extended = self
            .reservation(range.start - 1)
            .filter(|_| asked_for_there);
        self.reservations
            .insert(extended.map_or(range.start, |below| below.start), range.end);
    }

    fn unreserve(&mut self, range: &Range<u64>) {
        let Some(whole) = self.reservation(range.start) else {
            return;
        };
        self.reservations.remove(&whole.start);
        let rest = [whole.start..range.start, range.end..whole.end];
        self.reservations.extend(
            rest.into_iter()
                .filter(|rest| !rest.is_empty())
                .map(|rest| (rest.start, rest.end)),
        );
    }

    /// The object in `reservation`. If that is mapped sparsely, a pointer to any part may be used
    /// for any other, and the holes are left to the hardware.
    fn bounds(&self, reservation: &Range<u64>) -> Option<Range<u64>> {
        let mut runs = self.mapped.overlapping(reservation);
        let first = runs.next()?;
        let dense = first.start <= reservation.start && runs.next().is_none();
        Some(
            reservation.start..if dense {
                first.end.min(reservation.end)
            } else {
                reservation.end
            },
        )
    }

    /// Objects merge and split in several steps, between which no kernel must miss one.
    fn change(&mut self, memory: &Memory, change: impl FnOnce(&mut Self, &mut Change<'_>)) {
        let stack = gpusafe_stacks::capture();
        (memory.objects.write()).at_once(|objects| change(self, &mut Change { objects, stack }));
    }

    /// Brings the registry in step after a change at `address`.
    fn publish(&self, change: &mut Change<'_>, address: u64) {
        let Some(reservation) = self.reservation(address) else {
            return;
        };
        match self.bounds(&reservation) {
            Some(bounds) => change.set(
                &bounds,
                Source::Mapped {
                    limit: reservation.end,
                },
            ),
            None => {
                change.end(reservation.start);
                change.objects.withdraw(reservation.start);
            }
        }
    }

    /// Likewise for each reservation that `range` touches.
    fn publish_all(&self, change: &mut Change<'_>, range: Range<u64>) {
        let first = self
            .reservation(range.start)
            .map_or(range.start, |first| first.start);
        for (&start, _) in self.reservations.range(first..range.end) {
            self.publish(change, start);
        }
    }

    fn register(
        &mut self,
        change: &mut Change<'_>,
        host: u64,
        range: Range<u64>,
        context: ContextHandle,
    ) {
        self.registered.insert(range.clone());
        self.publish_registered(change, range.start);
        self.registrations.insert(host, (range, context));
    }

    fn unregister(&mut self, change: &mut Change<'_>, host: u64) {
        let Some((range, _)) = self.registrations.remove(&host) else {
            return;
        };
        if let Some(run) = self.registered.get(&range.start) {
            change.end(run.start);
            change.objects.forget(run.start);
        }
        self.registered.remove(range.clone());
        self.publish_registered(change, range.start - 1);
        self.publish_registered(change, range.end);
    }

    fn publish_registered(&self, change: &mut Change<'_>, address: u64) {
        if let Some(run) = self.registered.get(&address) {
            change.set(run, Source::Registered);
        }
    }
}

fn change(memory: &Memory, change: impl FnOnce(&mut Ranges, &mut Change<'_>)) {
    memory.outside.lock().ranges.change(memory, change);
}

/// Lets the heap tag blocks in a new mapping, if that is of PyTorch's `expandable_segments`. Those
/// reserve more than the GPU has. Other libraries know their mappings by address, as NCCL does.
fn offer_to_heap(memory: &Memory, addresses: Range<u64>, handle: u64) -> Option<()> {
    let reservation = memory.outside.lock().ranges.reservation(addresses.start)?;
    let prop: AllocationProp =
        get(|prop| cuMemGetAllocationPropertiesFromHandle(prop, handle)).ok()?;
    let device = (prop.location.kind == Location::DEVICE).then_some(prop.location.id)?;
    let total = get(|bytes| cuDeviceTotalMem_v2(bytes, device)).ok()?;
    let piece = Piece {
        gpu: cuda::gpu(device).ok()?,
        handle: Handle(handle),
        bytes: addresses.end - addresses.start,
    };
    (reservation.end - reservation.start > total)
        .then(|| memory.with_heap(|heap| heap.mapped(reservation, addresses.start, piece)))
}

pub fn context_ended(memory: &Memory, context: &Context) {
    change(memory, |ranges, change| {
        let owned = ranges
            .registrations
            .iter()
            .filter(|(_, (_, owner))| *owner == context.handle);
        for host in owned.map(|(&host, _)| host).collect::<Vec<_>>() {
            ranges.unregister(change, host);
        }
    });
}

hooks! {
    for MEMORY;
    fn cuMemAddressReserve(out: Out<u64>, size: u64, alignment: u64, hint: u64, flags: u64) = |memory, call| call.then(|| {
        if let Some(start @ 1..) = out.get() {
            memory.outside.lock().ranges.reserve(start..start + size, start == hint);
        }
    });
    fn cuMemAddressFree(address: u64, size: u64) = |memory, call| {
        memory.with_heap(|heap| heap.unreserved(address));
        // Held across the call, or another thread could be given these addresses first.
        let ranges = &mut memory.outside.lock().ranges;
        call.then(|| ranges.change(memory, |ranges, change| {
            ranges.unreserve(&(address..address + size));
            if let Some(base) = change.objects.owner(address).filter(|object| matches!(object.source, Source::Mapped { .. })).map(|object| object.base) {
                change.objects.forget(base);
            }
            for rest in [address - 1, address + size] {
                ranges.publish(change, rest);
            }
        }))
    };
    fn cuMemMap(address: u64, size: u64, offset: u64, handle: u64, flags: u64) = |memory, call| call.then(|| {
        change(memory, |ranges, change| {
            ranges.mapped.insert(address..address + size);
            ranges.publish_all(change, address..address + size);
        });
        offer_to_heap(memory, address..address + size, handle);
    });
    fn cuMemUnmap(address: u64, size: u64) = |memory, call| memory.findings.before_faults(|| call.then(|| {
        memory.with_heap(|heap| heap.unmapped(address..address + size, State::Freed(gpusafe_stacks::capture())));
        change(memory, |ranges, change| {
            ranges.mapped.remove(address..address + size);
            ranges.publish_all(change, address..address + size);
        });
    }));
    fn cuMemSetAccess(address: u64, size: u64, access: *const AccessDesc, count: usize) = |memory, call| call.then(|| {
        let Some(owner) = memory.with_heap(|heap| heap.device_of(address)) else { return };
        // SAFETY: a pointer argument.
        for peer in peers::admitted(unsafe { slice(access, count) }) {
            peers::grant(memory, Pair { owner, peer });
        }
    });
    fn cuMemHostRegister | cuMemHostRegister_v2(host: u64, size: u64, flags: u32) = |memory, call| call.then(|| {
        if let (Ok(context), Ok(device)) = (memory.contexts.current(), get(|device| cuMemHostGetDevicePointer_v2(device, host, 0))) {
            change(memory, |ranges, change| ranges.register(change, host, device..device + size, context.handle));
        }
    });
    fn cuMemHostUnregister(host: u64) =
        |memory, call| call.then(|| change(memory, |ranges, change| ranges.unregister(change, host)));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_dense_mapping_has_exact_bounds_and_a_sparse_one_its_reservation() {
        let mut ranges = Ranges::default();
        ranges.reserve(100..200, false);
        assert_eq!(ranges.bounds(&(100..200)), None);
        ranges.mapped.insert(100..110);
        ranges.mapped.insert(110..120);
        assert_eq!(ranges.bounds(&(100..200)), Some(100..120));
        ranges.mapped.insert(150..160);
        assert_eq!(ranges.bounds(&(100..200)), Some(100..200));
    }

    #[test]
    fn only_a_reservation_that_was_asked_for_there_extends_its_neighbour() {
        let mut ranges = Ranges::default();
        ranges.reserve(100..200, false);
        ranges.reserve(200..300, true);
        ranges.reserve(300..400, false);
        assert_eq!(ranges.reservation(250), Some(100..300));
        ranges.unreserve(&(100..200));
        assert_eq!(
            (ranges.reservation(150), ranges.reservation(250)),
            (None, Some(200..300))
        );
    }
}
