//! Instrumentation, and the choice of a variant at launch. The text's length picks the options.
#![no_main]

use gpusafe_ptx::{Launch, Options, Resolved, instrument};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let options = Options {
        halt: text.len() & 1 == 0,
        relocatable: text.len() & 6 == 0,
        ..Options::default()
    };
    let Ok(instrumented) = instrument(text, &options) else {
        return;
    };
    for kernel in &instrumented.plan.kernels {
        for byte in [0, 1, 0x80, 0xff] {
            let launch = Launch {
                grid: [3, 1, 2],
                block: [64, 2, 1],
                dynamic_shared: 256,
                params: &[byte; 256],
                meets_unknown: false,
            };
            let mut resolve = |base| Resolved::live(base, 4096);
            kernel.prepare(&launch, &mut resolve, &mut Vec::new());
        }
    }
});
