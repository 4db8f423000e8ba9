//! The Debian packages. Their descriptions and scripts are in `packaging/debian`.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::{Binaries, NOTICES, Tree, VERSION};
use crate::{output, succeed};

/// All that DKMS needs.
pub const SHIM_SOURCES: [&str; 3] = ["dkms.conf", "kmod-shim", "uapi/include"];

/// Each file, and the folder that it goes into.
const FILES: [(&str, &str); 7] = [
    ("include/gpusafe.h", "usr/include"),
    ("packaging/fleet/cdi.yaml", "usr/share/gpusafe"),
    ("packaging/fleet/install-on-node", "usr/share/gpusafe"),
    ("packaging/system/60-gpusafe.rules", "usr/lib/udev/rules.d"),
    ("packaging/system/gpusafed.8", "usr/share/man/man8"),
    (
        "packaging/system/gpusafed.service",
        "usr/lib/systemd/system",
    ),
    ("packaging/system/gpusafed.toml", "etc/gpusafe"),
];

const COMPLETIONS: [(&str, &str); 3] = [
    ("bash", "bash-completion/completions/gpusafectl"),
    ("fish", "fish/vendor_completions.d/gpusafectl.fish"),
    ("zsh", "zsh/vendor-completions/_gpusafectl"),
];

/// What builds of ld.so mean by `$LIB` in the entry of `gpusafectl opt-in`, and what each gets.
const LOADERS: [(&str, &str); 5] = [
    ("lib/x86_64-linux-gnu", "loader.so"),
    ("lib64", "loader.so"),
    ("lib", "loader.so"),
    ("lib/i386-linux-gnu", "empty32.so"),
    ("lib32", "empty32.so"),
];

pub fn main_package(binaries: &Binaries, tree: &Tree, dist: &Path) -> Result<()> {
    let gpusafectl = binaries.path("gpusafectl");
    tree.copy(&gpusafectl, "usr/bin")?;
    tree.copy(binaries.path("gpusafed"), "usr/sbin")?;
    for name in ["libgpusafe.so", "loader.so", "empty32.so"] {
        tree.copy(binaries.path(name), "usr/lib/gpusafe")?;
    }
    // Links, since a static AddressSanitizer refuses a mapped file that has this name.
    for (lib, name) in LOADERS {
        let up = "../".repeat(lib.split('/').count() + 1);
        let place = format!("usr/lib/gpusafe/preload/{lib}/not-libasan.so");
        tree.link(&place, &format!("{up}{name}"))?;
    }
    for (source, folder) in FILES {
        tree.copy(source, folder)?;
    }
    let manual = tree.folder("usr/share/doc/gpusafe")?;
    succeed(Command::new("cp").args(["-rT", "docs"]).arg(manual))?;
    tree.copy("CHANGELOG.md", "usr/share/doc/gpusafe")?;
    tree.copy(binaries.path(NOTICES), "usr/share/doc/gpusafe")?;
    for (shell, place) in COMPLETIONS {
        let script = output(Command::new(&gpusafectl).args(["completions", shell]))?;
        tree.write(&format!("usr/share/{place}"), &script)?;
    }
    let pages = tree.folder("usr/share/man/man1")?;
    succeed(Command::new(&gpusafectl).arg("man-pages").arg(pages))?;
    let pages = tree.folder("usr/share/man")?;
    succeed(Command::new("gzip").arg("-9nr").arg(pages))?;
    let glibc = format!("2.{}", binaries.glibc_minor);
    pack("gpusafe", tree, &[("GLIBC", &glibc)], dist)
}

pub fn dkms_package(tree: &Tree, dist: &Path) -> Result<()> {
    ensure!(
        fs::read_to_string("dkms.conf")?.contains(&format!("PACKAGE_VERSION=\"{VERSION}\"")),
        "set PACKAGE_VERSION in dkms.conf to {VERSION}"
    );
    let sources = tree.folder(format!("usr/src/gpusafe-{VERSION}"))?;
    let mut copy = Command::new("cp");
    succeed(
        copy.args(["-r", "--parents"])
            .args(SHIM_SOURCES)
            .arg(sources),
    )?;
    pack("gpusafe-dkms", tree, &[], dist)
}

fn pack(name: &str, tree: &Tree, values: &[(&str, &str)], dist: &Path) -> Result<()> {
    let licences = [
        "gpusafe is licensed under Apache-2.0 or MIT, at your choice. The former is in\n\
         /usr/share/common-licenses/Apache-2.0, and the latter follows.\n\n",
        &fs::read_to_string("LICENSE-MIT")?,
    ];
    tree.write(
        &format!("usr/share/doc/{name}/copyright"),
        &licences.concat(),
    )?;

    let shell = |script| {
        output(
            Command::new("sh")
                .args(["-c", script])
                .current_dir(tree.root()),
        )
    };
    let sums = shell("find usr -type f -exec md5sum {} + | sort -k2")?;
    let size = shell("du -sk --apparent-size . | cut -f1")?;
    tree.write("DEBIAN/md5sums", &sums)?;
    let values = [values, &[("SIZE", size.trim())]].concat();
    for file in fs::read_dir(format!("packaging/debian/{name}"))? {
        let file = file?;
        let place = format!("DEBIAN/{}", file.file_name().display());
        tree.fill_in(file.path(), &place, &values)?;
    }
    tree.set_modes()?;
    let mut dpkg = Command::new("dpkg-deb");
    dpkg.args(["--root-owner-group", "-Zgzip", "-z6", "--build"]);
    succeed(dpkg.arg(tree.root()).arg(dist)).context("the Debian packages need dpkg")
}
