//! What each user holds of the daemon, and the limits on that. One user cannot use up another's.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use gpusafe_report::keywords;
use parking_lot::Mutex;

use crate::amount::Amount;

/// Connections of all users together.
pub const MAX_CONNECTIONS: usize = 4096;
const CONNECTIONS_PER_USER: usize = 1024;
/// The last quarter of all connections is kept for users who hold fewer than this.
const FEW_CONNECTIONS: usize = 8;
const SESSIONS_PER_USER: usize = 256;
const SLOW_REPLIES_PER_USER: usize = 4;
const CONNECTION_RATE: Rate = Rate::new(500, 4096);
const FINDING_RATE: Rate = Rate::new(20, 500);
/// Every bucket is full again after this.
const FORGET_AFTER: Duration = Duration::from_secs(60);

keywords! {
    /// Why a client was turned away.
    Refusal {
        /// It may not attach.
        Policy = "policy",
        /// There are too many connections.
        Connections = "connections",
        /// Its user connects too often.
        Rate = "rate",
        /// Its user has too many workers, stuck ones included.
        Processes = "processes",
    }
}

impl Refusal {
    /// For the client to show.
    pub fn reason(self) -> &'static str {
        match self {
            Self::Policy => "the server's policy does not let this user attach",
            Self::Connections => "too many connections are open",
            Self::Rate => "this user connects too often",
            Self::Processes => "this user has too many attached processes",
        }
    }
}

/// The accounts of all users.
pub struct Accounts {
    connections: Counter,
    capacity: usize,
    users: Mutex<HashMap<u32, (Arc<Account>, Instant)>>,
}

/// What one user holds.
pub struct Account {
    connections: Counter,
    sessions: Counter,
    slow_replies: Counter,
    new_connections: Bucket,
    findings: Bucket,
    /// What the user's processes have allocated.
    pub charged: Mutex<Amount>,
    /// Held while a query is worked on, so that a user keeps at most one core busy with them.
    pub turn: Mutex<()>,
}

/// The right to one connection.
pub struct Ticket {
    pub account: Arc<Account>,
    _slots: [Slot; 2],
}

impl Accounts {
    pub fn new(capacity: usize) -> Self {
        Self {
            connections: Counter::default(),
            capacity,
            users: Mutex::default(),
        }
    }

    pub fn connections(&self) -> usize {
        self.connections.held()
    }

    pub fn admit(&self, uid: u32) -> Result<Ticket, Refusal> {
        let account = self.account(uid);
        let room = match account.connections.held() {
            ..FEW_CONNECTIONS => self.capacity,
            _ => self.capacity - self.capacity / 4,
        };
        let own = account.connections.take(CONNECTIONS_PER_USER);
        let slots = own.zip(self.connections.take(room));
        let slots = slots.ok_or(Refusal::Connections)?;
        if !account.new_connections.take(Instant::now()) {
            return Err(Refusal::Rate);
        }
        Ok(Ticket {
            account,
            _slots: slots.into(),
        })
    }

    /// Drops the accounts that are no different from new ones.
    pub fn forget_idle(&self) {
        self.users.lock().retain(|_, (account, used)| {
            if Arc::strong_count(account) > 1 {
                *used = Instant::now();
            }
            used.elapsed() < FORGET_AFTER
        });
    }

    fn account(&self, uid: u32) -> Arc<Account> {
        let mut users = self.users.lock();
        let new = || (Arc::new(Account::new()), Instant::now());
        let (account, used) = users.entry(uid).or_insert_with(new);
        *used = Instant::now();
        Arc::clone(account)
    }
}

impl Account {
    fn new() -> Self {
        Self {
            connections: Counter::default(),
            sessions: Counter::default(),
            slow_replies: Counter::default(),
            new_connections: Bucket::new(CONNECTION_RATE),
            findings: Bucket::new(FINDING_RATE),
            charged: Mutex::default(),
            turn: Mutex::default(),
        }
    }

    pub fn start_session(&self) -> Result<Slot, Refusal> {
        let slot = self.sessions.take(SESSIONS_PER_USER);
        slot.ok_or(Refusal::Processes)
    }

    /// The right to keep in memory a reply that the client has not yet read.
    pub fn start_slow_reply(&self) -> Option<Slot> {
        self.slow_replies.take(SLOW_REPLIES_PER_USER)
    }

    pub fn may_record_finding(&self) -> bool {
        self.findings.take(Instant::now())
    }
}

/// Counts the [`Slot`]s that are held.
#[derive(Default)]
pub struct Counter(Arc<AtomicUsize>);

/// One of a limited number, until it is dropped.
pub struct Slot(Arc<AtomicUsize>);

impl Counter {
    pub fn take(&self, limit: usize) -> Option<Slot> {
        let before = self.0.fetch_add(1, Ordering::Relaxed);
        Some(Slot(Arc::clone(&self.0))).filter(|_| before < limit)
    }

    fn held(&self) -> usize {
        self.0.load(Ordering::Relaxed)
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}

struct Rate {
    interval: Duration,
    burst: u32,
}

impl Rate {
    const fn new(per_second: u64, burst: u32) -> Self {
        Self {
            interval: Duration::from_micros(1_000_000 / per_second),
            burst,
        }
    }
}

/// A token bucket, kept as the time at which it will be full.
struct Bucket {
    rate: Rate,
    full_at: Mutex<Instant>,
}

impl Bucket {
    fn new(rate: Rate) -> Self {
        let full_at = Mutex::new(Instant::now());
        Self { rate, full_at }
    }

    fn take(&self, now: Instant) -> bool {
        let mut full_at = self.full_at.lock();
        let later = now.max(*full_at) + self.rate.interval;
        let allowed = later - now <= self.rate.interval * self.rate.burst;
        if allowed {
            *full_at = later;
        }
        allowed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bucket_gives_its_burst_and_then_its_rate() {
        let bucket = Bucket::new(Rate::new(10, 30));
        let start = Instant::now();
        let drain = |seconds| {
            let now = start + Duration::from_secs(seconds);
            (0..100).filter(|_| bucket.take(now)).count()
        };
        assert_eq!([0, 0, 1, 100].map(drain), [30, 0, 10, 30]);
    }

    #[test]
    fn greedy_users_leave_room_for_a_newcomer() {
        let accounts = Accounts::new(MAX_CONNECTIONS);
        let fill = |uid| std::iter::from_fn(|| accounts.admit(uid).ok()).collect::<Vec<_>>();
        let held = [1, 2, 3, 4, 5].map(fill);
        assert_eq!(held.each_ref().map(Vec::len), [1024, 1024, 1024, 8, 8]);
        assert_eq!(accounts.admit(1).err(), Some(Refusal::Connections));
        drop(held);
        assert_eq!(accounts.connections(), 0);
        assert!(accounts.admit(1).is_ok());
    }
}
