//! Input that the optimiser must give up on, without harm.

use super::*;

fn on_a_small_stack(ptx: String) -> Optimised {
    let thread = std::thread::Builder::new().stack_size(512 << 10);
    let optimiser = thread.spawn(move || Optimised::new(&ptx)).unwrap();
    optimiser.join().unwrap()
}

#[test]
fn a_cycle_with_two_entries_proves_nothing() {
    let body = "mov.u32 %r0, 0; setp.eq.s32 %p0, %a, 0; @%p0 bra TWO;
        ONE: add.s32 %r0, %r0, 1; TWO:\nSTORE %r0\nsetp.lt.s32 %p0, %r0, 9; @%p0 bra ONE;";
    assert_eq!(Optimised::new(&kernel(body)).writes, [Verdict::Unproved]);
}

#[test]
fn long_chains_neither_overflow_the_stack_nor_prove_too_much() {
    for step in [
        "mad.lo.s32 %r0, %r0, %a, %t;",
        "shr.s32 %r1, %r0, 1; add.s32 %r0, %r1, %i;",
        "setp.lt.s32 %p0, %r0, %b; selp.b32 %r1, %t, 1, %p0; add.s32 %r0, %r0, %r1;",
        "{ AGAIN: add.s32 %r0, %r0, 1; setp.lt.s32 %p0, %r0, %b; @%p0 bra AGAIN; }",
    ] {
        let ptx = kernel(&format!("mov.u32 %r0, %i; {}\nSTORE %r0", step.repeat(300)));
        let sizes = (1, 2, [1, 3, 0]);
        let (bytes, _) = written(&ptx, sizes).unwrap();
        let optimised = on_a_small_stack(ptx);
        assert!(
            too_short(&bytes)
                .into_iter()
                .all(|short| !optimised.proves(sizes, short))
        );
    }
}

#[test]
fn dividing_a_long_chain_of_minima_does_not_overflow_the_stack() {
    // The writes on the way have the chain worked out a little at a time, so no question leads deep.
    let step = |index| {
        let write = if index % 16 == 0 { "STORE %r0" } else { "" };
        format!(
            "mad.lo.s32 %r1, %b, {}, 0; min.s32 %r0, %r0, %r1;\n{write}\n",
            4 * index
        )
    };
    let chain: String = (1..1000).map(step).collect();
    let body = format!("mov.u32 %r0, %a; {chain} shr.s32 %r0, %r0, 2;\nSTORE %r0");
    let writes = on_a_small_stack(kernel(&body)).writes;
    assert_eq!(writes.last(), Some(&Verdict::Unproved));
}

#[test]
fn a_grid_that_is_given_in_clusters_is_not_trusted() {
    let ptx = kernel("STORE %i").replacen(
        '{',
        ".reqntid 32 .reqnctapercluster 2 .blocksareclusters {",
        1,
    );
    assert_eq!(Optimised::new(&ptx).writes, [Verdict::Unproved]);
}
