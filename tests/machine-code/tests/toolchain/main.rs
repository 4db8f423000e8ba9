//! The rewriter on what nvcc makes, for each GPU that it knows.

mod bounds;
mod damage;
mod heap;
mod hopper;
mod plans;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Mutex;

use gpusafe_machine_code_tests::survey;
use gpusafe_sass::Rewritten;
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
    let optimised = GPUS.map(|sm| (sm, cubin(sm), false));
    let others = [
        (90, cubin_with(90, "-G"), false),
        (80, cubin(80), true),
        (90, cubin(90), true),
    ];
    for (sm, cubin, uninitialised) in optimised.into_iter().chain(others) {
        let mut survey = survey::Survey::default();
        survey.options.uninitialised = uninitialised;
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
