//! What the shim's tests need of this machine.

use std::env;
use std::ffi::OsStr;

use anyhow::{Result, ensure};

/// Each program, or file if it has a path, and the Debian package that has it.
const NEEDS: [(&str, &str); 13] = [
    ("apt-get", "apt"),
    ("dpkg-deb", "dpkg"),
    (crate::debian::KEYRING, "debian-archive-keyring"),
    ("tar", "tar"),
    ("unxz", "xz-utils"),
    ("make", "make"),
    ("gcc-12", "gcc-12"),
    ("strip", "binutils"),
    ("/usr/lib/x86_64-linux-gnu/libelf.so.1", "libelf1"),
    ("modinfo", "kmod"),
    ("find", "findutils"),
    ("cpio", "cpio"),
    ("qemu-system-x86_64", "qemu-system-x86"),
];

/// Names all that is missing, before minutes go into downloads and builds.
pub fn check() -> Result<()> {
    let mut path = env::var_os("PATH").unwrap_or_default();
    // DKMS is given these too.
    path.push(":/usr/sbin:/sbin");
    check_in(&path, &NEEDS)
}

fn check_in(path: &OsStr, needs: &[(&str, &str)]) -> Result<()> {
    let is_there = |name: &str| env::split_paths(path).any(|folder| folder.join(name).is_file());
    let missing = needs.iter().copied().filter(|(name, _)| !is_there(name));
    let (names, packages): (Vec<_>, Vec<_>) = missing.unzip();
    ensure!(
        names.is_empty(),
        "test-shim needs {}; run `sudo apt-get install {}`",
        names.join(", "),
        packages.join(" ")
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_missing_tool_is_named_with_its_package() {
        let needs = [
            ("sh", "dash"),
            ("no-such", "one"),
            ("/bin/sh", "dash"),
            ("/no/such", "two"),
        ];
        let path = OsStr::new("/nowhere:/bin");
        assert_eq!(
            check_in(path, &needs).unwrap_err().to_string(),
            "test-shim needs no-such, /no/such; run `sudo apt-get install one two`"
        );
        check_in(path, &needs[..1]).unwrap();
    }
}
