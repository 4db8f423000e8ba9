//! `libgpusafe.so`: the preloaded runtime.
//!
//! [`interpose`] brings driver calls here. [`memory`] serves and tracks allocations, [`modules`]
//! swaps GPU code for checked code, [`launch`] hands bounds to kernels, [`libraries`] checks the
//! operands of calls into NVIDIA's libraries, and [`findings`] turns what the GPU and the hardware
//! report into findings.

#[cfg(not(all(target_os = "linux", target_arch = "x86_64", target_env = "gnu")))]
compile_error!("the runtime supports x86-64 Linux with glibc");

mod contexts;
mod cuda;
mod findings;
mod frameworks;
mod gpus;
mod interpose;
mod launch;
mod libraries;
mod memory;
mod metadata;
mod mirror;
mod modules;
mod pools;
mod process;
mod service;
