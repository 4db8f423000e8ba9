//! The client's end of a connection.

use std::os::fd::BorrowedFd;
use std::os::unix::net::UnixStream;

use super::{Answer, Batch, Channel, Error, Greeting, Hello, MAX_OPS, Op, Welcome};

/// A connection to a worker. After an [`Error`] it can only be dropped.
pub struct Client(Channel);

impl Client {
    /// Introduces this process, whose GPU address space is `uvm`.
    pub fn greet(
        stream: UnixStream,
        hello: &Hello,
        uvm: Option<BorrowedFd<'_>>,
    ) -> Result<(Self, Welcome), Error> {
        let mut client = Self(Channel::new(stream));
        // A daemon that refuses may hang up before it has read anything.
        match client.0.send(hello, uvm) {
            Ok(()) | Err(Error::Closed) => {}
            Err(error) => return Err(error),
        }
        let welcome = client.0.receive::<Greeting>()?.map_err(Error::Refused)?;
        Ok((client, welcome))
    }

    /// Sends `ops`, and does not wait for them to be carried out.
    pub fn tell(&mut self, ops: &[Op]) -> Result<(), Error> {
        let answered = false;
        ops.chunks(MAX_OPS)
            .try_for_each(|ops| self.0.send(&Batch { answered, ops }, None))
    }

    /// Has `ops` carried out. Only the last [`MAX_OPS`] bear on the answer, or get `exported`.
    pub fn ask(&mut self, ops: &[Op], exported: Option<BorrowedFd<'_>>) -> Result<Answer, Error> {
        let (earlier, ops) = ops.split_at(ops.len().saturating_sub(MAX_OPS));
        self.tell(earlier)?;
        let answered = true;
        self.0.send(&Batch { answered, ops }, exported)?;
        self.0.receive()
    }

    /// Fails if the worker has gone.
    pub fn check(&mut self) -> Result<(), Error> {
        match self.0.fill()? {
            true => Err(Error::Malformed("an answer came unasked")),
            false => Ok(()),
        }
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        self.0.hang_up();
    }
}
