use std::alloc::{Layout, alloc_zeroed};
use std::ptr::NonNull;

use gpusafe_plan::{Gaps, Neighbours, Resolved};
use gpusafe_uapi::address::{CLASS_SHIFT, slot_bytes};
use gpusafe_uapi::device::{Entry, Tables};

use super::registry::PLACED_HISTORY;
use super::*;

const CLASS: u64 = 3;
const HOST: u64 = 0x7f00_0000_0000;

fn registry() -> (Registry, NonNull<Tables>) {
    // SAFETY: the layout has a size, and the leaked tables outlive the test.
    unsafe {
        let tables =
            NonNull::new(alloc_zeroed(Layout::array::<Entry>(1 << 24).unwrap()).cast()).unwrap();
        (
            Registry::new(
                TableWriter::new(tables, 1 << CLASS, false),
                1 << CLASS,
                Default::default(),
            ),
            tables,
        )
    }
}

fn published(tables: NonNull<Tables>) -> Vec<(u64, u64)> {
    // SAFETY: nothing writes the tables during this call.
    let tables = unsafe { tables.as_ref() };
    assert_eq!(tables.header.foreign_version % 2, 0);
    let used = &tables.foreign[..tables.header.foreign_count as usize];
    used.iter().map(|entry| (entry.base, entry.size)).collect()
}

fn placed(slot: u64, size: u64) -> Object {
    let base = (CLASS << CLASS_SHIFT) + slot * slot_bytes(CLASS) + 8192;
    Object {
        placed: true,
        ..Object::new(base, size, Source::Device, StackId::default())
    }
}

fn foreign(base: u64, size: u64, padding: u64, source: Source) -> Object {
    Object {
        extent: base..base + size + padding,
        ..Object::new(base, size, source, StackId::default())
    }
}

fn free(registry: &mut Registry, base: u64) {
    registry.end(base, State::Freed(StackId::default()));
    registry.withdraw(base);
}

#[test]
fn biased_and_end_pointers_resolve_to_a_placed_object() {
    let (mut registry, _) = registry();
    let base = placed(7, 4000).base;
    registry.insert(placed(7, 4000));
    for pointer in [base - 4, base, base + 4000] {
        assert_eq!(registry.resolve(pointer), Resolved::live(base, 4000));
    }
    assert_eq!(registry.resolve(placed(8, 1).base), Resolved::dead(0));
    assert_eq!(registry.resolve(0), Resolved::dead(0));
    assert_eq!(registry.resolve(HOST), Resolved::Unknown);
}

#[test]
fn a_pointer_into_an_object_is_in_doubt_while_an_index_reaches_another() {
    let (mut registry, _) = registry();
    let reach = (1 << 36) / slot_bytes(CLASS);
    let own = 4 * reach;
    let base = placed(own, 4000).base;
    let is_alone = |registry: &Registry, pointer| {
        matches!(
            registry.resolve(pointer),
            Resolved::Live {
                neighbours: Neighbours::OutOfReach,
                ..
            }
        )
    };
    for slot in [own - reach - 1, own, own + reach + 1] {
        registry.insert(placed(slot, 4000));
    }
    assert_eq!(
        [base - 4, base + 256, base + 4000].map(|pointer| is_alone(&registry, pointer)),
        [false, true, false]
    );
    for slot in [own - reach, own + 1, own + reach] {
        registry.insert(placed(slot, 4000));
        assert!(!is_alone(&registry, base + 256));
        free(&mut registry, placed(slot, 4000).base);
        assert!(is_alone(&registry, base + 256));
    }
    let window = placed(own + 9, 0).base;
    registry.open_window(window..window + 4096, HOST, true);
    assert!(!is_alone(&registry, base + 256));
}

#[test]
fn the_start_of_a_guarded_object_is_in_doubt_while_its_window_has_a_live_other() {
    let (mut registry, _) = registry();
    let (slot, slots) = (1 << 15, 64);
    let base = placed(slots + 2, 4000).base;
    let gaps = |below, above| Neighbours::Chunks(Gaps { below, above });
    for index in [slots - 1, slots + 2, 2 * slots] {
        registry.insert(placed(index, 4000));
    }
    assert_eq!(registry.resolve(base), Resolved::live(base, 4000));
    registry.insert(placed(slots + 5, 4000));
    let around = |registry: &Registry| registry.resolve(base).neighbours();
    assert_eq!(around(&registry), gaps(2 * slot + 8192, 3 * slot - 4000));
    registry.insert(placed(slots + 1, 4000));
    free(&mut registry, base);
    assert_eq!(around(&registry), gaps(slot - 4000, 3 * slot));
    for index in [slots + 1, slots + 5] {
        registry.end(placed(index, 0).base, State::Freed(StackId::default()));
    }
    assert_eq!(registry.resolve(base), Resolved::dead(base));
}

