//! Tells whether the code that is being loaded belongs to one of NVIDIA's closed libraries or NCCL.

use std::ffi::c_void;
use std::path::Path;

use gpusafe_report::closed_library;
use gpusafe_stacks::{callers, library_at};

/// The name of the closed library that holds the module at `image`, or is loading it.
///
/// To be called inside the hook of a load or a link, whose callers it looks at. For a module in
/// a file, pass null.
pub fn closed_code(image: *const c_void) -> Option<&'static str> {
    let holder = library_at(image as u64);
    let callers = callers();
    let ours = callers.first().copied().flatten();
    let callers = callers.into_iter().skip_while(|&caller| caller == ours);
    judge(holder.as_ref().map(|holder| &*holder.path), callers)
}

fn judge<'a>(
    holder: Option<&Path>,
    mut callers: impl Iterator<Item = Option<&'a Path>>,
) -> Option<&'static str> {
    match holder {
        // Only the direct caller counts: a shared cudart loads everybody's modules for whoever
        // calls it first, and a library may call the user back, as TensorRT does a plugin.
        Some(holder) => closed_library(holder).or_else(|| closed_library(callers.next()??)),
        // Libraries decompress and compile their modules into the heap.
        None => callers.flatten().find_map(closed_library),
    }
}

#[cfg(test)]
mod tests {
    use std::ffi::CString;
    use std::process::Command;

    use super::*;
    use crate::loader::address_of;

    #[test]
    fn a_module_in_a_file_is_its_holders_and_one_in_the_heap_is_any_callers() {
        let (fft, cudart, own) = ("libcufft.so.12", "libcudart.so.13", "libplugin.so");
        for (holder, callers, closed) in [
            (Some(fft), &[cudart, own][..], true),
            (None, &[fft, own], true),
            (None, &[cudart, fft, own], true),
            (Some(own), &[fft, own], true),
            (Some(own), &[cudart, fft, own], false),
            (Some(own), &[own, fft], false),
            (None, &[cudart, own, fft], true),
            (None, &[cudart, own], false),
            (None, &[], false),
        ] {
            let paths = callers.iter().map(|caller| Some(Path::new(caller)));
            assert_eq!(
                judge(holder.map(Path::new), paths).is_some(),
                closed,
                "{holder:?} {callers:?}"
            );
        }
    }

    #[test]
    fn a_loaded_library_is_known_by_its_data_and_by_its_calls() {
        extern "C" fn hook(image: *const u8) -> i32 {
            (closed_code(image.cast()) == Some("cuTENSOR")).into()
        }
        type Load = unsafe extern "C" fn(extern "C" fn(*const u8) -> i32, *const u8) -> i32;
        let folder = tempfile::tempdir().unwrap();
        let source = "const char image[] = \"code\";
            int load(int (*hook)(const char *), const char *from) { return hook(from); }";
        std::fs::write(folder.path().join("library.c"), source).unwrap();
        for (name, closed) in [("libcutensor.so.2", 1), ("libown.so", 0)] {
            let mut cc = Command::new("cc");
            let cc = cc.args(["-O0", "-shared", "-fPIC", "library.c", "-o", name]);
            assert!(cc.current_dir(&folder).status().unwrap().success());
            let path = CString::new(folder.path().join(name).to_str().unwrap()).unwrap();
            let heap = Box::new([0_u8; 16]);
            // SAFETY: the library has no constructor, and its symbols are as above.
            unsafe {
                let library = libc::dlopen(path.as_ptr(), libc::RTLD_NOW);
                let load =
                    std::mem::transmute::<usize, Load>(address_of(library, c"load").unwrap());
                assert_eq!(load(hook, heap.as_ptr()), closed);
                assert_eq!(
                    hook(address_of(library, c"image").unwrap() as *const u8),
                    closed
                );
            }
            assert_eq!(hook(heap.as_ptr()), 0);
        }
    }
}
