//! The lifetimes of objects in GPU memory. It reaches CUDA only through traits, so it runs without a GPU.
//!
//! Each part uses only those before it: the [`driver`], the [`timeline`], the [`objects`], the [`mirror`]
//! and the [`heap`]. Their locks are taken in the order heap, mirror, timeline, objects.

pub mod driver;
pub mod heap;
pub mod mirror;
pub mod objects;
pub mod timeline;