#[test]
fn kernels_see_a_node_that_joins_another_as_one_change() {
    let (mut registry, tables) = registry();
    // SAFETY: nothing writes the tables during the read.
    let version = || unsafe { tables.as_ref() }.header.foreign_version;
    registry.add_node(HOST..HOST + 400, None);
    registry.add_node(HOST..HOST + 800, None);
    registry.at_once(|_| {});
    assert_eq!(version(), 4);
    registry.at_once(|registry| {
        registry.insert(foreign(HOST + 1024, 8, 0, Source::Registered));
        registry.forget(HOST + 1024);
        assert_eq!(version(), 5);
    });
    assert_eq!(published(tables), [(HOST | Entry::PARTS, 800)]);
}

#[test]
fn queued_kernels_keep_an_object_until_it_is_withdrawn() {
    let (mut registry, _) = registry();
    let base = placed(1, 64).base;
    registry.insert(placed(1, 64));
    registry.end(base, State::Freed(StackId::default()));
    assert_eq!(registry.resolve(base), Resolved::dead(base));
    assert_eq!(registry.tables.slot(base), Entry { base, size: 64 });
    registry.withdraw(base);
    assert_eq!(registry.tables.slot(base).size, 64 | Entry::DEAD);
}

#[test]
fn history_is_bounded_and_a_forgotten_object_is_still_dead() {
    let (mut registry, _) = registry();
    for slot in 0..=PLACED_HISTORY as u64 {
        registry.insert(placed(slot, 8));
        free(&mut registry, placed(slot, 8).base);
    }
    assert_eq!(registry.resolve(placed(0, 8).base), Resolved::dead(0));
    assert!(registry.at(placed(1, 8).base).is_some());
    assert_eq!(registry.stats.peak_bytes, 8);
}

#[test]
fn padding_is_split_between_its_neighbours() {
    let (mut registry, _) = registry();
    registry.insert(foreign(HOST, 512, 512, Source::Managed));
    registry.insert(foreign(HOST + 1024, 100, 512, Source::Managed));
    assert_eq!(registry.resolve(HOST + 512), Resolved::live(HOST, 512));
    assert_eq!(
        registry.resolve(HOST + 1020),
        Resolved::live(HOST + 1024, 100)
    );
    assert_eq!(registry.resolve(HOST + 1024 + 600), Resolved::Unknown);
}

#[test]
fn the_foreign_table_stays_sorted_and_disjoint() {
    let (mut registry, tables) = registry();
    for offset in [4096, 0, 8192] {
        registry.insert(foreign(HOST + offset, 100, 0, Source::Pinned));
    }
    free(&mut registry, HOST);
    registry.insert(foreign(HOST + 4100, 5000, 0, Source::Mapped { limit: 0 }));
    assert_eq!(
        published(tables),
        [(HOST, 100 | Entry::DEAD), (HOST + 4100, 5000)]
    );
    assert_eq!(registry.former_owner(HOST + 4096).unwrap().size, 100);
}

#[test]
fn graph_allocations_that_touch_share_an_edge() {
    let (mut registry, tables) = registry();
    registry.insert(foreign(HOST, 512, 0, Source::Graph));
    registry.insert(foreign(HOST + 512, 100, 0, Source::Graph));
    assert_eq!(published(tables), []);
    assert_eq!(registry.resolve(HOST + 512), Resolved::live(HOST, 612));
    assert_eq!(
        registry.resolve(HOST + 516),
        Resolved::live(HOST + 512, 100)
    );
}

#[test]
fn changes_cover_what_was_written_and_little_else() {
    let (mut registry, _) = registry();
    let then = registry.tables.clock();
    assert_eq!(registry.tables.changes_since(then), []);
    registry.insert(placed(5, 8));
    let offset = registry.tables.size_for_stream(placed(5, 8).base);
    let changes = registry.tables.changes_since(then);
    assert!(matches!(&changes[..], [run] if run.contains(&offset) && run.len() == 4096));
}

