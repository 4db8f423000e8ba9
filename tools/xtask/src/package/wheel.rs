//! The wheel: gpusafectl, the runtime and the pytest plugin.

use std::path::Path;
use std::process::Command;

use anyhow::Result;

use super::{Binaries, NOTICES, Tree, VERSION};
use crate::{python, succeed};

pub fn build(binaries: &Binaries, tree: &Tree, dist: &Path) -> Result<()> {
    // pip puts these in `bin` and `lib/gpusafe` of its prefix, as the Debian package has them.
    let data = format!("gpusafe-{VERSION}.data");
    tree.copy(binaries.path("gpusafectl"), &format!("{data}/scripts"))?;
    let libraries = format!("{data}/data/lib/gpusafe");
    tree.copy(binaries.path("libgpusafe.so"), &libraries)?;
    tree.copy("include/gpusafe.h", &format!("{data}/data/include"))?;
    tree.copy("packaging/wheel/pytest_gpusafe.py", "")?;

    let info = format!("gpusafe-{VERSION}.dist-info");
    let platform = format!("manylinux_2_{}_x86_64", binaries.glibc_minor);
    for name in ["METADATA", "WHEEL", "entry_points.txt"] {
        let (template, place) = (format!("packaging/wheel/{name}"), format!("{info}/{name}"));
        tree.fill_in(template, &place, &[("PLATFORM", &platform)])?;
    }
    let notices = binaries.path(NOTICES);
    for file in ["LICENSE-APACHE".as_ref(), "LICENSE-MIT".as_ref(), &*notices] {
        tree.copy(file, &format!("{info}/licenses"))?;
    }
    tree.set_modes()?;
    let mut pack = Command::new(python::provide(&["wheel>=0.43,<1"])?);
    pack.args(["-m", "wheel", "pack", "--dest-dir"]).arg(dist);
    succeed(pack.arg(tree.root()))
}
