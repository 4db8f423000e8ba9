//! The state that all threads share, and the life of a connection.
//!
//! Each connection has a thread of its own, so whatever a client makes it wait for holds up no one
//! else. It counts against its user's limits until that thread has ended.

use std::collections::BTreeMap;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;
use std::time::Duration;

use anyhow::Result;
use gpusafe_control::{Process, XidLog};
use gpusafe_report::{Keyword, escape};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::socket::{MsgFlags, recv};
use parking_lot::{Mutex, RwLock};
use tracing::warn;

use crate::accounts::{Accounts, MAX_CONNECTIONS, Refusal, Ticket};
use crate::discard::Discard;
use crate::metrics::{Metrics, Series};
use crate::peer::Peer;
use crate::policy::Policy;
use crate::session::Session;
use crate::store::Store;
use crate::{clock, queries, spawn_vital, worker};

/// How long a client may take to start talking.
const GREETING_TIME: Duration = Duration::from_secs(60);
const STACK_BYTES: usize = 512 << 10;
/// An attached process takes the socket to its worker and its pidfd.
const DESCRIPTORS_PER_CONNECTION: u64 = 2;
const SPARE_DESCRIPTORS: u64 = 768;
const MIN_CONNECTIONS: usize = 64;
const TIDY_INTERVAL: Duration = Duration::from_secs(2);
const CHECK_INTERVAL: Duration = Duration::from_secs(3600);
/// The first byte of a query. An allocation client starts with another.
const QUERY_START: u8 = b'{';

pub struct Server {
    pub store: Store,
    pub metrics: Metrics,
    pub accounts: Accounts,
    pub xids: Mutex<XidLog>,
    pub started_ms: u64,
    policy: RwLock<Arc<Policy>>,
    reload_problem: Mutex<Option<String>>,
    processes: Mutex<BTreeMap<u64, Arc<Mutex<Process>>>>,
    next_key: AtomicU64,
    discard: Discard,
}

impl Server {
    pub fn start(policy: Policy, store: Store) -> Result<Arc<Self>> {
        log_warnings(&policy);
        let server = Arc::new(Self {
            store,
            metrics: Metrics::new(),
            accounts: Accounts::new(capacity()?),
            xids: Mutex::default(),
            started_ms: clock::wall_ms(),
            policy: RwLock::new(Arc::new(policy)),
            reload_problem: Mutex::default(),
            processes: Mutex::default(),
            next_key: AtomicU64::default(),
            discard: Discard::start()?,
        });
        let shared = Arc::clone(&server);
        spawn_vital("tidy", move || {
            loop {
                thread::sleep(TIDY_INTERVAL);
                shared.accounts.forget_idle();
                shared.store.tidy_if_due();
            }
        })?;
        let shared = Arc::clone(&server);
        spawn_vital("check", move || {
            loop {
                shared.store.check();
                thread::sleep(CHECK_INTERVAL);
            }
        })?;
        Ok(server)
    }

    pub fn policy(&self) -> Arc<Policy> {
        Arc::clone(&self.policy.read())
    }

    pub fn set_policy(&self, policy: Policy) {
        log_warnings(&policy);
        let retention = policy.retention;
        *self.policy.write() = Arc::new(policy);
        *self.reload_problem.lock() = None;
        self.store.set_retention(retention);
    }

    pub fn set_reload_problem(&self, problem: &str) {
        *self.reload_problem.lock() = Some(problem.to_owned());
    }

    pub fn reload_problem(&self) -> Option<String> {
        self.reload_problem.lock().clone()
    }

    /// Returns the key for [`Server::unlist_process`].
    pub fn list_process(&self, process: Arc<Mutex<Process>>) -> u64 {
        let key = self.next_key.fetch_add(1, Ordering::Relaxed);
        self.processes.lock().insert(key, process);
        key
    }

    pub fn unlist_process(&self, key: u64) {
        self.processes.lock().remove(&key);
    }

    /// The attached processes of one user or of all, oldest first.
    pub fn processes(&self, uid: Option<u32>) -> Vec<Process> {
        let listed: Vec<_> = self.processes.lock().values().cloned().collect();
        let processes = listed.iter().map(|process| process.lock());
        processes
            .filter(|process| uid.is_none() || process.actor.uid == uid)
            .map(|process| process.clone())
            .collect()
    }

    /// Takes on a new connection, without waiting for the client.
    pub fn admit(self: &Arc<Self>, stream: UnixStream) {
        self.metrics.add(Series::Connections, 1);
        let Ok(peer) = Peer::of(&stream) else {
            return self.discard.close(stream);
        };
        let ticket = match self.accounts.admit(peer.uid) {
            Ok(ticket) => ticket,
            Err(refusal) => return self.turn_away(stream, refusal),
        };
        // The stream follows the thread, since a failed `spawn` would close it here.
        let (sender, receiver) = std::sync::mpsc::sync_channel(1);
        let server = Arc::clone(self);
        let thread = thread::Builder::new().stack_size(STACK_BYTES);
        let started = thread.spawn(move || {
            if let Ok(stream) = receiver.recv() {
                server.converse(stream, peer, &ticket);
            }
        });
        match started {
            Ok(_) => drop(sender.send(stream)),
            Err(_) => self.turn_away(stream, Refusal::Connections),
        }
    }

    fn converse(self: &Arc<Self>, stream: UnixStream, mut peer: Peer, ticket: &Ticket) {
        let first = stream.set_read_timeout(Some(GREETING_TIME)).ok();
        match first.and_then(|()| first_byte(&stream, MsgFlags::empty())) {
            None => {}
            Some(QUERY_START) => queries::serve(&stream, &peer, &ticket.account, self),
            Some(_) => {
                // The worker has deadlines of its own.
                let _ = stream.set_read_timeout(None);
                peer.watch(&stream);
                match Session::start(self, &ticket.account, peer) {
                    Ok(session) => worker::serve(stream, session),
                    Err(refusal) => self.refuse(&stream, refusal),
                }
            }
        }
    }

    fn turn_away(&self, stream: UnixStream, refusal: Refusal) {
        self.refuse(&stream, refusal);
        self.discard.close(stream);
    }

    fn refuse(&self, stream: &UnixStream, refusal: Refusal) {
        self.metrics.add(Series::Refusals(refusal.word()), 1);
        match first_byte(stream, MsgFlags::MSG_DONTWAIT) {
            None | Some(QUERY_START) => queries::refuse(stream, refusal.reason()),
            Some(_) => worker::refuse(stream, refusal.reason()),
        }
    }
}

/// Leaves the byte in the socket, and with it any descriptors that were sent along.
fn first_byte(stream: &UnixStream, flags: MsgFlags) -> Option<u8> {
    let mut byte = [0];
    loop {
        match recv(stream.as_raw_fd(), &mut byte, flags | MsgFlags::MSG_PEEK) {
            Err(nix::Error::EINTR) => {}
            received => return (received == Ok(1)).then_some(byte[0]),
        }
    }
}

/// Raises the limit on open files, and returns how many connections it allows.
fn capacity() -> Result<usize> {
    let (_, files) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, files, files)?;
    let room = files.saturating_sub(SPARE_DESCRIPTORS) / DESCRIPTORS_PER_CONNECTION;
    let room = usize::try_from(room)?.clamp(MIN_CONNECTIONS, MAX_CONNECTIONS);
    if room < MAX_CONNECTIONS {
        warn!("the limit of {files} open files allows only {room} connections");
    }
    Ok(room)
}

fn log_warnings(policy: &Policy) {
    for warning in policy.warnings() {
        warn!("{}", escape(warning));
    }
}
