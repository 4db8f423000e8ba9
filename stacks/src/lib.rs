//! Host stacks: cheap to capture, and symbolised only for a report.
//!
//! A capture follows unwind rules that it remembers by return address, so it needs no frame
//! pointers. Once a stack has been seen it takes no lock and allocates nothing. All state starts
//! as zeros, so loading the library runs no code. In a Python program it takes the thread's Python
//! frames too.

mod memo;
mod modules;
mod python;
mod rules;
mod symbols;
mod trim;
mod walk;

use std::path::Path;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

use gpusafe_report::Frame;

use memo::{Interner, Memo, mix};
use modules::Location;
pub use modules::{Library, libraries, library, library_at, unloads};
use walk::{Registers, walk};

/// Most calls kept of one stack, the innermost ones.
const DEPTH: usize = 48;
/// The same below Python code, whose frames say more.
const DEPTH_BELOW_PYTHON: usize = 20;
/// Most distinct stacks kept.
const CAPACITY: usize = 1 << 16;

struct Stack {
    native: Vec<Location>,
    python: Vec<&'static Frame>,
}

impl Stack {
    /// The native calls outside gpusafe.
    fn calls(&self) -> impl Iterator<Item = &Location> {
        // The first is the place in this crate.
        (self.native.iter().skip(1)).filter(|call| !call.is_in_runtime())
    }

    /// Those of them below the interpreter that are not a framework's.
    fn extensions(&self) -> impl Iterator<Item = &Location> {
        let interpreter = modules::locate(&[python::code_address()])[0]
            .module
            .map(|module| &module.name);
        self.calls()
            .take_while(move |call| call.module.map(|module| &module.name) != interpreter)
            .filter(|call| {
                call.module
                    .is_some_and(|module| !trim::is_framework(&module.name))
            })
    }
}

static STACKS: Interner<Stack, CAPACITY> = Interner::new();
/// Libraries unloaded so far. It is part of every key, since their addresses get new owners.
static EPOCH: AtomicU64 = AtomicU64::new(0);

/// Names a captured stack. The default is the empty stack.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct StackId(u32);

/// The stack of the calling thread; the empty one if too many distinct stacks have been seen.
#[inline(always)]
pub fn capture() -> StackId {
    capture_with(python::stack_key(), DEPTH_BELOW_PYTHON)
}

/// As [`capture`], for a call that leads to `target`. If that call has had only a framework's frames below
/// these Python ones before, those are not walked again.
#[inline(always)]
pub fn capture_for(target: usize) -> StackId {
    const HAS_EXTENSION: u64 = u64::MAX;
    static KNOWN: Memo<{ 1 << 14 }> = Memo::new();
    let python_key = python::stack_key();
    let key = python_key.map(|key| mix(key, target as u64));
    let known = key.and_then(|key| KNOWN.get(key));
    if let Some(Ok(number)) = known.map(u32::try_from) {
        return StackId(number);
    }
    let id = capture_with(python_key, DEPTH_BELOW_PYTHON);
    if let (Some(key), None, Some(stack)) = (key, known, STACKS.get(id.0)) {
        let extension = stack.extensions().next();
        KNOWN.insert(key, extension.map_or(id.0.into(), |_| HAS_EXTENSION));
    }
    id
}

/// As [`capture`], but only the Python frames if there are any, which is quicker.
///
/// PyTorch's backward pass runs in threads that have none. They get the last stack that had some,
/// which is normally the call of `backward`.
#[inline(always)]
pub fn capture_script() -> StackId {
    static LAST: AtomicU32 = AtomicU32::new(0);
    let (python_key, last) = (python::stack_key(), LAST.load(Relaxed));
    if python_key.is_none() && last != 0 && runs_backward_passes() {
        return StackId(last);
    }
    let stack = capture_with(python_key, 0);
    if python_key.is_some() && !runs_backward_passes() {
        LAST.store(stack.0, Relaxed);
    }
    stack
}

fn runs_backward_passes() -> bool {
    thread_local! {
        static ANSWER: bool =
            rustix::thread::name().is_ok_and(|name| name.to_bytes().starts_with(b"pt_autograd"));
    }
    ANSWER.with(|answer| *answer)
}

#[inline(never)]
fn capture_with(python_key: Option<u64>, depth_below_python: usize) -> StackId {
    let start = Registers::here();
    let mut buffer = [0; DEPTH];
    let depth = python_key.map_or(DEPTH, |_| depth_below_python);
    loop {
        let epoch = EPOCH.load(Relaxed);
        let calls = walk(start, epoch, &mut buffer[..depth]);
        let key = calls
            .iter()
            .fold(mix(python_key.unwrap_or(1), epoch), |key, call| {
                mix(key, *call)
            });
        if let Some(number) = STACKS.find(key) {
            return StackId(number);
        }
        // Stale rules lead to a stack not seen before, so this is the only place to ask.
        let unloads = modules::unloads();
        if unloads == epoch {
            let number = STACKS.add(key, || Stack {
                native: modules::locate(calls),
                python: python::calls().filter_map(|call| call.frame()).collect(),
            });
            return StackId(number.unwrap_or_default());
        }
        EPOCH.store(unloads, Relaxed);
    }
}

/// The files of the near callers of this function, innermost first, as they were loaded. Code
/// that is in no file gives `None`.
///
/// It keeps no stack, so the answer does not depend on there being room for one.
#[inline(never)]
pub fn callers() -> Vec<Option<&'static Path>> {
    let mut buffer = [0; DEPTH];
    let calls = walk(Registers::here(), modules::unloads(), &mut buffer);
    let calls = modules::locate(calls).into_iter();
    calls.map(|call| Some(&*call.module?.path)).collect()
}

/// The program's own frames of a stack, innermost first: from its call into CUDA up to `main`, or
/// through its extension modules and then its Python code.
///
/// The first use of each executable or library reads its symbols.
pub fn resolve(stack: StackId) -> Vec<Frame> {
    // Reading DWARF recurses, and the program's thread may have little stack.
    gpusafe_report::with_stack(gpusafe_report::STACK_FOR_NAMES, || frames_of(stack))
}

fn frames_of(stack: StackId) -> Vec<Frame> {
    let Some(stack) = STACKS.get(stack.0) else {
        return Vec::new();
    };
    if stack.python.is_empty() {
        return trim::users_frames(stack.calls().flat_map(symbols::frames).collect());
    }
    let mut frames = trim::users_frames(stack.extensions().flat_map(symbols::frames).collect());
    frames.extend(stack.python.iter().copied().cloned());
    frames
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn callers_are_known_even_when_no_more_stacks_are_kept() {
        let empty = || Stack {
            native: Vec::new(),
            python: Vec::new(),
        };
        while STACKS.add(0, empty).is_some() {}
        assert_eq!(capture(), StackId::default());
        assert_eq!(callers()[0].map(Path::is_file), Some(true));
    }
}
