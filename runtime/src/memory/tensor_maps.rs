//! Tensor maps. The copy engine keeps to the tensor that a map describes, so it is enough to check
//! the description against its allocation.

use std::ffi::c_void;

use gpusafe_report::Operation;

use super::{MEMORY, Memory};
use crate::cuda::Status;
use crate::findings::Span;
use crate::findings::host;
use crate::interpose::{Call, hooks, slice};
use gpusafe_memory::objects::Registry;

/// Bits in an element, by `CUtensorMapDataType`.
const ELEMENT_BITS: [u64; 16] = [8, 16, 32, 32, 64, 64, 16, 32, 64, 16, 32, 32, 32, 4, 4, 6];

/// Bytes from the tensor's first element to its last. The innermost dimension has no stride.
fn reach(element_type: u32, dimensions: &[u64], strides: &[u64]) -> Option<u64> {
    let (inner, outer) = dimensions.split_first()?;
    let row = inner
        .saturating_mul(*ELEMENT_BITS.get(element_type as usize)?)
        .div_ceil(8);
    let steps = outer
        .iter()
        .zip(strides)
        .map(|(size, stride)| size.saturating_sub(1).saturating_mul(*stride));
    Some(steps.fold(row, u64::saturating_add))
}

/// What the encoding calls have in common.
struct Tensor {
    element_type: u32,
    rank: u32,
    address: u64,
    dimensions: *const u64,
    strides: *const u64,
    interleave: u32,
}

fn encode<F: Copy>(memory: &Memory, call: &Call<'_, F>, tensor: &Tensor) -> Status {
    call.then(|| {
        let rank = tensor.rank as usize;
        // SAFETY: the driver has just read these arrays.
        let (dimensions, strides) = unsafe {
            (
                slice(tensor.dimensions, rank),
                slice(tensor.strides, rank.saturating_sub(1)),
            )
        };
        let Some(length) =
            reach(tensor.element_type, dimensions, strides).filter(|_| tensor.interleave == 0)
        else {
            return;
        };
        let span = Span::new(Operation::Read, tensor.address, length);
        let violation = span.violation(&memory.objects.read(), Registry::innermost);
        if let Some(object) = violation {
            host::bad_tensor_map(memory.findings, call.name(), span, object.as_ref());
        }
    })
}

hooks! {
    for MEMORY;
    fn cuTensorMapEncodeTiled(
        map: *mut c_void, element_type: u32, rank: u32, address: u64, dimensions: *const u64, strides: *const u64,
        tile: *const u32, steps: *const u32, interleave: u32, swizzle: u32, promotion: u32, fill: u32
    ) = |memory, call| encode(memory, call, &Tensor { element_type, rank, address, dimensions, strides, interleave });
    fn cuTensorMapEncodeIm2col(
        map: *mut c_void, element_type: u32, rank: u32, address: u64, dimensions: *const u64, strides: *const u64,
        lower: *const i32, upper: *const i32, channels: u32, pixels: u32,
        steps: *const u32, interleave: u32, swizzle: u32, promotion: u32, fill: u32
    ) = |memory, call| encode(memory, call, &Tensor { element_type, rank, address, dimensions, strides, interleave });
    fn cuTensorMapEncodeIm2colWide(
        map: *mut c_void, element_type: u32, rank: u32, address: u64, dimensions: *const u64, strides: *const u64,
        lower: i32, upper: i32, channels: u32, pixels: u32,
        steps: *const u32, interleave: u32, mode: u32, swizzle: u32, promotion: u32, fill: u32
    ) = |memory, call| encode(memory, call, &Tensor { element_type, rank, address, dimensions, strides, interleave });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reach_ends_with_the_last_element() {
        const FLOAT: u32 = 7;
        assert_eq!(reach(FLOAT, &[10], &[]), Some(40));
        assert_eq!(
            reach(FLOAT, &[10, 3, 2], &[64, 1024]),
            Some(40 + 128 + 1024)
        );
        assert_eq!(reach(99, &[10], &[]), None);
    }
}
