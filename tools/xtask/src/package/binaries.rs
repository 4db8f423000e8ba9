//! Builds what the packages hold, against an old glibc so that it runs on old systems.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::NOTICES;
use crate::folders::{cached, empty_folder, target_folder};
use crate::{cargo, output, succeed, toolkit};

/// Released binaries need no newer glibc than 2.28, that of RHEL 8 and Debian 10.
const GLIBC_MINOR: u32 = 28;

/// The C compiler and linker for releases. This machine's libgcc_s wants a newer glibc than the
/// sysroot has, but it is not the one that the binaries will run with.
const COMPILER: &str = r#"#!/bin/sh
root="$(dirname "$0")/glibc-2.28/x86_64-conda-linux-gnu/sysroot"
exec cc --sysroot="$root" -B"$root/usr/lib64" -L"$root/usr/lib64" -Wl,--allow-shlib-undefined "$@"
"#;

const LOADER_FLAGS: &str = "-O2 -Wall -Wextra -Werror -ffreestanding -fPIC -shared -nostartfiles \
    -s -Wl,-z,initfirst,-z,now,-z,noseparate-code,-z,defs packaging/loader/loader.c";
/// A 32-bit program gets an empty library, where ld.so would complain of a 64-bit one.
const EMPTY_FLAGS: &str = "-m32 -shared -nostdlib -s -Wl,-z,noseparate-code -x c /dev/null";

const NOTICES_TOOL: &str = "cargo-3pl@0.2.0";
const NOTICES_INTRODUCTION: &str = "\
gpusafe's binaries contain Rust's standard library (MIT OR Apache-2.0, by the Rust Project's
contributors) and SQLite (public domain). The crates below are linked into them, or build or test them.
";

/// A folder of binaries and their notices, ready to be packed.
pub struct Binaries {
    folder: PathBuf,
    /// They need glibc 2.`glibc_minor`.
    pub glibc_minor: u32,
}

impl Binaries {
    pub fn build(work: &Path, debug: bool) -> Result<Self> {
        // The packages have the runtime as a file, so gpusafectl need not carry it.
        let mut build = cargo("build --locked --no-default-features");
        let (compiler, built) = if debug {
            ("cc".into(), target_folder()?.join("debug"))
        } else {
            let compiler = old_compiler(work)?;
            build.args(["--release", "--target-dir"]).arg(work);
            build.env("CC", &compiler);
            build.env("CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_LINKER", &compiler);
            (compiler, work.join("release"))
        };
        succeed(&mut build)?;

        let folder = work.join("binaries");
        empty_folder(&folder)?;
        for (name, flags) in [
            // Its symbols name the frames in the report of `gpusafectl demo`.
            ("gpusafectl", "--mode=755"),
            ("gpusafed", "--mode=755 --strip"),
            ("libgpusafe.so", "--mode=644 --strip"),
        ] {
            let mut install = Command::new("install");
            install.args(flags.split(' '));
            succeed(install.arg(built.join(name)).arg(&folder))?;
        }
        for (name, flags) in [("loader.so", LOADER_FLAGS), ("empty32.so", EMPTY_FLAGS)] {
            let mut cc = Command::new(&compiler);
            succeed(cc.args(flags.split(' ')).arg("-o").arg(folder.join(name)))?;
            fs::set_permissions(folder.join(name), Permissions::from_mode(0o644))?;
        }

        let glibc_minor = newest_glibc(&folder)?;
        ensure!(
            debug || glibc_minor <= GLIBC_MINOR,
            "the binaries in {} need glibc 2.{glibc_minor}",
            folder.display()
        );
        fs::write(folder.join(NOTICES), notices(work)?)?;
        Ok(Self {
            folder,
            glibc_minor: glibc_minor.max(GLIBC_MINOR),
        })
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.join(name)
    }
}

/// The licence files of every crate that the workspace uses, as cargo-3pl gathers them.
fn notices(work: &Path) -> Result<String> {
    let tool = cached(work.join(NOTICES_TOOL), |root| {
        succeed(
            cargo("install --locked --debug --root")
                .arg(root)
                .arg(NOTICES_TOOL),
        )
    })?;
    let mut gather = Command::new(tool.join("bin/cargo-3pl"));
    gather.args(["3pl", "--target", "x86_64-unknown-linux-gnu"]);
    Ok(format!("{NOTICES_INTRODUCTION}\n{}", output(&mut gather)?))
}

/// A conda prefix with glibc 2.28, and a libgcc_s that runs on it.
pub fn old_glibc() -> Result<PathBuf> {
    let folder = target_folder()?.join(format!("package/glibc-2.{GLIBC_MINOR}"));
    cached(folder, |folder| {
        // micromamba refuses a folder that exists.
        fs::remove_dir(folder)?;
        let sysroot = format!("sysroot_linux-64=2.{GLIBC_MINOR}");
        toolkit::conda_forge(folder, &[&sysroot, "libgcc"])
    })
    .context("cannot fetch the old glibc that releases are built for: install micromamba")
}

fn old_compiler(work: &Path) -> Result<PathBuf> {
    old_glibc()?;
    let compiler = work.join("cc");
    fs::write(&compiler, COMPILER)?;
    fs::set_permissions(&compiler, Permissions::from_mode(0o755))?;
    Ok(compiler)
}

/// The highest minor version among the glibc symbols that the files in `folder` use.
fn newest_glibc(folder: &Path) -> Result<u32> {
    let mut readelf = Command::new("readelf");
    readelf.args(["--wide", "--version-info"]);
    for file in fs::read_dir(folder)? {
        readelf.arg(file?.path());
    }
    let listing = output(readelf.env("LC_ALL", "C"))?;
    let minors = listing.split("Name: GLIBC_").skip(1).map(|rest| {
        let version = rest.split_whitespace().next().unwrap_or_default();
        let minor = version.split('.').nth(1).and_then(|it| it.parse().ok());
        minor.with_context(|| format!("the binaries need GLIBC_{version}"))
    });
    let minors = minors.collect::<Result<Vec<u32>>>()?;
    minors.into_iter().max().context("readelf shows no glibc")
}
