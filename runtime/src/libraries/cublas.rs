//! The operands of cuBLAS's products. Each function gives `None` for arguments that cuBLAS rejects
//! or that gpusafe does not understand.

use gpusafe_report::Operation::{Read, Write};

use super::arguments::Arguments;
use super::arguments::Parameter::*;
use super::element::{DataType, Factor};
use super::operand::{Operands, Shape};

pub const QUERIES: &[&std::ffi::CStr] = &[c"cublasGetPointerMode_v2"];

/// The types that a function's name implies. Its parameters, if it has such, override them.
#[derive(Clone, Copy, Debug)]
pub struct Types {
    pub input: DataType,
    pub output: DataType,
    pub factors: DataType,
}

/// Whether the handle has scalars, such as `alpha` and `beta`, in device memory.
///
/// # Safety
/// `arguments` are those of a call into the library whose [`QUERIES`] are at `queries`.
pub unsafe fn has_device_scalars(arguments: &Arguments, queries: &[usize]) -> Option<bool> {
    type GetPointerMode = unsafe extern "C" fn(u64, &mut i32) -> i32;
    let handle = Some(arguments.word(Handle)).filter(|&handle| handle != 0)?;
    let (query, mut mode) = (*queries.first()?, -1);
    // SAFETY: the caller's promise.
    let status = unsafe { std::mem::transmute::<usize, GetPointerMode>(query)(handle, &mut mode) };
    (status == 0 && matches!(mode, 0 | 1)).then_some(mode == 1)
}

/// The operands of a call of `gemm` or `gemv`, in any of their forms.
///
/// # Safety
/// `arguments` are those of a call into the library whose [`QUERIES`] are at `queries`.
pub unsafe fn operands(types: Types, arguments: &Arguments, queries: &[usize]) -> Option<Operands> {
    // SAFETY: the caller's promise. cuBLAS reads the factors from where the handle says.
    unsafe { product(types, arguments, has_device_scalars(arguments, queries)?) }
}

/// A `cublasOperation_t`.
pub fn is_transposed(operation: i32) -> Option<bool> {
    matches!(operation, 0..=2).then_some(operation != 0)
}

/// The stored form of a matrix that has these rows and columns after `operation`.
fn matrix(bits: u64, [rows, columns]: [u64; 2], operation: i32, pitch: u64) -> Option<Shape> {
    let (rows, columns) = if is_transposed(operation)? {
        (columns, rows)
    } else {
        (rows, columns)
    };
    (pitch >= rows.max(1)).then(|| Shape::column_major(bits, rows, columns, pitch))
}

/// The three shapes of a product, and the length of each sum in it.
fn shapes(arguments: &Arguments, [a, b, c]: [u64; 3]) -> Option<([Shape; 3], u64)> {
    let (m, n) = (arguments.size(M)?, arguments.size(N)?);
    let (operation, lda) = (arguments.int(TransA)?, arguments.size(Lda)?);
    if arguments.has(K) {
        let k = arguments.size(K)?;
        let shapes = [
            matrix(a, [m, k], operation, lda)?,
            matrix(b, [k, n], arguments.int(TransB)?, arguments.size(Ldb)?)?,
            matrix(c, [m, n], 0, arguments.size(Ldc)?)?,
        ];
        return Some((shapes, k));
    }
    let (inputs, outputs) = if is_transposed(operation)? {
        (m, n)
    } else {
        (n, m)
    };
    let vector = |bits, count, increment| {
        let increment = arguments.integer(increment);
        (increment != 0).then(|| Shape::vector(bits, count, increment))
    };
    let shapes = [
        matrix(a, [m, n], 0, lda)?,
        vector(b, inputs, Ldb)?,
        vector(c, outputs, Ldc)?,
    ];
    Some((shapes, inputs))
}

