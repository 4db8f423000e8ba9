//! Everything that is read from a cubin: notes, kernels, PTX and line tables.
#![no_main]

use gpusafe_container::Cubin;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(cubin) = Cubin::parse(bytes) {
        let _ = (cubin.target(), cubin.virtual_sm(), cubin.options());
        let _ = (cubin.kernels(), cubin.ptx(), cubin.linked_ptx());
    }
});
