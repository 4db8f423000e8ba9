//! Code that a framework loads only to time it.

use std::cell::Cell;

thread_local!(pub static TUNING: Cell<bool> = const { Cell::new(false) });

/// Whether this thread is timing one of the candidates for a kernel. XLA tries dozens, on buffers of
/// its own, and then compiles and loads the best anew. Checks would take minutes to add, and would
/// sway its choice.
pub fn is_tuning() -> bool {
    TUNING.get()
}
