//! Runs the machine-code tests on PyTorch's own kernels.

use std::process::Command;

use anyhow::Result;

use crate::folders::{cached, target_folder};
use crate::{cargo, output, succeed, toolkit};

const TORCH: &str = "torch==2.11.0";
const LIBRARY: &str = "torch/lib/libtorch_cuda.so";
/// The share of the kernels in a sample.
const SAMPLE: &str = "0.01";

#[derive(clap::Args)]
pub struct Arguments {
    /// Take every kernel, and not just a sample
    #[arg(long)]
    all: bool,
    /// Take the code for these GPUs
    #[arg(long, value_name = "N,...", default_value = "80,86,90")]
    sm: String,
    /// Picks the sample
    #[arg(long, default_value_t = 1)]
    seed: u64,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let folder = cached(
        target_folder()?
            .join("corpus")
            .join(TORCH.replace("==", "-")),
        |folder| {
            eprintln!("+ fetching {TORCH}");
            let download = "-m pip download --quiet --disable-pip-version-check --no-deps --only-binary :all: \
                        --python-version 3.12 --platform manylinux_2_28_x86_64";
            output(
                Command::new("python3")
                    .args(download.split_whitespace())
                    .arg(TORCH)
                    .arg("--dest")
                    .arg(folder),
            )?;
            let unpack = "import glob, os, sys, zipfile; [wheel] = glob.glob('*.whl'); \
                      zipfile.ZipFile(wheel).extract(sys.argv[1]); os.remove(wheel)";
            output(
                Command::new("python3")
                    .args(["-c", unpack, LIBRARY])
                    .current_dir(folder),
            )
            .map(drop)
        },
    )?;
    let mut survey = cargo("run --release --package gpusafe-machine-code-tests --");
    survey.args(["--sm", &arguments.sm, "--seed", &arguments.seed.to_string()]);
    survey.args(["--share", if arguments.all { "1" } else { SAMPLE }]);
    succeed(
        survey
            .arg(folder.join(LIBRARY))
            .env(toolkit::VARIABLE, toolkit::provide()?),
    )
}
