//! The driver and GPUs of this machine, from the files that the kernel offers to every user.

use std::fs;
use std::path::{Path, PathBuf};

use serde::Serialize;

const DRIVER_FOLDER: &str = "proc/driver/nvidia";
const NVIDIA_VENDOR: &str = "0x10de";
const DISPLAY_CLASS: &str = "0x03";
/// The pipes of the MPS daemon, unless `CUDA_MPS_PIPE_DIRECTORY` moves them.
const MPS_FOLDER: &str = "tmp/nvidia-mps";
/// The devices by which a confidential virtual machine attests itself.
const ATTESTATION_DEVICES: [&str; 2] = ["sys/class/misc/tdx_guest", "sys/class/misc/sev-guest"];

/// What bears on gpusafe in a machine's set-up.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Machine {
    /// The version of NVIDIA's kernel driver, if it is loaded.
    pub driver: Option<String>,
    /// The GPUs that it drives.
    pub gpus: Vec<Gpu>,
    /// NVIDIA GPUs on the PCI bus, with a driver or without.
    pub cards: usize,
    /// Whether an MPS control daemon is up.
    pub mps: bool,
    /// Whether this is a confidential virtual machine.
    pub confidential: bool,
}

/// One GPU.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Gpu {
    /// As `nvidia-smi -L` has it. The driver learns it when the GPU is first used.
    pub uuid: Option<String>,
    /// The product's name.
    pub model: Option<String>,
    /// Its bus address.
    pub pci: String,
    /// Whether it is split into MIG instances.
    pub mig: bool,
}

impl Machine {
    /// This machine.
    pub fn inspect() -> Self {
        Self::under(Path::new("/"))
    }

    /// The feature, if any, that keeps gpusafe from editing page tables here.
    pub fn fallback(&self) -> Option<&'static str> {
        let causes = [
            (self.confidential, "confidential computing"),
            (self.gpus.iter().any(|gpu| gpu.mig), "MIG"),
            (self.mps, "MPS"),
        ];
        causes.into_iter().find_map(|(on, name)| on.then_some(name))
    }

    /// The machine whose `/proc`, `/sys` and `/tmp` are in `root`.
    pub fn under(root: &Path) -> Self {
        let driver = root.join(DRIVER_FOLDER);
        let is_card = |device: &PathBuf| {
            read(device.join("vendor")).starts_with(NVIDIA_VENDOR)
                && read(device.join("class")).starts_with(DISPLAY_CLASS)
        };
        let pipes = std::env::var_os("CUDA_MPS_PIPE_DIRECTORY");
        let pipes = pipes.map_or(root.join(MPS_FOLDER), PathBuf::from);
        let gpus = list(driver.join("gpus"));
        Self {
            driver: version(&read(driver.join("version"))),
            gpus: gpus.iter().map(|gpu| Gpu::read(&driver, gpu)).collect(),
            cards: (list(root.join("sys/bus/pci/devices")).into_iter())
                .filter(is_card)
                .count(),
            mps: pipes.join("control").exists(),
            confidential: ATTESTATION_DEVICES.iter().any(|it| root.join(it).exists()),
        }
    }
}

impl Gpu {
    fn read(driver: &Path, folder: &Path) -> Self {
        let information = read(folder.join("information"));
        let field = |key: &str| {
            let mut pairs = information.lines().filter_map(|line| line.split_once(':'));
            let (_, value) = pairs.find(|(name, _)| *name == key)?;
            Some(value.trim().to_owned())
        };
        let instances = field("Device Minor")
            .map(|minor| list(driver.join(format!("capabilities/gpu{minor}/mig"))));
        Self {
            uuid: field("GPU UUID").filter(|uuid| !uuid.contains('?')),
            model: field("Model"),
            pci: (folder.file_name().unwrap_or_default().to_string_lossy()).into_owned(),
            mig: instances.is_some_and(|instances| !instances.is_empty()),
        }
    }
}

/// The version in the driver's banner, whose other words differ between the open and closed builds.
fn version(banner: &str) -> Option<String> {
    let is_version =
        |word: &&str| word.contains('.') && word.split('.').all(|part| part.parse::<u32>().is_ok());
    let mut words = banner.lines().next()?.split_whitespace();
    words.find(is_version).map(str::to_owned)
}

fn read(file: PathBuf) -> String {
    fs::read_to_string(file).unwrap_or_default()
}

fn list(folder: PathBuf) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut paths: Vec<_> = entries.map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_banners_give_the_version() {
        for build in ["Open Kernel Module for x86_64", "x86_64 Kernel Module"] {
            let banner =
                format!("NVRM version: NVIDIA UNIX {build}  580.65.06  Jul 27\nGCC 12.2.0");
            assert_eq!(version(&banner).as_deref(), Some("580.65.06"));
        }
    }

    #[test]
    fn gpus_are_read_from_the_files_of_the_driver() {
        let root = tempfile::tempdir().unwrap();
        assert_eq!(Machine::under(root.path()), Machine::default());
        for (file, text) in [
            (
                "proc/driver/nvidia/gpus/0000:3b:00.0/information",
                "Model: \t\t NVIDIA H100\nGPU UUID: \t GPU-1234\nDevice Minor: \t 0\n",
            ),
            (
                "proc/driver/nvidia/gpus/0000:5e:00.0/information",
                "GPU UUID: \t GPU-????\nDevice Minor: \t 1\n",
            ),
            ("proc/driver/nvidia/capabilities/gpu1/mig/gi1/access", ""),
            ("sys/bus/pci/devices/a/vendor", "0x10de\n"),
            ("sys/bus/pci/devices/a/class", "0x030200\n"),
            ("sys/bus/pci/devices/switch/vendor", "0x10de\n"),
            ("sys/bus/pci/devices/switch/class", "0x068000\n"),
            ("sys/class/misc/tdx_guest", ""),
        ] {
            let file = root.path().join(file);
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, text).unwrap();
        }
        let machine = Machine::under(root.path());
        let gpus = machine.gpus.iter();
        let seen: Vec<_> = gpus.map(|it| (it.uuid.as_deref(), it.mig)).collect();
        assert_eq!(seen, [(Some("GPU-1234"), false), (None, true)]);
        assert_eq!(machine.gpus[0].model.as_deref(), Some("NVIDIA H100"));
        assert_eq!((machine.cards, machine.confidential), (1, true));
    }
}
