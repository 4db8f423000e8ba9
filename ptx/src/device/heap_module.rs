//! The device heap as a module of its own, for kernels that are checked in their machine code.

use super::{Library, template};
use crate::Options;

/// A variable with the addresses of the module's `malloc` and `free`.
pub const ENTRIES: &str = "gpusafe_heap_entries";
/// A kernel that calls both, and so has the registers and the stack that they need.
pub const CALLER: &str = "gpusafe_heap_caller";

/// The module's PTX, to be compiled as relocatable code for `sm`.
pub fn ptx(metadata_address: u64, sm: u32, version: (u32, u32)) -> String {
    let options = Options {
        metadata_address,
        relocatable: true,
        ..Options::default()
    };
    let settings = Library::new(&options, sm, version).settings(0);
    let settings: Vec<_> = settings
        .iter()
        .map(|(name, value)| (*name, value.as_str()))
        .collect();
    let own = [
        ("own_externs", ""),
        ("context", ", env, native, tag, hits"),
        (
            "context_parameters",
            ", .reg .b64 env, .reg .b64 native, .reg .b64 tag, .reg .b64 hits",
        ),
        ("env", "env"),
        ("env_space", "local"),
        ("tag", "tag"),
        ("hits", "hits"),
        ("weak", ""),
        ("resolve", "heap_resolve"),
        ("record", "heap_record"),
        ("malloc", "heap_malloc"),
        ("free", "heap_free"),
        ("entries", ENTRIES),
        ("caller", CALLER),
    ];
    let mut text = format!(
        ".version {}.{}\n.target sm_{sm}\n.address_size 64\n",
        version.0, version.1
    );
    for part in [
        include_str!("resolve.ptx"),
        include_str!("record.ptx"),
        include_str!("malloc.ptx"),
        include_str!("free.ptx"),
        include_str!("heap_entries.ptx"),
    ] {
        template::expand(&mut text, part, &[&own, &settings]);
    }
    text
}
