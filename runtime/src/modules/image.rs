//! Reads what a load or a link is given: images by bare pointer, files, and JIT options.

use std::ffi::{CStr, OsStr, c_char, c_void};
use std::os::unix::ffi::OsStrExt;
use std::ptr::null_mut;

use gpusafe_container::{self as container, Extent, Format, Wrapper};

use crate::cuda::Pointers;
use crate::interpose::{read, slice};

/// # Safety
/// `path` is null or a C string.
pub unsafe fn read_file(path: *const c_char) -> std::io::Result<Vec<u8>> {
    if path.is_null() {
        return Err(std::io::ErrorKind::InvalidInput.into());
    }
    // SAFETY: the caller's promise.
    std::fs::read(OsStr::from_bytes(
        unsafe { CStr::from_ptr(path) }.to_bytes(),
    ))
}

/// The image at `start`, whose length CUDA's calls do not give.
///
/// # Safety
/// `start` is an image as CUDA takes it, and stays valid for `'a`.
pub unsafe fn measure<'a>(start: *const u8) -> Result<&'a [u8], container::Error> {
    let mut known = 0;
    loop {
        // SAFETY: an image is as long as its own headers say.
        unsafe {
            match container::extent(slice(start, known))? {
                Extent::AtLeast(length) => known = length,
                Extent::Total(length) => return Ok(slice(start, length)),
                Extent::UntilNul => return Ok(CStr::from_ptr(start.cast()).to_bytes()),
            }
        }
    }
}

/// The image at `start`, out of its wrapper, and the units that it was linked from.
///
/// # Safety
/// As for [`measure`].
pub unsafe fn unwrap<'a>(start: *const u8) -> Result<(&'a [u8], Vec<&'a [u8]>), container::Error> {
    // SAFETY: a wrapper points at a fatbin, and perhaps at a null-terminated list of more.
    unsafe {
        let image = measure(start)?;
        if container::sniff(image) != Format::Wrapper {
            return Ok((image, Vec::new()));
        }
        let wrapper = Wrapper::parse(image)?;
        let list = wrapper.units.unwrap_or(0) as *const *const u8;
        let units =
            (0..).map_while(|index| read(list.wrapping_add(index)).filter(|unit| !unit.is_null()));
        Ok((
            measure(wrapper.fatbin as *const u8)?,
            units.map(|unit| measure(unit)).collect::<Result<_, _>>()?,
        ))
    }
}

/// The program's `CUjit_option`s.
#[derive(Clone, Copy)]
pub struct Jit {
    pub options: *const u32,
    pub values: Pointers,
    pub count: u32,
}

impl Jit {
    pub const NONE: Self = Self {
        options: std::ptr::null(),
        values: null_mut(),
        count: 0,
    };

    /// The options as ptxas spells them, or why the module cannot be built with them.
    pub fn command_line(self) -> Result<String, String> {
        // SAFETY: pointer arguments of the load.
        let (options, values) = unsafe {
            (
                slice(self.options, self.count as usize),
                slice(self.values, self.count as usize),
            )
        };
        let word = |(&option, &value): (&u32, &*mut c_void)| {
            Ok(match (option, value as usize & 0xffff_ffff) {
                (0, registers @ 1..) => format!("-maxrregcount={registers} "),
                (7, level) => format!("-O{level} "),
                (11, 1..) => "-g ".into(),
                (13, 1..) => "-lineinfo ".into(),
                (14, 1) => "-dlcm=cg ".into(),
                (14, 2) => "-dlcm=ca ".into(),
                (30, on) => format!("--position-independent-code={} ", on != 0),
                (31, blocks @ 1..) => format!("--minnctapersm={blocks} "),
                (32, threads @ 1..) => format!("--maxntid={threads} "),
                (33, 1..) => "--override-directive-values ".into(),
                // Logs, timing, the choice of target, what applies only to LTO-IR, counts of
                // threads, and switches that are off.
                (0 | 2..=6 | 8..=16 | 20..=35, _) => String::new(),
                _ => {
                    return Err(format!(
                        "it was loaded with JIT option {option}, which gpusafe cannot keep"
                    ));
                }
            })
        };
        options.iter().zip(values).map(word).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn line<const N: usize>(options: [u32; N], mut values: [usize; N]) -> Result<String, String> {
        let (values, count) = (values.as_mut_ptr().cast(), N.try_into().unwrap());
        Jit {
            options: options.as_ptr(),
            values,
            count,
        }
        .command_line()
    }

    #[test]
    fn options_that_shape_the_code_are_kept_and_the_rest_dropped() {
        assert_eq!(
            line([31, 32, 33], [2, 256, 1]).unwrap(),
            "--minnctapersm=2 --maxntid=256 --override-directive-values "
        );
        assert_eq!(
            line([0, 12, 20, 31, 33, 34, 35], [0, 1, 0, 0, 0, 8, 4]).unwrap(),
            ""
        );
    }

    #[test]
    fn host_symbols_and_options_from_the_future_are_refused() {
        assert!(line([19], [1]).unwrap_err().contains("JIT option 19"));
        assert!(line([36], [0]).unwrap_err().contains("JIT option 36"));
    }
}
