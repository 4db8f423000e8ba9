//! Adds the part of the device library that the checks call.

use super::Result;
use crate::pipeline::Context;

pub fn link(context: &mut Context<'_, '_>) -> Result {
    let Context {
        editor,
        library,
        plan,
        ..
    } = context;
    let linked = library.finish(plan.sites.len());
    plan.env_symbol = linked.env_symbol;
    plan.hits_symbol = linked.hits_symbol;
    plan.uses_heap = linked.uses_heap;
    editor.insert(0, &linked.text)
}
