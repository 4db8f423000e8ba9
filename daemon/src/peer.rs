//! Who is at the other end of a socket, by the kernel's word.

use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;

use nix::sys::socket::{getsockopt, sockopt};

/// The process that connected, as it was then, in the daemon's namespaces.
#[derive(Debug)]
pub struct Peer {
    /// 0 if it lies outside the daemon's pid namespace.
    pub pid: u32,
    pub uid: u32,
    pub gid: u32,
    /// Its supplementary groups.
    pub groups: Vec<u32>,
    /// Readable once it has exited. Set by [`Peer::watch`], where the kernel allows.
    pub pidfd: Option<OwnedFd>,
}

impl Peer {
    pub fn of(stream: &UnixStream) -> io::Result<Self> {
        let credentials = getsockopt(stream, sockopt::PeerCredentials)?;
        Ok(Self {
            pid: credentials.pid().try_into().unwrap_or(0),
            uid: credentials.uid(),
            gid: credentials.gid(),
            groups: groups(stream)?,
            pidfd: None,
        })
    }

    pub fn is_in(&self, group: u32) -> bool {
        self.gid == group || self.groups.contains(&group)
    }

    /// Before Linux 6.5 the socket has no pidfd, and the pid must do.
    pub fn watch(&mut self, stream: &UnixStream) {
        self.pidfd = match getsockopt(stream, sockopt::PeerPidfd) {
            Err(nix::Error::ENOPROTOOPT) => open_pidfd(self.pid),
            pidfd => pidfd.ok(),
        };
    }
}

fn open_pidfd(pid: u32) -> Option<OwnedFd> {
    // SAFETY: the call touches no memory.
    let result = unsafe { libc::syscall(libc::SYS_pidfd_open, pid, 0) };
    let descriptor = RawFd::try_from(result).ok().filter(|fd| *fd >= 0)?;
    // SAFETY: it is new, so nothing else owns it.
    Some(unsafe { OwnedFd::from_raw_fd(descriptor) })
}

fn groups(stream: &UnixStream) -> io::Result<Vec<u32>> {
    let mut groups = Vec::<u32>::new();
    loop {
        let mut bytes = libc::socklen_t::try_from(size_of_val(&*groups)).unwrap_or(0);
        // SAFETY: the kernel writes at most `bytes` bytes, which is the size of `groups`.
        let result = unsafe {
            libc::getsockopt(
                stream.as_raw_fd(),
                libc::SOL_SOCKET,
                libc::SO_PEERGROUPS,
                groups.as_mut_ptr().cast(),
                &raw mut bytes,
            )
        };
        if result == 0 {
            return Ok(groups);
        }
        match nix::Error::last() {
            nix::Error::ERANGE => groups.resize(bytes as usize / size_of::<u32>(), 0),
            // Sandboxes such as gVisor do not tell. Only the primary group counts there.
            nix::Error::ENOPROTOOPT => return Ok(Vec::new()),
            other => return Err(other.into()),
        }
    }
}
