//! What a worker and the main process say to each other, and the worker's end of that.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use gpusafe_uapi::protocol::{Activity, Channel, DEADLINE, Error, Failure, Mode, Uuid, Wait};
use nix::poll::{PollFd, PollFlags};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::throttle::Throttle;
use crate::amount::Amount;

/// Messages that a worker sends the main process in a second, at most.
const MESSAGES_PER_SECOND: u32 = 20_000;

/// The main process's first message. The client's pidfd comes with it, if the kernel has those.
#[derive(Serialize, Deserialize)]
pub struct Setup {
    pub pid: u32,
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    pub default_mode: Mode,
    pub minimum_mode: Mode,
}

/// From a worker.
#[derive(Serialize, Deserialize)]
pub enum Message {
    /// Asks to hold this much in all. The reply is an `Option<Amount>` with what it may hold.
    Lease(Amount),
    /// Ends the lease. `held` is `live` and an allocation that is being made.
    Usage {
        live: Amount,
        held: Amount,
        gpus: Vec<Uuid>,
    },
    Activity(Activity),
    /// In JSON. The reply, a `Result<(), String>`, comes when it is on disk.
    Finding(String),
    /// Why the worker ends before its client.
    Trouble(String),
}

/// The main process, as a worker reaches it.
pub struct Parent {
    channel: Channel,
    /// Readable once the client has ended.
    pub pidfd: Option<OwnedFd>,
    throttle: Throttle,
}

impl Parent {
    pub fn open(mut channel: Channel) -> Result<(Self, Setup), Error> {
        let setup = channel.receive()?;
        let parent = Self {
            pidfd: channel.take_descriptor(),
            channel,
            throttle: Throttle::per_second(MESSAGES_PER_SECOND),
        };
        Ok((parent, setup))
    }

    pub fn tell(&mut self, message: &Message) -> Result<(), Error> {
        self.throttle.pass();
        self.channel.send(message, None)
    }

    pub fn lease(&mut self, needed: Amount) -> Result<Option<Amount>, Error> {
        self.ask(&Message::Lease(needed))
    }

    pub fn record(&mut self, json: String) -> Result<Result<(), Failure>, Error> {
        let stored: Result<(), String> = self.ask(&Message::Finding(json))?;
        Ok(stored.map_err(Failure::Other))
    }

    /// Gives up when the client ends, so that a slow disk does not hold on to its GPU memory.
    fn ask<T: DeserializeOwned>(&mut self, message: &Message) -> Result<T, Error> {
        self.tell(message)?;
        let watched = std::iter::once(self.as_fd()).chain(self.pidfd.as_ref().map(AsFd::as_fd));
        let mut fds: Vec<_> = watched
            .map(|fd| PollFd::new(fd, PollFlags::POLLIN))
            .collect();
        Wait::at_most(DEADLINE).on(&mut fds)?;
        if fds[0].any() != Some(true) {
            return Err(Error::Closed);
        }
        self.channel.receive()
    }
}

impl AsFd for Parent {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.channel.as_fd()
    }
}
