//! The virtual machine: software emulation, no network, no disk, and the tests as its init.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use super::kernel::Kernel;
use crate::folders::target_folder;
use crate::{cargo, output, succeed};

const PROGRAMS: [&str; 3] = ["gpusafe-shim-tests", "gpusafed", "gpusafectl"];

/// The guest's last words if all went well.
const PASSED: &str = "shim tests: all passed";

/// Only a hung guest takes this long.
const LIMIT_SECONDS: &str = "400";

/// Any warning, oops or damage to the heap stops the guest.
const KERNEL_OPTIONS: &str = "console=ttyS0 quiet rdinit=/bin/gpusafe-shim-tests panic=-1 \
    oops=panic panic_on_warn=1 panic_on_taint=0x20 slub_debug=FZP no_timer_check preempt=full";

/// The programs that run in the guest.
pub fn build_programs() -> Result<Vec<PathBuf>> {
    let packages = PROGRAMS.map(|name| format!("--package={name}"));
    succeed(cargo("build --no-default-features").args(packages))?;
    let folder = target_folder()?.join("debug");
    Ok(PROGRAMS.map(|name| folder.join(name)).into())
}

/// Puts `programs`, and the libraries that they need, under `root`.
pub fn furnish(root: &Path, programs: &[PathBuf]) -> Result<()> {
    let bin = root.join("bin");
    fs::create_dir_all(&bin)?;
    succeed(
        Command::new("install")
            .arg("--strip")
            .args(programs)
            .arg(bin),
    )?;
    let listing = output(Command::new("ldd").args(programs))?;
    let libraries = listing
        .split_whitespace()
        .filter(|word| !word.ends_with(':'));
    for library in libraries.filter_map(|word| word.strip_prefix('/')) {
        let copy = root.join(library);
        fs::create_dir_all(copy.parent().context("a library has no folder")?)?;
        fs::copy(Path::new("/").join(library), copy)?;
    }
    Ok(())
}

/// Runs the tests that match `filter` on `kernel`, with `root` as the file system.
pub fn boot(kernel: &Kernel, root: &Path, filter: Option<&str>) -> Result<()> {
    let initramfs = root.with_extension("cpio");
    let mut pack = Command::new("sh");
    pack.args([
        "-c",
        "chmod -R a+rX . && find . | cpio --quiet -o -H newc -R 0:0",
    ]);
    succeed(pack.current_dir(root).stdout(File::create(&initramfs)?))?;

    let mut qemu = Command::new("timeout");
    qemu.args([
        "--foreground",
        LIMIT_SECONDS,
        "qemu-system-x86_64",
        "-accel",
        // With a thread for each CPU, QEMU can run a stale breakpoint in code that the kernel has
        // just patched, as it does to turn a tracepoint on or off, and the guest panics.
        "tcg,thread=single",
    ]);
    qemu.args([
        "-nodefaults",
        "-nic",
        "none",
        "-display",
        "none",
        "-serial",
        "stdio",
    ]);
    qemu.args(["-no-reboot", "-smp", "2", "-m", "1024"]);
    qemu.arg("-kernel")
        .arg(kernel.image())
        .arg("-initrd")
        .arg(initramfs);
    let filter = filter.unwrap_or_default();
    qemu.arg("-append")
        .arg(format!("{KERNEL_OPTIONS} -- {filter}"));
    eprintln!("+ {qemu:?}");
    let mut guest = qemu.stdin(Stdio::null()).stdout(Stdio::piped()).spawn()?;
    let mut passed = false;
    for line in BufReader::new(guest.stdout.take().context("no console")?).split(b'\n') {
        let line = line?;
        let line = String::from_utf8_lossy(&line);
        println!("{}: {}", kernel.release, line.trim_end());
        passed |= line.starts_with(PASSED);
    }
    let status = guest.wait()?;
    ensure!(
        passed && status.success(),
        "the shim's tests failed on Linux {} (QEMU ended with {status})",
        kernel.release
    );
    Ok(())
}
