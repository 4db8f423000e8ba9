//! The bounds that a launch is given.

use gpusafe_plan::{Launch, Resolved};
use gpusafe_sass::Environment;
use gpusafe_uapi::device::{ADDRESS_LIMIT, NULL_BYTES};

use crate::rewrite;

const A: u64 = 1 << 44;
const B: u64 = 1 << 45;
const FREED: u64 = 1 << 46;
const UNTRACKED: u64 = 1 << 47;
const BYTES: u64 = 400;
/// Words before the limits.
const HEADER: usize = 6;

/// The words of the appended parameter, after its header.
fn words(kernel: &str, arguments: &[u64]) -> Vec<u64> {
    let (rewritten, mut out) = (rewrite(90, kernel), Vec::new());
    let params: Vec<u8> = arguments
        .iter()
        .flat_map(|word| word.to_le_bytes())
        .collect();
    let launch = Launch {
        grid: [1; 3],
        block: [32, 1, 1],
        dynamic_shared: 16,
        params: &params,
        meets_unknown: false,
    };
    let environment = Environment {
        tables: 0,
        heap: 0,
        variables: &rewritten.variables,
        static_shared: 512,
        cluster_blocks: 1,
        launch: 0,
    };
    let mut resolve = |pointer: u64| match pointer & !0xfff {
        base @ (A | B) => Resolved::live(base, BYTES),
        base @ (0 | FREED) => Resolved::dead(base),
        _ => Resolved::Unknown,
    };
    rewritten
        .plan
        .prepare(&launch, &environment, &mut resolve, &mut out);
    out.as_chunks().0[HEADER..]
        .iter()
        .copied()
        .map(u64::from_le_bytes)
        .collect()
}

/// Whether the first limit lets `address` pass.
fn passes(kernel: &str, arguments: &[u64], address: u64) -> bool {
    let words = words(kernel, arguments);
    (words[0]..=words[1]).contains(&address)
}

#[test]
fn limits_have_the_offset_and_the_size_of_the_access_folded_in() {
    assert_eq!(
        words("copy", &[A, B + 8])[..4],
        [B - 4, B + BYTES - 8, A, A + BYTES - 4]
    );
    assert_eq!(words("in_struct", &[7, A])[..2], [A, A + BYTES - 4]);
    assert_eq!(words("variable", &[0])[..2], [1 << 40, (1 << 40) + 252]);
    assert!(words("shared", &[A]).contains(&(0x400 + 512 + 16 - 4)));
}

#[test]
fn each_shared_array_ends_where_the_next_starts() {
    let end = 0x400 + 512 + 16;
    let (limits, starts, ends) = ([end - 4, 0x480 - 4], [0x400, 0x480], [0x480, end]);
    assert_eq!(
        words("two_arrays", &[0]),
        [limits, starts, ends, [0; 2]].concat()
    );
    assert_eq!(words("one_of_two_arrays", &[0])[0], end - 4);
}

#[test]
fn freed_null_and_misaligned_pointers_never_pass() {
    for pointer in [FREED, 0, A + 2] {
        assert!(!passes("in_struct", &[7, pointer], pointer), "{pointer:#x}");
    }
}

#[test]
fn untracked_memory_passes_but_null_does_not() {
    assert!(passes("in_struct", &[7, UNTRACKED], UNTRACKED + (1 << 30)));
    assert_eq!(
        words("in_struct", &[7, UNTRACKED])[..2],
        [NULL_BYTES, ADDRESS_LIMIT - 4]
    );
}

#[test]
fn a_choice_of_pointers_gets_their_objects_in_order() {
    assert_eq!(
        words("either", &[B, A])[..4],
        [A, A + BYTES - 4, B, B + BYTES - 4]
    );
}

#[test]
fn each_word_of_an_array_gets_its_own_object() {
    let mut arguments = [0; 16];
    (arguments[2], arguments[3], arguments[9]) = (A + 4, FREED, B);
    let words = words("indexed", &arguments);
    let objects = (0..16)
        .map(|index| (index, words[index], words[16 + index]))
        .filter(|(_, start, end)| start < end);
    assert_eq!(
        Vec::from_iter(objects),
        [(2, A, A + BYTES), (9, B, B + BYTES)]
    );
}

#[test]
fn a_pointer_that_the_kernel_aligns_may_be_misaligned() {
    assert!(passes("aligned", &[A + 3], A + 16));
}
