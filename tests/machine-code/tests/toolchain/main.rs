//! The rewriter on what nvcc makes, for each GPU that it knows.

mod bounds;
mod damage;
mod device_runtime;
mod heap;
mod hopper;
mod plans;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Mutex;

use gpusafe_machine_code_tests::survey;
use gpusafe_sass::{Options, Rewritten};
use gpusafe_suite::nvcc::{Build, Nvcc};

const GPUS: [u32; 4] = [80, 86, 89, 90];

fn cubin_with(sm: u32, flag: &str) -> &'static [u8] {
    static BUILT: Mutex<BTreeMap<String, &[u8]>> = Mutex::new(BTreeMap::new());
    let name = format!("kernels-{sm}{flag}.cubin");
    BUILT
        .lock()
        .unwrap()
        .entry(name.clone())
        .or_insert_with(|| {
            let flags = [
                "-cubin",
                flag,
                "-gencode",
                &format!("arch=compute_{sm},code=sm_{sm}"),
            ];
            let build = Build {
                output: Path::new(env!("CARGO_TARGET_TMPDIR")).join(name),
                sources: vec![
                    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/toolchain/kernels.cu"),
                ],
                flags: flags.map(str::to_owned).into(),
            };
            Nvcc::find().unwrap().build(&build).unwrap();
            std::fs::read(build.output).unwrap().leak()
        })
}

fn cubin(sm: u32) -> &'static [u8] {
    cubin_with(sm, "-O3")
}

fn rewrite(sm: u32, kernel: &str) -> Rewritten {
    survey::rewrite(cubin(sm), sm, kernel)
        .unwrap_or_else(|refusal| panic!("{kernel} for sm_{sm}: {refusal}"))
}

#[test]
fn nvdisasm_agrees_with_the_decoder_and_reads_what_is_written() {
    let optimised = GPUS.map(|sm| (sm, cubin(sm), Options::default()));
    let uninitialised = Options {
        uninitialised: true,
        ..Options::default()
    };
    let permissive = Options {
        halts: false,
        permissive: true,
        ..Options::default()
    };
    let others = [
        (90, cubin_with(90, "-G"), Options::default()),
        (80, cubin(80), uninitialised),
        (90, cubin(90), uninitialised),
        (80, cubin(80), permissive),
        (90, cubin(90), permissive),
    ];
    for (sm, cubin, options) in optimised.into_iter().chain(others) {
        let mut survey = survey::Survey::default();
        survey.options = options;
        survey
            .add(cubin, |kernel| Some(matches!(kernel, "heap" | "divided")))
            .unwrap();
        survey.finish(sm).unwrap();
        assert!(
            survey.rewritten > 12 && survey.partial == 0 && survey.complaints.is_empty(),
            "sm_{sm}: {survey}"
        );
    }
}
