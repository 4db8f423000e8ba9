//! Lets the kernel read and write a value, but nothing behind it.
//!
//! UVM's requests carry no size. A driver whose parameters have grown would run past them, and with
//! an inaccessible page there it fails instead, before it has done anything.

use nix::sys::mman::{MapFlags, ProtFlags, mmap_anonymous, mprotect, munmap};
use std::io;
use std::num::NonZeroUsize;

/// A multiple of every page size.
const HALF_BYTES: usize = 64 << 10;
const BYTES: NonZeroUsize = NonZeroUsize::new(2 * HALF_BYTES).unwrap();

/// Runs `call` on a copy of `value` that ends at an inaccessible page, and takes the copy back.
pub(super) fn fenced<T: Copy>(
    value: &mut T,
    call: impl FnOnce(&mut T) -> io::Result<()>,
) -> io::Result<()> {
    const { assert!(size_of::<T>() <= HALF_BYTES) };
    // SAFETY: the kernel picks an unused address.
    let start =
        unsafe { mmap_anonymous(None, BYTES, ProtFlags::PROT_NONE, MapFlags::MAP_PRIVATE) }?;
    // SAFETY: the mapping is this function's alone.
    let opened = unsafe {
        mprotect(
            start,
            HALF_BYTES,
            ProtFlags::PROT_READ | ProtFlags::PROT_WRITE,
        )
    };
    let outcome = opened.map_err(io::Error::from).and_then(|()| {
        // SAFETY: these are the last bytes of the open half. A type's size is a multiple of its
        // alignment, so they are aligned.
        let copy = unsafe {
            let mut place = start.byte_add(HALF_BYTES - size_of::<T>()).cast();
            place.write(*value);
            place.as_mut()
        };
        call(copy).map(|()| *value = *copy)
    });
    // SAFETY: nothing refers to the mapping any more.
    let _ = unsafe { munmap(start, BYTES.get()) };
    outcome
}

#[cfg(test)]
mod tests {
    use super::*;
    use nix::errno::Errno;

    /// `uname` stands in for a driver: it too writes a size of its own choosing.
    fn uname<const BYTES: usize>() -> io::Result<[u8; BYTES]> {
        let mut buffer = [0; BYTES];
        fenced(&mut buffer, |copy| {
            // SAFETY: the kernel checks the address, and what follows the copy is inaccessible.
            let result = unsafe { libc::syscall(libc::SYS_uname, copy.as_mut_ptr()) };
            Ok(Errno::result(result).map(drop)?)
        })?;
        Ok(buffer)
    }

    #[test]
    fn parameters_that_are_a_byte_too_short_make_the_call_fail() {
        const WHOLE: usize = size_of::<libc::utsname>();
        assert!(uname::<WHOLE>().unwrap().starts_with(b"Linux"));
        let error = uname::<{ WHOLE - 1 }>().unwrap_err();
        assert_eq!(error.raw_os_error(), Some(libc::EFAULT));
    }
}
