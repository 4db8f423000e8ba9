//! Keeps a context's copy of the tables up to date, for lookups on the hot path.
//!
//! A launch that follows all earlier ones with lookups gets a *snapshot*: the changes are set aside as they are at
//! the call, and its stream copies them from there. Launches that may overlap share the copy, so for those the
//! stream copies the host's tables as it finds them.

use std::collections::VecDeque;
use std::ops::{DerefMut, Range};

use parking_lot::RwLock;
use rangemap::RangeSet;
use rustc_hash::FxHashMap;

use crate::driver::{Stream, StreamId, StreamInfo};
use crate::objects::Registry;
use crate::timeline::{Point, Timeline};

/// Snapshots wait in buffers of this size.
pub const BUFFER_BYTES: usize = 1 << 20;
const MAX_BUFFERS: usize = 64;

/// The copy's memory.
pub trait Target {
    /// Host memory that streams can read.
    type Buffer: DerefMut<Target = [u8]>;

    /// [`BUFFER_BYTES`] of that, for the context of `stream`.
    fn new_buffer(&mut self, stream: StreamInfo) -> Option<Self::Buffer>;

    /// Has `stream` copy `bytes` of a buffer to `offset`. It reads them when it gets there.
    fn copy_bytes(&self, stream: Stream, offset: usize, bytes: &[u8]);

    /// Likewise for the host's tables at `offsets`.
    fn copy_tables(&self, stream: Stream, offsets: Range<usize>);
}

/// A stream with launches that may still read the copy.
#[derive(Clone, Copy)]
struct Reader {
    /// The position of the first.
    first: u64,
    /// The position after the last.
    end: u64,
    /// The tables' clock as of its copies.
    clock: u64,
}

/// Some bytes of a buffer, which stand for those of the tables from `offset` on.
#[derive(Clone)]
struct Piece {
    bytes: Range<usize>,
    offset: usize,
    /// The tables' clock as of these.
    clock: u64,
    /// It has been copied by then.
    launch: Point,
}

struct Staged<B> {
    buffer: B,
    /// In the order in which they are copied.
    pieces: Vec<Piece>,
}

impl<B> Staged<B> {
    fn used(&self) -> usize {
        self.pieces.last().map_or(0, |piece| piece.bytes.end)
    }
}

/// One context's copy.
pub struct Mirror<T: Target> {
    /// Its memory.
    pub target: T,
    /// The tables' clock as of a copy that is done, and as of the last that was queued.
    complete: u64,
    latest: u64,
    readers: FxHashMap<StreamId, Reader>,
    /// What has been copied from the host's tables since the last snapshot.
    inexact: RangeSet<usize>,
    /// The oldest first.
    staged: VecDeque<Staged<T::Buffer>>,
    spare: Vec<T::Buffer>,
}

impl<T: Target> Mirror<T> {
    /// Fills `target`, which is all zeros. Launches must be ordered after `stream`.
    pub fn new(target: T, objects: &RwLock<Registry>, stream: Stream) -> Self {
        let mut mirror = Self {
            target,
            complete: 0,
            latest: 0,
            readers: FxHashMap::default(),
            inexact: RangeSet::new(),
            staged: VecDeque::new(),
            spare: Vec::new(),
        };
        mirror.copy_tables(objects, stream, 0);
        mirror.complete = mirror.latest;
        mirror
    }

    /// Brings it up to date for the launch at `position`, which `stream` is given next. The host never waits.
    /// The registry is told if the launch gets no snapshot.
    pub fn refresh(
        &mut self,
        (objects, timeline): (&RwLock<Registry>, &Timeline),
        stream: StreamInfo,
        position: u64,
    ) {
        let mut is_ordered = true;
        self.readers.retain(|&other, reader| {
            let end = Point {
                stream: other,
                position: reader.end,
            };
            let is_done = timeline.has_passed(end);
            if is_done {
                self.complete = self.complete.max(reader.clock);
            }
            is_ordered &= is_done || timeline.precedes(end, stream.id);
            !is_done
        });
        let own = self.readers.get(&stream.id).copied().unwrap_or(Reader {
            first: position,
            end: 0,
            clock: 0,
        });
        let since = match is_ordered {
            true => self.latest,
            false => own.clock.max(self.complete),
        };
        let launch = Point {
            stream: stream.id,
            position: own.end.max(position + 1),
        };
        let is_current = self.inexact.is_empty() && objects.read().tables.clock() == since;
        if !(is_current || is_ordered && self.copy_snapshot((objects, timeline), stream, launch)) {
            let spoiled = self.readers.values().filter(|_| !is_ordered);
            let first = spoiled.map(|reader| reader.first).min().unwrap_or(position);
            objects.write().note_inexact(first..=position);
            // No list may be half a snapshot's.
            if self.inexact.is_empty() {
                objects.write().touch_differences();
            }
            if !is_ordered {
                self.give_up_snapshots(objects, timeline);
            }
            self.copy_tables(objects, stream.handle, since);
        }
        let (end, clock) = (launch.position, self.latest);
        self.readers.insert(stream.id, Reader { end, clock, ..own });
    }

