//! What the corpus is made of, and how each part is fetched and turned into GPU code.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use super::Bench;
use crate::folders::{cached, target_folder};
use crate::output;

const TRITON: &str = "triton==3.6.0";
const CUTLASS: &str = "nvidia-cutlass==4.2.0.0";
/// For its headers only.
const CURAND: &str = "nvidia-curand-cu12==10.3.10.19";

/// Programs of ours that instantiate CUB and Thrust, with a target and whether they are in the slice.
const CUB_PROGRAMS: [(&str, &str, bool); 5] = [
    ("tests/bench/programs/cub_scan.cu", "75", true),
    ("tests/bench/programs/cub_sort.cu", "80", false),
    ("tests/legal/library/cub.cu", "100", false),
    ("tests/legal/library/thrust.cu", "75", false),
    ("tests/legal/library/thrust.cu", "90", false),
];

/// The same for CUTLASS's own examples.
#[rustfmt::skip]
const CUTLASS_EXAMPLES: [(&str, &str, bool); 7] = [
    ("cute/tutorial/hopper/wgmma_tma_sm90.cu", "90a", true),
    ("08_turing_tensorop_gemm/turing_tensorop_gemm.cu", "75", false),
    ("16_ampere_tensorop_conv2dfprop/ampere_tensorop_conv2dfprop.cu", "80", false),
    ("48_hopper_warp_specialized_gemm/48_hopper_warp_specialized_gemm.cu", "90a", false),
    ("57_hopper_grouped_gemm/57_hopper_grouped_gemm.cu", "90a", false),
    ("70_blackwell_gemm/70_blackwell_fp16_gemm.cu", "100a", false),
    ("79_blackwell_geforce_gemm/79a_blackwell_geforce_nvfp4_bf16_gemm.cu", "120a", false),
];

/// The kernels of `tests/corpus/triton_cubin.py`, with their targets in the slice and beyond it.
const TRITON_KERNELS: [(&str, &[u32], &[u32]); 5] = [
    ("matmul", &[90], &[80, 89, 100, 120]),
    ("attention", &[80, 90], &[89, 100, 120]),
    ("softmax", &[120], &[75, 90]),
    ("tma_matmul", &[], &[90, 100, 120]),
    ("specialised_matmul", &[90], &[100]),
];

/// One module of GPU code.
pub struct Sample {
    /// Its row in the table.
    pub group: &'static str,
    /// Unique, and fit to name a file.
    pub name: String,
    origin: Origin,
}

enum Origin {
    Nvcc {
        source: PathBuf,
        target: &'static str,
        includes: Vec<PathBuf>,
    },
    Triton {
        kernel: &'static str,
        sm: u32,
        packages: PathBuf,
    },
}

/// The folder into which a pinned wheel is unpacked.
fn unpacked(wheel: &str) -> Result<PathBuf> {
    let folder = target_folder()?
        .join("corpus")
        .join(wheel.replace("==", "-"));
    cached(folder, |folder| {
        eprintln!("+ fetching {wheel}");
        let install = "-m pip install --quiet --disable-pip-version-check --no-deps --no-compile --only-binary :all:";
        output(
            Command::new("python3")
                .args(install.split(' '))
                .arg(wheel)
                .arg("--target")
                .arg(folder),
        )
        .map(drop)
    })
}

/// Fetches what the slice, or `all` of the corpus, needs. Samples that take long come first.
pub fn gather(all: bool) -> Result<Vec<Sample>> {
    let mut samples = Vec::new();
    let cutlass = unpacked(CUTLASS)?.join("cutlass_library/source");
    let folders = ["include", "tools/util/include", "examples/common"];
    let mut headers = Vec::from(folders.map(|folder| cutlass.join(folder)));
    if all {
        // The larger examples fill their matrices with it.
        headers.push(unpacked(CURAND)?.join("nvidia/curand/include"));
    }
    for (group, programs, folder, includes) in [
        (
            "CUTLASS",
            &CUTLASS_EXAMPLES[..],
            &*cutlass.join("examples"),
            &headers[..],
        ),
        ("CUB and Thrust", &CUB_PROGRAMS[..], Path::new(""), &[]),
    ] {
        for &(file, target, _) in programs.iter().filter(|&&(.., in_slice)| all || in_slice) {
            let source = folder.join(file);
            let name = format!(
                "{}-{target}",
                source.file_stem().unwrap_or_default().display()
            );
            let origin = Origin::Nvcc {
                source,
                target,
                includes: includes.to_vec(),
            };
            samples.push(Sample {
                group,
                name,
                origin,
            });
        }
    }
    for (kernel, slice, beyond) in TRITON_KERNELS {
        for &sm in slice.iter().chain(beyond.iter().filter(|_| all)) {
            samples.push(Sample::triton(kernel, sm)?);
        }
    }
    Ok(samples)
}

impl Sample {
    pub fn triton(kernel: &'static str, sm: u32) -> Result<Self> {
        Ok(Self {
            group: "Triton",
            name: format!("{kernel}-{sm}"),
            origin: Origin::Triton {
                kernel,
                sm,
                packages: unpacked(TRITON)?,
            },
        })
    }

    /// Compiles it, and gives the file that holds it.
    pub(super) fn image(&self, bench: &Bench) -> Result<PathBuf> {
        let image = bench.scratch.join(format!("{}.image", self.name));
        let mut command;
        match &self.origin {
            Origin::Nvcc {
                source,
                target,
                includes,
            } => {
                command = Command::new(bench.toolkit.join("nvcc"));
                command.args(
                    "-ccbin g++ -std=c++17 -w -DNDEBUG --expt-relaxed-constexpr -fatbin".split(' '),
                );
                command.arg(format!(
                    "-gencode=arch=compute_{target},code=[sm_{target},compute_{target}]"
                ));
                for folder in includes {
                    command.arg("-I").arg(folder);
                }
                command.arg(source).arg("-o");
            }
            Origin::Triton {
                kernel,
                sm,
                packages,
            } => {
                command = Command::new("python3");
                command.args([
                    "-B",
                    "tests/corpus/triton_cubin.py",
                    kernel,
                    &sm.to_string(),
                ]);
                command
                    .env("PYTHONPATH", packages)
                    .env("TRITON_HOME", &bench.scratch);
            }
        }
        output(command.arg(&image))?;
        Ok(image)
    }
}
