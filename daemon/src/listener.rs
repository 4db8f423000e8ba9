//! The socket that clients connect to.

use std::fs::{self, Permissions};
use std::io::ErrorKind;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use crate::server::Server;
use crate::spawn_vital;

/// After a failed `accept`, which means that descriptors or memory have run out.
pub const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// Removes the socket's file when it is dropped.
pub struct Listener {
    socket: UnixListener,
    path: PathBuf,
}

impl Listener {
    pub fn bind(path: &Path) -> Result<Self> {
        Self::try_bind(path)
            .with_context(|| format!("cannot listen on {} (--socket)", path.display()))
    }

    fn try_bind(path: &Path) -> Result<Self> {
        let folder = path.parent().filter(|it| !it.as_os_str().is_empty());
        if let Some(folder) = folder.filter(|folder| !folder.exists()) {
            fs::create_dir_all(folder)?;
            fs::set_permissions(folder, Permissions::from_mode(0o755))?;
        }
        if let Ok(file) = fs::symlink_metadata(path) {
            ensure!(file.file_type().is_socket(), "it exists and is no socket");
            match UnixStream::connect(path) {
                Ok(_) => bail!("another daemon listens there"),
                Err(error) if error.kind() == ErrorKind::ConnectionRefused => {
                    fs::remove_file(path)?
                }
                Err(error) => return Err(error.into()),
            }
        }
        let socket = UnixListener::bind(path)?;
        // Anyone may connect. The policy decides what each gets.
        fs::set_permissions(path, Permissions::from_mode(0o666))?;
        let path = path.to_owned();
        Ok(Self { socket, path })
    }

    /// Hands each connection to `server`, from a thread of its own.
    pub fn serve(&self, server: &Arc<Server>) -> Result<()> {
        let (socket, server) = (self.socket.try_clone()?, Arc::clone(server));
        spawn_vital("accept", move || {
            for stream in socket.incoming() {
                match stream {
                    Ok(stream) => server.admit(stream),
                    Err(_) => thread::sleep(ACCEPT_PAUSE),
                }
            }
        })
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}
