//! The cache key of a module: a hash of all that its checked code depends on.

use std::hash::{Hash, Hasher};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;

use gpusafe_container::{self as container, Fatbin, Format, Kind};

use super::build::{Request, halts};
use crate::cuda::driver::cuDriverGetVersion;
use crate::cuda::get;
use crate::process::Runtime;

/// Feeds `Hash` values to BLAKE3.
struct Key(blake3::Hasher);

impl Hasher for Key {
    fn write(&mut self, bytes: &[u8]) {
        self.0.update(bytes);
    }

    fn finish(&self) -> u64 {
        u64::from_le_bytes(std::array::from_fn(|index| {
            self.0.finalize().as_bytes()[index]
        }))
    }
}

/// The size and time of this library's file, which tell one build of it from another.
fn own_identity() -> Option<(u64, i64, i64)> {
    // SAFETY: all zeroes is a valid `Dl_info`, and on success `dladdr` gives a C string.
    let path = unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        (libc::dladdr(own_identity as *const _, &mut info) != 0)
            .then(|| std::ffi::CStr::from_ptr(info.dli_fname))
    }?;
    let file = std::fs::metadata(std::ffi::OsStr::from_bytes(path.to_bytes())).ok()?;
    Some((file.len(), file.mtime(), file.mtime_nsec()))
}

/// Hashes what of `image` matters to a device of `sm`. The libraries' fatbins are mostly code for
/// other GPUs, which is never read from disk otherwise.
fn hash_image(image: &[u8], sm: u32, key: &mut Key) {
    let Some(fatbin) = (container::sniff(image) == Format::Fatbin)
        .then(|| Fatbin::parse(image).ok())
        .flatten()
    else {
        return image.hash(key);
    };
    let chosen = fatbin.choice(sm).ok();
    for entry in &fatbin.entries {
        let matters = entry.kind == Kind::Ptx && entry.target.sm <= sm
            || chosen.is_some_and(|chosen| std::ptr::eq(chosen, entry));
        (entry.target.to_string(), matters.then(|| entry.stored())).hash(key);
    }
}

/// The name of `request` in the cache, and the tag by which its checks name their unit.
pub fn key(runtime: &Runtime, request: &Request<'_>) -> (blake3::Hash, u64) {
    static IDENTITY: std::sync::LazyLock<Option<(u64, i64, i64)>> =
        std::sync::LazyLock::new(own_identity);
    let mut key = Key(blake3::Hasher::new());
    let filters = format!(
        "{:?}{:?}",
        runtime.options.kernel_include, runtime.options.kernel_exclude
    );
    (
        env!("CARGO_PKG_VERSION"),
        *IDENTITY,
        get(cuDriverGetVersion).ok(),
        runtime.shared.address(),
        filters,
    )
        .hash(&mut key);
    (
        request.sm,
        request.kernel,
        &request.jit_options,
        halts(&runtime.options),
    )
        .hash(&mut key);
    for image in std::iter::once(&request.image).chain(&request.units) {
        hash_image(image, request.sm, &mut key);
    }
    (key.0.finalize(), key.finish())
}
