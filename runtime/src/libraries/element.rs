//! The types of elements, and the values of `alpha` and `beta` that spare an operand.

use crate::interpose::read;

/// A `cudaDataType`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DataType(pub i32);

/// What is known of a factor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Factor {
    Zero,
    One,
    Other,
}

impl DataType {
    pub const F32: Self = Self(0);
    pub const F64: Self = Self(1);
    pub const F16: Self = Self(2);
    pub const I8: Self = Self(3);
    pub const COMPLEX_F32: Self = Self(4);
    pub const COMPLEX_F64: Self = Self(5);
    pub const I32: Self = Self(10);
    pub const BF16: Self = Self(14);

    /// None for a type whose packing is not known.
    pub fn bits(self) -> Option<u64> {
        Some(match self.0 {
            33 => 4,
            3 | 8 | 28..=30 => 8,
            2 | 7 | 9 | 14 | 20 | 22 => 16,
            0 | 6 | 10 | 12 | 15 | 21 | 23 => 32,
            1 | 4 | 11 | 13 | 24 | 26 => 64,
            5 | 25 | 27 => 128,
            _ => return None,
        })
    }

    /// Whether it is a float of at most 8 bits, which comes with scales.
    pub fn is_narrow_float(self) -> bool {
        (28..=33).contains(&self.0)
    }

    /// The type of `alpha` and `beta`, given a `cublasComputeType_t` and the type of the result.
    pub fn of_factors(compute_type: i32, result: Self) -> Option<Self> {
        let complex = matches!(result, Self::COMPLEX_F32 | Self::COMPLEX_F64);
        Some(match compute_type {
            // Before CUDA 11 the parameter was a data type.
            0..64 => Self(compute_type),
            64 | 65 => Self::F16,
            68 | 69 | 74 | 75 | 77 | 78 if complex => Self::COMPLEX_F32,
            68 | 69 | 74 | 75 | 77 | 78 => Self::F32,
            70 | 71 | 79 if complex => Self::COMPLEX_F64,
            70 | 71 | 79 => Self::F64,
            72 | 73 => Self::I32,
            _ => return None,
        })
    }

    /// The factor at `pointer`. None if that is null, or if factors cannot have this type.
    ///
    /// # Safety
    /// `pointer` is null, or a value of this type in host memory.
    pub unsafe fn factor(self, pointer: u64) -> Option<Factor> {
        // SAFETY: the caller's promise.
        let [real, imaginary] = unsafe {
            match self {
                Self::F32 => [read(pointer as *const f32)?.into(), 0.0],
                Self::F64 => [read(pointer as *const f64)?, 0.0],
                Self::I32 => [read(pointer as *const i32)?.into(), 0.0],
                Self::COMPLEX_F32 => read(pointer as *const [f32; 2])?.map(f64::from),
                Self::COMPLEX_F64 => read(pointer as *const [f64; 2])?,
                Self::F16 => match read(pointer as *const u16)? {
                    0 | 0x8000 => return Some(Factor::Zero),
                    0x3c00 => return Some(Factor::One),
                    _ => return Some(Factor::Other),
                },
                _ => return None,
            }
        };
        Some(match (real, imaginary) {
            (0.0, 0.0) => Factor::Zero,
            (1.0, 0.0) => Factor::One,
            _ => Factor::Other,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn factor<T>(kind: DataType, value: T) -> Option<Factor> {
        // SAFETY: each value below is at least as large as its type.
        unsafe { kind.factor(&raw const value as u64) }
    }

    #[test]
    fn a_factor_is_zero_or_one_only_in_all_its_parts() {
        use Factor::{One, Other, Zero};
        assert_eq!(factor(DataType::F32, -0.0_f32), Some(Zero));
        assert_eq!(factor(DataType::F32, f32::NAN), Some(Other));
        assert_eq!(factor(DataType::F64, 1.0_f64), Some(One));
        assert_eq!(factor(DataType::F16, [0x8000_u16, 7]), Some(Zero));
        assert_eq!(factor(DataType::I32, i32::MIN), Some(Other));
        assert_eq!(factor(DataType::COMPLEX_F32, [0.0_f32, 1.0]), Some(Other));
        assert_eq!(factor(DataType(99), 0), None);
    }
}