/// # Safety
/// Unless the factors are `on_device`, each is null or in host memory.
unsafe fn product(types: Types, arguments: &Arguments, on_device: bool) -> Option<Operands> {
    let type_of = |parameter, implied| arguments.int(parameter).map_or(implied, DataType);
    let output = type_of(TypeC, types.output);
    let factors = match arguments.int(ComputeType) {
        Some(compute_type) => DataType::of_factors(compute_type, output)?,
        None => types.factors,
    };
    let bits = [
        type_of(TypeA, types.input),
        type_of(TypeB, types.input),
        output,
    ]
    .map(DataType::bits);
    let (shapes, depth) = shapes(arguments, [bits[0]?, bits[1]?, bits[2]?])?;
    let batch = if arguments.has(Batch) {
        arguments.size(Batch)?
    } else {
        1
    };

    let mut operands = Operands::default();
    if [batch, arguments.size(M)?, arguments.size(N)?].contains(&0) {
        return Some(operands);
    }
    let mut factor = |name, parameter| {
        let pointer = arguments.word(parameter);
        if on_device {
            operands.add(name, Read, pointer, Shape::contiguous(factors.bits()?, 1));
            return Some(Factor::Other);
        }
        // SAFETY: the caller's promise.
        unsafe { factors.factor(pointer) }
    };
    let multiplies = depth != 0 && factor("alpha", Alpha)? != Factor::Zero;
    let changes = factor("beta", Beta)? != Factor::One || multiplies;

    let has_arrays = arguments.has(Batch) && !arguments.has(StrideA);
    let names = match (arguments.has(K), has_arrays) {
        (true, false) => ["A", "B", "C"],
        (true, true) => ["Aarray", "Barray", "Carray"],
        (false, false) => ["A", "x", "y"],
        (false, true) => ["Aarray", "xarray", "yarray"],
    };
    let parts = [
        (multiplies, Read, A, StrideA),
        (multiplies, Read, B, StrideB),
        (changes, Write, C, StrideC),
    ];
    for ((name, shape), (used, operation, pointer, stride)) in
        names.into_iter().zip(shapes).zip(parts)
    {
        let (pointer, stride) = (
            arguments.word(pointer),
            arguments.word(stride).cast_signed(),
        );
        match (used, has_arrays) {
            (false, _) => {}
            (true, true) => operands.add_pointers(name, pointer, batch),
            (true, false) => operands.add(name, operation, pointer, shape.batched(batch, stride)),
        }
    }
    Some(operands)
}

#[cfg(test)]
mod tests {
    use super::super::arguments::Parameter;
    use super::super::table::{self, Routine};
    use super::*;

    static FACTORS: [f32; 3] = [0.0, 1.0, 2.0];

    /// The operands of `name` with m = 2, n = 3, k = 5, leading dimensions of 10, and `changes`.
    /// A factor is given by its value.
    fn lengths(name: &std::ffi::CStr, on_device: bool, changes: &[(Parameter, i64)]) -> String {
        let function = table::by_name(name).unwrap();
        let usual = [
            (M, 2),
            (N, 3),
            (K, 5),
            (Lda, 10),
            (Ldb, 10),
            (Ldc, 10),
            (Alpha, 2),
            (Batch, 4),
            (ComputeType, 68),
        ];
        let word = |&parameter: &Parameter| {
            let given = changes
                .iter()
                .chain(&usual)
                .find(|(it, _)| *it == parameter);
            let value = given.map_or(0, |&(_, value)| value);
            match parameter {
                Alpha | Beta => &raw const FACTORS[usize::try_from(value).unwrap()] as u64,
                _ => value.cast_unsigned(),
            }
        };
        let words: Vec<_> = function.signature.iter().map(word).collect();
        let Routine::Blas(types) = function.routine else {
            panic!("{name:?}")
        };
        // SAFETY: the factors are floats, and only products with such factors read them.
        let operands = unsafe { product(types, &function.arguments(&words), on_device) };
        operands.map_or("rejected".into(), |operands| operands.lengths())
    }

    #[test]
    fn gemm_follows_transposes_and_spares_what_it_does_not_use() {
        for (changes, expected) in [
            (&[][..], "A=168 B=100 C=88"),
            (&[(TransA, 1), (TransB, 2)], "A=60 B=172 C=88"),
            (&[(M, 0)], ""),
            (&[(N, 0)], ""),
            (&[(K, 0)], "C=88"),
            (&[(Alpha, 0)], "C=88"),
            (&[(Alpha, 0), (Beta, 1)], ""),
            (&[(Beta, 1)], "A=168 B=100 C=88"),
            (&[(M, -1)], "rejected"),
            (&[(TransA, 7)], "rejected"),
            (&[(Ldb, 4)], "rejected"),
            (&[(TransA, 1), (Lda, 4)], "rejected"),
        ] {
            assert_eq!(
                lengths(c"cublasSgemm_v2", false, changes),
                expected,
                "{changes:?}"
            );
        }
    }

