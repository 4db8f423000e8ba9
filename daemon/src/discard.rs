//! Closing sockets that have no thread of their own, without being held up.
//!
//! Closing a socket also closes the descriptors that wait in it, and their sender chooses how long
//! that takes. So a short-lived process is left with the last reference.

use std::io::{self, IoSlice};
use std::iter;
use std::net::Shutdown;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::{UnixDatagram, UnixStream};
use std::process::{Child, Command, ExitCode};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread;
use std::time::Duration;

use anyhow::Result;
use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};

use crate::spawn_vital;

/// The most descriptors that one message can carry.
const BATCH: usize = 253;
/// Lets a batch gather, and a killed process end.
const PAUSE: Duration = Duration::from_millis(10);

pub struct Discard(SyncSender<UnixStream>);

impl Discard {
    pub fn start() -> Result<Self> {
        let (sender, receiver) = mpsc::sync_channel(BATCH);
        spawn_vital("discard", move || run(&receiver))?;
        Ok(Self(sender))
    }

    pub fn close(&self, stream: UnixStream) {
        // Neither can fail in a way that leaves anything to do.
        let _ = stream.shutdown(Shutdown::Both);
        let _ = self.0.send(stream);
    }
}

fn run(streams: &Receiver<UnixStream>) {
    let mut dying = Vec::new();
    while let Ok(first) = streams.recv() {
        let batch = iter::once(first).chain(streams.try_iter()).take(BATCH);
        dying.extend(hand_over(batch.collect()));
        thread::sleep(PAUSE);
        dying.retain_mut(|child| matches!(child.try_wait(), Ok(None)));
    }
}

fn hand_over(streams: Vec<UnixStream>) -> io::Result<Child> {
    let (sender, bag) = UnixDatagram::pair()?;
    let descriptors: Vec<_> = streams.iter().map(AsRawFd::as_raw_fd).collect();
    sendmsg::<()>(
        sender.as_raw_fd(),
        &[IoSlice::new(&[0])],
        &[ControlMessage::ScmRights(&descriptors)],
        MsgFlags::empty(),
        None,
    )?;
    drop((streams, sender));
    let mut child = Command::new("/proc/self/exe")
        .arg("discard")
        .stdin(OwnedFd::from(bag))
        .spawn()?;
    // The command is gone, and with it this process's copy of the bag.
    child.kill()?;
    Ok(child)
}

/// The process that holds the bag. It waits to be killed, but not for ever.
pub fn main() -> ExitCode {
    thread::sleep(Duration::from_secs(10));
    ExitCode::SUCCESS
}
