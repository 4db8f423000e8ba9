//! Answers to gpusafectl. What a user may see is decided here.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use gpusafe_control::{
    Envelope, Filter, MAX_REQUEST_BYTES, Page, Position, Reply, Request, Status, VERSION,
};
use gpusafe_report::json_line;
use nix::unistd::geteuid;
use serde::de::IgnoredAny;

use crate::accounts::Account;
use crate::deadline::Timed;
use crate::peer::Peer;
use crate::server::Server;

/// For the request to arrive, and again for the reply to be read.
const TRANSFER_TIME: Duration = Duration::from_secs(10);
/// How long a request for changes is held while there are none.
const WAIT_TIME: Duration = Duration::from_secs(3);

/// Answers the one request of a connection.
pub fn serve(stream: &UnixStream, peer: &Peer, account: &Account, server: &Server) {
    let query = Query {
        peer,
        account,
        server,
    };
    let reply = read_request(stream).and_then(|request| query.answer(&request));
    let line = json_line(&reply.unwrap_or_else(|error| Reply::Error(format!("{error:#}"))));
    let sent = write_now(stream, &line);
    if sent < line.len()
        && let Some(_slot) = account.start_slow_reply()
    {
        // A client that does not read its answer has no use for an error either.
        let _ = Timed::new(stream, TRANSFER_TIME).write_all(&line.as_bytes()[sent..]);
    }
}

/// Tells the client to try again, without waiting for it.
pub fn refuse(stream: &UnixStream, reason: &str) {
    write_now(stream, &json_line(&Reply::Busy(reason.to_owned())));
}

fn write_now(stream: &UnixStream, line: &str) -> usize {
    let written = Timed::new(stream, Duration::ZERO).write(line.as_bytes());
    written.unwrap_or(0)
}

fn read_request(stream: &UnixStream) -> Result<Request> {
    let limited = Timed::new(stream, TRANSFER_TIME).take(MAX_REQUEST_BYTES as u64);
    let mut line = Vec::new();
    BufReader::with_capacity(256, limited)
        .read_until(b'\n', &mut line)
        .context("the request did not arrive")?;
    ensure!(
        line.ends_with(b"\n") || line.len() < MAX_REQUEST_BYTES,
        "a request has at most {MAX_REQUEST_BYTES} bytes"
    );
    let malformed = "the request is malformed";
    let Envelope::<IgnoredAny> { version, .. } =
        serde_json::from_slice(&line).context(malformed)?;
    ensure!(
        version == VERSION,
        "the request has version {version}, not {VERSION}: use the gpusafectl of release {}",
        env!("CARGO_PKG_VERSION")
    );
    let Envelope { request, .. } = serde_json::from_slice(&line).context(malformed)?;
    Ok(request)
}

struct Query<'a> {
    peer: &'a Peer,
    account: &'a Account,
    server: &'a Server,
}

impl Query<'_> {
    fn answer(&self, request: &Request) -> Result<Reply> {
        Ok(match *request {
            Request::Status => Reply::Status(Box::new(self.status())),
            Request::Events { filter, after } => Reply::Events(self.events(filter, after)?),
            Request::Event(id) => {
                let _turn = self.account.turn.lock();
                let event = self.server.store.event(id, self.confined_to())?;
                Reply::Events(Page {
                    events: event.into_iter().collect(),
                    next: Position::Id(id),
                })
            }
        })
    }

    /// The one user whose data the asker may see, or `None` for all.
    fn confined_to(&self) -> Option<u32> {
        (!self.server.policy().is_admin(self.peer)).then_some(self.peer.uid)
    }

    fn status(&self) -> Status {
        let _turn = self.account.turn.lock();
        let (server, uid) = (self.server, self.confined_to());
        let policy = server.policy();
        let mut policy_problems = policy.warnings().to_vec();
        policy_problems.extend(server.reload_problem());
        if uid.is_some() && !policy_problems.is_empty() {
            // They quote the file, which this user may be unable to read.
            policy_problems = vec!["the policy has a fault that administrators can see".to_owned()];
        }
        let (recent, unreadable) = match server.store.recent(uid) {
            Ok(events) => (events, None),
            Err(error) => (Vec::new(), Some(format!("{error:#}"))),
        };
        Status {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            pid: std::process::id(),
            privileged: geteuid().is_root(),
            started_ms: server.started_ms,
            sees_all: uid.is_none(),
            may_attach: policy.grant(self.peer).attach,
            connections: server.accounts.connections(),
            xids: server.xids.lock().clone(),
            policy_problems,
            store_problem: server.store.problem().or(unreadable),
            store_set_aside: server.store.set_aside(),
            log_lines_dropped: crate::logging::dropped(),
            processes: server.processes(uid),
            recent,
        }
    }

    fn events(&self, mut filter: Filter, mut after: Position) -> Result<Page> {
        if let Some(own) = self.confined_to() {
            ensure!(
                *filter.uid.get_or_insert(own) == own,
                "only root and the admin group see the events of other users"
            );
        }
        let (store, deadline) = (&self.server.store, Instant::now() + WAIT_TIME);
        loop {
            let (turn, writes) = (self.account.turn.lock(), store.writes());
            let page = store.page(filter, after)?;
            drop(turn);
            let waits = page.events.is_empty() && matches!(after, Position::Change(_));
            if !waits || !store.wait_for_write(writes, deadline) {
                return Ok(page);
            }
            after = page.next;
        }
    }
}