    /// False if there is no room to set it aside.
    fn copy_snapshot(
        &mut self,
        (objects, timeline): (&RwLock<Registry>, &Timeline),
        stream: StreamInfo,
        launch: Point,
    ) -> bool {
        let (objects, runs) = loop {
            let mut objects = objects.write();
            // Each list must come whole, or not at all.
            if !self.inexact.is_empty() {
                objects.touch_differences();
            }
            let mut runs = self.inexact.clone();
            runs.extend(objects.tables.changes_since(self.latest));
            let bytes = runs.iter().map(Range::len).sum();
            if bytes <= self.room() {
                break (objects, runs);
            }
            drop(objects);
            if !self.make_room(timeline, stream, bytes) {
                return false;
            }
        };
        self.latest = objects.tables.clock();
        let mut pieces = Vec::new();
        for mut run in runs {
            while !run.is_empty() {
                if (self.staged.back()).is_none_or(|last| last.used() == BUFFER_BYTES) {
                    let buffer = self.spare.pop().expect("there is room");
                    let pieces = Vec::new();
                    self.staged.push_back(Staged { buffer, pieces });
                }
                let index = self.staged.len() - 1;
                let last = &mut self.staged[index];
                let piece = Piece {
                    bytes: last.used()..BUFFER_BYTES.min(last.used() + run.len()),
                    offset: run.start,
                    clock: self.latest,
                    launch,
                };
                objects.read_snapshot(run.start, &mut last.buffer[piece.bytes.clone()]);
                run.start += piece.bytes.len();
                last.pieces.push(piece.clone());
                pieces.push((index, piece));
            }
        }
        // A full queue blocks.
        drop(objects);
        self.inexact.clear();
        for (index, piece) in pieces {
            let bytes = &self.staged[index].buffer[piece.bytes];
            self.target.copy_bytes(stream.handle, piece.offset, bytes);
        }
        true
    }

    fn room(&self) -> usize {
        let rest = (self.staged.back()).map_or(0, |last| BUFFER_BYTES - last.used());
        self.spare.len() * BUFFER_BYTES + rest
    }

    fn recycle(&mut self, timeline: &Timeline) {
        let is_copied = |staged: &&Staged<_>| {
            (staged.pieces.last()).is_none_or(|last| timeline.has_passed(last.launch))
        };
        let copied = self.staged.iter().take_while(is_copied).count();
        (self.spare).extend(self.staged.drain(..copied).map(|staged| staged.buffer));
    }

    #[cold]
    fn make_room(&mut self, timeline: &Timeline, stream: StreamInfo, bytes: usize) -> bool {
        timeline.poll();
        self.recycle(timeline);
        let missing = bytes.saturating_sub(self.room()).div_ceil(BUFFER_BYTES);
        if self.staged.len() + self.spare.len() + missing <= MAX_BUFFERS {
            (self.spare).extend((0..missing).map_while(|_| self.target.new_buffer(stream)));
        }
        bytes <= self.room()
    }

    /// Has the queued snapshots bring the host's tables as they are now. They may come after another stream's
    /// copies, and must not take its objects away.
    fn give_up_snapshots(&mut self, objects: &RwLock<Registry>, timeline: &Timeline) {
        self.recycle(timeline);
        for staged in &mut self.staged {
            let first = (staged.pieces).partition_point(|own| timeline.has_passed(own.launch));
            let tables = &objects.read().tables;
            for piece in &mut staged.pieces[first..] {
                let offsets = piece.offset..piece.offset + piece.bytes.len();
                if tables.has_changed(offsets.clone(), piece.clock) {
                    tables.read(piece.offset, &mut staged.buffer[piece.bytes.clone()]);
                    piece.clock = tables.clock();
                    self.inexact.insert(offsets);
                }
            }
        }
    }

    /// These copies read the host's tables when they run, so their order among streams does not matter.
    fn copy_tables(&mut self, objects: &RwLock<Registry>, stream: Stream, since: u64) {
        let objects = objects.read();
        let runs = objects.tables.changes_since(since);
        self.latest = objects.tables.clock();
        drop(objects);
        for run in runs {
            self.inexact.insert(run.clone());
            self.target.copy_tables(stream, run);
        }
    }
}
