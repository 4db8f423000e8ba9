//! Host stacks: cheap to capture, and symbolised only for a report.

use gpusafe_report::Frame;

/// Names a captured stack. The default is the empty stack.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct StackId(u32);

/// The stack of the calling thread.
pub fn capture() -> StackId {
    StackId::default()
}

/// The program's own frames of a stack, innermost first.
pub fn resolve(_stack: StackId) -> Vec<Frame> {
    Vec::new()
}
