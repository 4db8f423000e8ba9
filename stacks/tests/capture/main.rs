//! Captures through real C code, built by the system's compiler.

use std::cell::Cell;
use std::ffi::{CStr, CString, c_void};
use std::process::Command;
use std::sync::{Mutex, MutexGuard};

use gpusafe_report::Frame;
use gpusafe_stacks::{StackId, capture, resolve};

/// An unload gives known stacks new ids, so tests that compare ids must not overlap one.
static LOADER: Mutex<()> = Mutex::new(());

fn alone() -> MutexGuard<'static, ()> {
    LOADER.lock().unwrap_or_else(|poison| poison.into_inner())
}

thread_local! {
    static CAPTURED: Cell<StackId> = Cell::default();
}

extern "C" fn record() {
    CAPTURED.set(capture());
}

struct Library {
    handle: *mut c_void,
    _folder: tempfile::TempDir,
}

impl Library {
    fn build(flags: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("callers.so");
        let built = Command::new("cc")
            .args(["-shared", "-fPIC", "-O2", "-fomit-frame-pointer", "-o"])
            .arg(&path)
            .arg(concat!(
                env!("CARGO_MANIFEST_DIR"),
                "/tests/capture/callers.c"
            ))
            .args(flags.split(' '))
            .status();
        assert!(built.unwrap().success());
        let path = CString::new(path.to_str().unwrap()).unwrap();
        // SAFETY: the library has no constructors.
        let handle = unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_NOW) };
        assert!(!handle.is_null());
        Self {
            handle,
            _folder: folder,
        }
    }

    fn capture_in(&self, function: &CStr) -> StackId {
        // SAFETY: each function that the tests name takes one callback.
        let function: extern "C" fn(extern "C" fn()) =
            unsafe { std::mem::transmute(libc::dlsym(self.handle, function.as_ptr())) };
        function(record);
        CAPTURED.get()
    }

    fn unload(&self) {
        // SAFETY: the tests call nothing in the library afterwards.
        assert_eq!(unsafe { libc::dlclose(self.handle) }, 0);
    }
}

/// The frames in the C library, as `function` or `function:line`.
fn c_frames(stack: StackId) -> Vec<String> {
    let in_library = |frame: &Frame| {
        frame
            .module
            .as_ref()
            .is_some_and(|m| m.ends_with("callers.so"))
    };
    let describe = |frame: Frame| {
        let line = frame
            .line
            .map(|line| format!(":{line}"))
            .unwrap_or_default();
        frame.function.unwrap_or("?".into()) + &line
    };
    resolve(stack)
        .into_iter()
        .filter(in_library)
        .map(describe)
        .collect()
}

#[test]
fn names_lines_and_inlined_calls_without_frame_pointers() {
    let _alone = alone();
    let library = Library::build("-g -DNAME=inner -DFRAME=100000");
    let stack = library.capture_in(c"direct");
    assert_eq!(c_frames(stack), ["inlined:11", "inner:18", "direct:23"]);
    let names: Vec<_> = resolve(stack)
        .into_iter()
        .filter_map(|frame| frame.function)
        .collect();
    assert!(names[0].contains("record"), "{names:?}");
    assert!(
        names.iter().any(|name| name.contains("names_lines_and")),
        "{names:?}"
    );
}

#[test]
fn equal_stacks_share_an_id() {
    let _alone = alone();
    let repeated: Vec<_> = (0..std::hint::black_box(3)).map(|_| capture()).collect();
    assert_eq!(repeated[1], repeated[2]);
    assert_ne!(repeated[2], capture());
    assert_eq!(resolve(StackId::default()), []);
}

#[test]
fn stacks_outlive_their_library_and_its_successor_gets_its_own() {
    let _alone = alone();
    let first = Library::build("-DNAME=first -DFRAME=200");
    let before = first.capture_in(c"direct");
    first.unload();
    let second = Library::build("-DNAME=second -DFRAME=4000");
    let after = second.capture_in(c"direct");
    assert_eq!(c_frames(before), ["first", "direct"]);
    assert_eq!(c_frames(after), ["second", "direct"]);
}

#[test]
fn a_stripped_function_does_not_borrow_its_neighbours_name() {
    let _alone = alone();
    let library = Library::build("-s -DNAME=inner -DFRAME=8");
    assert_eq!(
        c_frames(library.capture_in(c"on_coroutine")),
        ["inner", "?"]
    );
}

#[test]
fn generated_code_ends_the_stack() {
    let _alone = alone();
    let library = Library::build("-DNAME=inner -DFRAME=8");
    let frames = resolve(library.capture_in(c"from_generated_code"));
    assert_eq!(frames.len(), 2, "{frames:?}");
    assert_eq!(frames[1].module, None);
}

#[test]
fn a_forked_child_resolves_old_and_new_stacks() {
    // No other thread may be inside the loader at the fork.
    let _alone = alone();
    let inherited = capture();
    let expected = resolve(inherited);
    // SAFETY: the child leaves by `_exit`, and glibc's allocator works after a fork.
    let status = unsafe {
        let child = libc::fork();
        if child == 0 {
            let works = resolve(inherited) == expected && !resolve(capture()).is_empty();
            libc::_exit((!works).into());
        }
        let mut status = -1;
        libc::waitpid(child, &mut status, 0);
        status
    };
    assert_eq!(status, 0);
}
