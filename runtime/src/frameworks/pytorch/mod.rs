//! Steps between PyTorch and its caching allocator, by giving that object another virtual table.
//!
//! Methods are found by their mangled names, which spell out their parameters. So a version whose
//! methods differ is not recognised, and runs untouched.

mod abi;
mod bridge;
mod checkpoints;
mod methods;
mod pinned;
mod statistics;

use std::ffi::CStr;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering};

use gpusafe_stacks::Library;
use object::read::elf::ElfFile64;
use object::{Object, ObjectSymbol};
use rustc_hash::FxHashMap;

use crate::loader::address_of;
use crate::process::Process;

const LIBRARY: &str = "libc10_cuda.so";
const BASE_LIBRARY: &str = "libc10.so";
const CURRENT_ALLOCATOR: &CStr = c"_ZN3c104cuda20CUDACachingAllocator9allocatorE";
/// The class of the default backend.
const CLASS: &str = "3c104cuda20CUDACachingAllocator6Native22NativeCachingAllocator";
/// The words of a virtual table that come before its methods.
const TABLE_HEADER: usize = 2;

/// The symbols of PyTorch's libraries, most of which they do not export.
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
        self.0.get(name).cloned().ok_or_else(|| lacks(name))
    }

    /// The place of a method in `table`. A name that ends in `*` takes any parameters.
    fn slot<'a>(&self, table: &'a mut [usize], name: &str) -> Result<&'a mut usize, String> {
        let fits = |symbol: &str| {
            name.strip_suffix('*')
                .map_or(symbol == name, |start| symbol.starts_with(start))
        };
        let fitting = self.0.iter().filter(|(symbol, _)| fits(symbol));
        let addresses: Vec<usize> = fitting.map(|(_, place)| place.start).collect();
        table
            .iter_mut()
            .find(|slot| addresses.contains(slot))
            .ok_or_else(|| lacks(name))
    }

    /// A method left in `table` that takes an address, and might not know a tensor's.
    fn stranger(&self, table: &[usize]) -> Option<&str> {
        const HARMLESS: [&str; 3] = ["9copy_dataE", "11memcpyAsyncE", "19allocateWithAddressE"];
        let is_strange = |method: &str| {
            ["Pv", "PKv", "DataPtr"]
                .iter()
                .any(|address| method.contains(address))
                && !HARMLESS.iter().any(|name| method.starts_with(name))
        };
        let left = self
            .0
            .iter()
            .filter(|(_, place)| table.contains(&place.start));
        left.map(|(symbol, _)| symbol.as_str()).find(|symbol| {
            symbol
                .split_once(CLASS)
                .is_some_and(|(_, method)| is_strange(method))
        })
    }
}

fn lacks(name: &str) -> String {
    format!(
        "this version or build has no {}",
        gpusafe_report::demangle(name)
    )
}

/// The address of the variable that says which allocator is in use. An executable that is linked
/// to the library has a copy, which then counts in place of the library's own.
fn current_allocator(symbols: &Symbols) -> Result<usize, String> {
    // SAFETY: the default handle is always valid.
    match unsafe { address_of(libc::RTLD_DEFAULT, CURRENT_ALLOCATOR) } {
        Some(global) => Ok(global),
        None => Ok(symbols.find(&CURRENT_ALLOCATOR.to_string_lossy())?.start),
    }
}

/// False if the library is not ready yet.
fn install(library: &Library) -> Result<bool, String> {
    let read = |library| Symbols::read(library).ok_or("its libraries cannot be read");
    let mut symbols = read(library)?;
    let base = gpusafe_stacks::library(BASE_LIBRARY).ok_or_else(|| lacks(BASE_LIBRARY))?;
    symbols.0.extend(read(&base)?.0);
    let table = symbols.find(&format!("_ZTVN{CLASS}E"))?;
    let current = current_allocator(&symbols)? as *const AtomicPtr<AtomicPtr<usize>>;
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
    bridge::take_over(&symbols, table_pointer.as_ptr().cast(), &mut table)?;
    if let Some(method) = symbols.stranger(&table) {
        return Err(format!(
            "gpusafe does not know its {}",
            gpusafe_report::demangle(method)
        ));
    }
    table_pointer.store(table.leak()[TABLE_HEADER..].as_mut_ptr(), Ordering::Release);
    Ok(true)
}

/// Takes PyTorch's allocations over, if the program has loaded it by now.
pub fn attach(process: &Process) {
    static SETTLED: AtomicBool = AtomicBool::new(false);
    if !process.options.tensors || SETTLED.load(Ordering::Relaxed) {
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
        Err(why) => process.shortfall(format!(
            "PyTorch's tensors have only the bounds of the CUDA allocations that hold them: {why}"
        )),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_method_is_strange_only_if_it_takes_an_address() {
        let methods = ["9copy_dataEPvPKvm", "14markCaptureEndEa", "6lookUpEPKv"];
        let names = methods.map(|method| format!("_ZN{CLASS}{method}"));
        let places = (1..).map(|start| start..start + 1);
        let symbols = Symbols(names.iter().cloned().zip(places).collect());
        assert_eq!(symbols.stranger(&[1, 2]), None);
        assert_eq!(symbols.stranger(&[1, 2, 3]), Some(&*names[2]));
    }
}
