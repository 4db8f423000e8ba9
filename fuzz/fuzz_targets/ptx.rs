//! The PTX parser. A kernel that is cut out of a valid module must parse too.
#![no_main]

use gpusafe_ptx::ir::parse;
use gpusafe_ptx::split::Split;

libfuzzer_sys::fuzz_target!(|text: &str| {
    let Ok(module) = parse(text) else {
        return;
    };
    let split = Split::new(&module, &Default::default());
    for (kernel, _) in split.kernels() {
        if let Some(part) = split.text(text, kernel) {
            parse(&part).expect("the part is PTX");
        }
    }
});
