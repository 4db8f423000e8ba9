//! The allocation service: one worker process for each client, with that client's ids.
//!
//! The driver does not keep tenants apart inside one process, and a client can stall whoever uses
//! or closes its descriptors. So the main process never reads from a client. It starts the worker,
//! and hears from it about quota, status and findings. This file is the main process's side.

mod faults;
mod ledger;
mod parent;
mod privileges;
mod process;
mod throttle;

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use gpusafe_uapi::protocol::{self, Channel, Greeting, Uuid, Wait};
use nix::poll::{PollFd, PollFlags};

use crate::amount::Amount;
use crate::session::Session;
use parent::{Message, Setup};
pub use process::main;

/// How long a worker may outlive its client. Until it ends, it keeps the client's GPU memory.
const GRACE: Duration = Duration::from_millis(500);
/// The most that a worker is lent beyond its need, so that it seldom has to ask.
const MAX_SLACK: Amount = Amount {
    bytes: 64 << 20,
    allocations: 1024,
};

/// Tells a client why it is not served, without reading from it or waiting for it.
pub fn refuse(stream: &UnixStream, reason: &str) {
    if let Ok(stream) = stream.try_clone() {
        let _ = Channel::new(stream).send(&Greeting::Err(reason.to_owned()), None);
    }
}

/// Serves one client. Returns when its worker has been reaped, so a stuck one keeps its session.
pub fn serve(stream: UnixStream, session: Session) {
    let pid = session.peer().pid;
    let (mut worker, control) = match spawn(&stream) {
        Ok(started) => started,
        Err(error) => {
            tracing::warn!(pid, "cannot start a worker: {error}");
            return refuse(&stream, &format!("cannot start a worker: {error}"));
        }
    };
    drop(stream);
    match relay(Channel::new(control), &session) {
        Ok(()) | Err(protocol::Error::Closed) => {}
        Err(error) => tracing::warn!(pid, "ending a worker: {error}"),
    }
    let _ = worker.kill();
    let _ = worker.wait();
}

fn spawn(client: &UnixStream) -> std::io::Result<(Child, UnixStream)> {
    let (ours, theirs) = UnixStream::pair()?;
    let worker = Command::new("/proc/self/exe")
        .arg0("gpusafed")
        .arg("worker")
        .env_clear()
        .current_dir("/")
        .stdin(OwnedFd::from(client.try_clone()?))
        .stdout(OwnedFd::from(theirs))
        .stderr(Stdio::null())
        .spawn()?;
    Ok((worker, ours))
}

fn relay(mut control: Channel, session: &Session) -> Result<(), protocol::Error> {
    let (peer, grant) = (session.peer(), session.grant());
    let mut client = peer.pidfd.as_ref().map(AsFd::as_fd);
    let setup = Setup {
        pid: peer.pid,
        uid: peer.uid,
        gid: peer.gid,
        groups: peer.groups.clone(),
        default_mode: grant.default_mode.into(),
        minimum_mode: grant.minimum_mode.into(),
    };
    control.send(&setup, client)?;
    let mut wait = Wait::at_most(Duration::MAX);
    loop {
        while let Some(message) = control.buffered()? {
            handle(message, &mut control, session);
        }
        let watched = std::iter::once(control.as_fd()).chain(client);
        let mut fds: Vec<_> = watched
            .map(|fd| PollFd::new(fd, PollFlags::POLLIN))
            .collect();
        wait.on(&mut fds)?;
        if fds.get(1).is_some_and(|client| client.any() == Some(true)) {
            (client, wait) = (None, Wait::at_most(GRACE));
        }
        control.fill()?;
    }
}

/// A reply may find the worker gone. What it sent before that is still to be read.
fn handle(message: Message, control: &mut Channel, session: &Session) {
    match message {
        Message::Lease(needed) => _ = control.send(&lend(session, needed), None),
        Message::Usage { live, held, gpus } => {
            session.adopt(held);
            session.update(|shown| {
                (shown.bytes, shown.allocations) = (live.bytes, live.allocations);
                shown.gpus = gpus.iter().map(gpu_name).collect();
            });
        }
        Message::Activity(activity) => session.update(|shown| {
            shown.mode = activity.mode.into();
            shown.launches = activity.launches;
            shown.launches_checked = activity.launches_checked;
            shown.notes = activity.notes;
        }),
        Message::Finding(json) => {
            let finding = serde_json::from_str(&json).map_err(anyhow::Error::from);
            let stored = finding.and_then(|finding| session.record(finding));
            _ = control.send(&stored.map_err(|error| format!("{error:#}")), None);
        }
        Message::Trouble(reason) => {
            let pid = session.peer().pid;
            tracing::info!(pid, "a worker dropped its client: {reason}");
        }
    }
}

/// What the worker may hold from now on, unless `needed` is over the quota.
fn lend(session: &Session, needed: Amount) -> Option<Amount> {
    // Other processes of the user draw on the same room.
    const SHARE: u64 = 16;
    session.charge(needed).ok()?;
    let room = session.headroom();
    let lease = needed.plus(Amount {
        bytes: MAX_SLACK.bytes.min(room.bytes / SHARE),
        allocations: MAX_SLACK.allocations.min(room.allocations / SHARE),
    });
    Some(session.charge(lease).map_or(needed, |()| lease))
}

/// As `nvidia-smi -L` spells it.
fn gpu_name(uuid: &Uuid) -> String {
    let hex = format!("{:032x}", u128::from_be_bytes(*uuid));
    let groups = [0..8, 8..12, 12..16, 16..20, 20..32].map(|digits| &hex[digits]);
    format!("GPU-{}", groups.join("-"))
}
