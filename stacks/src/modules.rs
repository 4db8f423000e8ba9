//! The executable and the libraries that are loaded, and places in them that outlive `dlclose`.

use std::ffi::{CStr, OsStr, c_int, c_void};
use std::ops::ControlFlow;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::slice;

use crate::memo::{Interner, mix};

/// Names the running executable even after its file is replaced.
const EXECUTABLE: &str = "/proc/self/exe";

static MODULES: Interner<Module, 4096> = Interner::new();

/// A file that code was loaded from.
#[derive(Debug)]
pub(crate) struct Module {
    /// The path to show.
    pub name: String,
    /// The path to read.
    pub path: PathBuf,
    /// It is the library that this code is part of.
    is_runtime: bool,
}

/// A place in code.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Location {
    pub module: Option<&'static Module>,
    /// The address in the module's file, or without one, in the process.
    pub offset: u64,
}

impl Location {
    pub fn is_in_runtime(&self) -> bool {
        self.module.is_some_and(|module| module.is_runtime)
    }
}

/// A module that cannot be unloaded while this exists.
pub(crate) struct Loaded<'a>(&'a libc::dl_phdr_info);

impl Loaded<'_> {
    fn segments(&self) -> &[libc::Elf64_Phdr] {
        // SAFETY: the loader gives the address and the number of the module's program headers.
        unsafe { slice::from_raw_parts(self.0.dlpi_phdr, self.0.dlpi_phnum.into()) }
    }

    fn start(&self, segment: &libc::Elf64_Phdr) -> u64 {
        self.0.dlpi_addr.wrapping_add(segment.p_vaddr)
    }

    /// The segment that holds `address`, and its bytes from there on.
    fn segment_at(&self, address: u64) -> Option<(&libc::Elf64_Phdr, u64)> {
        let mut loaded = self.segments().iter().filter(|s| s.p_type == libc::PT_LOAD);
        loaded.find_map(|segment| {
            let offset = address.wrapping_sub(self.start(segment));
            (offset < segment.p_memsz).then(|| (segment, segment.p_memsz - offset))
        })
    }

    pub fn contains(&self, address: u64) -> bool {
        self.segment_at(address).is_some()
    }

    /// The address of the `.eh_frame_hdr` section.
    pub fn unwind_index(&self) -> Option<u64> {
        let mut segments = self.segments().iter();
        Some(self.start(segments.find(|s| s.p_type == libc::PT_GNU_EH_FRAME)?))
    }

    /// The module's memory from `address` to the end of its segment.
    pub fn bytes_from(&self, address: u64) -> Option<&[u8]> {
        let (segment, length) = self.segment_at(address)?;
        let length = usize::try_from(length).ok()?;
        (segment.p_flags & libc::PF_R != 0).then(|| {
            // SAFETY: the range is part of a readable segment, which stays mapped while `self` lives.
            unsafe { slice::from_raw_parts(address as *const u8, length) }
        })
    }

    /// Its path as it was loaded; empty for the executable.
    fn name(&self) -> &[u8] {
        // SAFETY: the loader's name is a C string.
        unsafe { CStr::from_ptr(self.0.dlpi_name) }.to_bytes()
    }

    fn library(&self) -> Library {
        Library {
            path: OsStr::from_bytes(self.name()).into(),
            bias: self.0.dlpi_addr,
        }
    }

    fn module(&self) -> Option<&'static Module> {
        let name = self.name();
        let key = name
            .iter()
            .fold(mix(1, 0), |key, byte| mix(key, (*byte).into()));
        MODULES.intern(key, || {
            let path = match Path::new(OsStr::from_bytes(name)) {
                _ if name.is_empty() => EXECUTABLE.into(),
                path => std::path::absolute(path).unwrap_or_else(|_| path.into()),
            };
            let shown = path.canonicalize().unwrap_or_else(|_| path.clone());
            Module {
                name: shown.to_string_lossy().into_owned(),
                path,
                is_runtime: !name.is_empty() && self.contains(&raw const MODULES as u64),
            }
        })
    }
}

/// Shows `visit` each loaded module until it breaks.
pub(crate) fn for_each<F: FnMut(Loaded<'_>) -> ControlFlow<()>>(mut visit: F) {
    unsafe extern "C" fn call<F: FnMut(Loaded<'_>) -> ControlFlow<()>>(
        info: *mut libc::dl_phdr_info,
        _size: usize,
        visit: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader passes a valid description, and the `F` that it was given below.
        let (info, visit) = unsafe { (&*info, &mut *visit.cast::<F>()) };
        visit(Loaded(info)).is_break().into()
    }
    // SAFETY: `call::<F>` takes its last argument for an `F`, which outlives the iteration.
    unsafe { libc::dl_iterate_phdr(Some(call::<F>), (&raw mut visit).cast()) };
}

/// A library that is loaded.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Library {
    /// Its file, as it was loaded; empty for the executable.
    pub path: PathBuf,
    /// What to add to an address in the file to get that in the process.
    pub bias: u64,
}

/// The loaded library whose file is called `name`. Touches no file.
pub fn library(name: &str) -> Option<Library> {
    let mut found = None;
    for_each(|loaded| {
        if loaded.name().rsplit(|&byte| byte == b'/').next() != Some(name.as_bytes()) {
            return ControlFlow::Continue(());
        }
        found = Some(loaded.library());
        ControlFlow::Break(())
    });
    found
}

/// The loaded library or executable that holds `address`.
pub fn library_at(address: u64) -> Option<Library> {
    let mut found = None;
    for_each(|loaded| {
        if !loaded.contains(address) {
            return ControlFlow::Continue(());
        }
        found = Some(loaded.library());
        ControlFlow::Break(())
    });
    found
}

/// The executable and all libraries, in the order of their loading.
pub fn libraries() -> Vec<Library> {
    let mut all = Vec::new();
    for_each(|loaded| {
        all.push(loaded.library());
        ControlFlow::Continue(())
    });
    all
}

/// How many modules the process has unloaded.
pub fn unloads() -> u64 {
    let mut count = 0;
    for_each(|loaded| {
        count = loaded.0.dlpi_subs;
        ControlFlow::Break(())
    });
    count
}

/// The places that `addresses` name now.
pub(crate) fn locate(addresses: &[u64]) -> Vec<Location> {
    let unplaced = |&offset| Location {
        module: None,
        offset,
    };
    let mut locations: Vec<_> = addresses.iter().map(unplaced).collect();
    for_each(|loaded| {
        for location in locations.iter_mut().filter(|l| l.module.is_none()) {
            if loaded.contains(location.offset)
                && let Some(module) = loaded.module()
            {
                location.module = Some(module);
                location.offset = location.offset.wrapping_sub(loaded.0.dlpi_addr);
            }
        }
        if locations.iter().all(|location| location.module.is_some()) {
            return ControlFlow::Break(());
        }
        ControlFlow::Continue(())
    });
    locations
}
