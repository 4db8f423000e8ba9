//! Holds the decoder, and the code that the rewriter makes, against NVIDIA's disassembler.

pub mod agreement;
pub mod nvdisasm;
pub mod survey;
