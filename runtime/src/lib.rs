//! `libgpusafe.so`: the preloaded runtime.
//!
//! [`memory`] serves and tracks allocations, [`modules`] swaps GPU code for checked code, [`launch`]
//! hands bounds to kernels, [`libraries`] checks the operands of calls into NVIDIA's libraries, and
//! [`findings`] turns what the GPU and the hardware report into findings. Each keeps its state in a
//! struct of its own, which names the parts that it uses. [`lifecycle`] puts them together.
//!
//! A module uses only those in the groups above its own. A test holds them to that.

#[cfg(not(all(target_os = "linux", target_arch = "x86_64", target_env = "gnu")))]
compile_error!("the runtime supports x86-64 Linux with glibc");

mod loader;
mod process;

mod cuda;

mod stop;

mod interpose;
mod metadata;
mod service;

mod mirror;

mod contexts;

mod captures;
mod gpus;

mod modules;

mod history;

mod findings;

mod libraries;
mod memory;

mod pools;

mod frameworks;
mod launch;

mod lifecycle;

mod lookup;
