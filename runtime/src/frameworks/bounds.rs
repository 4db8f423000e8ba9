//! Tells the registry, and the kernels' table, which tensor is at an alias.

use std::mem::offset_of;

use gpusafe_stacks::StackId;
use gpusafe_uapi::device::Entry;

use super::shelf::Alias;
use crate::cuda::driver::cuStreamWriteValue64_v2;
use crate::cuda::{self, Entered};
use crate::objects::{Object, Source, State};
use crate::process::Runtime;

/// Puts a tensor of `size` bytes at `alias`, and gives it.
pub fn at_alias(runtime: &Runtime, alias: Alias, size: u64, allocated: StackId) -> Object {
    let (block, options) = (alias.block, &runtime.options);
    let (base, pages) = (
        alias.start + block.offset(size, options.alignment, options.guard_side),
        block.pages(),
    );
    let tensor = Object {
        extent: alias.start..alias.start + (pages.end - pages.start),
        placed: true,
        device: alias.device.into(),
        ..Object::new(base, size, Source::Tensor, allocated)
    };
    if !(alias.published && runtime.objects.write().revive(base, size, allocated)) {
        publish(runtime, alias, tensor.clone());
    }
    tensor
}

/// Tells running kernels that the last tensor of `alias` is gone. If it was live, it ends in `state`.
pub fn withdraw(runtime: &Runtime, alias: Alias, state: State) {
    let mut objects = runtime.objects.write();
    if let Some(base) = objects.owner(alias.start).map(|tensor| tensor.base) {
        objects.end(base, state);
        objects.withdraw(base);
    }
}

/// Makes `tensor` the object at `alias`. Queued kernels may yet look the one before it up, so the
/// table's entry changes in stream order.
fn publish(runtime: &Runtime, alias: Alias, tensor: Object) {
    let (base, size) = (tensor.base, tensor.size);
    let looked_up = runtime.history.lock().any_looked_up();
    let mut objects = runtime.objects.write();
    let before = objects
        .owner(base)
        .filter(|_| objects.tables.slot(base).size & Entry::DEAD == 0);
    let same = before.map(|before| (before.base, before.size) == (base, size));
    let (Some(same), Some(tables)) = (
        same.filter(|&same| same || looked_up),
        runtime.shared.writable_tables(),
    ) else {
        return objects.insert(tensor);
    };
    objects.succeed(tensor);
    if same {
        return;
    }
    let entry = tables + (objects.tables.lend_slot(base) - offset_of!(Entry, size)) as u64;
    drop(objects);
    let _relaxed = cuda::Relaxed::new();
    let write = |offset: usize, value| {
        // SAFETY: the address is in the alias's own entry, which outlives its stream's work.
        unsafe { cuStreamWriteValue64_v2(alias.stream, entry + offset as u64, value, 0) }
    };
    let queued = Entered::new(alias.context).and_then(|_entered| {
        write(offset_of!(Entry, base), base).and_then(|()| write(offset_of!(Entry, size), size))
    });
    if queued.is_err() {
        runtime.objects.write().tables.set_slot(base, size);
    }
}
