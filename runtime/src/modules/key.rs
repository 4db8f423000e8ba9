//! The cache key of a module: a hash of all that its checked code depends on.

use std::ffi::{c_int, c_void};
use std::hash::{Hash, Hasher};
use std::sync::OnceLock;

use gpusafe_container::{self as container, Fatbin, Format, Kind};
use object::elf::{FileHeader64, NT_GNU_BUILD_ID};
use object::read::elf::NoteIterator;
use object::{LittleEndian as Le, elf};

use super::Modules;
use super::build::{Request, halts, is_permissive};
use crate::cuda::driver::cuDriverGetVersion;
use crate::cuda::get;
use crate::interpose::slice;

/// Names something that is built, in the cache and in the records of its checks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Key(pub blake3::Hash);

/// Feeds `Hash` values to BLAKE3.
struct Blake(blake3::Hasher);

impl Hasher for Blake {
    fn write(&mut self, bytes: &[u8]) {
        self.0.update(bytes);
    }

    fn finish(&self) -> u64 {
        Key(self.0.finalize()).tag()
    }
}

impl Key {
    /// That of the module which `request` loads.
    pub fn of(modules: &Modules, request: &Request<'_>) -> Self {
        let options = &modules.process.options;
        let filters = format!("{:?}{:?}", options.kernel_include, options.kernel_exclude);
        let mut hasher = Blake(blake3::Hasher::new());
        (build_id(), get(cuDriverGetVersion).ok()).hash(&mut hasher);
        (modules.shared.address(), filters, halts(options)).hash(&mut hasher);
        is_permissive(options).hash(&mut hasher);
        (options.uninitialised, request.sm, &request.jit_options).hash(&mut hasher);
        for image in std::iter::once(&request.image).chain(&request.units) {
            hash_image(image, request.sm, &mut hasher);
        }
        Self(hasher.0.finalize())
    }

    /// That of something which is made from this one and `part`.
    pub fn with(self, part: impl Hash) -> Self {
        let mut hasher = Blake(blake3::Hasher::new_keyed(self.0.as_bytes()));
        part.hash(&mut hasher);
        Self(hasher.0.finalize())
    }

    /// The tag by which checks name their unit.
    pub fn tag(self) -> u64 {
        u64::from_le_bytes(std::array::from_fn(|index| self.0.as_bytes()[index]))
    }
}

/// The linker's hash of this library, which tells one build from another wherever it is copied to.
/// Without one, nothing may be cached.
pub fn build_id() -> Option<&'static [u8]> {
    static ID: OnceLock<Vec<u8>> = OnceLock::new();
    if ID.get().is_none() {
        // SAFETY: `visit` ignores its last argument. The cell is not locked meanwhile, since this
        // takes a lock of the loader.
        unsafe { libc::dl_iterate_phdr(Some(visit), std::ptr::null_mut()) };
    }

    unsafe extern "C" fn visit(info: *mut libc::dl_phdr_info, _: usize, _: *mut c_void) -> c_int {
        // SAFETY: the loader describes one loaded object.
        let (base, headers) = unsafe {
            let info = &*info;
            (
                info.dlpi_addr,
                slice(info.dlpi_phdr, info.dlpi_phnum.into()),
            )
        };
        let of_type = |kind| headers.iter().filter(move |header| header.p_type == kind);
        let own = (visit as *const ()).addr() as u64;
        let holds_own = |header: &libc::Elf64_Phdr| {
            own.wrapping_sub(base).wrapping_sub(header.p_vaddr) < header.p_memsz
        };
        if !of_type(libc::PT_LOAD).any(holds_own) {
            return 0;
        }
        for header in of_type(libc::PT_NOTE) {
            let start = base.wrapping_add(header.p_vaddr) as *const u8;
            // SAFETY: a segment of notes is mapped with its object.
            let bytes = unsafe { slice(start, usize::try_from(header.p_memsz).unwrap_or(0)) };
            let notes = NoteIterator::<FileHeader64<Le>>::new(Le, header.p_align, bytes);
            for note in notes.into_iter().flatten().map_while(Result::ok) {
                if note.name() == elf::ELF_NOTE_GNU && note.n_type(Le) == NT_GNU_BUILD_ID {
                    let _ = ID.set(note.desc().to_vec());
                }
            }
        }
        1
    }
    ID.get().map(Vec::as_slice)
}

/// Hashes what of `image` matters to a device of `sm`. The libraries' fatbins are mostly code for
/// other GPUs, which is never read from disk otherwise.
fn hash_image(image: &[u8], sm: u32, hasher: &mut Blake) {
    let Some(fatbin) = (container::sniff(image) == Format::Fatbin)
        .then(|| Fatbin::parse(image).ok())
        .flatten()
    else {
        return image.hash(hasher);
    };
    let chosen = fatbin.choice(sm).ok();
    for entry in &fatbin.entries {
        let matters = entry.kind == Kind::Ptx && entry.target.sm <= sm
            || chosen.is_some_and(|chosen| std::ptr::eq(chosen, entry));
        (entry.target.to_string(), matters.then(|| entry.stored())).hash(hasher);
    }
}
