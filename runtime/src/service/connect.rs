//! Finds the daemon: at its socket, or from a container through the kernel module.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use gpusafe_mmu::AddressSpace;
use gpusafe_uapi::protocol::{DEADLINE, DEFAULT_SOCKET, SOCKET_VARIABLE};
use gpusafe_uapi::shim;
use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, UnixAddr, sockopt};
use nix::unistd::Uid;

/// Where a daemon is expected.
pub enum Route {
    /// The user named this socket.
    Named(PathBuf),
    /// The machine's own service.
    System,
}

impl Route {
    /// The route for the `socket` option, or none on a machine with no sign of the service.
    pub fn find(option: Option<&Path>) -> Option<Self> {
        let variable = std::env::var_os(SOCKET_VARIABLE);
        let named = option.or(variable.as_deref().map(Path::new));
        match named.and_then(|path| std::path::absolute(path).ok()) {
            Some(path) => Some(Self::Named(path)),
            None => [DEFAULT_SOCKET, shim::DEVICE]
                .iter()
                .any(|path| Path::new(path).exists())
                .then_some(Self::System),
        }
    }

    pub fn socket(&self) -> &Path {
        match self {
            Self::Named(path) => path,
            Self::System => Path::new(DEFAULT_SOCKET),
        }
    }

    pub fn connect(&self, uvm: Option<&AddressSpace>) -> io::Result<UnixStream> {
        dial(self.socket()).or_else(|error| match (self, uvm) {
            (Self::System, Some(uvm)) => shim::connect(shim::DEVICE, uvm.as_fd())
                .map(UnixStream::from)
                .or(Err(error)),
            _ => Err(error),
        })
    }
}

fn dial(path: &Path) -> io::Result<UnixStream> {
    let flags = SockFlag::SOCK_CLOEXEC;
    let stream = socket::socket(AddressFamily::Unix, SockType::Stream, flags, None)?;
    let stream = UnixStream::from(stream);
    // Bounds the wait for room in the listener's queue.
    stream.set_write_timeout(Some(DEADLINE))?;
    socket::connect(stream.as_raw_fd(), &UnixAddr::new(path)?)?;
    let listener = socket::getsockopt(&stream, sockopt::PeerCredentials)?.uid();
    if is_trusted(Uid::from_raw(listener)) {
        Ok(stream)
    } else {
        let reason = format!("user {listener} listens there, who is neither root nor this user");
        Err(io::Error::new(ErrorKind::PermissionDenied, reason))
    }
}

/// The listener gets this process's GPU memory, so it cannot be just anyone.
fn is_trusted(listener: Uid) -> bool {
    /// How the host's root looks from inside a user namespace.
    const UNMAPPED: Uid = Uid::from_raw(65534);
    let in_namespace = || {
        let whole = ["0", "0", "4294967295"];
        std::fs::read_to_string("/proc/self/uid_map")
            .is_ok_and(|map| !map.split_whitespace().eq(whole))
    };
    listener.is_root() || listener == Uid::effective() || listener == UNMAPPED && in_namespace()
}
