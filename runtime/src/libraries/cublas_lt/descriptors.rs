//! cuBLASLt's descriptors. They are opaque, so the library is asked about them.

use std::ffi::{CStr, c_void};

use crate::libraries::cublas::is_transposed;
use crate::libraries::element::DataType;
use crate::libraries::operand::Shape;

pub const QUERIES: &[&CStr] = &[
    c"cublasLtMatmulDescGetAttribute",
    c"cublasLtMatrixLayoutGetAttribute",
];

/// `cublasLtMatrixLayoutAttribute_t`.
pub mod layout {
    pub const TYPE: u32 = 0;
    pub const ORDER: u32 = 1;
    pub const ROWS: u32 = 2;
    pub const COLUMNS: u32 = 3;
    pub const PITCH: u32 = 4;
    pub const BATCH: u32 = 5;
    pub const STRIDE: u32 = 6;
    pub const PLANE_OFFSET: u32 = 7;
    pub const BATCH_MODE: u32 = 8;
}

/// `cublasLtMatmulDescAttributes_t`.
pub mod matmul {
    pub const FACTOR_TYPE: u32 = 1;
    pub const POINTER_MODE: u32 = 2;
    pub const TRANS_A: u32 = 3;
    pub const TRANS_B: u32 = 4;
    pub const EPILOGUE: u32 = 7;
    pub const BIAS: u32 = 8;
    pub const BIAS_STRIDE: u32 = 10;
    pub const AUX: u32 = 11;
    pub const AUX_PITCH: u32 = 12;
    pub const AUX_STRIDE: u32 = 13;
    pub const ALPHA_STRIDE: u32 = 14;
    pub const A_SCALE: u32 = 17;
    pub const B_SCALE: u32 = 18;
    pub const AUX_TYPE: u32 = 22;
    pub const BIAS_TYPE: u32 = 26;
}

/// The bits of `cublasLtEpilogue_t`.
pub mod epilogue {
    pub const RELU: u32 = 2;
    pub const BIAS: u32 = 4;
    pub const RELU_GRADIENT: u32 = 8;
    pub const BIAS_GRADIENT: u32 = 16;
    pub const GELU_GRADIENT: u32 = 64;
    pub const AUX: u32 = 128;
    pub const BIAS_GRADIENT_A: u32 = 256;
    pub const BIAS_GRADIENT_B: u32 = 512;
    pub const KNOWN: u32 = 1023;
}

pub type GetAttribute = unsafe extern "C" fn(u64, u32, *mut c_void, usize, &mut usize) -> i32;

pub struct Descriptor {
    query: GetAttribute,
    handle: u64,
}

impl Descriptor {
    /// # Safety
    /// `handle` is null, or a descriptor that the function at `query` reads.
    pub unsafe fn new(query: usize, handle: u64) -> Option<Self> {
        // SAFETY: both functions in `QUERIES` have this signature.
        let query = unsafe { std::mem::transmute::<usize, GetAttribute>(query) };
        (handle != 0).then_some(Self { query, handle })
    }

    /// An attribute, which is an integer. None if this version of the library lacks it.
    pub fn get<T: Default + Into<i128>>(&self, attribute: u32) -> Option<T> {
        let mut value = T::default();
        let buffer = (&raw mut value).cast();
        // SAFETY: the promise to `new`. The library writes no more than the size that it is given.
        let status =
            unsafe { (self.query)(self.handle, attribute, buffer, size_of::<T>(), &mut 0) };
        (status == 0).then_some(value)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Order {
    Columns,
    Rows,
    /// Groups of 32 columns, each in tiles of some kind.
    Tiles,
}

/// A matrix as it is stored.
#[derive(Clone, Copy)]
pub struct Layout {
    pub element: DataType,
    pub order: Order,
    pub rows: u64,
    pub columns: u64,
    pitch: u64,
    pub batch: u64,
    pub stride: i64,
    pub has_pointers: bool,
}

impl Layout {
    /// None also for planar complex matrices.
    pub fn of(descriptor: &Descriptor) -> Option<Self> {
        let layout = Self {
            element: DataType(descriptor.get(layout::TYPE)?),
            order: match descriptor.get::<i32>(layout::ORDER)? {
                0 => Order::Columns,
                1 => Order::Rows,
                2..=4 => Order::Tiles,
                _ => return None,
            },
            rows: descriptor.get(layout::ROWS)?,
            columns: descriptor.get(layout::COLUMNS)?,
            pitch: descriptor.get::<i64>(layout::PITCH)?.try_into().ok()?,
            batch: descriptor.get::<i32>(layout::BATCH)?.try_into().ok()?,
            stride: descriptor.get(layout::STRIDE)?,
            has_pointers: match descriptor.get::<u32>(layout::BATCH_MODE) {
                None | Some(0) => false,
                Some(1) => true,
                Some(_) => return None,
            },
        };
        let line = if layout.order == Order::Rows {
            layout.columns
        } else {
            layout.rows
        };
        // A leading dimension of zero repeats one line.
        let overlaps = (1..line).contains(&layout.pitch);
        (!overlaps && descriptor.get::<i64>(layout::PLANE_OFFSET)? == 0).then_some(layout)
    }

    /// Its rows and columns after a `cublasOperation_t`.
    pub fn size(self, operation: i32) -> Option<[u64; 2]> {
        Some(if is_transposed(operation)? {
            [self.columns, self.rows]
        } else {
            [self.rows, self.columns]
        })
    }

    /// In tiles, the last group counts without its padding.
    pub fn shape(self) -> Option<Shape> {
        let Self {
            rows,
            columns,
            pitch,
            ..
        } = self;
        let bits = self.element.bits()?;
        Some(match self.order {
            Order::Columns => Shape::column_major(bits, rows, columns, pitch),
            Order::Rows => Shape::row_major(bits, rows, columns, pitch),
            Order::Tiles => {
                let last_group = rows.saturating_mul(columns.saturating_sub(1) % 32 + 1);
                Shape::column_major(bits, last_group, columns.div_ceil(32), pitch)
            }
        })
    }
}
