//! The library, run in the evaluator.

mod assertions;
mod deferred;
mod frames;
mod heap;
mod linked;
mod permissive;
mod pools;
mod shared;
mod unwritten;
mod verdict;

use std::mem::offset_of;

use gpusafe_uapi::device::{Cause, Env, Record, Space};

use gpusafe_evaluator::Gpu;
use gpusafe_ptx::Options;
use gpusafe_ptx::device::Library;

fn write_pair(gpu: &mut Gpu, at: u64, pair: [u64; 2]) {
    gpu.write(at, pair.map(u64::to_le_bytes).as_flattened());
}

fn options() -> Options {
    Options {
        metadata_address: Gpu::METADATA,
        tag: 7,
        ..Options::default()
    }
}

/// A module whose kernel `k` runs what `body` writes, with its parameters in `%a0` to `%a3`.
fn module(body: impl FnOnce(&mut Library, &mut String)) -> String {
    let (mut library, mut code) = (Library::new(&options(), 90, (8, 0)), String::new());
    body(&mut library, &mut code);
    format!(
        ".version 8.0\n.target sm_90\n.address_size 64\n{}
        .entry k(.param .u64 a0, .param .u64 a1, .param .u64 a2, .param .u64 a3) {{
            .reg .b64 %a<4>, %rd<8>; .reg .b32 %r<4>; .reg .pred %p<2>;
            ld.param.u64 %a0, [a0]; ld.param.u64 %a1, [a1];
            ld.param.u64 %a2, [a2]; ld.param.u64 %a3, [a3];
            {code}
            ret;
        }}",
        library.finish(1).text
    )
}

/// `ptx` with a `definition` in place of the prototype of the function `name`.
fn with_stand_in(ptx: &str, name: &str, definition: &str) -> String {
    let module = gpusafe_ptx::ir::parse(ptx).unwrap();
    ptx.replace(&module.function(name).unwrap().to_string(), definition)
}

/// What a record says: its cause, space, and object.
type Finding = (Cause, Space, u64, u64);

fn finding(record: &Record) -> Finding {
    (
        Cause::from_wire(record.cause).unwrap(),
        Space::from_wire(record.space).unwrap(),
        record.object_base,
        record.object_size,
    )
}

/// The finding in the log, if there is one.
fn only_finding(gpu: &Gpu) -> Option<Finding> {
    let records = gpu.records();
    assert!(records.len() <= 1, "{records:?}");
    records.first().map(finding)
}

/// Does what the runtime does for a loaded module's `Env`.
fn point_at_heap(gpu: &mut Gpu) {
    let heap = gpu.heap;
    let env = gpu.symbol("__gpusafe_env_7").unwrap();
    gpu.write(env + offset_of!(Env, heap) as u64, &heap.to_le_bytes());
}
