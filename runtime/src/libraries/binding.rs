//! Finds the function that a caller would have been bound to, had gpusafe not exported its name.
//!
//! `RTLD_NEXT` alone will not do. Python loads libraries into scopes of their own, and may load two
//! versions of one.

use std::ffi::{CStr, CString, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use gpusafe_report::closed_library;
use gpusafe_stacks::{Library, libraries, library_at, unloads};
use object::LittleEndian as Le;
use object::elf::{FileHeader64, SHT_DYNSYM};
use object::read::elf::FileHeader;
use parking_lot::RwLock;
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::table::Function;
use crate::loader::address_of;

/// One function in one copy of its library.
#[derive(Clone, Copy, Debug)]
pub struct Target {
    pub function: &'static Function,
    pub address: usize,
    /// The addresses of its routine's queries in that copy. Without them, nothing is checked.
    pub queries: Option<[usize; 2]>,
}

impl PartialEq for Target {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self.function, other.function)
            && (self.address, self.queries) == (other.address, other.queries)
    }
}

impl Target {
    /// The function at `address`, as `caller` uses it. What NVIDIA's libraries ask of each other
    /// is their own affair.
    pub fn new(function: &'static Function, address: usize, caller: Option<&Library>) -> Self {
        let is_internal = caller.is_some_and(|caller| closed_library(&caller.path).is_some());
        let home = library_at(address as u64).filter(|_| !is_internal);
        let queries = home.and_then(|home| {
            let mut addresses = [0; 2];
            for (address, name) in addresses.iter_mut().zip(function.routine.queries()) {
                *address = in_scope_of(&home, name)?;
            }
            Some(addresses)
        });
        Self {
            function,
            address,
            queries,
        }
    }
}

/// The targets of calls, by function and return address. They hold until a library is unloaded.
struct Cache {
    unloads: u64,
    targets: FxHashMap<(usize, u64), Target>,
}

/// Nobody waits for this lock, so neither `fork` nor the loader's lock can make it deadlock.
static CACHE: RwLock<Cache> = RwLock::new(Cache {
    unloads: 0,
    targets: FxHashMap::with_hasher(FxBuildHasher),
});

/// The target of a call of gpusafe's export that returns to `caller`.
pub fn for_call(function: &'static Function, caller: u64) -> Option<Target> {
    let (key, unloads) = ((std::ptr::from_ref(function) as usize, caller), unloads());
    let cache = CACHE.try_read().filter(|cache| cache.unloads == unloads);
    if let Some(target) = cache.and_then(|cache| cache.targets.get(&key).copied()) {
        return Some(target);
    }
    let (name, caller) = (function.name, library_at(caller));
    // After a tail call, or a call through a pointer, the caller is not who was bound to the name.
    let anywhere = || libraries().iter().find_map(|library| local(library, name));
    let address = linked(name, caller.as_ref()).or_else(anywhere)?;
    let target = Target::new(function, address, caller.as_ref());
    if let Some(mut cache) = CACHE.try_write() {
        if std::mem::replace(&mut cache.unloads, unloads) != unloads {
            cache.targets.clear();
        }
        cache.targets.insert(key, target);
    }
    Some(target)
}

/// As the dynamic linker binds: the global scope comes first, unless it has another version.
fn linked(name: &CStr, caller: Option<&Library>) -> Option<usize> {
    let (global, local) = (global(name), caller.and_then(|caller| local(caller, name)));
    let is_other_version = || {
        let offered = version_of(&library_at(global? as u64)?.path, name)?;
        Some(offered != version_of(&caller?.path, name)?)
    };
    if local.is_some() && local != global && is_other_version() == Some(true) {
        return local;
    }
    global.or(local)
}

/// The definition in the global scope that gpusafe's own hides.
pub fn global(name: &CStr) -> Option<usize> {
    // SAFETY: `dlsym` takes this handle.
    unsafe { address_of(libc::RTLD_NEXT, name) }
}

/// The definition in `library` or in those that it needs. One that comes before gpusafe's own does
/// not count, since that is a wrapper which leads back here.
pub fn local(library: &Library, name: &CStr) -> Option<usize> {
    // SAFETY: `dlsym` takes this handle.
    let first = unsafe { address_of(libc::RTLD_DEFAULT, name) };
    in_scope_of(library, name).filter(|&address| Some(address) != first && !is_ours(address))
}

pub fn is_ours(address: usize) -> bool {
    library_at(address as u64) == library_at(&raw const CACHE as u64)
}

fn in_scope_of(library: &Library, name: &CStr) -> Option<usize> {
    let path = CString::new(library.path.as_os_str().as_bytes()).ok()?;
    // SAFETY: with RTLD_NOLOAD no code is loaded or run. An empty path is the executable.
    let handle: *mut c_void =
        unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) };
    if handle.is_null() {
        // SAFETY: no preconditions. The program must not find this failure.
        unsafe { libc::dlerror() };
        return None;
    }
    // SAFETY: the handle is open, and this gives up only the reference taken above.
    unsafe {
        let address = address_of(handle, name);
        libc::dlclose(handle);
        address
    }
}

/// The version at which the library at `path` defines or needs the symbol `name`.
fn version_of(path: &Path, name: &CStr) -> Option<Vec<u8>> {
    // SAFETY: the loader has this file mapped too, so it must not change.
    let file = unsafe { memmap2::Mmap::map(&std::fs::File::open(path).ok()?) }.ok()?;
    let header = FileHeader64::<Le>::parse(&*file).ok()?;
    let sections = header.sections(Le, &*file).ok()?;
    let symbols = sections.symbols(Le, &*file, SHT_DYNSYM).ok()?;
    let (index, _) = (symbols.enumerate())
        .find(|(_, symbol)| symbols.symbol_name(Le, symbol) == Ok(name.to_bytes()))?;
    let versions = sections.versions(Le, &*file).ok()??;
    let version = versions
        .version(versions.version_index(Le, index).index())
        .ok()??;
    Some(version.name().to_vec())
}
