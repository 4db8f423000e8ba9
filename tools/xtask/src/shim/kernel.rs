//! The Debian kernels that the shim is tested on.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};

use crate::debian::Archive;
use crate::folders::{cached, target_folder};

/// Each series, and what follows `linux-image-` in the package that leads to its latest release.
/// The cloud flavour is small, and has a serial console built in.
pub const SERIES: [(&str, &str); 2] = [("6.1", "cloud-amd64"), ("6.12", "6.12-cloud-amd64")];

pub const SOURCES: [(&str, &str); 2] = [
    ("deb", "debian bookworm main"),
    ("deb", "debian-security bookworm-security main"),
];

/// A kernel, with its headers and DKMS, unpacked under `root`.
pub struct Kernel {
    /// As `uname -r` gives it.
    pub release: String,
    pub root: PathBuf,
}

impl Kernel {
    pub fn image(&self) -> PathBuf {
        self.root.join(format!("boot/vmlinuz-{}", self.release))
    }

    pub fn dkms(&self) -> PathBuf {
        self.root.join("usr/sbin/dkms")
    }

    pub fn headers(&self) -> PathBuf {
        self.root
            .join(format!("usr/src/linux-headers-{}", self.release))
    }
}

/// The kernel of one of [`SERIES`], fetched on first use.
pub fn provide((series, flavour): (&str, &str)) -> Result<Kernel> {
    let work = target_folder()?.join("shim");
    let root = cached(work.join(format!("linux-{series}")), |root| {
        let archive = Archive::open(&work.join("apt"), &SOURCES)?;
        archive.unpack(&packages(&archive, flavour)?, root)
    })?;
    let release = fs::read_dir(root.join("boot"))?
        .flatten()
        .find_map(|file| {
            Some(
                file.file_name()
                    .to_str()?
                    .strip_prefix("vmlinuz-")?
                    .to_owned(),
            )
        })
        .with_context(|| format!("{} has no kernel", root.display()))?;
    let kernel = Kernel { release, root };
    relocate(&kernel)?;
    Ok(kernel)
}

/// DKMS, the image, the headers, and the parts of Linux that those depend on.
fn packages(archive: &Archive, flavour: &str) -> Result<Vec<String>> {
    let mut packages = vec!["dkms".to_owned()];
    let mut pending = vec![
        format!("linux-image-{flavour}"),
        format!("linux-headers-{flavour}"),
    ];
    while let Some(package) = pending.pop() {
        let needed = archive.dependencies(&package)?.into_iter().filter(|name| {
            let mut parts = ["image", "binary", "headers", "kbuild"].iter();
            parts.any(|part| name.starts_with(&format!("linux-{part}-")))
        });
        pending.extend(needed.filter(|name| !packages.contains(name)));
        packages.push(package);
    }
    Ok(packages)
}

/// Points what was unpacked at itself, instead of at the system.
fn relocate(kernel: &Kernel) -> Result<()> {
    for (file, folder) in [
        (kernel.headers().join("Makefile"), " /usr/src/"),
        (kernel.dkms(), " /etc/dkms/"),
    ] {
        let moved = format!(" {}{}", kernel.root.display(), folder.trim_start());
        fs::write(&file, fs::read_to_string(&file)?.replace(folder, &moved))?;
    }
    // With this file, a build also makes type information, which needs pahole.
    let types = kernel.headers().join("vmlinux");
    if types.exists() {
        fs::remove_file(types)?;
    }
    // Given a way to sign, DKMS would make a key on this machine, and might enrol it.
    Ok(fs::write(
        kernel.root.join("etc/dkms/framework.conf"),
        "sign_file=/nonexistent\n",
    )?)
}
