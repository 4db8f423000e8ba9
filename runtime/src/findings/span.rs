//! The memory that a call from the host touches.

use gpusafe_memory::objects::{Object, Registry, Source};
use gpusafe_report::Operation;

/// Finds the object whose bounds apply at an address.
pub type Finder = fn(&Registry, u64) -> Option<&Object>;

/// The bytes from the first that a call touches to the last.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    pub operation: Operation,
    pub address: u64,
    pub length: u64,
}

impl Span {
    pub fn new(operation: Operation, address: u64, length: u64) -> Self {
        Self {
            operation,
            address,
            length,
        }
    }

    /// `height` rows of `width` bytes, `pitch` bytes apart.
    pub fn rows(operation: Operation, address: u64, pitch: u64, width: u64, height: u64) -> Self {
        let empty = width == 0 || height == 0;
        Self::new(
            operation,
            address,
            if empty {
                0
            } else {
                pitch.saturating_mul(height - 1).saturating_add(width)
            },
        )
    }

    /// The object that this oversteps, or that is freed; `Some(None)` if it hits nothing at all.
    pub fn violation(&self, objects: &Registry, find: Finder) -> Option<Option<Object>> {
        if self.length == 0 {
            return None;
        }
        match find(objects, self.address) {
            // The rest of a partly registered buffer is ordinary host memory.
            Some(object) if object.source == Source::Registered => None,
            Some(object) => (!object.is_live() || !object.holds(self.address, self.length))
                .then(|| Some(object.clone())),
            None => objects
                .owns(self.address)
                .then(|| objects.suspect(self.address, 1).cloned()),
        }
    }
}