    /// The bytes up to the last float that the loops of a product index, for each of A, B and C.
    fn indexed([m, n, k]: [i64; 3], [turn_a, turn_b]: [bool; 2], pitch: i64) -> String {
        let at = |turned, row, column| match turned {
            true => column + row * pitch,
            false => row + column * pitch,
        };
        let mut last = [None; 3];
        for (row, column) in (0..m).flat_map(|row| (0..n).map(move |column| (row, column))) {
            for step in 0..k {
                last[0] = last[0].max(Some(at(turn_a, row, step)));
                last[1] = last[1].max(Some(at(turn_b, step, column)));
            }
            last[2] = last[2].max(Some(at(false, row, column)));
        }
        let length = |(name, last): (_, Option<i64>)| Some(format!("{name}={}", 4 * (last? + 1)));
        Vec::from_iter(["A", "B", "C"].into_iter().zip(last).filter_map(length)).join(" ")
    }

    #[test]
    fn gemm_takes_what_its_loops_would_index() {
        for case in 0..512 {
            let [m, n, k] = [case % 4, case / 4 % 4, case / 16 % 4];
            let [turn_a, turn_b, pitch] = [case / 64 % 2, case / 128 % 2, 3 + case / 256 * 4];
            let changes = [
                (M, m),
                (N, n),
                (K, k),
                (TransA, turn_a),
                (TransB, turn_b),
                (Lda, pitch),
                (Ldb, pitch),
                (Ldc, pitch),
            ];
            let expected = indexed([m, n, k], [turn_a == 1, turn_b == 1], pitch);
            assert_eq!(
                lengths(c"cublasSgemm_v2", false, &changes),
                expected,
                "{changes:?}"
            );
        }
    }

    #[test]
    fn only_the_64_forms_read_whole_words() {
        let changes = [(K, 1 << 32 | 1), (TransB, 1 << 40 | 1)];
        assert_eq!(lengths(c"cublasSgemm_v2", false, &changes), "A=8 B=12 C=88");
        assert_eq!(
            lengths(c"cublasSgemm_v2_64", false, &changes),
            "A=171798691848 B=171798691852 C=88"
        );
    }

    #[test]
    fn factors_on_the_device_are_operands_and_are_not_read() {
        let lengths = |name| lengths(name, true, &[(Alpha, 0)]);
        assert_eq!(
            lengths(c"cublasZgemm3m"),
            "alpha=16 beta=16 A=672 B=400 C=352"
        );
        assert_eq!(lengths(c"cublasHgemm"), "alpha=2 beta=2 A=84 B=50 C=44");
    }

    #[test]
    fn types_come_from_parameters_where_there_are_any() {
        let gemm = |changes: &[_]| lengths(c"cublasGemmEx", false, changes);
        assert_eq!(gemm(&[(TypeA, 3), (TypeB, 14)]), "A=42 B=50 C=88");
        assert_eq!(gemm(&[(TypeA, 99)]), "rejected");
        assert_eq!(gemm(&[(ComputeType, 200)]), "rejected");
    }

    #[test]
    fn batches_are_strided_or_arrays_of_pointers() {
        let strided = |changes: &[_]| lengths(c"cublasSgemmStridedBatched", false, changes);
        assert_eq!(
            strided(&[(StrideB, -30), (StrideC, 30)]),
            "A=168 B=460 C=448"
        );
        assert_eq!(strided(&[(Batch, 0)]), "");
        assert_eq!(strided(&[(Batch, -1)]), "rejected");
        assert_eq!(
            lengths(c"cublasGemmBatchedEx", false, &[]),
            "Aarray=32 Barray=32 Carray=32 ..."
        );
    }

    #[test]
    fn gemv_swaps_its_vectors_and_not_its_matrix() {
        let gemv = |changes: &[_]| lengths(c"cublasSgemv_v2", false, changes);
        assert_eq!(gemv(&[(Ldb, 1), (Ldc, -2)]), "A=88 x=12 y=12");
        assert_eq!(gemv(&[(Ldb, 1), (Ldc, -2), (TransA, 1)]), "A=88 x=8 y=20");
        assert_eq!(gemv(&[(N, 0)]), "");
        assert_eq!(gemv(&[(Ldb, 0)]), "rejected");
        assert_eq!(
            lengths(c"cublasHSSgemvStridedBatched", false, &[]),
            "A=44 x=42 y=44"
        );
    }
}
