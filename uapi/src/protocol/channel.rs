//! Frames on a Unix stream: the letters `GS`, the version and the length, then a message.

use std::io::{self, IoSlice, IoSliceMut};
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags};
use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{DEADLINE, MAX_MESSAGE_BYTES, VERSION, Wait};

const MAGIC: [u8; 2] = *b"GS";
const HEADER_BYTES: usize = 8;
/// Most messages are far shorter, so one read takes a whole frame.
const READ_BYTES: usize = 4 << 10;

/// Why a connection is of no further use.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The other side has gone.
    #[error("the connection was closed")]
    Closed,
    /// The other side missed the deadline.
    #[error("no answer came within {} seconds", DEADLINE.as_secs())]
    Late,
    /// The other side is of another release.
    #[error("the other side speaks protocol {0}, and this one {VERSION}")]
    Version(u16),
    /// The other side broke the protocol in the way named.
    #[error("protocol error: {0}")]
    Malformed(&'static str),
    /// The daemon does not serve this client, for the reason given.
    #[error("refused: {0}")]
    Refused(String),
    /// The socket failed.
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl From<Errno> for Error {
    fn from(errno: Errno) -> Self {
        match errno {
            Errno::EPIPE | Errno::ECONNRESET => Self::Closed,
            other => Self::Io(other.into()),
        }
    }
}

/// One end of a connection. No call blocks past [`DEADLINE`] or raises `SIGPIPE`.
pub struct Channel {
    stream: UnixStream,
    input: Vec<u8>,
    output: Vec<u8>,
    /// Room for descriptors. Without it the kernel discards them unopened.
    control: Option<Vec<u8>>,
    descriptor: Option<OwnedFd>,
}

impl Channel {
    /// An end that takes no descriptors.
    pub fn new(stream: UnixStream) -> Self {
        Self {
            stream,
            input: Vec::new(),
            output: Vec::new(),
            control: None,
            descriptor: None,
        }
    }

    /// An end that takes descriptors, one at a time. Closing one can block for ever.
    pub fn taking_descriptors(stream: UnixStream) -> Self {
        Self {
            control: Some(nix::cmsg_space!([RawFd; 1])),
            ..Self::new(stream)
        }
    }

    /// Sends `message`, and a copy of `descriptor` with it.
    pub fn send(
        &mut self,
        message: &impl Serialize,
        descriptor: Option<BorrowedFd<'_>>,
    ) -> Result<(), Error> {
        const TOO_LONG: Error = Error::Malformed("a message is too long to send");
        let mut frame = std::mem::take(&mut self.output);
        frame.clear();
        frame.extend([MAGIC, VERSION.to_le_bytes(), [0; 2], [0; 2]].as_flattened());
        self.output = postcard::to_extend(message, frame).map_err(|_| TOO_LONG)?;
        let (header, body) = self.output.split_at_mut(HEADER_BYTES);
        match u32::try_from(body.len()) {
            Ok(length) if body.len() <= MAX_MESSAGE_BYTES => {
                header[4..].copy_from_slice(&length.to_le_bytes());
            }
            _ => return Err(TOO_LONG),
        }

        let descriptor = descriptor.map(|descriptor| [descriptor.as_raw_fd()]);
        let mut rights = descriptor.as_ref().map(|fd| ControlMessage::ScmRights(fd));
        let (mut rest, wait) = (&self.output[..], Wait::at_most(DEADLINE));
        while !rest.is_empty() {
            let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL;
            let (socket, bytes) = (self.stream.as_raw_fd(), [IoSlice::new(rest)]);
            match sendmsg::<()>(socket, &bytes, rights.as_slice(), flags, None) {
                Ok(sent) => (rest, rights) = (&rest[sent..], None),
                Err(Errno::EAGAIN | Errno::EINTR) => {
                    wait.on(&mut [PollFd::new(self.as_fd(), PollFlags::POLLOUT)])?;
                }
                Err(errno) => return Err(errno.into()),
            }
        }
        Ok(())
    }

    /// Waits for the next message.
    pub fn receive<T: DeserializeOwned>(&mut self) -> Result<T, Error> {
        let wait = Wait::due();
        loop {
            if let Some(message) = self.buffered()? {
                return Ok(message);
            }
            wait.on(&mut [PollFd::new(self.as_fd(), PollFlags::POLLIN)])?;
            self.fill()?;
        }
    }

    /// Reads some of what has arrived, without waiting. False if nothing has.
    pub fn fill(&mut self) -> Result<bool, Error> {
        const TOO_MANY: Error = Error::Malformed("more than one descriptor at a time");
        let mut bytes = [0; READ_BYTES];
        let mut parts = [IoSliceMut::new(&mut bytes)];
        let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_CMSG_CLOEXEC;
        let (socket, control) = (self.stream.as_raw_fd(), self.control.as_deref_mut());
        let received = match recvmsg::<()>(socket, &mut parts, control, flags) {
            Err(Errno::EAGAIN | Errno::EINTR) => return Ok(false),
            received => received?,
        };
        let mut descriptors: Vec<_> = self.descriptor.take().into_iter().collect();
        for message in received.cmsgs().map_err(|_| TOO_MANY)? {
            if let ControlMessageOwned::ScmRights(fds) = message {
                // SAFETY: the kernel has just opened these for this process.
                descriptors.extend(fds.iter().map(|&fd| unsafe { OwnedFd::from_raw_fd(fd) }));
            }
        }
        self.descriptor = descriptors.pop();
        match received.bytes {
            0 => return Err(Error::Closed),
            _ if !descriptors.is_empty() => return Err(TOO_MANY),
            count => self.input.extend(&bytes[..count]),
        }
        Ok(true)
    }

    /// The next message, if [`Self::fill`] has read all of it.
    pub fn buffered<T: DeserializeOwned>(&mut self) -> Result<Option<T>, Error> {
        let Some((&[m0, m1, v0, v1, length @ ..], rest)) =
            self.input.split_first_chunk::<HEADER_BYTES>()
        else {
            return Ok(None);
        };
        let version = u16::from_le_bytes([v0, v1]);
        let length = u32::from_le_bytes(length) as usize;
        if m0 == b'{' {
            // A daemon that turns a connection away before its first byte takes it for a query.
            let reason = "too many connections are open, or this user connects too often";
            return Err(Error::Refused(reason.into()));
        } else if [m0, m1] != MAGIC {
            return Err(Error::Malformed("this is not gpusafe's protocol"));
        } else if version != VERSION {
            return Err(Error::Version(version));
        } else if length > MAX_MESSAGE_BYTES {
            return Err(Error::Malformed("a message is too long"));
        }
        let Some(body) = rest.get(..length) else {
            return Ok(None);
        };
        let Ok((message, [])) = postcard::take_from_bytes(body) else {
            return Err(Error::Malformed("a message cannot be decoded"));
        };
        self.input.drain(..HEADER_BYTES + length);
        self.input.shrink_to(2 * READ_BYTES);
        Ok(Some(message))
    }

    /// The descriptor that has come. It may come before its message, but never after.
    pub fn take_descriptor(&mut self) -> Option<OwnedFd> {
        self.descriptor.take()
    }

    /// Ends the connection, even if a forked child holds a copy of the socket.
    pub fn hang_up(&self) {
        let _ = self.stream.shutdown(Shutdown::Both);
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream.as_fd()
    }
}
