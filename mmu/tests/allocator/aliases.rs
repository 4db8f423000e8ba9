//! Second views of a large object's pages.

use crate::Rig;
use crate::model::{KIB, MIB};

#[test]
fn an_alias_shows_its_pages_alone_in_the_largest_that_fit() {
    let mut rig = Rig::new();
    let owner = rig.place(20 * MIB);
    let pages = owner.base + MIB + 60 * KIB..owner.base + 6 * MIB + 68 * KIB;
    let alias = rig.allocator.alias(owner.base, pages.clone()).unwrap();
    assert_eq!(rig.allocator.statistics().physical_bytes, 20 * MIB);
    assert!(!rig.is_mapped(alias.start - 1) && !rig.is_mapped(alias.end));
    let length = pages.end - pages.start;
    for (offset, page) in [
        (0, 4 * KIB),
        (4 * KIB, 64 * KIB),
        (MIB, 2 * MIB),
        (length - 1, 4 * KIB),
    ] {
        let state = rig.model.state();
        assert_eq!(
            state.translate(alias.start + offset),
            state.translate(pages.start + offset)
        );
        assert_eq!(state.page_bytes(alias.start + offset), Some(page));
    }

    rig.allocator.conceal(alias.start).unwrap();
    assert!(!rig.is_mapped(alias.start) && rig.is_mapped(pages.start));
    rig.allocator.free(alias.start).unwrap();
    rig.finish([owner]);
}

#[test]
fn only_whole_pages_of_a_large_object_get_an_alias() {
    let mut rig = Rig::new();
    let (small, large) = (rig.place(64 * KIB), rig.place(2 * MIB));
    for (owner, pages) in [
        (small.base, small.mapped.clone()),
        (large.base, large.base..large.base + 512),
        (large.base, large.base..large.base + 3 * MIB),
        (large.base + 1, large.mapped.clone()),
    ] {
        assert!(rig.allocator.alias(owner, pages).is_err());
    }
    assert!(rig.allocator.conceal(large.base).is_err());
    rig.finish([small, large]);
}
