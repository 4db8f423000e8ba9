//! Lookups and verdicts in global and shared memory.

use gpusafe_uapi::address::{CLASS_SHIFT, WINDOW_BYTES, slot_bytes, table_index};
use gpusafe_uapi::device::{Entry, Metadata, Tables};

use super::*;
use gpusafe_evaluator::{Call, Program};
use gpusafe_ptx::device::{Failed, Root};

pub(super) fn failed<'a>(root: Root) -> Failed<'a> {
    Failed {
        site: 0,
        address: "%a0",
        length: "4",
        align: 4,
        space: None,
        base: "%a1",
        size: "%a2",
        root,
        given: false,
        in_zone: None,
        looked_up: false,
        fatal: false,
    }
}

/// Runs `setup`, then asks about a 4-byte access at `%a0` from the root `%a1`, `%a2`.
fn ask(
    gpu: &Gpu,
    failed: Failed<'_>,
    args: [u64; 3],
    setup: impl FnOnce(&mut Library, &mut String),
) -> Option<Finding> {
    let ptx = module(|library, out| {
        setup(library, out);
        library.verdict(out, &failed, "%p0");
        out.push_str("selp.u32 %r0, 1, 0, %p0; st.global.u32 [%a3], %r0;");
    });
    let mut gpu = gpu.clone();
    let legal = gpu.alloc(4);
    let program = Program::load(&mut gpu, &ptx).unwrap();
    point_at_heap(&mut gpu);
    program
        .run(
            &mut gpu,
            &Call::new("k", 1, 1, &[args[0], args[1], args[2], legal]),
        )
        .unwrap();
    let found = only_finding(&gpu);
    assert_eq!(gpu.read_u32(legal) == 1, found.is_none());
    found
}

/// The verdict on `address`, with bounds from the host.
pub(super) fn given(
    gpu: &Gpu,
    root: Root,
    (base, size): (u64, u64),
    address: u64,
) -> Option<Finding> {
    let failed = Failed {
        given: true,
        ..failed(root)
    };
    ask(gpu, failed, [address, base, size], |_, _| {})
}

#[test]
fn an_address_in_the_roots_zone_is_a_bug_whatever_the_tables_say() {
    let mut gpu = Gpu::default();
    let [own, other] = [400, 400].map(|size| gpu.alloc(size));
    for (address, in_zone, is_bug) in [(other, 0, false), (other, 1, true), (own, 1, false)] {
        let failed = Failed {
            given: true,
            in_zone: Some("%p0"),
            ..failed(Root::Pointer)
        };
        let found = ask(&gpu, failed, [address, own, 400], |_, out| {
            out.push_str(&format!("mov.pred %p0, {in_zone};"));
        });
        assert_eq!(found, overflow(own, 400).filter(|_| is_bug), "{in_zone}");
    }
}

/// The verdict on `address`, with the bounds that a lookup of `pointer` gives.
pub(super) fn looked_up(gpu: &Gpu, pointer: u64, address: u64) -> Option<Finding> {
    ask(
        gpu,
        Failed {
            looked_up: true,
            ..failed(Root::Pointer)
        },
        [address, pointer, 0],
        |library, out| {
            library.lookup(out, "%a1", "%a1", "%a2", ["", ""]);
        },
    )
}

pub(super) fn overflow(base: u64, size: u64) -> Option<Finding> {
    Some((Cause::Bounds, Space::Global, base, size))
}

#[test]
fn an_object_ends_at_its_last_byte() {
    let mut gpu = Gpu::default();
    for base in [gpu.alloc(402), gpu.alloc_foreign(402)] {
        for pointer in [base, base + 200] {
            assert_eq!(looked_up(&gpu, pointer, base), None);
            assert_eq!(looked_up(&gpu, pointer, base + 396), None);
            for bad in [base - 4, base + 400, base + 404] {
                assert_eq!(looked_up(&gpu, pointer, bad), overflow(base, 402));
            }
        }
        assert_eq!(
            given(&gpu, Root::Pointer, (0, 0), base + 400),
            overflow(base, 402)
        );
        let misaligned = Some((Cause::Misaligned, Space::Global, base, 402));
        assert_eq!(looked_up(&gpu, base, base + 2), misaligned);
    }
}

