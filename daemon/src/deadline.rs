//! A time limit on a whole exchange. A socket's own limit starts anew with every byte.

use std::io::{self, ErrorKind, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{MsgFlags, recv, send};

/// A socket whose reads and writes fail once its time is up.
pub struct Timed<'a> {
    socket: BorrowedFd<'a>,
    deadline: Instant,
}

impl<'a> Timed<'a> {
    pub fn new(socket: &'a impl AsFd, time: Duration) -> Self {
        Self {
            socket: socket.as_fd(),
            deadline: Instant::now() + time,
        }
    }

    fn transfer(
        &self,
        ready: PollFlags,
        mut call: impl FnMut() -> nix::Result<usize>,
    ) -> io::Result<usize> {
        loop {
            match call() {
                Err(nix::Error::EAGAIN | nix::Error::EINTR) => {}
                done => return Ok(done?),
            }
            let left = self.deadline.checked_duration_since(Instant::now());
            wait(
                &mut [PollFd::new(self.socket, ready)],
                left.ok_or(ErrorKind::TimedOut)?,
            );
        }
    }
}

impl Read for Timed<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let socket = self.socket.as_raw_fd();
        self.transfer(PollFlags::POLLIN, || {
            recv(socket, buffer, MsgFlags::MSG_DONTWAIT)
        })
    }
}

impl io::Write for Timed<'_> {
    fn write(&mut self, buffer: &[u8]) -> io::Result<usize> {
        let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL;
        self.transfer(PollFlags::POLLOUT, || {
            send(self.socket.as_raw_fd(), buffer, flags)
        })
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Returns when one of `descriptors` is ready, after `time`, or for no reason.
pub fn wait(descriptors: &mut [PollFd<'_>], time: Duration) {
    let rounded_up = time.saturating_add(Duration::from_millis(1));
    let _ = poll(
        descriptors,
        PollTimeout::try_from(rounded_up).unwrap_or(PollTimeout::MAX),
    );
}
