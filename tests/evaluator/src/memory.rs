//! Sparse bytes, and where each state space lies among generic addresses.

use std::ops::Range;

use rustc_hash::FxHashMap;

use gpusafe_ptx::ir::StateSpace;

/// What memory and registers hold before they are written.
pub const GARBAGE: u8 = 0xcd;
/// Bytes in the window of a state space.
const WINDOW_BYTES: u64 = 1 << 24;
/// Each window's first address. As on hardware, its low 32 bits are zero.
const WINDOWS: [(StateSpace, u64); 4] = [
    (StateSpace::Shared, 0x7f10_0000_0000),
    (StateSpace::Local, 0x7f20_0000_0000),
    (StateSpace::Const, 0x7f30_0000_0000),
    (StateSpace::Param, 0x7f40_0000_0000),
];
/// The first shared address that a kernel gets; the system keeps those below.
pub const SHARED_START: u64 = 0x400;
/// The local addresses of a stack, which grows down.
pub const STACK: Range<u64> = 0xfc_0000..0xff_fcf0;

fn window(space: StateSpace) -> Option<u64> {
    let space = if space == StateSpace::SharedCluster {
        StateSpace::Shared
    } else {
        space
    };
    WINDOWS
        .iter()
        .find(|window| window.0 == space)
        .map(|window| window.1)
}

/// The generic form of an address in `space`. Addresses in a window have 32 bits.
pub fn to_generic(space: StateSpace, address: u64) -> u64 {
    window(space).map_or(address, |base| base + (address & 0xffff_ffff))
}

/// A generic address as one of `space`.
pub fn from_generic(space: StateSpace, address: u64) -> u64 {
    window(space).map_or(address, |_| address & 0xffff_ffff)
}

/// The space that a generic address points into.
pub fn space_of(address: u64) -> StateSpace {
    let inside = WINDOWS
        .iter()
        .find(|window| address.wrapping_sub(window.1) < WINDOW_BYTES);
    inside.map_or(StateSpace::Global, |window| window.0)
}

/// Whether `length` bytes at `address` lie in `range`.
pub fn holds(range: &Range<u64>, address: u64, length: u64) -> bool {
    address >= range.start
        && address
            .checked_add(length)
            .is_some_and(|end| end <= range.end)
}

const CHUNK: usize = 256;

/// Bytes at any address, stored only where they were written.
#[derive(Clone, Debug)]
pub struct Bytes {
    chunks: FxHashMap<u64, Box<[u8; CHUNK]>>,
    fill: u8,
}

impl Bytes {
    pub fn filled(fill: u8) -> Self {
        Self {
            chunks: FxHashMap::default(),
            fill,
        }
    }

    pub fn read(&self, address: u64, into: &mut [u8]) {
        for (key, inside, part) in pieces(address, into.len()) {
            match self.chunks.get(&key) {
                Some(chunk) => into[part].copy_from_slice(&chunk[inside]),
                None => into[part].fill(self.fill),
            }
        }
    }

    pub fn write(&mut self, address: u64, from: &[u8]) {
        for (key, inside, part) in pieces(address, from.len()) {
            let chunk = self
                .chunks
                .entry(key)
                .or_insert_with(|| Box::new([self.fill; CHUNK]));
            chunk[inside].copy_from_slice(&from[part]);
        }
    }

    /// The lowest address outside `ignored` at which the two differ.
    pub fn first_difference(&self, other: &Self, ignored: impl Fn(u64) -> bool) -> Option<u64> {
        let blank = [self.fill; CHUNK];
        let differing = self
            .chunks
            .keys()
            .chain(other.chunks.keys())
            .filter_map(|key| {
                let [ours, theirs] =
                    [self, other].map(|bytes| bytes.chunks.get(key).map_or(&blank, |chunk| chunk));
                let mut pairs = (key * CHUNK as u64..).zip(ours.iter().zip(theirs));
                (ours != theirs).then(|| pairs.find(|&(at, (a, b))| a != b && !ignored(at)))?
            });
        differing.map(|(address, _)| address).min()
    }
}

/// Cuts an access into a chunk's key, the bytes in that chunk, and the bytes of the access.
fn pieces(address: u64, length: usize) -> impl Iterator<Item = (u64, Range<usize>, Range<usize>)> {
    let mut done = 0;
    std::iter::from_fn(move || {
        let at = address + done as u64;
        let offset = usize::from(at.to_le_bytes()[0]);
        let part = done..length.min(done + CHUNK - offset);
        done = part.end;
        (!part.is_empty()).then(|| (at / CHUNK as u64, offset..offset + part.len(), part))
    })
}
