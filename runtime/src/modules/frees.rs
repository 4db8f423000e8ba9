//! Leaves in-kernel `malloc` to CUDA where its blocks might come to CUDA's own `free`, which does not
//! know those of gpusafe's heap.
//!
//! In PTX every `free` is replaced, also in a kernel without checks. So only machine code matters. CUDA
//! loads that lazily, perhaps long after the first `malloc`, so the process's files are searched for it.

use std::fs::File;
use std::path::Path;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use gpusafe_container::Caller;
use gpusafe_report::{closed_kernel, closed_library, demangle};

use super::Modules;
use super::machine::{is_wanted, replaces_every_free};

/// The search of the process's files.
#[derive(Default)]
pub struct Search {
    has_begun: AtomicBool,
    done: OnceLock<()>,
}

/// NVIDIA's own code, if it is linked statically, gets no blocks to free.
fn examine(modules: &Modules, caller: &Caller, sm: u32) {
    let kernels = &caller.kernels;
    if kernels.iter().any(|name| closed_kernel(name).is_some()) {
        return;
    }
    // Kernels that are checked in their PTX call another unit's machine code as it is.
    let is_rewritten = is_wanted(&modules.process.options, sm) && !caller.is_linked_with_ptx;
    if !is_rewritten || !replaces_every_free(modules, &caller.cubin, caller.sm, kernels) {
        leave_to_cuda(modules, kernels);
    }
}

/// For the sake of a module with these `kernels`. Blocks that are out already stay gpusafe's.
pub fn leave_to_cuda(modules: &Modules, kernels: &[String]) {
    // SAFETY: the log is mapped for good, and kernels only read this word.
    unsafe { (&raw mut (*modules.shared.log().as_ptr()).native_malloc).write_volatile(1) };
    let module = (kernels.first()).map_or("a module".into(), |kernel| {
        format!("the module of {}", demangle(kernel))
    });
    modules.process.note(format!(
        "in-kernel malloc is not checked, since {module} may free its blocks unchecked; build that with PTX"
    ));
}

/// Looks at an `image` that is being loaded without checks in its PTX. One that nvcc has embedded
/// `in_file` is left to the search, since most programs never need one.
pub fn loading(modules: &Modules, image: &[u8], sm: u32, in_file: bool) {
    if (!in_file || modules.frees.has_begun.load(Ordering::SeqCst))
        && let Some(caller) = Caller::in_image(image, sm, "free")
    {
        examine(modules, &caller, sm);
    }
}

/// Looks at the executable and its libraries, once. To be called before the first `malloc`.
pub fn search(modules: &Modules, sm: u32) {
    modules.frees.has_begun.store(true, Ordering::SeqCst);
    if modules.frees.done.get().is_some() {
        return;
    }
    // Listed first, since that takes a lock of the loader.
    let libraries = gpusafe_stacks::libraries();
    modules.frees.done.get_or_init(|| {
        for path in libraries.iter().map(|library| &*library.path) {
            if path.as_os_str().is_empty() {
                search_file(modules, Path::new("/proc/self/exe"), sm);
            } else if closed_library(path).is_none() {
                search_file(modules, path, sm);
            }
        }
    });
}

fn search_file(modules: &Modules, path: &Path, sm: u32) {
    // SAFETY: the loader has this file mapped too, so it must not change.
    let Ok(file) = File::open(path).and_then(|file| unsafe { memmap2::Mmap::map(&file) }) else {
        return;
    };
    for caller in Caller::in_file(&file, sm, "free") {
        examine(modules, &caller, sm);
    }
}
