//! Steps between PyTorch and its caching allocator, by giving that object another virtual table.
//!
//! Methods are found by their mangled names, which spell out their parameters. So a version whose
//! methods differ is not recognised, and runs untouched.

mod abi;
mod methods;
mod statistics;

use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering};

use gpusafe_stacks::Library;
use object::read::elf::ElfFile64;
use object::{Object, ObjectSymbol};
use rustc_hash::FxHashMap;

use crate::process::Runtime;

const LIBRARY: &str = "libc10_cuda.so";
const CURRENT_ALLOCATOR: &str = "_ZN3c104cuda20CUDACachingAllocator9allocatorE";
/// The class of the default backend.
const CLASS: &str = "3c104cuda20CUDACachingAllocator6Native22NativeCachingAllocator";
/// The words of a virtual table that come before its methods.
const TABLE_HEADER: usize = 2;

/// The library's symbols, most of which it does not export.
struct Symbols(FxHashMap<String, Range<usize>>);

impl Symbols {
    fn read(library: &Library) -> Option<Self> {
        let file = std::fs::read(&library.path).ok()?;
        let elf = ElfFile64::<object::Endianness>::parse(&*file).ok()?;
        let defined = elf
            .symbols()
            .chain(elf.dynamic_symbols())
            .filter(ObjectSymbol::is_definition);
        let places = defined.filter_map(|symbol| {
            let start = usize::try_from(library.bias.checked_add(symbol.address())?).ok()?;
            let end = start.checked_add(symbol.size().try_into().ok()?)?;
            Some((symbol.name().ok()?.to_owned(), start..end))
        });
        Some(Self(places.collect()))
    }

    fn find(&self, name: &str) -> Result<Range<usize>, String> {
        let missing = || format!("its {LIBRARY} has no {}", gpusafe_report::demangle(name));
        self.0.get(name).cloned().ok_or_else(missing)
    }
}

/// False if the library is not ready yet.
fn install(library: &Library) -> Result<bool, String> {
    let symbols = Symbols::read(library).ok_or_else(|| format!("its {LIBRARY} cannot be read"))?;
    let table = symbols.find(&format!("_ZTVN{CLASS}E"))?;
    let current = symbols.find(CURRENT_ALLOCATOR)?.start as *const AtomicPtr<AtomicPtr<usize>>;
    // SAFETY: the variable points to the allocator, whose first word points into its virtual table.
    let Some(table_pointer) = (unsafe { (*current).load(Ordering::Acquire).as_ref() }) else {
        return Ok(false);
    };
    let table_start = table.start as *const usize;
    if table_pointer.load(Ordering::Acquire).cast_const() != table_start.wrapping_add(TABLE_HEADER)
    {
        return Err("its allocator is not the native one".into());
    }
    // SAFETY: the symbol has this size, and PyTorch's libraries are never unloaded.
    let mut table =
        unsafe { std::slice::from_raw_parts(table_start, table.len() / size_of::<usize>()) }
            .to_vec();
    methods::take_over(&symbols, &mut table)?;
    table_pointer.store(table.leak()[TABLE_HEADER..].as_mut_ptr(), Ordering::Release);
    Ok(true)
}

/// Takes PyTorch's allocations over, if the program has loaded it by now.
pub fn attach(runtime: &Runtime) {
    static SETTLED: AtomicBool = AtomicBool::new(false);
    if !runtime.options.tensors || SETTLED.load(Ordering::Relaxed) {
        return;
    }
    let Some(library) = gpusafe_stacks::library(LIBRARY) else {
        return;
    };
    if SETTLED.swap(true, Ordering::AcqRel) {
        return;
    }
    match install(&library) {
        Ok(installed) => SETTLED.store(installed, Ordering::Release),
        Err(why) => runtime.note(format!(
            "PyTorch's tensors have no bounds of their own: {why}"
        )),
    }
}