#[test]
fn pooled_objects_have_their_own_bounds_and_die_with_the_pool() {
    let (mut registry, _) = registry();
    let pool = placed(1, 4096).base;
    registry.insert(placed(1, 4096));
    for (offset, size) in [(0, 256), (256, 100), (4000, 100)] {
        registry.carve(pool + offset, size, StackId::default());
    }
    let live = |offset, size| Resolved::live(pool + offset, size);
    let inside = |offset, size| live(offset, size).among(Neighbours::Pooled(Gaps::both(0)));
    assert_eq!(registry.resolve(pool), inside(0, 256));
    let rest = Neighbours::Pooled(Gaps {
        below: 0,
        above: 4096 - 356,
    });
    assert_eq!(registry.resolve(pool + 260), inside(256, 100));
    // An end pointer and a 1-based one may be meant for either neighbour.
    assert_eq!(
        [256, 252].map(|offset| registry.resolve(pool + offset)),
        [live(0, 356).among(rest), inside(0, 356)]
    );
    let whole = Resolved::Live {
        base: pool,
        size: 4096,
        neighbours: Neighbours::OutOfReach,
    };
    assert_eq!(registry.resolve(pool + 4000), whole);

    let freed = State::Freed(StackId::default());
    assert!(registry.release(pool, freed).unwrap().is_live());
    assert!(!registry.release(pool, freed).unwrap().is_live());
    let rest = Neighbours::Pooled(Gaps {
        below: 0,
        above: 256,
    });
    assert_eq!(registry.resolve(pool), Resolved::dead(pool).among(rest));
    assert_eq!(registry.resolve(pool + 8), Resolved::Unknown);

    free(&mut registry, pool);
    assert_eq!(registry.resolve(pool + 260), Resolved::dead(pool));
}

#[test]
fn the_start_of_a_chunk_is_in_doubt_beyond_the_gaps_to_the_next_live_ones() {
    const FAR: u64 = 200_000;
    let (mut registry, _) = registry();
    let pool = HOST;
    registry.insert(Object::new(
        pool,
        1 << 20,
        Source::Managed,
        StackId::default(),
    ));
    for (offset, size) in [(0, 1000), (1024, 1024), (2048, 500), (FAR, 8)] {
        registry.carve(pool + offset, size, StackId::default());
    }
    let around = |registry: &Registry, offset| registry.resolve(pool + offset).neighbours();
    let gaps = |below, above| Neighbours::Pooled(Gaps { below, above });
    let (long, rest) = (197_452, 848_568);
    assert_eq!(
        [0, 1024, 2048, FAR].map(|offset| around(&registry, offset)),
        [(0, 24), (24, 0), (24, long), (long, rest)].map(|(a, b)| gaps(a, b))
    );

    let freed = State::Freed(StackId::default());
    registry.release(pool + 1024, freed);
    assert_eq!(around(&registry, 0), gaps(0, 1048));
    assert_eq!(
        registry.resolve(pool + 1024),
        Resolved::dead(pool + 1024).among(gaps(24, 1024))
    );
    registry.release_all(pool + 1..pool + FAR + 1, freed);
    assert_eq!(around(&registry, 0), gaps(0, (1 << 20) - 1000));
    registry.tables.is_strict = true;
    assert_eq!(around(&registry, 1024), Neighbours::Any);
}

#[test]
fn a_new_chunk_has_graphs_checked_again_only_beside_one_that_they_may_hold() {
    let (mut registry, _) = registry();
    let stack = StackId::default();
    let (pool, other) = (HOST, HOST + (1 << 20));
    for base in [pool, other] {
        registry.insert(Object::new(base, 1 << 20, Source::Managed, stack));
    }
    registry.carve(pool + 768, 256, stack);
    registry.show_to_graphs(false);
    let changed = [other, pool + 4096, pool + 8192, pool + 512, pool].map(|base| {
        let before = registry.bounds_epoch();
        registry.carve(base, 256, stack);
        registry.bounds_epoch() != before
    });
    assert_eq!(changed, [false, true, false, true, true]);
}

#[test]
fn the_start_of_any_object_that_cuda_placed_is_in_doubt_beside_another() {
    for source in [Source::Managed, Source::Graph, Source::Variable("a".into())] {
        let (mut registry, _) = registry();
        let add = |registry: &mut Registry, base| {
            registry.insert(Object::new(base, 512, source.clone(), StackId::default()));
            registry.resolve(HOST).neighbours()
        };
        assert_eq!(add(&mut registry, HOST), Neighbours::Any);
        let (below, above) = (u32::MAX, 512);
        let chunks = Neighbours::Chunks(Gaps { below, above });
        assert_eq!(add(&mut registry, HOST + 1024), chunks);
    }
}

