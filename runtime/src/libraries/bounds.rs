//! Holds an operand against the object that its pointer belongs to.

use super::operand::Operand;
use crate::findings::Span;
use gpusafe_memory::objects::{Object, Registry, Source};

pub enum Place {
    Inside,
    /// In memory that has no bounds, such as ordinary host memory. Null is left to the library too.
    Unknown,
    /// Beyond this object, or in it after its free; or near none.
    Outside(Option<Object>),
}

/// While some stream is `capturing`, the call may be one that runs only when a graph is launched.
pub fn place(objects: &Registry, operand: &Operand, capturing: bool) -> Place {
    let holds =
        |object: &Object, span: Span| object.is_live() && object.holds(span.address, span.length);
    let Some(object) = objects.innermost(operand.pointer) else {
        if objects.owns(operand.pointer) {
            return Place::Outside(objects.suspect(operand.pointer, 1).cloned());
        }
        return Place::Unknown;
    };
    // A stride may be the distance from one allocation to another.
    let is_held = |member: Span| {
        objects
            .innermost(member.address)
            .is_some_and(|object| holds(object, member))
    };
    match object.source {
        _ if holds(object, operand.span()) => Place::Inside,
        _ if operand
            .scattered()
            .is_some_and(|mut members| members.all(is_held)) =>
        {
            Place::Inside
        }
        // The rest of a partly registered buffer is ordinary host memory.
        Source::Registered => Place::Unknown,
        // By the time of the launch, a new allocation node or mapping may have these addresses.
        Source::Graph | Source::Mapped { .. } if capturing => Place::Unknown,
        _ => Place::Outside(Some(object.clone())),
    }
}
