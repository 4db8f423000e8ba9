//! Further addresses for physical memory.

use crate::model::{KIB, MIB};
use crate::{GPU, OTHER_GPU, Rig};

#[test]
fn a_view_shows_some_pages_alone_in_the_largest_that_fit() {
    let mut rig = Rig::new();
    let owner = rig.place(20 * MIB);
    let piece = rig.allocator.backing(owner.base).unwrap().piece;
    let view = rig.allocator.open_view(piece.bytes).unwrap();
    let offsets = MIB + 60 * KIB..6 * MIB + 68 * KIB;
    let pages = view + offsets.start..view + offsets.end;
    (rig.allocator
        .map_in_view(view, view, piece, Some(pages.clone())))
    .unwrap();
    assert_eq!(rig.allocator.statistics().physical_bytes, 20 * MIB);
    assert!(!rig.is_mapped(pages.start - 1) && !rig.is_mapped(pages.end));
    for (offset, page) in [
        (offsets.start, 4 * KIB),
        (offsets.start + 4 * KIB, 64 * KIB),
        (2 * MIB, 2 * MIB),
        (offsets.end - 1, 4 * KIB),
    ] {
        let state = rig.model.state();
        assert_eq!(
            state.translate(view + offset),
            state.translate(owner.base + offset)
        );
        assert_eq!(state.page_bytes(view + offset), Some(page));
    }
    rig.allocator.close_view(view);
    assert!(!rig.is_mapped(pages.start) && rig.is_mapped(owner.base + offsets.start));
    rig.finish([owner]);
}

#[test]
fn a_view_of_several_pieces_loses_them_one_by_one_and_lets_peers_in() {
    let mut rig = Rig::new();
    let pieces = [(); 2].map(|()| rig.allocator.create(GPU, 2 * MIB).unwrap());
    let view = rig.allocator.open_view(64 * MIB).unwrap();
    for (address, piece) in [view, view + 2 * MIB].into_iter().zip(pieces) {
        (rig.allocator.map_in_view(view, address, piece, None)).unwrap();
    }
    assert_eq!(rig.model.state().exports, 0);
    (rig.allocator
        .set_peer_access(GPU.ordinal, OTHER_GPU.ordinal, true))
    .unwrap();
    assert!(rig.model.state().windows[&view].devices.contains(&1));
    rig.allocator.unmap_in_view(view, view..view + 1);
    assert!(!rig.is_mapped(view) && rig.is_mapped(view + 2 * MIB));
    rig.allocator.close_view(view);
    for piece in pieces {
        rig.allocator.release(piece);
    }
    rig.finish([]);
}
