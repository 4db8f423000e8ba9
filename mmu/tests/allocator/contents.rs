//! The host's reads and writes.

use crate::model::{Host, MIB};
use crate::{GPU, Rig};
use gpusafe_mmu::DriverError;

fn with_aperture() -> Rig {
    let mut rig = Rig::new();
    (rig.allocator).use_aperture(Box::new(Host(rig.model.clone())));
    rig
}

/// Writes six bytes at `address`, which kernels and the host must then find.
fn write_and_read(rig: &mut Rig, address: u64) {
    let (bytes, mut found) = ([1, 2, 3, 4, 5, 6], [0; 6]);
    rig.allocator.write(address, &bytes).unwrap();
    rig.allocator.read(address, &mut found).unwrap();
    assert_eq!(found, bytes);
    let state = rig.model.state();
    for (at, byte) in (address..).zip(bytes) {
        assert_eq!(state.contents[&state.translate(at).unwrap()], byte.into());
    }
}

#[test]
fn they_reach_the_bytes_that_kernels_do_and_keep_no_memory() {
    let mut rig = with_aperture();
    let objects = [100, 200, 6 * MIB].map(|size| rig.place(size));
    for address in [
        objects[0].base,
        objects[1].base,
        objects[2].base + 2 * MIB - 3,
    ] {
        write_and_read(&mut rig, address);
    }
    assert!(
        rig.allocator
            .write(objects[2].base + 6 * MIB - 1, &[1, 2])
            .is_err()
    );
    rig.finish(objects);
}

#[test]
fn they_cross_the_pieces_of_a_view_which_are_exported_once() {
    let mut rig = with_aperture();
    let first = rig.place(4 * MIB);
    write_and_read(&mut rig, first.base);
    let pieces = [(); 2].map(|()| rig.allocator.create(GPU, 2 * MIB).unwrap());
    let view = rig.allocator.open_view(4 * MIB).unwrap();
    for (address, piece) in [view, view + 2 * MIB].into_iter().zip(pieces) {
        let pages = Some(view + MIB..view + 3 * MIB);
        (rig.allocator.map_in_view(view, address, piece, pages)).unwrap();
    }
    write_and_read(&mut rig, view + 2 * MIB - 2);
    assert_eq!(rig.model.state().exports, 3);
    rig.allocator.close_view(view);
    assert!(rig.allocator.read(view + MIB, &mut [0]).is_err());
    pieces
        .into_iter()
        .for_each(|piece| rig.allocator.release(piece));
    rig.finish([first]);
}

#[test]
fn a_fill_reaches_all_of_a_piece_that_nothing_shows_yet() {
    let mut rig = with_aperture();
    let piece = rig.allocator.create(GPU, 4 * MIB).unwrap();
    rig.allocator.fill(piece, &[1, 2].repeat(1 << 10)).unwrap();
    let view = rig.allocator.open_view(4 * MIB).unwrap();
    rig.allocator.map_in_view(view, view, piece, None).unwrap();
    for offset in [0, 2 * MIB - 2, 4 * MIB - 4] {
        let mut found = [0; 4];
        rig.allocator.read(view + offset, &mut found).unwrap();
        assert_eq!(found, [1, 2, 1, 2]);
    }
    rig.allocator.close_view(view);
    rig.allocator.release(piece);
    rig.finish([]);
}

#[test]
fn they_call_no_driver_whose_page_tables_are_out_of_reach() {
    let mut rig = with_aperture();
    rig.allocator.fall_back(DriverError::Mps);
    let object = rig.place(100);
    assert!(rig.allocator.read(object.base, &mut [0]).is_err());
    assert_eq!(rig.model.state().exports, 0);
    rig.finish([object]);
}
