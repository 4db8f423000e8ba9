//! A stand-in for CUDA's streams. Their work runs only when a test says so, in any order that CUDA allows.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::sync::{Mutex, MutexGuard};

use gpusafe_memory::driver::{ContextHandle, Driver, Event, Stream, StreamId, StreamInfo};
use gpusafe_mmu::PageTables;

use crate::page_tables::Model;

pub const CONTEXT: ContextHandle = ContextHandle(1);

/// The number of the legacy stream.
pub const LEGACY: usize = 2;

pub fn stream(number: usize) -> StreamInfo {
    StreamInfo {
        id: StreamId(number as u64 + 1),
        handle: Stream(if number == LEGACY { 0 } else { 0x100 + number }),
        context: CONTEXT,
        parent: CONTEXT,
    }
}

/// A kernel's use of the first and the last byte of an object.
#[derive(Clone, Copy, Debug)]
pub struct Use {
    pub base: u64,
    pub size: u64,
    /// What it leaves there.
    pub stamp: u64,
    /// Whether it expects to find that.
    pub reads: bool,
}

#[derive(Clone, Debug)]
pub enum Work {
    Write(u64, Vec<u8>),
    Copy(u64, Range<u64>),
    Kernel(Use),
    /// One that never reads the tables.
    Unchecked(Use),
    /// A kernel that looks this address up, and must not be allowed it.
    Dangling(u64),
    /// One that must find some addresses in the copy of the tables, and not others.
    Lookups {
        present: Vec<u64>,
        absent: Vec<u64>,
    },
    /// Fills part of that copy, from some address or else from the host's tables.
    Refresh {
        offsets: Range<usize>,
        from: Option<usize>,
    },
    /// Each recording of an event has a number.
    Fire(u64),
    Await(u64),
    /// A host function, by its number.
    Call(usize),
    /// An unchecked kernel, which must fault at this address.
    Faulting(u64),
    Store {
        offset: u64,
        value: u64,
    },
}

#[derive(Default)]
pub struct State {
    queues: HashMap<StreamId, VecDeque<Work>>,
    /// The last recording of each event.
    events: Vec<u64>,
    fired: Vec<bool>,
    pub functions: Vec<Option<Box<dyn FnOnce() + Send>>>,
    pub table_bytes: u64,
    /// How often gpusafe has asked about its own stream.
    questions: u32,
    /// Streams are being captured, and so take no events.
    pub is_capturing: bool,
    /// Stream zero and the legacy stream wait for each other's earlier work.
    pub is_blocking: bool,
    /// An event fires as it is recorded, unless its stream waits for something.
    pub is_prompt: bool,
}

impl State {
    pub fn push(&mut self, stream: StreamInfo, work: Work) {
        for pair in [[0, LEGACY], [LEGACY, 0]] {
            let [own, other] = pair.map(|number| self::stream(number).id);
            if self.is_blocking && stream.id == own {
                let recording = self.fired.len() as u64;
                self.fired.push(false);
                for (id, work) in [
                    (other, Work::Fire(recording)),
                    (own, Work::Await(recording)),
                ] {
                    self.queues.entry(id).or_default().push_back(work);
                }
            }
        }
        self.queues.entry(stream.id).or_default().push_back(work);
    }

    pub fn queued(&self, stream: StreamInfo) -> usize {
        self.queues.get(&stream.id).map_or(0, VecDeque::len)
    }

    /// Takes the next work of `stream`, unless that waits for another.
    pub fn pop(&mut self, stream: StreamInfo) -> Option<Work> {
        let queue = self.queues.get_mut(&stream.id)?;
        match *queue.front()? {
            Work::Await(recording) if !self.fired[recording as usize] => return None,
            Work::Fire(recording) => self.fired[recording as usize] = true,
            _ => {}
        }
        queue.pop_front()
    }
}

#[derive(Default)]
pub struct Gpu(Mutex<State>, pub Model);

