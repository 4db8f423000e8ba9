//! A stand-in for PyTorch's caching allocator, for one stream: best fit, with blocks that split and merge.

use std::collections::BTreeMap;

use gpusafe_memory::heap::Borrower;
use gpusafe_memory::objects::{self, State};
use gpusafe_mmu::{Handle, Piece, Vmm};
use gpusafe_stacks::StackId;

use crate::gpu::stream;
use crate::page_tables::{GIB, MIB};
use crate::{GPU, Rig};

const RESERVATION: std::ops::Range<u64> = 0x7000_0000_0000..0x7000_0000_0000 + 90 * GIB;

#[derive(Default)]
pub struct Framework {
    /// As with `expandable_segments`, it maps pieces into one reservation.
    pub expands: bool,
    /// Its tensors are those of a graph's pool.
    pub captures: bool,
    /// The end of each free block, by its start.
    free: BTreeMap<u64, u64>,
    segments: Vec<u64>,
    pieces: Vec<Handle>,
}

impl Framework {
    pub fn new(expands: bool, captures: bool) -> Self {
        Self {
            expands,
            captures,
            ..Self::default()
        }
    }

    fn give_back(&mut self, mut start: u64, end: u64) {
        let end = self.free.remove(&end).unwrap_or(end);
        if let Some((&below, _)) = self
            .free
            .range(..start)
            .next_back()
            .filter(|below| *below.1 == start)
        {
            start = below;
        }
        self.free.insert(start, end);
    }

    fn grow(&mut self, rig: &mut Rig, bytes: u64) {
        if self.expands {
            let (start, bytes) = (
                RESERVATION.start + self.pieces.len() as u64 * 20 * MIB,
                20 * MIB,
            );
            let handle = rig.pages.create(GPU.ordinal, bytes).unwrap();
            rig.heap.mapped(
                RESERVATION,
                start,
                Piece {
                    gpu: GPU,
                    handle,
                    bytes,
                },
            );
            self.pieces.push(handle);
            return self.give_back(start, start + bytes);
        }
        let bytes = bytes.next_multiple_of(2 * MIB);
        let start = rig.allocate(bytes, None);
        self.segments.push(start);
        self.give_back(start, start + bytes);
    }

    pub fn allocate(&mut self, rig: &mut Rig, size: u64) -> u64 {
        let (stack, permanent) = (StackId::default(), self.captures);
        let plan = rig.heap.plan(size, stack, permanent).unwrap();
        let bytes = plan.bytes.next_multiple_of(512);
        let (start, end) = loop {
            let fitting = self
                .free
                .iter()
                .filter(|(start, end)| *end - *start >= bytes);
            match fitting.min_by_key(|(start, end)| *end - *start) {
                Some((&start, &end)) => break (start, end),
                None => self.grow(rig, bytes),
            }
        };
        self.free.remove(&start);
        self.free
            .extend((start + bytes < end).then_some((start + bytes, end)));
        let stream = plan.wants_stream.then_some(stream(0));
        let address = rig
            .heap
            .lend(
                start,
                GPU.ordinal,
                plan,
                Borrower {
                    framework: objects::Framework::PyTorch,
                    size,
                    stack,
                    permanent,
                    stream,
                },
            )
            .unwrap();
        assert_eq!(rig.heap.loan(address).unwrap().requested(), plan.bytes);
        address
    }

    pub fn free(&mut self, rig: &mut Rig, address: u64) {
        let block = rig
            .heap
            .take_back(address, StackId::default())
            .unwrap()
            .block;
        self.give_back(block.start, block.end);
    }

    /// `empty_cache`, with no tensor live.
    pub fn empty(&mut self, rig: &mut Rig) {
        rig.synchronize();
        self.free.clear();
        for segment in self.segments.drain(..) {
            rig.free(segment, None);
        }
        for (start, handle) in RESERVATION.step_by(20 << 20).zip(self.pieces.drain(..)) {
            rig.heap
                .unmapped(start..start + 20 * MIB, State::Freed(StackId::default()));
            rig.pages.release(handle).unwrap();
        }
    }
}
