//! The cubin reader, the decoder and all passes after them. It needs cubins to start from.
#![no_main]

use gpusafe_container::Cubin;
use gpusafe_plan::{Launch, Resolved};
use gpusafe_sass::{Environment, Offline, Options, rewrite};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok((sm, kernels)) =
        Cubin::parse(bytes).and_then(|cubin| Ok((cubin.target().sm, cubin.kernels()?)))
    else {
        return;
    };
    for kernel in kernels.iter().take(4) {
        if let Ok(rewritten) = rewrite(bytes, sm, &kernel.name, &Options::default(), &mut Offline) {
            let launch = Launch {
                grid: [3, 1, 2],
                block: [64, 2, 1],
                dynamic_shared: 256,
                params: &[0x80; 256],
                meets_unknown: false,
            };
            let environment = Environment {
                tables: 0,
                heap: 0,
                variables: &rewritten.variables,
                static_shared: 16,
                cluster_blocks: 2,
                launch: 0,
            };
            let mut resolve = |base| Resolved::live(base, 4096);
            rewritten
                .plan
                .prepare(&launch, &environment, &mut resolve, &mut Vec::new());
        }
    }
});