#[test]
fn allocation_nodes_that_overlap_share_an_entry_while_a_graph_has_one() {
    let (mut registry, tables) = registry();
    let nodes = [HOST..HOST + 400, HOST..HOST + 400, HOST + 256..HOST + 1000];
    for node in &nodes[..2] {
        registry.add_node(node.clone(), None);
    }
    assert_eq!(published(tables), [(HOST, 400)]);
    registry.add_node(nodes[2].clone(), None);
    registry.add_node(HOST + 2048..HOST + 2056, None);
    let both = [(HOST | Entry::PARTS, 1000), (HOST + 2048, 8)];
    assert_eq!(published(tables), both);
    assert_eq!(
        [999, 1000].map(|at| registry.is_in_some_node(HOST + at)),
        [true, false]
    );

    // An allocation that outlives its graph.
    registry.insert(foreign(HOST, 400, 512, Source::Graph));
    for node in &nodes {
        registry.remove_node(node);
    }
    assert_eq!(published(tables), both);
    free(&mut registry, HOST);
    assert_eq!(published(tables), both[1..]);
    registry.insert(foreign(HOST + 2000, 100, 0, Source::Pinned));
    assert_eq!(published(tables), [(HOST + 2000, 100)]);
}

#[test]
fn a_pointer_inside_a_node_may_be_meant_for_a_live_one_of_its_entry() {
    let (mut registry, _) = registry();
    for (offset, size) in [(0, 400), (1024, 400), (0, 1200), (2048, 400)] {
        registry.add_node(HOST + offset..HOST + offset + size, None);
    }
    for offset in [0, 1024, 2048] {
        registry.insert(foreign(HOST + offset, 400, 512, Source::Graph));
    }
    let (own, all) = (Resolved::live(HOST, 400), Resolved::live(HOST, 1424));
    let gaps = |below, above| Neighbours::Pooled(Gaps { below, above });
    assert_eq!(registry.resolve(HOST), own.among(gaps(u32::MAX, 624)));
    assert_eq!(registry.resolve(HOST + 8), all);
    free(&mut registry, HOST + 1024);
    assert_eq!(registry.resolve(HOST + 8), own);
    assert_eq!(registry.resolve(HOST + 1032), all);
    let dead = Resolved::dead(HOST + 1024);
    assert_eq!(registry.resolve(HOST + 1024), dead.among(gaps(624, 1024)));
    registry.tables.is_strict = true;
    assert_eq!(registry.resolve(HOST + 1024), dead);
}

#[test]
fn allocation_nodes_outlive_a_context_that_is_surely_not_theirs() {
    let (mut registry, tables) = registry();
    let [ending, other] = [1, 2].map(ContextHandle);
    for (offset, context) in [
        (0, Some(other)),
        (1024, Some(ending)),
        (2048, None),
        (3072, Some(ending)),
        (3072, Some(other)),
    ] {
        registry.add_node(HOST + offset..HOST + offset + 400, context);
    }
    registry.drop_nodes_of(ending);
    assert_eq!(published(tables), [(HOST, 400)]);
}

/// A registry with one pool of 4 KiB.
fn with_pool() -> (Registry, u64) {
    let (mut registry, _) = registry();
    registry.insert(placed(1, 4096));
    (registry, placed(1, 4096).base)
}

/// The shadow of that pool, without its jumps, after all that is stale has been painted over it.
fn paint(registry: &mut Registry, shadow: &mut [u32; 32]) {
    if let Some(bytes) = registry.shadow_demand() {
        assert!(registry.place_shadows(bytes));
    }
    for stroke in registry.take_strokes() {
        let [start, last] = [stroke.start, stroke.last].map(|offset| offset as usize - 128);
        shadow[start..last].fill(stroke.fill);
        shadow[last] = stroke.tail;
    }
}

#[test]
fn painting_the_changes_gives_what_painting_all_would() {
    use rand::{RngExt, SeedableRng};
    let mut random = rand::rngs::StdRng::seed_from_u64(1);
    let ((mut registry, pool), mut shadow) = (with_pool(), [999; 32]);
    let mut bases = Vec::new();
    for step in 0..3000 {
        let base = pool + random.random_range(0..56) * 64;
        match random.random_range(0..10) {
            0..5 => {
                registry.carve(base, random.random_range(1..500), StackId::default());
                bases.push(base);
            }
            5 => registry.uncarve(base..base + 100),
            6 if step > 2800 => registry.show_to_graphs(false),
            _ => {
                _ = registry.release(
                    bases.pop().unwrap_or(base),
                    State::Freed(StackId::default()),
                )
            }
        }
        if step % 3 == 2 && step > 20 {
            paint(&mut registry, &mut shadow);
            let mut whole = [999; 32];
            registry.lose_shadows();
            paint(&mut registry, &mut whole);
            assert_eq!(shadow, whole, "at step {step}");
        }
    }
}

