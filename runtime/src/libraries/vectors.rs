//! The operands of cuBLAS's functions on vectors.

use gpusafe_report::Operation::{Read, Write};

use super::arguments::Arguments;
use super::arguments::Parameter::*;
use super::cublas::has_device_scalars;
use super::element::{DataType, Factor};
use super::operand::{Operands, Shape};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    Dot,
    Axpy,
    Scale,
    /// `copy`.
    Duplicate,
    Swap,
    /// `nrm2` and `asum`.
    Norm,
    /// `amax` and `amin`, whose result is an integer.
    Index,
}

/// A function with the types that its name implies. Its parameters, if it has such, override them.
#[derive(Clone, Copy, Debug)]
pub struct Routine {
    pub form: Form,
    pub element: DataType,
    /// The type of `alpha`, or of the result.
    pub scalar: DataType,
}

/// None for arguments that cuBLAS rejects or that gpusafe does not understand.
///
/// # Safety
/// `arguments` are those of a call into the cuBLAS whose queries are at `queries`.
pub unsafe fn operands(
    routine: Routine,
    arguments: &Arguments,
    queries: &[usize],
) -> Option<Operands> {
    // SAFETY: the caller's promise. cuBLAS reads `alpha` from where the handle says.
    unsafe { vectors(routine, arguments, has_device_scalars(arguments, queries)?) }
}

/// # Safety
/// Unless scalars are `on_device`, `alpha` is null or in host memory.
unsafe fn vectors(routine: Routine, arguments: &Arguments, on_device: bool) -> Option<Operands> {
    let Routine {
        form,
        element,
        scalar,
    } = routine;
    let bits = |parameter, implied| arguments.int(parameter).map_or(implied, DataType).bits();
    let (count, mut operands) = (arguments.size(N)?, Operands::default());
    // In BLAS, a function of one vector takes no element unless the increment is positive.
    if !arguments.has(Y) && arguments.integer(IncX) <= 0 {
        return None;
    }
    if count == 0 {
        return Some(operands);
    }
    if on_device {
        let bits = match form {
            Form::Index => arguments.integer_bits(),
            _ => bits(OutputType, scalar)?,
        };
        for (name, operation, pointer) in [("alpha", Read, Alpha), ("result", Write, Output)] {
            if arguments.has(pointer) {
                operands.add(
                    name,
                    operation,
                    arguments.word(pointer),
                    Shape::contiguous(bits, 1),
                );
            }
        }
    } else if arguments.has(Alpha) {
        // SAFETY: the caller's promise.
        let alpha = unsafe { scalar.factor(arguments.word(Alpha)) }?;
        if matches!(
            (form, alpha),
            (Form::Axpy, Factor::Zero) | (Form::Scale, Factor::One)
        ) {
            return Some(operands);
        }
    }
    let (on_x, on_y) = match form {
        Form::Dot | Form::Norm | Form::Index => (Read, Read),
        Form::Axpy | Form::Duplicate => (Read, Write),
        Form::Scale | Form::Swap => (Write, Write),
    };
    for (name, operation, pointer, kind, increment) in
        [("x", on_x, X, TypeX, IncX), ("y", on_y, Y, TypeY, IncY)]
    {
        if arguments.has(pointer) {
            let shape = Shape::vector(bits(kind, element)?, count, arguments.integer(increment));
            operands.add(name, operation, arguments.word(pointer), shape);
        }
    }
    Some(operands)
}

#[cfg(test)]
mod tests {
    use std::ffi::CStr;

    use super::super::arguments::Parameter;
    use super::super::table;
    use super::*;

    static FACTORS: [f32; 3] = [0.0, 1.0, 2.0];

    /// The operands of `name` with n = 5, increments of 1, and `changes`. `alpha` is given by its value.
    fn lengths(name: &CStr, on_device: bool, changes: &[(Parameter, i64)]) -> String {
        let function = table::by_name(name).unwrap();
        let usual = [(N, 5), (IncX, 1), (IncY, 1), (Alpha, 2)];
        let word = |&parameter: &Parameter| {
            let given = changes
                .iter()
                .chain(&usual)
                .find(|(it, _)| *it == parameter);
            let value = given.map_or(0, |&(_, value)| value);
            match parameter {
                Alpha => &raw const FACTORS[usize::try_from(value).unwrap()] as u64,
                _ => value.cast_unsigned(),
            }
        };
        let words: Vec<_> = function.signature.iter().map(word).collect();
        let table::Routine::Vectors(routine) = function.routine else {
            panic!("{name:?}")
        };
        // SAFETY: `alpha` is a float, and only functions with such a factor read it.
        let operands = unsafe { vectors(routine, &function.arguments(&words), on_device) };
        operands.map_or("rejected".into(), |operands| operands.lengths())
    }

    #[test]
    fn increments_and_factors_decide_what_is_used() {
        for (name, changes, expected) in [
            (c"cublasSdot_v2", &[(IncX, -3), (IncY, 0)][..], "x=52 y=4"),
            (c"cublasSdot_v2", &[(N, 0)], ""),
            (c"cublasSdot_v2", &[(N, -1)], "rejected"),
            (c"cublasDotEx", &[(TypeX, 2), (TypeY, 2)], "x=10 y=10"),
            (c"cublasSaxpy_v2", &[(Alpha, 1)], "x=20 y=20"),
            (c"cublasSaxpy_v2", &[(Alpha, 0)], ""),
            (c"cublasCsscal_v2", &[(Alpha, 0)], "x=40"),
            (c"cublasCsscal_v2", &[(Alpha, 1)], ""),
            (c"cublasSnrm2_v2", &[(IncX, -1)], "rejected"),
            (c"cublasZswap_v2", &[(IncY, 2)], "x=80 y=144"),
        ] {
            assert_eq!(
                lengths(name, false, changes),
                expected,
                "{name:?} {changes:?}"
            );
        }
    }

    #[test]
    fn scalars_on_the_device_are_operands() {
        for (name, expected) in [
            (c"cublasZdotc_v2", "result=16 x=80 y=80"),
            (c"cublasDotcEx", "result=2 x=20 y=20"),
            (c"cublasDznrm2_v2", "result=8 x=80"),
            (c"cublasIdamax_v2", "result=4 x=40"),
            (c"cublasIsamin_v2_64", "result=8 x=20"),
            (c"cublasSaxpy_v2", "alpha=4 x=20 y=20"),
            (c"cublasScopy_v2", "x=20 y=20"),
        ] {
            assert_eq!(
                lengths(name, true, &[(Alpha, 0), (OutputType, 2)]),
                expected,
                "{name:?}"
            );
        }
    }
}