impl Gpu {
    fn physical(&self, address: u64) -> (u64, u64) {
        self.1.state().translate(address).expect("a mapped page")
    }

    /// Stores `stamp` in one byte, and gives what that held.
    pub fn swap(&self, address: u64, stamp: u64) -> Option<u64> {
        let byte = self.physical(address);
        self.1.state().contents.insert(byte, stamp)
    }

    pub fn store(&self, start: u64, bytes: &[u8]) {
        for (at, &byte) in (start..).zip(bytes) {
            self.swap(at, byte.into());
        }
    }

    pub fn load(&self, address: u64) -> u64 {
        let byte = self.physical(address);
        self.1.state().contents.get(&byte).copied().unwrap_or(0)
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }
}

impl Driver for Gpu {
    fn is_idle(&self, stream: StreamInfo) -> bool {
        // Nothing holds gpusafe's own stream back, but it is slow.
        if stream == self::stream(crate::STREAMS) {
            self.state().questions += 1;
            while self.state().questions.is_multiple_of(8) && self.state().queued(stream) > 0 {
                let work = self.state().pop(stream);
                if let Some(Work::Write(start, bytes)) = work {
                    self.store(start, &bytes);
                }
            }
        }
        self.state().queued(stream) == 0
    }

    fn record(&self, stream: StreamInfo, event: Option<Event>) -> Option<Event> {
        let mut state = self.state();
        if state.is_capturing {
            return None;
        }
        let recording = state.fired.len() as u64;
        state.fired.push(false);
        state.push(stream, Work::Fire(recording));
        if state.is_prompt && state.queued(stream) == 1 {
            state.pop(stream);
        }
        let event = event.unwrap_or(Event(state.events.len()));
        let count = state.events.len().max(event.0 + 1);
        state.events.resize(count, 0);
        state.events[event.0] = recording;
        Some(event)
    }

    fn has_fired(&self, event: Event) -> bool {
        let state = self.state();
        state.fired[state.events[event.0] as usize]
    }

    fn order_after(&self, stream: StreamInfo, event: Event) -> bool {
        let mut state = self.state();
        let recording = state.events[event.0];
        state.push(stream, Work::Await(recording));
        true
    }

    fn store_in_tables(&self, stream: StreamInfo, offset: u64, value: u64) {
        self.state().push(stream, Work::Store { offset, value });
    }

    fn grow_tables(&self, bytes: u64) -> bool {
        self.state().table_bytes = bytes;
        true
    }

    fn own_stream(&self, _device: i32) -> Option<StreamInfo> {
        Some(stream(crate::STREAMS))
    }

    fn read(&self, _device: i32, address: u64, bytes: &mut [u8]) -> bool {
        let is_idle = (0..crate::STREAMS).all(|number| self.state().queued(stream(number)) == 0);
        assert!(is_idle, "with one hardware queue, it waits");
        (address..)
            .zip(bytes)
            .for_each(|(at, byte)| *byte = self.load(at) as u8);
        true
    }

    fn write_in(&self, stream: StreamInfo, runs: &[(u64, Vec<u8>)]) -> bool {
        for (start, bytes) in runs {
            self.state()
                .push(stream, Work::Write(*start, bytes.clone()));
        }
        true
    }

    fn copy_in(&self, stream: StreamInfo, to: u64, from: Range<u64>) -> bool {
        self.state().push(stream, Work::Copy(to, from));
        true
    }

    fn call_in(&self, stream: StreamInfo, function: Box<dyn FnOnce() + Send>) -> bool {
        let mut state = self.state();
        let call = Work::Call(state.functions.len());
        state.functions.push(Some(function));
        state.push(stream, call);
        true
    }

    fn unmap(&self, gpu: gpusafe_mmu::Gpu, pages: Range<u64>) {
        PageTables::unmap(&mut self.1.clone(), gpu, pages).unwrap();
    }
}
