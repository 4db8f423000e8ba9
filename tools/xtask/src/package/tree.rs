//! The files of a package, laid out before they are packed.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use super::VERSION;
use crate::folders::empty_folder;
use crate::succeed;

pub struct Tree(PathBuf);

impl Tree {
    pub fn new(root: PathBuf) -> Result<Self> {
        empty_folder(&root)?;
        Ok(Self(root))
    }

    pub fn root(&self) -> &Path {
        &self.0
    }

    /// The folder at `place`, which is made if need be.
    pub fn folder(&self, place: impl AsRef<Path>) -> Result<PathBuf> {
        let folder = self.0.join(place);
        fs::create_dir_all(&folder)?;
        Ok(folder)
    }

    fn file(&self, place: &str) -> Result<PathBuf> {
        self.folder(Path::new(place).parent().context("no file is named")?)?;
        Ok(self.0.join(place))
    }

    /// Copies `source` into `folder`, under its own name.
    pub fn copy(&self, source: impl AsRef<Path>, folder: &str) -> Result<()> {
        let source = source.as_ref();
        let name = source.file_name().context("no file is named")?;
        fs::copy(source, self.folder(folder)?.join(name))
            .with_context(|| format!("cannot copy {}", source.display()))?;
        Ok(())
    }

    pub fn write(&self, place: &str, text: &str) -> Result<()> {
        Ok(fs::write(self.file(place)?, text)?)
    }

    pub fn link(&self, place: &str, target: &str) -> Result<()> {
        Ok(symlink(target, self.file(place)?)?)
    }

    /// Copies `template`, with the version for `@VERSION@` and each of `values` for its `@KEY@`.
    pub fn fill_in(
        &self,
        template: impl AsRef<Path>,
        place: &str,
        values: &[(&str, &str)],
    ) -> Result<()> {
        let mut text = fs::read_to_string(&template)?;
        for (key, value) in values.iter().chain(&[("VERSION", VERSION)]) {
            text = text.replace(&format!("@{key}@"), value);
        }
        self.write(place, &text)?;
        let mode = fs::metadata(template)?.permissions().mode();
        let permissions = Permissions::from_mode(mode);
        Ok(fs::set_permissions(self.0.join(place), permissions)?)
    }

    /// Makes the modes the same whatever the builder's umask.
    pub fn set_modes(&self) -> Result<()> {
        let mut chmod = Command::new("chmod");
        succeed(chmod.args(["-R", "u=rwX,go=rX,ug-s"]).arg(&self.0))
    }
}
