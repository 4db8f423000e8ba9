//! The commands that look at a server: `status`, `events` and `doctor`.

pub mod doctor;
pub mod events;
mod facts;
pub mod status;
mod table;
mod time;

use std::env;
use std::path::PathBuf;

use gpusafe_control::Client;
use gpusafe_uapi::protocol::{DEFAULT_SOCKET, SOCKET_VARIABLE};

#[derive(clap::Args)]
#[group(skip)]
pub struct Arguments {
    /// The daemon's socket [default: $GPUSAFE_SOCKET, or /run/gpusafe/gpusafed.sock]
    #[arg(long, value_name = "PATH")]
    socket: Option<PathBuf>,
    /// Print JSON, one object a line
    #[arg(long)]
    json: bool,
}

impl Arguments {
    fn named_socket(&self) -> Option<PathBuf> {
        let variable = env::var_os(SOCKET_VARIABLE).filter(|path| !path.is_empty());
        self.socket.clone().or(variable.map(PathBuf::from))
    }

    fn client(&self) -> Client {
        Client::new(self.named_socket().unwrap_or(DEFAULT_SOCKET.into()))
    }
}
