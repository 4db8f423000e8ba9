//! Adapters for the frameworks that cache GPU memory, so that each tensor or array has its own bounds.

pub mod arrays;
mod pytorch;
mod vtable;

pub use pytorch::attach;