#[test]
fn a_tagged_object_is_found_in_its_windows_list_without_a_call() {
    let ptx = module(|library, out| {
        library.lookup(out, "%a0", "%a1", "%a2", ["mov.u64 %rd0, 1;", ""]);
        out.insert_str(0, "mov.u64 %rd0, 0;");
        out.push_str("st.global.v2.u64 [%a3], {%a1, %a2}; st.global.u64 [%a3+16], %rd0;");
    });
    let mut gpu = Gpu::default();
    let (window, out) = (gpu.alloc(8192), gpu.alloc(24));
    let program = Program::load(&mut gpu, &ptx).unwrap();
    point_at_heap(&mut gpu);
    let write = |gpu: &mut Gpu, offset, Entry { base, size }| {
        write_pair(gpu, Gpu::METADATA + offset, [base, size]);
    };
    // The evaluator maps no room for lists, so this one lies among unused entries.
    let (list, slot) = (
        1 << 20,
        offset_of!(Tables, slots) as u64 + 16 * table_index(window).unwrap(),
    );
    write(
        &mut gpu,
        slot,
        Entry {
            base: window,
            size: 8192,
        }
        .with_list(list),
    );
    let object = |index: u32| Entry {
        base: window + 512 + 1024 * u64::from(index),
        size: 100,
    };
    (0..8).for_each(|index| write(&mut gpu, list + 16 + 16 * u64::from(index), object(index)));
    for (count, index) in (0..8).flat_map(|count| (0..8).map(move |index| (count, index))) {
        gpu.write_words(Gpu::METADATA + list, &[0, count]);
        let Entry { base, size } = object(index);
        for pointer in [base - 1, base, base + size, base + size + 1] {
            program
                .run(&mut gpu, &Call::new("k", 1, 1, &[pointer, 0, 0, out]))
                .unwrap();
            let is_held = index < count && (base..=base + size).contains(&pointer);
            let expected = if is_held { [base, size, 0] } else { [0, 0, 1] };
            assert_eq!(
                [0, 8, 16].map(|at| gpu.read_u64(out + at)),
                expected,
                "{index} of {count}"
            );
        }
    }
    // A freed one counts until its stamp is passed, also where the stamps go round.
    let Entry { base, size } = object(3);
    for (stamp, passed, counts) in [(1, 0, true), (5, 5, false), (1, -1, true), (-1, 1, false)] {
        let [stamp, passed] =
            [stamp, passed].map(|own| i64::cast_unsigned(own) << Entry::STAMP_SHIFT);
        write_pair(&mut gpu, Gpu::METADATA + list + 64, [base, size | stamp]);
        let at = Gpu::METADATA + offset_of!(Tables, header.passed) as u64;
        gpu.write(at, &(passed | Entry::UNSTAMPED).to_le_bytes());
        let call = Call::new("k", 1, 1, &[base + 8, 0, 0, out]);
        program.run(&mut gpu, &call).unwrap();
        let expected = if counts { [base, size, 0] } else { [0, 0, 1] };
        assert_eq!([0, 8, 16].map(|at| gpu.read_u64(out + at)), expected);
    }
}

#[test]
fn biased_and_end_pointers_reach_their_object() {
    let mut gpu = Gpu::default();
    let objects = [
        gpu.alloc(512),
        gpu.alloc_foreign(512),
        gpu.alloc_foreign(512),
        gpu.alloc_foreign(512),
    ];
    for base in objects {
        assert_eq!(looked_up(&gpu, base - 4, base), None);
        assert_eq!(looked_up(&gpu, base + 512, base + 508), None);
    }
    let [_, first, _, third] = objects;
    assert_eq!(looked_up(&gpu, first, third), None);
}

