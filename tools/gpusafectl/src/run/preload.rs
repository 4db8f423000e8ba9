//! Finding the runtime library, and naming it so that the dynamic loader understands.

use std::env;
use std::ffi::OsString;
use std::fs::{self, Permissions};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

pub const VARIABLE: &str = "LD_PRELOAD";
const LIBRARY: &str = "libgpusafe.so";

/// A path of the runtime that is valid while this lives.
pub struct Preload {
    library: PathBuf,
    _link_folder: Option<TempDir>,
}

impl Preload {
    /// The library beside this executable.
    pub fn find() -> Result<Self> {
        let executable = env::current_exe().context("cannot find the path of gpusafectl")?;
        let library = executable.with_file_name(LIBRARY);
        ensure!(
            library.is_file(),
            "{} is missing: `cargo build --release` makes it, and it must stay beside gpusafectl",
            library.display()
        );
        if can_be_listed(&library) {
            return Ok(Self {
                library,
                _link_folder: None,
            });
        }
        Self::link(&library).context("cannot make a temporary link to the runtime")
    }

    fn link(target: &Path) -> Result<Self> {
        let parent = Some(env::temp_dir()).filter(|folder| can_be_listed(folder));
        let folder = TempDir::with_prefix_in("gpusafe-", parent.unwrap_or("/tmp".into()))?;
        // A descendant may switch to another user.
        fs::set_permissions(folder.path(), Permissions::from_mode(0o755))?;
        let library = folder.path().join(LIBRARY);
        symlink(target, &library)?;
        Ok(Self {
            library,
            _link_folder: Some(folder),
        })
    }

    /// The variable through which NVTX finds the runtime, unless the user has named another tool.
    pub fn nvtx(&self) -> Option<(&'static str, &Path)> {
        const INJECTION: &str = "NVTX_INJECTION64_PATH";
        env::var_os(INJECTION)
            .is_none()
            .then_some((INJECTION, &self.library))
    }

    /// The user's own preloads, some of which must come first, and then this runtime and no other.
    pub fn value(&self) -> OsString {
        let inherited = env::var_os(VARIABLE).unwrap_or_default();
        let mut entries: Vec<_> = inherited
            .as_bytes()
            .split(|byte| b" :".contains(byte))
            .filter(|entry| !entry.is_empty() && !entry.ends_with(LIBRARY.as_bytes()))
            .collect();
        entries.push(self.library.as_os_str().as_bytes());
        OsString::from_vec(entries.join(&b':'))
    }
}

/// The loader splits its list at blanks and colons, expands `$`, and has no way to quote.
fn can_be_listed(path: &Path) -> bool {
    let special = |byte| b" :$".contains(byte);
    path.is_absolute() && !path.as_os_str().as_bytes().iter().any(special)
}
