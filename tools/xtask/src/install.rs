//! `cargo xtask test-install`: makes the packages, and runs `tests/install` on them.
//!
//! The Debian packages go only into copies of a root that debootstrap makes in the build folder.

use std::os::unix::fs::MetadataExt;
use std::panic::resume_unwind;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{fs, thread};

use anyhow::Result;

use crate::debian::{Archive, KEYRING, MIRROR};
use crate::folders::{cached, target_folder};
use crate::shim::kernel::{self, Kernel};
use crate::{package, python, succeed};

const REQUIREMENTS: [&str; 2] = ["--requirement", "tests/install/requirements.txt"];
/// What the packages and the tests want in the root. The last two bring 32-bit programs and ASan.
const PACKAGES: &str = "systemd udev man-db iproute2 dkms libc6-dev libc6-i386 libasan8";
/// Has the JSON schema of CDI.
const CDI_PACKAGE: &str =
    "golang-github-container-orchestrated-devices-container-device-interface-dev";

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    package: package::Arguments,
    /// Arguments for pytest, such as `-k wheel`
    #[arg(last = true)]
    pytest: Vec<String>,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let work = target_folder()?.join("install");
    // Making the root is mostly waiting, so it goes beside the build.
    let (dist, debian) = thread::scope(|scope| {
        let debian = scope.spawn(|| debian(&work));
        (package::run(&arguments.package), debian.join())
    });
    let (dist, debian) = (dist?, debian.unwrap_or_else(|it| resume_unwind(it))?);

    let python = python::provide(&REQUIREMENTS)?;
    let mut pytest = Command::new(&python);
    if debian.is_some() {
        // The tests' mounts must not outlive them, even if they are killed.
        pytest = Command::new("unshare");
        pytest.arg("--mount").arg(python);
    }
    pytest.args("-m pytest tests/install -ra -n2 --dist=loadfile -pno:cacheprovider".split(' '));
    pytest.arg("--basetemp").arg(work.join("scratch"));
    pytest.arg("--dist-dir").arg(dist);
    pytest.arg("--cdi-source").arg(cdi_source(&work)?);
    if !arguments.package.debug {
        pytest.arg("--old-glibc").arg(package::old_glibc()?);
    }
    if let Some((kernel, root)) = debian {
        pytest.arg("--debian-root").arg(root);
        pytest.arg("--kernel").arg(kernel.image());
    }
    succeed(pytest.args(&arguments.pytest))
}

/// None unless this is run as root. The tests that need them then show as skipped.
fn debian(work: &Path) -> Result<Option<(Kernel, PathBuf)>> {
    if fs::metadata("/proc/self")?.uid() != 0 {
        return Ok(None);
    }
    let kernel = kernel::provide(kernel::SERIES[0])?;
    let root = root(work, &kernel)?;
    Ok(Some((kernel, root)))
}

fn cdi_source(work: &Path) -> Result<PathBuf> {
    cached(work.join("cdi"), |folder| {
        Archive::open(&work.join("apt"), &[("deb", "debian bookworm main")])?
            .unpack(&[CDI_PACKAGE.to_owned()], folder)
    })
}

/// Debian 12 with the headers of `kernel`, and nothing of gpusafe.
fn root(work: &Path, kernel: &Kernel) -> Result<PathBuf> {
    cached(work.join(format!("debian-{}", kernel.release)), |root| {
        // In a namespace of its own, no mount outlives it, even if it is interrupted.
        let isolated = || {
            let mut unshare = Command::new("unshare");
            unshare.args(["--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]);
            unshare.env("DEBIAN_FRONTEND", "noninteractive");
            unshare.env("LC_ALL", "C");
            unshare
        };
        let mut debootstrap = isolated();
        debootstrap.args(["debootstrap", "--variant=minbase", "--keyring", KEYRING]);
        succeed(
            debootstrap
                .arg("bookworm")
                .arg(root)
                .arg(MIRROR.to_owned() + "debian"),
        )?;

        let sources = kernel::SOURCES.map(|(kind, place)| format!("{kind} {MIRROR}{place}\n"));
        fs::write(root.join("etc/apt/sources.list"), sources.concat())?;
        fs::write(root.join("etc/dpkg/dpkg.cfg.d/quick"), "force-unsafe-io\n")?;
        // A proxy, for one, is needed inside as much as outside.
        let settings = crate::output(Command::new("apt-config").args(["dump", "Acquire"]))?;
        let settings = settings
            .lines()
            .filter(|line| line.contains("::Proxy") || line.contains("::Check-"));
        let settings: String = settings.map(|line| format!("{line}\n")).collect();
        fs::write(root.join("etc/apt/apt.conf.d/outside"), settings)?;
        let script = format!(
            "mount -t proc proc /proc && apt-get --quiet update --error-on=any &&
             echo 'man-db man-db/auto-update boolean false' | debconf-set-selections &&
             apt-get install --quiet --yes --no-install-recommends {PACKAGES} linux-headers-{} &&
             apt-get clean && rm -r /var/lib/apt/lists/*",
            kernel.release
        );
        succeed(
            isolated()
                .arg("chroot")
                .arg(root)
                .args(["sh", "-c", &script]),
        )
    })
}
