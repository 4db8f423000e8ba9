use std::ffi::c_void;

use super::descriptors::{GetAttribute, layout};
use super::*;
use crate::libraries::table;

/// A stand-in for a descriptor: values by attribute.
type Attributes = [i64; 40];
const FP8: i64 = 28;
const MATMUL: usize = 4;

unsafe extern "C" fn get(
    handle: u64,
    attribute: u32,
    out: *mut c_void,
    size: usize,
    _: &mut usize,
) -> i32 {
    // SAFETY: `lengths` passes `Attributes`, and no attribute has over 8 bytes.
    unsafe { out.copy_from((handle as *const i64).add(attribute as usize).cast(), size) };
    0
}

/// The operands of a product of floats with m = 2, n = 3, k = 5 and leading dimensions of 10.
/// A change is to A, B, C or D (0 to 3), or to the descriptor of the product.
fn lengths(factors: [f32; 2], changes: &[(usize, u32, i64)]) -> String {
    let mut all: [Attributes; 5] = [[0; 40]; 5];
    for (layout, [rows, columns]) in all.iter_mut().zip([[2, 5], [5, 3], [2, 3], [2, 3]]) {
        layout[2..6].copy_from_slice(&[rows, columns, 10, 1]);
    }
    let usual = [
        (MATMUL, matmul::EPILOGUE, 1),
        (MATMUL, matmul::BIAS_TYPE, -1),
        (MATMUL, matmul::AUX_TYPE, -1),
    ];
    for &(descriptor, attribute, value) in usual.iter().chain(changes) {
        all[descriptor][attribute as usize] = value;
    }
    let [a, b, c, d, matmul] = all.each_ref().map(|it| it.as_ptr() as u64);
    let [alpha, beta] = factors.each_ref().map(|it| std::ptr::from_ref(it) as u64);
    let words = [1, matmul, alpha, 0, a, 0, b, beta, 0, c, 0, d, 0, 0, 99, 0];
    let arguments = table::by_name(c"cublasLtMatmul").unwrap().arguments(&words);
    // SAFETY: the descriptors are those that `get` reads, and the factors are floats.
    let operands = unsafe { operands(&arguments, &[get as GetAttribute as usize; 2]) };
    operands.map_or("rejected".into(), |operands| operands.lengths())
}

#[test]
fn factors_of_zero_spare_their_matrices() {
    assert_eq!(lengths([1.0, 1.0], &[]), "A=168 B=100 C=88 D=88");
    assert_eq!(
        lengths([1.0, 0.0], &[(2, layout::ROWS, 999)]),
        "A=168 B=100 D=88"
    );
    assert_eq!(lengths([0.0, 1.0], &[]), "C=88 D=88");
    let in_mode = |mode| lengths([0.0, 0.0], &[(MATMUL, matmul::POINTER_MODE, mode)]);
    assert_eq!(in_mode(1), "alpha=4 beta=4 A=168 B=100 C=88 D=88");
    assert_eq!(in_mode(3), "alpha=8 A=168 B=100 D=88");
    assert_eq!(in_mode(9), "rejected");
}

#[test]
fn layouts_have_an_order_and_a_batch() {
    use layout::*;
    for (changes, expected) in [
        (&[(0, ORDER, 1)][..], "A=60 B=100 D=88"),
        (&[(0, ORDER, 2), (0, PITCH, 64)], "A=40 B=100 D=88 ..."),
        (&[(0, PITCH, 0)], "A=8 B=100 D=88"),
        (
            &[(0, ROWS, 5), (0, COLUMNS, 2), (MATMUL, matmul::TRANS_A, 1)],
            "A=60 B=100 D=88",
        ),
        (
            &[
                (0, BATCH, 2),
                (1, BATCH, 2),
                (3, BATCH, 2),
                (1, STRIDE, 30),
                (3, STRIDE, 30),
            ],
            "A=168 B=220 D=208",
        ),
        (&[(0, BATCH_MODE, 1)], "A=8 B=100 D=88 ..."),
        (&[(0, ROWS, 0), (3, ROWS, 0)], ""),
        (&[(0, ROWS, 3)], "rejected"),
        (&[(1, PITCH, 4)], "rejected"),
        (&[(0, TYPE, 99)], "rejected"),
        (&[(0, PLANE_OFFSET, 64)], "rejected"),
    ] {
        assert_eq!(lengths([1.0, 0.0], changes), expected, "{changes:?}");
    }
}

#[test]
fn the_epilogue_says_which_further_pointers_count() {
    use matmul::*;
    for (epilogue, changes, expected) in [
        (1, &[(MATMUL, BIAS, 8)][..], ""),
        (4, &[], " BIAS_POINTER=8"),
        (4, &[(MATMUL, BIAS_TYPE, 2)], " BIAS_POINTER=4"),
        (4, &[(0, layout::TYPE, FP8)], " BIAS_POINTER=4"),
        (512, &[], " BIAS_POINTER=12"),
        (130, &[(MATMUL, AUX_PITCH, 128)], " EPILOGUE_AUX_POINTER=33"),
        (160, &[(MATMUL, AUX_PITCH, 8)], " EPILOGUE_AUX_POINTER=72"),
        (4096, &[], " ..."),
        (
            1,
            &[
                (0, layout::TYPE, FP8),
                (MATMUL, B_SCALE, 8),
                (MATMUL, 32, 3),
            ],
            " B_SCALE_POINTER=12",
        ),
        (
            1,
            &[
                (0, layout::TYPE, FP8),
                (MATMUL, A_SCALE, 8),
                (MATMUL, B_SCALE, 8),
                (MATMUL, 32, 2),
            ],
            " A_SCALE_POINTER=4 ...",
        ),
    ] {
        let changes = [changes, &[(MATMUL, EPILOGUE, epilogue)]].concat();
        assert_eq!(
            lengths([0.0, 0.0], &changes),
            format!("D=88{expected}"),
            "{changes:?}"
        );
    }
}
