//! Watches two classes of JAX's CUDA plugin, through their virtual tables.
//!
//! XLA's allocator works as ever, and each buffer that it hands out is registered like an object of
//! any other pool. Methods are found by their mangled names, which spell out their parameters, so a
//! version whose methods differ runs untouched.

use std::ffi::c_void;
use std::fs::File;
use std::mem::transmute;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};

use gpusafe_stacks::Library;
use object::read::elf::ElfFile64;
use object::{Object, ObjectSymbol};

use crate::frameworks::vtable::Slot;
use crate::frameworks::with_memory;
use crate::memory::{MEMORY, Memory, fills};
use crate::modules::tuning::TUNING;
use crate::pools::{gpusafe_register_v1, gpusafe_release_v1};
use gpusafe_memory::objects::Source;

pub const LIBRARY: &str = "xla_cuda_plugin.so";
const NAMES: [&str; 5] = [
    "_ZTVN3tsl12BFCAllocatorE",
    "_ZN3tsl12BFCAllocator11AllocateRawEmmRKNS_20AllocationAttributesE",
    "_ZN3tsl12BFCAllocator13DeallocateRawEPv",
    "_ZTVN3xla3gpu11GpuProfilerE",
    "_ZN3xla3gpu11GpuProfiler7ProfileEPNS_10ExecutableERKNS_12InputBuffersE",
];

type Pointer = *mut c_void;
type Allocate = unsafe extern "C-unwind" fn(Pointer, u64, u64, Pointer) -> u64;
type Deallocate = unsafe extern "C-unwind" fn(Pointer, u64);
type Profile = unsafe extern "C-unwind" fn(Pointer, Pointer, Pointer, Pointer) -> Pointer;

/// XLA's own methods. Each is set before its replacement can be called.
static ALLOCATE: AtomicUsize = AtomicUsize::new(0);
static DEALLOCATE: AtomicUsize = AtomicUsize::new(0);
static PROFILE: AtomicUsize = AtomicUsize::new(0);

/// Runs `work` if new memory is to be filled.
fn if_filling(work: impl FnOnce(&Memory)) {
    with_memory(|memory| memory.process.options.uninitialised.then(|| work(memory)));
}

/// The same class serves the pinned memory that XLA stages its copies in.
fn is_for_arrays(address: u64) -> bool {
    MEMORY.get().is_some_and(|memory| {
        let objects = memory.objects.read();
        let pool = objects.owner(address);
        pool.is_some_and(|pool| !matches!(pool.source, Source::Pinned | Source::Registered))
    })
}

unsafe extern "C-unwind" fn allocate(this: Pointer, align: u64, size: u64, how: Pointer) -> u64 {
    // SAFETY: XLA's own call of the method, whose name spells out this signature.
    let address = unsafe {
        transmute::<usize, Allocate>(ALLOCATE.load(Ordering::Acquire))(this, align, size, how)
    };
    if is_for_arrays(address) {
        gpusafe_register_v1(address, size);
        if_filling(|memory| fills::lent_for_next_work(memory, address..address + size));
    }
    address
}

unsafe extern "C-unwind" fn deallocate(this: Pointer, address: u64) {
    // First, since another thread may be given the bytes right after.
    gpusafe_release_v1(address, 0);
    if_filling(|memory| fills::taken_back(memory, address));
    // SAFETY: as in `allocate`.
    unsafe { transmute::<usize, Deallocate>(DEALLOCATE.load(Ordering::Acquire))(this, address) }
}

unsafe extern "C-unwind" fn profile(
    out: Pointer,
    this: Pointer,
    candidate: Pointer,
    inputs: Pointer,
) -> Pointer {
    struct Restore(bool);
    impl Drop for Restore {
        fn drop(&mut self) {
            TUNING.set(self.0);
        }
    }
    let _restore = Restore(TUNING.replace(true));
    // SAFETY: as in `allocate`. The first argument is the place for the result.
    unsafe {
        transmute::<usize, Profile>(PROFILE.load(Ordering::Acquire))(out, this, candidate, inputs)
    }
}

/// Where each of `NAMES` lies in the process. The library exports none of them.
fn locate(library: &Library) -> Option<[Option<Range<usize>>; NAMES.len()]> {
    // SAFETY: the process runs code from this file, so it already relies on it not changing.
    let file = unsafe { memmap2::Mmap::map(&File::open(&library.path).ok()?) }.ok()?;
    let elf = ElfFile64::<object::Endianness>::parse(&*file).ok()?;
    let mut places = [const { None }; NAMES.len()];
    for symbol in elf.symbols().filter(ObjectSymbol::is_definition) {
        let name = symbol.name_bytes().ok()?;
        if let Some(index) = NAMES.iter().position(|wanted| wanted.as_bytes() == name) {
            let start = usize::try_from(library.bias.checked_add(symbol.address())?).ok()?;
            places[index] = Some(start..start.checked_add(symbol.size().try_into().ok()?)?);
        }
    }
    Some(places)
}

/// Call it once. Gives `None` if the allocator is not one that gpusafe knows.
pub fn watch(library: &Library) -> Option<()> {
    let [allocator, allocates, deallocates, profiler, profiles] = locate(library)?;
    // SAFETY: the names are those of virtual tables, and JAX never unloads a plugin.
    let find = |table, method| unsafe { Slot::find(table, method) };
    if let Some(slot) = find(&profiler, &profiles) {
        slot.replace(&PROFILE, profile as Profile as usize);
    }
    let (taking, giving) = (
        find(&allocator, &allocates)?,
        find(&allocator, &deallocates)?,
    );
    giving.replace(&DEALLOCATE, deallocate as Deallocate as usize);
    taking.replace(&ALLOCATE, allocate as Allocate as usize);
    Some(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::modules::tuning::is_tuning;

    #[test]
    fn a_thread_is_tuning_only_within_the_replaced_method() {
        extern "C-unwind" fn native(out: Pointer, _: Pointer, _: Pointer, _: Pointer) -> Pointer {
            assert!(is_tuning());
            assert!(!std::thread::spawn(is_tuning).join().unwrap());
            out
        }
        let method = native as Profile as usize;
        let table = Box::leak(Box::new([0, 7, method, 9]));
        let start = table.as_mut_ptr() as usize;
        let (place, out) = (Some(start..start + 32), start as Pointer);
        // SAFETY: the table is leaked, and its method has this signature.
        unsafe {
            assert!(Slot::find(&place, &Some(8..9)).is_none());
            let slot = Slot::find(&place, &Some(method..method + 1)).unwrap();
            slot.replace(&PROFILE, profile as Profile as usize);
            let replaced =
                transmute::<usize, Profile>((start as *const usize).add(2).read_volatile());
            assert_ne!(replaced as usize, method);
            assert_eq!(replaced(out, out, out, out), out);
        }
        assert!(!is_tuning());
    }
}
