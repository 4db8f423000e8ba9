//! A launch's arguments: read in either of the forms that CUDA takes, and extended with bounds.

use std::ffi::c_void;

use gpusafe_memory::timeline::Waits;
use gpusafe_plan::{Launch, Param, Resolved};
use gpusafe_uapi::device::ADDRESS_LIMIT;
use smallvec::SmallVec;

use crate::contexts::Context;
use crate::cuda::Pointers;
use crate::interpose::{read, slice};
use crate::modules::{Among, Choice, Details, Entry, Kernel};

/// Arguments up to this size need no allocation.
const INLINE_BYTES: usize = 256;

/// The sizes of a launch.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub shared: u32,
    /// Zero if the launch does not say.
    pub cluster_blocks: u32,
}

impl Shape {
    /// Whether such a launch of `kernel` waits for the program. Where blocks wait for each other, there are several.
    #[inline]
    pub fn waits(self, kernel: &Kernel) -> Waits {
        match kernel.waits {
            Waits::Unknown if kernel.reads_afresh && self.grid == [1; 3] => Waits::Perhaps,
            waits => waits,
        }
    }

    pub fn is_one_warp(self) -> bool {
        self.grid == [1; 3] && matches!(self.block, [..=32, 1, 1])
    }
}

/// The arguments of one launch, copied.
pub struct Arguments<'a> {
    params: &'a [Param],
    packed: SmallVec<[u8; INLINE_BYTES]>,
    /// The appended parameter of the variant that [`Arguments::choose`] picked.
    extra: Vec<u8>,
}

/// The one buffer that an `extra` array names.
///
/// # Safety
/// `extra` is as `cuLaunchKernel` takes it.
unsafe fn buffer<'a>(extra: Pointers) -> Option<&'a [u8]> {
    const END: usize = 0;
    const POINTER: usize = 1;
    const SIZE: usize = 2;
    let (mut start, mut size) = (std::ptr::null(), 0);
    // SAFETY: the array is pairs of a key and a value, up to the key `END`.
    unsafe {
        for pair in (0..).step_by(2).map(|index| extra.wrapping_add(index)) {
            match read(pair)? as usize {
                END => break,
                POINTER => start = read(pair.add(1))?.cast(),
                SIZE => size = read(read(pair.add(1))?.cast::<usize>())?,
                _ => return None,
            }
        }
        Some(slice(start, size))
    }
}

impl<'a> Arguments<'a> {
    /// None if they are malformed, which is for CUDA to say.
    ///
    /// # Safety
    /// `params` and `extra` are as `cuLaunchKernel` takes them, for a kernel with this `layout`.
    #[inline]
    pub unsafe fn read(layout: &'a [Param], params: Pointers, extra: Pointers) -> Option<Self> {
        let length = layout
            .last()
            .map_or(0, |last| (last.offset + last.size) as usize);
        // Quicker than `smallvec![0; length]`, which pushes byte by byte.
        let mut packed = match length {
            0..=INLINE_BYTES => SmallVec::from_buf_and_len([0; INLINE_BYTES], length),
            _ => SmallVec::from_vec(vec![0; length]),
        };
        match (params.is_null(), extra.is_null()) {
            (false, true) => {
                // SAFETY: there is a pointer for each parameter.
                let values = unsafe { slice(params, layout.len()) };
                for (param, &value) in layout.iter().zip(values) {
                    // SAFETY: it points to a value of the parameter's size.
                    let value = (!value.is_null())
                        .then(|| unsafe { slice(value.cast::<u8>(), param.size as usize) })?;
                    packed[param.offset as usize..][..value.len()].copy_from_slice(value);
                }
            }
            // SAFETY: the caller's promise.
            (true, false) => packed.copy_from_slice(unsafe { buffer(extra) }?.get(..length)?),
            (true, true) if length == 0 => {}
            _ => return None,
        }
        Some(Self {
            params: layout,
            packed,
            extra: Vec::new(),
        })
    }

    /// Its words that could be pointers.
    pub fn pointers(&self) -> crate::history::Pointers {
        let words = self
            .packed
            .as_chunks()
            .0
            .iter()
            .map(|&word| u64::from_le_bytes(word));
        words
            .filter(|word| (1 << 32..ADDRESS_LIMIT).contains(word))
            .collect()
    }

    /// Picks what of `entry` to launch with these arguments, at `position` in the history. See also
    /// [`Launch::meets_unknown`].
    #[inline]
    pub fn choose(
        &mut self,
        entry: &Entry,
        context: &Context,
        shape: Shape,
        (position, meets_unknown, among): (u64, bool, Among),
        resolve: &mut dyn FnMut(u64) -> Resolved,
    ) -> Option<Choice> {
        let launch = Launch {
            grid: shape.grid,
            block: shape.block,
            dynamic_shared: shape.shared,
            params: &self.packed,
            meets_unknown,
        };
        let details = Details {
            cluster_blocks: shape.cluster_blocks,
            position,
        };
        entry.choose(context, &launch, (details, among), resolve, &mut self.extra)
    }

    /// Gives `submit` the `kernelParams` of the variant that was picked last. CUDA reads only as
    /// many as a kernel has, so they suit the original too.
    #[inline]
    pub fn submit<T>(&self, submit: impl FnOnce(Pointers) -> T) -> T {
        let own = self
            .params
            .iter()
            .map(|param| &self.packed[param.offset as usize..]);
        let mut pointers: SmallVec<[*mut c_void; 32]> = own
            .chain([&self.extra[..]])
            .map(|bytes| bytes.as_ptr().cast_mut().cast())
            .collect();
        submit(pointers.as_mut_ptr())
    }
}

#[cfg(test)]
mod tests {
    use std::ptr::{from_mut, null_mut};

    use super::*;

    const LAYOUT: &[Param] = &[Param { offset: 0, size: 1 }, Param { offset: 4, size: 4 }];

    fn packed(params: Pointers, extra: Pointers) -> Option<Vec<u8>> {
        // SAFETY: the tests pass what a launch would.
        unsafe { Arguments::read(LAYOUT, params, extra) }.map(|arguments| arguments.packed.to_vec())
    }

    #[test]
    fn both_forms_pack_alike() {
        let (mut byte, mut word) = (7_u8, 0x0403_0201_u32);
        let mut params = [from_mut(&mut byte).cast(), from_mut(&mut word).cast()];
        let mut expected = vec![7, 0, 0, 0, 1, 2, 3, 4];
        assert_eq!(
            packed(params.as_mut_ptr(), null_mut()),
            Some(expected.clone())
        );

        for (mut size, whole) in [(8_usize, true), (7, false)] {
            let mut extra = [
                2,
                from_mut(&mut size) as usize,
                1,
                expected.as_mut_ptr() as usize,
                0,
            ];
            assert_eq!(
                packed(null_mut(), extra.as_mut_ptr().cast()),
                whole.then(|| expected.clone())
            );
        }
    }

    #[test]
    fn missing_arguments_are_left_to_cuda() {
        assert_eq!(packed(null_mut(), null_mut()), None);
        assert_eq!(packed([null_mut(); 2].as_mut_ptr(), null_mut()), None);
    }
}
