//! Watches PyTorch's cache of pinned memory, which it has behind an interface from version 2.8.

use std::ffi::CStr;
use std::mem::transmute;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::abi::{DataPtr, Deleter, This};
use super::bridge::torch;
use crate::frameworks::vtable::Slot;
use crate::frameworks::with_memory;
use crate::loader::address_of;

const LIBRARY: &CStr = c"libtorch_cpu.so";
const GET_ALLOCATOR: &CStr = c"_ZN2at16getHostAllocatorEN3c1010DeviceTypeE";
/// In the virtual table of every `c10::Allocator`, `allocate` follows the two destructors.
const ALLOCATE_INDEX: usize = 2;

type Allocate = unsafe extern "C-unwind" fn(*mut DataPtr, This, u64) -> *mut DataPtr;

/// PyTorch's own. Each is set before its replacement can be called.
static ALLOCATE: AtomicUsize = AtomicUsize::new(0);
static DELETE: AtomicUsize = AtomicUsize::new(0);

unsafe extern "C-unwind" fn allocate(out: *mut DataPtr, this: This, size: u64) -> *mut DataPtr {
    // SAFETY: PyTorch's own call of the method, which fills `out`.
    let block = unsafe {
        &mut *transmute::<usize, Allocate>(ALLOCATE.load(Ordering::Acquire))(out, this, size)
    };
    if size != 0 && block.data != 0 {
        with_memory(|memory| {
            memory.pinned.allocated(memory, block.data, size);
            torch()
                .books
                .lock()
                .pinned
                .insert(block.context, block.data);
            DELETE.store(
                std::mem::replace(&mut block.deleter, delete as Deleter as usize),
                Ordering::Release,
            );
            Some(())
        });
    }
    out
}

unsafe extern "C-unwind" fn delete(context: u64) {
    with_memory(|memory| {
        let base = torch().books.lock().pinned.remove(&context)?;
        memory.pinned.freed(memory, base);
        Some(())
    });
    // SAFETY: this is the deleter that PyTorch gave the block.
    unsafe { transmute::<usize, Deleter>(DELETE.load(Ordering::Acquire))(context) }
}

/// Call it once, from one of PyTorch's own allocations, when all its libraries are ready.
pub fn watch() -> Option<()> {
    const CUDA: i8 = 1;
    // SAFETY: with RTLD_NOLOAD no code is loaded or run. The name spells out the function's
    // signature, and its result is null or an allocator that is never destroyed while in use.
    let slot = unsafe {
        let library = libc::dlopen(LIBRARY.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        let function = address_of((!library.is_null()).then_some(library)?, GET_ALLOCATOR)?;
        let allocator =
            transmute::<usize, extern "C-unwind" fn(i8) -> *const *mut usize>(function)(CUDA);
        Slot::at(allocator.as_ref()?.add(ALLOCATE_INDEX) as usize)?
    };
    slot.replace(&ALLOCATE, allocate as Allocate as usize);
    Some(())
}
