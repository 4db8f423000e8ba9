//! The messages of a query, and the asking side.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::{Event, Status};

/// Raised when a message changes its meaning.
pub const VERSION: u32 = 1;
/// The longest request, with its line feed.
pub const MAX_REQUEST_BYTES: usize = 4096;
const MAX_REPLY_BYTES: u64 = 64 << 20;
/// Longer than the daemon holds a request that waits for events.
const PATIENCE: Duration = Duration::from_secs(10);
const RETRY_PAUSE: Duration = Duration::from_millis(50);

/// A request as it is sent.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Envelope<R = Request> {
    /// The asker's [`VERSION`].
    pub version: u32,
    /// The question.
    pub request: R,
}

/// A question to the daemon.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Request {
    /// For [`Reply::Status`].
    Status,
    /// For [`Reply::Events`]: the next page of those that match.
    Events {
        /// Which events.
        filter: Filter,
        /// Where the last page ended.
        after: Position,
    },
    /// For [`Reply::Events`] with the event of this id, or with none.
    Event(u64),
}

/// A choice of events among those that the asker may see.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Filter {
    /// Only those that last happened at this time or later.
    pub since_ms: u64,
    /// Only those of this user.
    pub uid: Option<u32>,
}

/// A place in the log. Both kinds start at 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Position {
    /// In the order of ids, where each event comes once.
    Id(u64),
    /// In the order of changes, where an event comes again when its count has grown.
    /// The daemon waits a few seconds before it answers that there is nothing new.
    Change(u64),
}

/// A run of events.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Page {
    /// Empty at the end of the log.
    pub events: Vec<Event>,
    /// Where the next page starts.
    pub next: Position,
}

/// The daemon's answer.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Reply {
    /// Its state.
    Status(Box<Status>),
    /// Events.
    Events(Page),
    /// The asker is over this limit, and may try again.
    Busy(String),
    /// Why there is no answer.
    Error(String),
}

/// A query that gave no answer.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Nothing listens on the socket.
    #[error("gpusafed is not running: nothing listens on {0}")]
    NotRunning(PathBuf),
    /// The connection failed.
    #[error("cannot talk to gpusafed on {0}: {1}")]
    Connection(PathBuf, io::Error),
    /// The daemon would not answer.
    #[error("gpusafed says: {0}")]
    Refused(String),
    /// The answer is not one that this release knows.
    #[error("the answer of gpusafed makes no sense; are it and gpusafectl of one release?")]
    Garbled,
}

/// Asks the daemon behind one socket.
#[derive(Clone, Debug)]
pub struct Client(PathBuf);

impl Client {
    /// Nothing is opened before the first question.
    pub fn new(socket: impl Into<PathBuf>) -> Self {
        Self(socket.into())
    }

    /// The socket's path.
    pub fn socket(&self) -> &Path {
        &self.0
    }

    /// The daemon's state.
    pub fn status(&self) -> Result<Status, Error> {
        match self.ask(Request::Status)? {
            Reply::Status(status) => Ok(*status),
            _ => Err(Error::Garbled),
        }
    }

    /// The events that match `filter` and come next after `after`.
    pub fn events(&self, filter: Filter, after: Position) -> Result<Page, Error> {
        self.page(Request::Events { filter, after })
    }

    /// The event `id`, unless there is none that the asker may see.
    pub fn event(&self, id: u64) -> Result<Option<Event>, Error> {
        Ok(self.page(Request::Event(id))?.events.pop())
    }

    fn page(&self, request: Request) -> Result<Page, Error> {
        match self.ask(request)? {
            Reply::Events(page) => Ok(page),
            _ => Err(Error::Garbled),
        }
    }

    fn ask(&self, request: Request) -> Result<Reply, Error> {
        let line = gpusafe_report::json_line(&Envelope {
            version: VERSION,
            request,
        });
        let deadline = Instant::now() + PATIENCE;
        loop {
            let answer = self.exchange(&line).map_err(|cause| self.explain(cause))?;
            match serde_json::from_slice(&answer).map_err(|_| Error::Garbled)? {
                Reply::Busy(_) if Instant::now() < deadline => thread::sleep(RETRY_PAUSE),
                Reply::Busy(reason) | Reply::Error(reason) => return Err(Error::Refused(reason)),
                reply => return Ok(reply),
            }
        }
    }

    fn exchange(&self, line: &str) -> io::Result<Vec<u8>> {
        let mut stream = UnixStream::connect(&self.0)?;
        stream.set_read_timeout(Some(PATIENCE))?;
        // A daemon that is over a limit says so and hangs up without reading.
        let sent = stream.write_all(line.as_bytes());
        let mut answer = Vec::new();
        BufReader::new(stream.take(MAX_REPLY_BYTES)).read_until(b'\n', &mut answer)?;
        if !answer.ends_with(b"\n") {
            return sent.and(Err(io::ErrorKind::UnexpectedEof.into()));
        }
        Ok(answer)
    }

    fn explain(&self, cause: io::Error) -> Error {
        let socket = self.0.clone();
        match cause.kind() {
            io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused => Error::NotRunning(socket),
            io::ErrorKind::WouldBlock => Error::Connection(socket, io::ErrorKind::TimedOut.into()),
            _ => Error::Connection(socket, cause),
        }
    }
}
