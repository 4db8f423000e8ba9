//! The calling thread's Python frames, in CPython 3.10 to 3.15.
//!
//! The thread may not hold the GIL, and must not wait for it. But while it is in a call, nothing
//! else changes its frames, and they keep their code alive. So they are read in place, and only
//! functions of the interpreter that neither allocate nor count references are called.

use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::iter::successors;
use std::mem::transmute;
use std::slice;

use gpusafe_report::Frame;

use crate::memo::{Interner, mix};

/// Most frames kept of one stack, the innermost ones.
const DEPTH: usize = 32;
/// Beyond these frames, new code at the address of freed code may be taken for that.
const EXACT_DEPTH: usize = 3;
/// From 3.11, the fields that are read lie in a frame's first so many bytes.
const FRAME_BYTES: usize = 64;
/// From 3.14, a frame's reference to its code has flags in these bits.
const REFERENCE_TAGS: usize = 3;
/// Most characters kept of a name.
const LONGEST_NAME: usize = 4096;
/// In every object, the offset of its type.
const TYPE: usize = 8;

static INTERPRETER: Interner<Option<Interpreter>, 64> = Interner::new();
static PLACES: Interner<Frame, { 1 << 15 }> = Interner::new();

/// Offsets in the interpreter's structures.
struct Layout {
    version: &'static str,
    /// The pointers that lead from a thread's state to its innermost frame.
    innermost: &'static [usize],
    caller: usize,
    code: usize,
    instruction: usize,
    /// Where a code object's instructions start, if a frame points into them instead of counting.
    bytecode: Option<usize>,
    /// The function's name follows it.
    file_name: usize,
    /// The bytes before the characters of an ASCII string. Others have more.
    ascii_header: usize,
    unicode_header: usize,
}

#[rustfmt::skip]
const LAYOUTS: [Layout; 6] = [
    Layout { version: "3.10.", innermost: &[24], caller: 24, code: 32, instruction: 96, bytecode: None, file_name: 104, ascii_header: 48, unicode_header: 72 },
    Layout { version: "3.11.", innermost: &[56, 8], caller: 48, code: 32, instruction: 56, bytecode: Some(184), file_name: 112, ascii_header: 48, unicode_header: 72 },
    Layout { version: "3.12.", innermost: &[56, 0], caller: 8, code: 0, instruction: 56, bytecode: Some(192), file_name: 112, ascii_header: 40, unicode_header: 56 },
    Layout { version: "3.13.", innermost: &[72], caller: 8, code: 0, instruction: 56, bytecode: Some(200), file_name: 112, ascii_header: 40, unicode_header: 56 },
    Layout { version: "3.14.", innermost: &[72], caller: 8, code: 0, instruction: 56, bytecode: Some(208), file_name: 112, ascii_header: 40, unicode_header: 56 },
    Layout { version: "3.15.", innermost: &[72], caller: 8, code: 0, instruction: 56, bytecode: Some(208), file_name: 112, ascii_header: 40, unicode_header: 56 },
];

struct Interpreter {
    layout: &'static Layout,
    thread_state: extern "C" fn() -> usize,
    is_finalizing: extern "C" fn() -> c_int,
    line_at: unsafe extern "C" fn(usize, c_int) -> c_int,
    code_type: usize,
    string_type: usize,
}

fn symbol(name: &CStr) -> Option<*mut c_void> {
    // SAFETY: the name is a C string. The program must not find our error in `dlerror`.
    unsafe {
        let address = libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr());
        if address.is_null() {
            libc::dlerror();
        }
        (!address.is_null()).then_some(address)
    }
}

/// # Safety
/// `object` has a field of type `T` at `offset`.
unsafe fn field<T: Copy>(object: usize, offset: usize) -> T {
    // SAFETY: the caller's promise.
    unsafe { ((object + offset) as *const T).read() }
}

