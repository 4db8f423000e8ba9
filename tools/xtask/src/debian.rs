//! Fetches from Debian's archive into the build folder.
//!
//! Needs apt and Debian's keyring, but no root. It installs nothing, and leaves the system's
//! package lists alone.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};

use crate::folders::{cached, target_folder};
use crate::{output, succeed};

/// The source package of NVIDIA's open kernel modules.
pub const NVIDIA_PACKAGE: &str = "nvidia-open-gpu-kernel-modules";
pub const NVIDIA_VERSION: &str = "550.163.01";

pub const MIRROR: &str = "http://deb.debian.org/";
pub const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";

/// A private copy of some package lists.
pub struct Archive(PathBuf);

impl Archive {
    /// Each of `sources` is a kind (`deb` or `deb-src`), and a path, suite and component.
    pub fn open(folder: &Path, sources: &[(&str, &str)]) -> Result<Self> {
        fs::create_dir_all(folder.join("lists/partial"))?;
        let lines = sources.iter().map(|(kind, place)| {
            format!("{kind} [arch=amd64 signed-by={KEYRING}] {MIRROR}{place}\n")
        });
        fs::write(folder.join("sources.list"), lines.collect::<String>())?;
        let archive = Self(folder.to_owned());
        succeed(archive.apt("apt-get").args(["update", "--error-on=any"]))?;
        Ok(archive)
    }

    fn apt(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        let folder = self.0.display();
        command.current_dir(&self.0).env("LC_ALL", "C").args([
            "--quiet".to_owned(),
            "-oDir::Etc::SourceParts=-".to_owned(),
            "-oDir::State::Status=/dev/null".to_owned(),
            "-oAcquire::Retries=3".to_owned(),
            format!("-oDir::Etc::SourceList={folder}/sources.list"),
            format!("-oDir::State::Lists={folder}/lists"),
            format!("-oDir::Cache={folder}"),
        ]);
        command
    }

    /// The packages that `package` cannot do without.
    pub fn dependencies(&self, package: &str) -> Result<Vec<String>> {
        let text = output(self.apt("apt-cache").args(["depends", package]))?;
        let names = text
            .lines()
            .filter_map(|line| line.strip_prefix("  Depends: "));
        Ok(names.map(str::to_owned).collect())
    }

    /// Puts the files of `packages` under `root`, and runs none of their scripts.
    pub fn unpack(&self, packages: &[String], root: &Path) -> Result<()> {
        succeed(self.apt("apt-get").arg("download").args(packages))?;
        for entry in fs::read_dir(&self.0)? {
            let path = entry?.path();
            if path.extension().is_some_and(|ending| ending == "deb") {
                let unpacked = succeed(Command::new("dpkg-deb").arg("-x").arg(&path).arg(root));
                fs::remove_file(path)?;
                unpacked?;
            }
        }
        Ok(())
    }
}

/// The unpacked source of NVIDIA's open kernel modules.
pub fn nvidia_source() -> Result<PathBuf> {
    let work = target_folder()?.join("nvidia-source");
    cached(work.join(NVIDIA_VERSION), |source| {
        let archive = Archive::open(&work, &[("deb-src", "debian trixie contrib")])?;
        let download = ["source", "--download-only", "--tar-only", NVIDIA_PACKAGE];
        succeed(archive.apt("apt-get").args(download))?;
        let tarball = work.join(format!("{NVIDIA_PACKAGE}_{NVIDIA_VERSION}.orig.tar.xz"));
        ensure!(
            tarball.exists(),
            "Debian no longer ships {NVIDIA_PACKAGE} {NVIDIA_VERSION}"
        );
        let mut tar = Command::new("tar");
        succeed(
            tar.current_dir(source)
                .args(["--strip-components=1", "-xf"])
                .arg(tarball),
        )
    })
}
