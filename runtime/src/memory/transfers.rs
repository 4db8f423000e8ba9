//! What a copy or a memset does, in one form for all of the calls that ask for it.

use std::ffi::c_void;

use gpusafe_report::Operation::{self, Read, Write};

use crate::cuda::{
    BatchCopy3d, BatchSide, BatchWord, ContextHandle, Copy2d, Copy3d, CopyNodeParams,
    MemsetNodeParams, Side2d, Side3d, memory_type, node_params, node_type,
};
use crate::findings::Span;

#[derive(Clone, Copy)]
pub enum Transfer {
    /// Its sides name their contexts only in a peer copy.
    Copy(Copy3d),
    /// Anything that no peer copy could stand in for.
    Other(Span),
}

impl Transfer {
    pub fn read(address: u64, length: u64) -> Self {
        Self::Other(Span::new(Read, address, length))
    }

    pub fn write(address: u64, length: u64) -> Self {
        Self::Other(Span::new(Write, address, length))
    }

    pub fn write_rows(address: u64, pitch: u64, width: u64, height: u64) -> Self {
        Self::Other(Span::rows(Write, address, pitch, width, height))
    }

    pub fn linear(to: u64, from: u64, length: u64) -> Self {
        Self::linear_peer((to, 0), (from, 0), length)
    }

    /// Each side is an address and a context.
    pub fn linear_peer(to: (u64, usize), from: (u64, usize), length: u64) -> Self {
        let side = |(device, context)| Side3d {
            memory: memory_type::UNIFIED,
            device,
            context,
            ..Side3d::default()
        };
        Self::Copy(Copy3d {
            source: side(from),
            destination: side(to),
            width: length,
            height: 1,
            depth: 1,
        })
    }

    pub fn rows(copy: Copy2d) -> Self {
        let side = |side: Side2d| Side3d {
            x: side.x,
            y: side.y,
            memory: side.memory,
            host: side.host,
            device: side.device,
            array: side.array,
            pitch: side.pitch,
            ..Side3d::default()
        };
        Self::Copy(Copy3d {
            source: side(copy.source),
            destination: side(copy.destination),
            width: copy.width,
            height: copy.height,
            depth: 1,
        })
    }

    /// An element counts as one byte. In a copy to or from an array it may be more, which is missed.
    pub fn in_batch(copy: BatchCopy3d) -> Self {
        let [width, height, depth] = copy.extent;
        let side = |side: BatchSide| Side3d {
            memory: memory_type::UNIFIED,
            device: side.address,
            pitch: side.row_length.max(width),
            height: side.layer_height.max(height),
            ..Side3d::default()
        };
        let pointers = Copy3d {
            source: side(copy.source),
            destination: side(copy.destination),
            width,
            height,
            depth,
        };
        let [from, to] = spans_3d(&pointers);
        match [copy.source, copy.destination].map(|side| side.kind == BatchSide::POINTER) {
            [true, true] => Self::Copy(pointers),
            [true, false] => Self::Other(from),
            [false, true] => Self::Other(to),
            [false, false] => Self::read(0, 0),
        }
    }

    pub fn word(word: &BatchWord) -> Option<Self> {
        Some(match word.kind {
            BatchWord::WAIT_32 => Self::read(word.address, 4),
            BatchWord::WAIT_64 => Self::read(word.address, 8),
            BatchWord::WRITE_32 => Self::write(word.address, 4),
            BatchWord::WRITE_64 => Self::write(word.address, 8),
            _ => return None,
        })
    }

    pub fn memset_node(set: MemsetNodeParams) -> Self {
        let width = set.width.saturating_mul(set.element.into());
        Self::write_rows(set.address, set.pitch, width, set.height)
    }

    /// That of a copy or memset node, and the context that it runs in.
    ///
    /// # Safety
    /// `params` is null or a `CUgraphNodeParams`.
    pub unsafe fn of_node(params: *const c_void) -> Option<(Self, ContextHandle)> {
        #[repr(C)]
        #[derive(Clone, Copy)]
        struct Memset(MemsetNodeParams, ContextHandle);
        // SAFETY: the caller's promise, and these are the members for their kinds.
        let (copy, set) = unsafe {
            (
                node_params::<CopyNodeParams>(params, node_type::MEMCPY),
                node_params::<Memset>(params, node_type::MEMSET),
            )
        };
        let copy = copy.map(|node| (Self::Copy(node.copy), node.context));
        copy.or(set.map(|Memset(set, context)| (Self::memset_node(set), context)))
    }

    pub fn spans(&self) -> impl Iterator<Item = Span> + use<> {
        let spans = match self {
            Self::Copy(copy) => spans_3d(copy).map(Some),
            Self::Other(span) => [Some(*span), None],
        };
        spans.into_iter().flatten()
    }

    pub fn is_peer_copy(&self) -> bool {
        matches!(self, Self::Copy(copy) if copy.source.context != 0)
    }
}

fn side_span(operation: Operation, side: &Side3d, [width, height, depth]: [u64; 3]) -> Span {
    let start = match side.memory {
        memory_type::HOST => side.host,
        memory_type::DEVICE | memory_type::UNIFIED => side.device,
        _ => return Span::new(operation, 0, 0),
    };
    let row = side.z.wrapping_mul(side.height).wrapping_add(side.y);
    let first = start
        .wrapping_add(row.wrapping_mul(side.pitch))
        .wrapping_add(side.x);
    let rows = Span::rows(operation, 0, side.height, height, depth).length;
    Span::rows(operation, first, side.pitch, width, rows)
}

pub fn spans_3d(copy: &Copy3d) -> [Span; 2] {
    let extent = [copy.width, copy.height, copy.depth];
    [
        side_span(Read, &copy.source, extent),
        side_span(Write, &copy.destination, extent),
    ]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_row_needs_no_padding() {
        assert_eq!(Span::rows(Write, 0, 512, 100, 3).length, 1124);
        assert_eq!(Span::rows(Write, 0, 512, 100, 0).length, 0);
        assert_eq!(Span::rows(Write, 0, u64::MAX, 100, 3).length, u64::MAX);
    }

    #[test]
    fn a_batched_box_is_tightly_packed_unless_it_says_otherwise() {
        let packed = BatchSide {
            kind: BatchSide::POINTER,
            address: 1000,
            ..BatchSide::default()
        };
        let padded = BatchSide {
            row_length: 100,
            layer_height: 10,
            ..packed
        };
        let lengths = |source, destination| {
            Transfer::in_batch(BatchCopy3d {
                source,
                destination,
                extent: [8, 2, 3],
                order: 1,
                flags: 0,
            })
            .spans()
            .map(|span| span.length)
            .collect::<Vec<_>>()
        };
        assert_eq!(lengths(packed, padded), [48, 2108]);
        assert_eq!(lengths(BatchSide { kind: 2, ..padded }, packed), [48]);
    }

    #[test]
    fn a_box_spans_from_its_first_byte_to_its_last() {
        let device = Side3d {
            x: 4,
            y: 1,
            z: 2,
            memory: memory_type::DEVICE,
            device: 10_000,
            pitch: 100,
            height: 10,
            ..Side3d::default()
        };
        let array = Side3d {
            memory: 3,
            ..device
        };
        let [from, to] = spans_3d(&Copy3d {
            source: array,
            destination: device,
            width: 8,
            height: 2,
            depth: 3,
        });
        assert_eq!(from.length, 0);
        assert_eq!(to, Span::new(Write, 12_104, 2108));
    }
}