#[test]
fn forgetting_no_bytes_forgets_no_object() {
    let (mut registry, pool) = with_pool();
    registry.carve(pool, 200, StackId::default());
    registry.uncarve(pool + 100..pool + 100);
    assert_eq!(registry.innermost(pool).unwrap().size, 200);
}

#[test]
fn only_pools_get_a_shadow_and_it_ends_with_them() {
    let (mut registry, pool) = with_pool();
    assert_eq!(registry.shadow_demand(), None);
    registry.carve(pool, 200, StackId::default());
    assert_eq!(registry.shadow_demand(), Some(256));
    let mut shadow = [999; 32];
    paint(&mut registry, &mut shadow);
    assert_eq!(shadow[..3], [129, 72, 0]);
    let plain = Entry {
        base: pool,
        size: 4096,
    };
    assert_eq!(registry.tables.slot(pool), plain.with_parts(128));

    free(&mut registry, pool);
    registry.insert(placed(2, 4096));
    registry.carve(placed(2, 4096).base, 8, StackId::default());
    assert_eq!(registry.shadow_demand(), Some(256));
    assert!(!registry.place_shadows(255));
}

#[test]
fn a_graph_keeps_the_bytes_that_its_objects_had() {
    let (mut registry, pool) = with_pool();
    let live = |size| Resolved::live(pool, size);
    let first = |size: u32| {
        let (below, above) = (0, 4096 - size);
        live(size.into()).among(Neighbours::Pooled(Gaps { below, above }))
    };
    let freed = State::Freed(StackId::default());
    registry.carve(pool, 800, StackId::default());
    registry.release(pool, freed);
    registry.carve(pool, 400, StackId::default());
    registry.show_to_graphs(false);
    assert_eq!(registry.resolve_for_graph(pool), first(400));

    let endings = registry.bounds_epoch();
    registry.release(pool, freed);
    assert!(registry.bounds_epoch() > endings);
    assert_eq!(registry.resolve_for_graph(pool), live(4096));
    registry.carve(pool, 8, StackId::default());
    registry.show_to_graphs(false);
    assert_eq!(registry.resolve_for_graph(pool), live(4096));
    assert_eq!(registry.resolve(pool), first(8));
}

#[test]
fn the_gap_is_the_least_that_live_objects_ever_had() {
    let (mut registry, pool) = with_pool();
    let gaps = [(0, 100), (512, 100), (768, 8), (400, 8), (2048, 8)].map(|(offset, size)| {
        registry.carve(pool + offset, size, StackId::default());
        registry.tables.pool_gap()
    });
    assert_eq!(gaps, [256, 256, 156, 0, 0]);
}

#[test]
fn a_freed_node_is_dead_from_its_last_launch_to_its_graphs_next() {
    let (mut registry, tables) = registry();
    let node = HOST..HOST + 400;
    registry.add_node(node.clone(), None);
    registry.freed_nodes.insert(HOST, 7);
    registry.settle_nodes(6);
    assert_eq!(published(tables), [(HOST, 400)]);
    registry.settle_nodes(7);
    assert_eq!(published(tables), [(HOST, 400 | Entry::DEAD)]);
    registry.revive_node(&node);
    assert_eq!(published(tables), [(HOST, 400)]);

    registry.free_node(HOST);
    registry.revive_node(&node);
    registry.settle_nodes(9);
    assert_eq!(published(tables), [(HOST, 400)]);
}

#[test]
fn a_queued_kernel_may_use_what_is_mapped_behind_its_range() {
    let (mut registry, _) = registry();
    let mapped = |size| foreign(HOST, size, 0, Source::Mapped { limit: HOST + 8192 });
    registry.resize(mapped(4096));
    let late = registry.with_growth(registry.resolve(HOST + 8));
    assert_eq!(late, Resolved::live(HOST, 8192));
    for (arrivals, size) in [(1, 6144), (2, 8192)] {
        registry.resize(mapped(size));
        assert_eq!(registry.tables.arrivals(), arrivals);
        registry.shadows.is_read = true;
    }
}