#[test]
fn freed_objects_are_named_by_their_base() {
    let mut gpu = Gpu::default();
    for base in [gpu.alloc(64), gpu.alloc_foreign(64)] {
        // A stream-ordered free is known to the host before the table has it.
        assert_eq!(
            given(&gpu, Root::Pointer, (base, 0), base + 8),
            overflow(base, 0)
        );
        gpu.free(base);
        assert_eq!(looked_up(&gpu, base + 8, base + 8), overflow(base, 0));
        assert_eq!(
            given(&gpu, Root::Pointer, (0, 0), base + 8),
            overflow(base, 0)
        );
    }
}

#[test]
fn other_live_objects_are_forgiven_since_the_pointer_may_be_a_biased_one() {
    let mut gpu = Gpu::default();
    let window = (1 << CLASS_SHIFT) + 9 * WINDOW_BYTES;
    let [own, near, far] = [0, 0x2000, WINDOW_BYTES].map(|at| gpu.alloc_at(window + at, 64));
    let root = (own, 64);
    assert_eq!(given(&gpu, Root::Pointer, root, near), None);
    assert_eq!(given(&gpu, Root::Ambiguous, root, near), None);
    assert_eq!(given(&gpu, Root::Pointer, root, far), None);
    assert_eq!(given(&gpu, Root::Exact, root, far), overflow(own, 64));
    gpu.set_strict(true);
    assert_eq!(given(&gpu, Root::Ambiguous, root, far), overflow(own, 64));
    assert_eq!(given(&gpu, Root::Pointer, (0, 0), far), None);
}

#[test]
fn a_pooled_object_may_not_run_into_the_rest_of_its_pool() {
    let mut gpu = Gpu::default();
    for pool in [gpu.alloc(4096), gpu.alloc_foreign(4096)] {
        let mut gpu = gpu.clone();
        let (part, next) = ((pool + 256, 64), pool + 320);
        assert_eq!(given(&gpu, Root::Pointer, part, next), None);
        gpu.announce_pools();
        assert_eq!(given(&gpu, Root::Pointer, part, next), overflow(part.0, 64));
        assert_eq!(
            given(&gpu, Root::Pointer, (pool, 64), next),
            overflow(pool, 64)
        );
        assert_eq!(
            given(&gpu, Root::Pointer, (part.0, 0), part.0),
            overflow(part.0, 0)
        );
        assert_eq!(given(&gpu, Root::Ambiguous, part, next), None);
        assert_eq!(looked_up(&gpu, part.0, next), None);
    }
}

#[test]
fn untracked_memory_is_legal_unless_a_known_root_ran_into_it() {
    let mut gpu = Gpu::default();
    let (placed, foreign) = (gpu.alloc(64), gpu.alloc_foreign(64));
    let untracked = gpu.alloc_untracked(4096);
    assert_eq!(looked_up(&gpu, untracked, untracked + 64), None);
    assert_eq!(looked_up(&gpu, untracked, foreign), None);
    assert_eq!(given(&gpu, Root::Pointer, (0, 0), untracked), None);
    assert_eq!(given(&gpu, Root::Ambiguous, (placed, 64), untracked), None);
    assert_eq!(
        given(&gpu, Root::Pointer, (placed, 64), untracked),
        overflow(placed, 64)
    );
    assert_eq!(
        given(&gpu, Root::Ambiguous, (foreign, 64), untracked),
        overflow(foreign, 64)
    );
    // An object that only the host knows.
    for size in [64, 0] {
        assert_eq!(
            given(&gpu, Root::Pointer, (untracked, size), untracked + 64),
            overflow(untracked, size)
        );
    }
}