impl Interpreter {
    #[inline]
    fn get() -> Option<&'static Self> {
        INTERPRETER.intern(mix(1, 1), Self::find)?.as_ref()
    }

    #[cold]
    #[allow(clippy::missing_transmute_annotations)]
    fn find() -> Option<Self> {
        // SAFETY: each function gets the signature that Python.h gives it.
        unsafe {
            let version: extern "C" fn() -> *const c_char = transmute(symbol(c"Py_GetVersion")?);
            let version = CStr::from_ptr(version()).to_str().ok()?;
            let code_type = symbol(c"PyCode_Type")? as usize;
            // Builds without the GIL, and some that trace references, lay objects out differently.
            if field::<usize>(code_type, TYPE) != symbol(c"PyType_Type")? as usize {
                return None;
            }
            let is_finalizing = symbol(c"Py_IsFinalizing").or_else(|| symbol(c"_Py_IsFinalizing"));
            Some(Self {
                layout: LAYOUTS
                    .iter()
                    .find(|layout| version.starts_with(layout.version))?,
                thread_state: transmute(symbol(c"PyGILState_GetThisThreadState")?),
                is_finalizing: transmute(is_finalizing?),
                line_at: transmute(symbol(c"PyCode_Addr2Line")?),
                code_type,
                string_type: symbol(c"PyUnicode_Type")? as usize,
            })
        }
    }

    #[inline]
    fn calls(&'static self) -> impl Iterator<Item = Call> {
        let layout = self.layout;
        // SAFETY: the offsets are of pointers in this thread's own state and frames.
        let follow = |from, offset| Some(unsafe { field(from, offset) }).filter(|&to| to != 0);
        // At exit the interpreter frees the states of threads that still run.
        let state = ((self.is_finalizing)() == 0).then(|| (self.thread_state)());
        let innermost = state
            .filter(|&state| state != 0)
            .and_then(|state| layout.innermost.iter().copied().try_fold(state, follow));
        successors(innermost, move |&frame| follow(frame, layout.caller))
            .take(DEPTH)
            .map(move |frame| {
                // SAFETY: the offsets are those of the frame's code and position.
                let (code, position) = unsafe {
                    let position = match layout.bytecode {
                        Some(_) => field(frame, layout.instruction),
                        None => field::<u32>(frame, layout.instruction) as usize,
                    };
                    (field::<usize>(frame, layout.code), position)
                };
                Call {
                    interpreter: self,
                    frame,
                    code: code & !REFERENCE_TAGS,
                    position,
                }
            })
    }

    /// # Safety
    /// `string` is a live object.
    unsafe fn text(&self, string: usize) -> Option<String> {
        const LENGTH: usize = 16;
        const STATE: usize = 32;
        const COMPACT: u32 = 1 << 5;
        const ASCII: u32 = 1 << 6;
        // SAFETY: the characters of a compact string follow its header.
        unsafe {
            if field::<usize>(string, TYPE) != self.string_type {
                return None;
            }
            let state = Some(field::<u32>(string, STATE)).filter(|state| state & COMPACT != 0)?;
            let header = if state & ASCII == 0 {
                self.layout.unicode_header
            } else {
                self.layout.ascii_header
            };
            let width = (state >> 2 & 7).max(1) as usize;
            let length = field::<usize>(string, LENGTH).min(LONGEST_NAME);
            let bytes = slice::from_raw_parts((string + header) as *const u8, length * width);
            let character = |unit: &[u8]| {
                let point = unit
                    .iter()
                    .rfold(0, |point, &byte| point << 8 | u32::from(byte));
                char::from_u32(point).unwrap_or(char::REPLACEMENT_CHARACTER)
            };
            Some(bytes.chunks(width).map(character).collect())
        }
    }
}

/// A Python call of this thread. It is valid until the thread returns to the interpreter.
pub(crate) struct Call {
    interpreter: &'static Interpreter,
    frame: usize,
    code: usize,
    /// The address of its instruction, or else the index.
    position: usize,
}

impl Call {
    /// The string objects that name its file and its function. None if it runs no code object.
    #[inline]
    fn names(&self) -> Option<[usize; 2]> {
        let Interpreter {
            layout, code_type, ..
        } = *self.interpreter;
        // SAFETY: the frame keeps the object alive, and a code object holds both names.
        unsafe {
            (self.code != 0 && field::<usize>(self.code, TYPE) == code_type)
                .then(|| field(self.code, layout.file_name))
        }
    }

    /// Tells places apart without reading their code, which is rarely in the processor's cache.
    #[inline]
    fn rough_key(&self) -> u64 {
        (self.code.rotate_left(32) ^ self.position) as u64
    }

    /// Tells places apart, even when new code has the address of freed code.
    #[inline]
    fn key(&self) -> u64 {
        let names = self.names().unwrap_or_default();
        let start = mix(1, self.rough_key());
        names.iter().fold(start, |key, &name| mix(key, name as u64))
    }

    pub fn frame(&self) -> Option<&'static Frame> {
        let names = self.names()?;
        let describe = || {
            let offset = match self.interpreter.layout.bytecode {
                Some(start) => self.position.wrapping_sub(self.code + start),
                None => self.position * 2,
            };
            // SAFETY: the code object is alive, and holds both names.
            let ([file, function], line) = unsafe {
                (
                    names.map(|name| self.interpreter.text(name)),
                    (self.interpreter.line_at)(self.code, offset.try_into().unwrap_or(-1)),
                )
            };
            Frame {
                function,
                file,
                line: Some(line.try_into().unwrap_or(0)),
                ..Frame::default()
            }
        };
        // Python 3.12 marks each entry from C with a frame of its own.
        PLACES
            .intern(self.key(), describe)
            .filter(|frame| frame.file.as_deref() != Some("<shim>"))
    }
}

/// The calling thread's Python calls, innermost first.
#[inline]
pub(crate) fn calls() -> impl Iterator<Item = Call> {
    Interpreter::get().into_iter().flat_map(Interpreter::calls)
}

/// Tells the calling thread's Python stack from others, if it has one.
#[inline]
pub(crate) fn stack_key() -> Option<u64> {
    thread_local!(static FRAMES: [Cell<usize>; DEPTH] = const { [const { Cell::new(0) }; DEPTH] });
    FRAMES.with(|last| {
        // Each frame leads to the next, so they would come from memory one by one. Most lie where
        // those of the last stack did.
        for frame in last.iter().map(Cell::get).take_while(|&frame| frame != 0) {
            for field in [frame, frame + FRAME_BYTES - 1] {
                // SAFETY: a prefetch reads nothing, and x86-64 always has it.
                unsafe { _mm_prefetch::<_MM_HINT_T0>(field as *const i8) };
            }
        }
        let mut calls = calls().zip(last).map(|(call, last)| {
            last.set(call.frame);
            call
        });
        let inner = calls.by_ref().take(EXACT_DEPTH).map(|call| call.key());
        let inner = inner.reduce(mix)?;
        Some(calls.fold(inner, |key, call| mix(key, call.rough_key())))
    })
}

/// An address in the interpreter's machine code, or zero.
pub(crate) fn code_address() -> u64 {
    Interpreter::get().map_or(0, |interpreter| interpreter.line_at as usize as u64)
}
