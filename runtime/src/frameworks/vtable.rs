//! Replaces a method of a C++ class in its virtual table.

use std::ffi::c_void;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicUsize, Ordering};

use nix::sys::mman::{ProtFlags, mprotect};

const HOST_PAGE_BYTES: usize = 4096;

/// A virtual table's entry for one method.
pub struct Slot(&'static AtomicUsize);

impl Slot {
    /// # Safety
    /// `table` is a virtual table of a library that is never unloaded.
    pub unsafe fn find(
        table: &Option<Range<usize>>,
        method: &Option<Range<usize>>,
    ) -> Option<Self> {
        let (table, method) = (table.clone()?, method.as_ref()?.start);
        let mut entries = table.step_by(size_of::<usize>());
        // SAFETY: the caller's promise.
        unsafe { Self::at(entries.find(|&entry| *(entry as *const usize) == method)?) }
    }

    /// # Safety
    /// `entry` is in such a table.
    pub unsafe fn at(entry: usize) -> Option<Self> {
        let page = NonNull::new((entry - entry % HOST_PAGE_BYTES) as *mut c_void)?;
        let writable = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        // SAFETY: the page holds data. It stays writable, as it may have been so before.
        unsafe {
            mprotect(page, HOST_PAGE_BYTES, writable).ok()?;
            Some(Self(AtomicUsize::from_ptr(entry as *mut usize)))
        }
    }

    /// Keeps the method in `native`, before its `replacement` can be called.
    pub fn replace(self, native: &AtomicUsize, replacement: usize) {
        native.store(self.0.load(Ordering::Relaxed), Ordering::Release);
        self.0.store(replacement, Ordering::Release);
    }
}