#[test]
fn stale_bounds_never_report() {
    let mut gpu = Gpu::default();
    let (earlier, base) = (gpu.alloc_foreign(1024), gpu.alloc_foreign(1024));
    gpu.alloc_untracked(512);
    let later = gpu.alloc_foreign(64);
    assert_eq!(
        given(&gpu, Root::Pointer, (base, 64), base + 128),
        None,
        "grown"
    );
    assert_eq!(
        given(&gpu, Root::Pointer, (base + 9, 0), base + 8),
        None,
        "dead in the copy"
    );
    assert_eq!(
        given(&gpu, Root::Pointer, (earlier + 512, 64), later),
        None,
        "replaced"
    );
}

#[test]
fn a_verdict_waits_while_the_host_changes_the_foreign_table() {
    let mut gpu = Gpu::default();
    let [before, own] = [512, 512].map(|size| gpu.alloc_foreign(size));
    let failed = Failed {
        given: true,
        ..failed(Root::Pointer)
    };
    let ptx = module(|library, out| library.verdict(out, &failed, "%p0"));
    let program = Program::load(&mut gpu, &ptx).unwrap();
    point_at_heap(&mut gpu);
    let call = Call::new("k", 1, 1, &[own, before, 512, 0]);
    for version in [8, 9] {
        let offset = std::mem::offset_of!(Tables, header.foreign_version);
        gpu.write_words(Gpu::METADATA + offset as u64, &[version]);
        let has_ended = program.run(&mut gpu, &call).is_ok();
        assert_eq!((has_ended, only_finding(&gpu)), (version == 8, None));
    }
}

#[test]
fn the_first_byte_of_a_doubted_root_is_legal_though_the_tables_lack_it() {
    let mut gpu = Gpu::default();
    let base = gpu.alloc_untracked(4096);
    for (address, expected) in [(base, None), (base + 400, overflow(base, 400))] {
        let failed = Failed {
            given: true,
            in_zone: Some("%p0"),
            ..failed(Root::Pointer)
        };
        let found = ask(&gpu, failed, [address, base + 1, 399], |_, out| {
            out.push_str("mov.pred %p0, 1;");
        });
        assert_eq!(found, expected);
    }
}

#[test]
fn a_biased_pointer_in_an_object_that_has_grown_reaches_another_beside_pools() {
    let mut gpu = Gpu::default();
    gpu.announce_pools();
    let [below, grown] = [4096, 4096].map(|size| gpu.alloc_foreign(size));
    let untracked = gpu.alloc_untracked(512);
    for root in [Root::Pointer, Root::Ambiguous] {
        for address in [below, grown - 4] {
            assert_eq!(given(&gpu, root, (grown, 1024), address), None);
        }
    }
    let part = grown + 3072;
    assert_eq!(
        given(&gpu, Root::Pointer, (part, 1024), untracked),
        overflow(part, 1024)
    );
}

/// Whether the host hears of a legal access at `address`, from the `root` that it `gives` or not. The copy of the
/// tables is empty, unless it `is_current`.
fn is_excused(gpu: &Gpu, [gives, is_current]: [bool; 2], root: [u64; 2], address: u64) -> bool {
    let failed = Failed {
        given: gives,
        ..failed(Root::Ambiguous)
    };
    let ptx = module(|library, out| library.verdict(out, &failed, "%p0"));
    let mut gpu = gpu.clone();
    let program = Program::load(&mut gpu, &ptx).unwrap();
    point_at_heap(&mut gpu);
    if !is_current {
        let (env, copy) = (gpu.symbol("__gpusafe_env_7").unwrap(), gpu.empty_tables());
        gpu.write(env + offset_of!(Env, tables) as u64, &copy.to_le_bytes());
    }
    let call = Call::new("k", 1, 1, &[address, root[0], root[1], 0]);
    program.run(&mut gpu, &call).unwrap();
    assert_eq!(only_finding(&gpu), None);
    gpu.read_u32(Gpu::METADATA + offset_of!(Metadata, log.excused) as u64) != 0
}

