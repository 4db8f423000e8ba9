//! The CUDA compiler that the tests need: an installed one, or one fetched into the build folder.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, io};

use anyhow::{Context, Result, bail, ensure};

use crate::folders::target_folder;
use crate::succeed;

/// Tells the tests the folder of nvcc and ptxas.
pub const VARIABLE: &str = "GPUSAFE_CUDA_BIN";
const RELEASE: &str = "13.0";

/// A way to install the compiler into a folder, and where in that folder its programs then are.
struct Source {
    name: &'static str,
    programs: &'static str,
    install: fn(&Path) -> Result<()>,
}

const SOURCES: [Source; 2] = [
    Source {
        name: "conda-forge",
        programs: "bin",
        install: from_conda_forge,
    },
    Source {
        name: "wheels",
        programs: "nvidia/cu13/bin",
        install: from_wheels,
    },
];

/// The folder of nvcc and ptxas.
pub fn provide() -> Result<PathBuf> {
    if let Some(chosen) = env::var_os(VARIABLE) {
        let chosen = std::path::absolute(chosen)?;
        let tools_run = version(&chosen).is_some();
        ensure!(
            tools_run,
            "{VARIABLE} names {}, where nvcc, ptxas or nvdisasm does not run",
            chosen.display()
        );
        return Ok(chosen);
    }
    let path = env::var_os("PATH").unwrap_or_default();
    let mut installed = env::split_paths(&path).chain(["/usr/local/cuda/bin".into()]);
    match installed.find(|folder| {
        version(folder).is_some_and(|text| text.contains(&format!("release {RELEASE},")))
    }) {
        Some(folder) => Ok(folder),
        None => fetch(&target_folder()?.join(format!("cuda-{RELEASE}"))),
    }
}

/// What nvcc says of itself, if it, ptxas and nvdisasm are in `folder`.
fn version(folder: &Path) -> Option<String> {
    let output = Command::new(folder.join("nvcc"))
        .arg("--version")
        .output()
        .ok()?;
    let usable = output.status.success()
        && ["ptxas", "nvdisasm"]
            .iter()
            .all(|tool| folder.join(tool).is_file());
    usable.then(|| String::from_utf8_lossy(&output.stdout).into_owned())
}

fn fetch(parent: &Path) -> Result<PathBuf> {
    // An interrupted download leaves no stamp, and is started again.
    let stamp = |source: &Source| parent.join(source.name).join("complete");
    let programs = |source: &Source| parent.join(source.name).join(source.programs);
    if let Some(source) = SOURCES
        .iter()
        .find(|source| stamp(source).exists() && version(&programs(source)).is_some())
    {
        return Ok(programs(source));
    }
    for source in &SOURCES {
        let folder = parent.join(source.name);
        if folder.exists() {
            fs::remove_dir_all(&folder)?;
        }
        let fetched = (source.install)(&folder)
            .and_then(|()| version(&programs(source)).context("its nvcc does not run"));
        match fetched {
            Ok(version) => {
                fs::write(stamp(source), version)?;
                return Ok(programs(source));
            }
            Err(error) => eprintln!("no CUDA {RELEASE} from {}: {error:#}", source.name),
        }
    }
    bail!("cannot fetch nvcc: install micromamba or pip, or name its folder in {VARIABLE}")
}

fn from_conda_forge(folder: &Path) -> Result<()> {
    // Unlike `cuda-nvcc`, this package brings no host compiler of its own.
    conda_forge(
        folder,
        &[
            "cuda-nvcc-impl",
            "cuda-nvdisasm",
            "cuda-nvtx-dev",
            &format!("cuda-version={RELEASE}"),
        ],
    )
}

/// Installs `packages` into `folder`.
pub fn conda_forge(folder: &Path, packages: &[&str]) -> Result<()> {
    let mut micromamba = Command::new("micromamba");
    micromamba.args([
        "create",
        "--yes",
        "--quiet",
        "--override-channels",
        "--channel",
        "conda-forge",
    ]);
    micromamba.args(packages);
    succeed(micromamba.arg("--prefix").arg(folder).stdout(io::stderr()))
}

fn from_wheels(folder: &Path) -> Result<()> {
    let wheels = [
        "cuda-nvcc",
        "cuda-crt",
        "cuda-runtime",
        "cuda-cccl",
        "cuda-nvdisasm",
        "nvtx",
        "nvvm",
    ];
    let mut pip = Command::new("python3");
    pip.args(["-m", "pip", "install", "--quiet", "--only-binary", ":all:"]);
    pip.args(wheels.map(|wheel| format!("nvidia-{wheel}=={RELEASE}.*")));
    succeed(pip.arg("--target").arg(folder).stdout(io::stderr()))?;
    // A wheel can hold no links, so it lacks the names under which the linker looks.
    let home = folder.join("nvidia/cu13");
    for (link, target) in [("lib64", "lib"), ("lib/libcudart.so", "libcudart.so.13")] {
        std::os::unix::fs::symlink(target, home.join(link))?;
    }
    Ok(())
}
