//! The files that carry GPU code: fatbins, cubins, PTX text, and the host programs that embed them.
//!
//! [`select`] answers the main question: which code would CUDA run, and where is its PTX?

mod callers;
mod cubin;
mod fatbin;
mod host;
mod image;
mod lines;
mod options;
mod select;
mod target;
#[cfg(test)]
mod tests;

pub use callers::Caller;
pub use cubin::{Cubin, Kernel, raise_registers};
pub use fatbin::{Entry, Fatbin, Kind, pack};
pub use host::{Embedded, embedded};
pub use image::{Extent, Format, Wrapper, extent, sniff};
pub use lines::LineTable;
pub use options::CompileOptions;
pub use select::{Code, Selected, choose, extract, select};
pub use target::{Scope, Target};

/// The most bytes that an image may have.
pub const MAX_IMAGE_BYTES: usize = 1 << 32;
/// The most bytes that one compressed entry may expand to.
pub const MAX_PLAIN_BYTES: usize = 1 << 30;
/// An entry may expand to this many bytes, however small it is.
pub const ANY_RATIO_BYTES: usize = 32 << 20;
/// Beyond those, it may expand by this factor.
pub const MAX_RATIO: usize = 1000;

/// Why an image gives no PTX. The text is meant for users.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// The bytes do not follow their format.
    #[error("damaged image: {0}")]
    Malformed(String),
    /// A stated limit is exceeded.
    #[error("{what} has {size} bytes, over the limit of {limit}")]
    TooLarge {
        /// The part that is too large.
        what: &'static str,
        /// The size that it claims.
        size: u64,
        /// The limit.
        limit: usize,
    },
    /// CUDA itself would refuse the image.
    #[error("no code for sm_{0}; build with -arch=sm_{0}")]
    NoCode(u32),
    /// The image has no PTX at all.
    #[error("machine code only, no PTX; {}", mend(*.0))]
    MachineCodeOnly(Target),
    /// The image has PTX, but `__CUDA_ARCH__` may make that a different program.
    #[error("runs code built from compute_{wanted} but has PTX only for compute_{found}; {}", mend(*.wanted))]
    OtherTarget {
        /// The virtual target of the machine code that CUDA runs.
        wanted: Target,
        /// The nearest PTX.
        found: Target,
    },
    /// Link-time optimisation leaves no PTX.
    #[error("link-time optimised code only, no PTX; build without -dlto")]
    LtoOnly,
    /// No flag gives PTX for such kernels.
    #[error("its kernels are compiled from Tile IR, and have no PTX")]
    Tile,
    /// An entry that CUDA may prefer cannot be read.
    #[error("the fatbin's entries are concatenated in a form that gpusafe cannot read")]
    Concatenated,
}

fn mend(target: Target) -> String {
    format!("build with -gencode arch=compute_{target},code=compute_{target} as well")
}

impl Error {
    fn malformed(what: impl ToString) -> Self {
        Self::Malformed(what.to_string())
    }
}

impl From<object::Error> for Error {
    fn from(error: object::Error) -> Self {
        Self::malformed(error)
    }
}

/// Little-endian fields of a byte slice; running off its end is an error.
#[derive(Clone, Copy)]
struct Fields<'a>(&'a [u8]);

impl<'a> Fields<'a> {
    fn bytes(self, offset: usize, length: usize) -> Result<&'a [u8], Error> {
        let bytes = self.0.get(offset..).and_then(|rest| rest.get(..length));
        bytes.ok_or_else(|| Error::malformed("it is cut short"))
    }

    fn array<const N: usize>(self, offset: usize) -> Result<[u8; N], Error> {
        let mut array = [0; N];
        array.copy_from_slice(self.bytes(offset, N)?);
        Ok(array)
    }

    fn u16(self, offset: usize) -> Result<u16, Error> {
        self.array(offset).map(u16::from_le_bytes)
    }

    fn u32(self, offset: usize) -> Result<u32, Error> {
        self.array(offset).map(u32::from_le_bytes)
    }

    fn u64(self, offset: usize) -> Result<u64, Error> {
        self.array(offset).map(u64::from_le_bytes)
    }
}

/// A size that the input claims, if it is within `limit`.
fn limited(what: &'static str, size: u64, limit: usize) -> Result<usize, Error> {
    let fits = usize::try_from(size).ok().filter(|&size| size <= limit);
    fits.ok_or(Error::TooLarge { what, size, limit })
}

/// The text before the first NUL. Comments and paths may be in any encoding.
fn c_text(bytes: &[u8]) -> std::borrow::Cow<'_, str> {
    let text = std::ffi::CStr::from_bytes_until_nul(bytes);
    String::from_utf8_lossy(text.map_or(bytes, |text| text.to_bytes()))
}