#[test]
fn the_host_hears_of_an_access_that_only_its_own_tables_excuse() {
    let mut gpu = Gpu::default();
    let [own, other] = [0, 8].map(|step| (10 << CLASS_SHIFT) + step * slot_bytes(10));
    for window in [own, other] {
        gpu.open_window(window);
        gpu.alloc_at(window + 4096, 400);
        gpu.alloc_at(window + 8192, 400);
    }
    let (root, guarded) = ([own + 4096, 400], gpu.alloc(400));
    for gives in [false, true] {
        for is_current in [false, true] {
            let excused = |root, address| is_excused(&gpu, [gives, is_current], root, address);
            assert!(excused(root, own + 8192));
            for (root, address) in [(root, other + 8192), (root, guarded), ([0, 0], own + 8192)] {
                assert_eq!(excused(root, address), !gives && !is_current);
            }
        }
    }
}

#[test]
fn null_and_wild_addresses_are_findings() {
    let gpu = Gpu::default();
    for address in [
        0,
        0xfffc,
        3 << CLASS_SHIFT,
        0xdead_beef_dead_beec,
        u64::MAX - 3,
    ] {
        assert_eq!(
            looked_up(&gpu, address, address),
            overflow(0, 0),
            "{address:#x}"
        );
    }
}

#[test]
fn a_shared_array_is_exact_behind_a_generic_pointer() {
    let gpu = Gpu::default();
    let at = |offset: u64, size: u64| {
        ask(
            &gpu,
            failed(Root::Ambiguous),
            [offset, 0, size],
            |library, out| {
                out.push_str(
                    ".shared .align 4 .b8 s[64]; cvta.shared.u64 %a1, s; add.s64 %a0, %a0, %a1;",
                );
                if size == 0 {
                    library.lookup(out, "%a1", "%a1", "%a2", ["", ""]);
                }
            },
        )
        .map(|(cause, space, ..)| (cause, space))
    };
    assert_eq!(at(28, 32), None);
    assert_eq!(at(32, 32), Some((Cause::Bounds, Space::Shared)));
    assert_eq!(at(60, 0), None);
    assert_eq!(at(1 << 16, 0), Some((Cause::Bounds, Space::Shared)));
}

#[test]
fn a_biased_pointer_may_lie_where_shared_or_local_memory_does() {
    let mut gpu = Gpu::default();
    let (live, untracked) = (gpu.alloc_foreign(64), gpu.alloc_untracked(64));
    for space in ["shared", "local"] {
        let reach = |address| {
            ask(
                &gpu,
                failed(Root::Pointer),
                [address, 0, 0],
                |library, out| {
                    out.push_str(&format!(
                        ".{space} .align 4 .b8 s[64]; cvta.{space}.u64 %a1, s;"
                    ));
                    library.lookup(out, "%a1", "%a1", "%a2", ["", ""]);
                },
            )
        };
        assert_eq!(reach(live), None, "{space}");
        assert!(reach(untracked).is_some() && reach(8).is_some(), "{space}");
    }
}

#[test]
fn many_failures_are_counted_and_recorded_once() {
    let ptx = module(|library, out| library.verdict(out, &failed(Root::Pointer), "%p0"));
    let mut gpu = Gpu::default();
    let base = gpu.alloc(64);
    let call = Call {
        quantum: 1,
        ..Call::new("k", 2, 40, &[base + 64, base, 64, 0])
    };
    Program::load(&mut gpu, &ptx)
        .unwrap()
        .run(&mut gpu, &call)
        .unwrap();
    assert_eq!(gpu.read_u32(gpu.symbol("__gpusafe_hits_7").unwrap()), 80);
    let [record] = gpu.records()[..] else {
        panic!("{:?}", gpu.records())
    };
    assert_eq!(
        (record.module, record.address, record.length),
        (7, base + 64, 4)
    );
}
