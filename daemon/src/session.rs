//! An attached process: what the code that serves it may ask of the rest of the daemon.

use std::sync::Arc;

use anyhow::{Result, ensure};
use gpusafe_control::{Actor, Event, Incident, Process, Protection};
use gpusafe_report::{Finding, Keyword};
use parking_lot::Mutex;

use crate::accounts::{Account, Refusal, Slot};
use crate::amount::Amount;
use crate::metrics::Series;
use crate::peer::Peer;
use crate::policy::Grant;
use crate::server::Server;
use crate::{clock, logging, process};

/// Of a process's GPUs, and of its notes, `status` keeps this many, at this length.
const MAX_LINES: usize = 16;
const MAX_LINE_BYTES: usize = 200;

/// The user's processes together would hold more than the policy allows.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("the user's quota of GPU memory is used up")]
pub struct OverQuota;

/// One attached process. Dropping it gives back all that it was charged.
pub struct Session {
    server: Arc<Server>,
    account: Arc<Account>,
    peer: Peer,
    key: u64,
    process: Arc<Mutex<Process>>,
    charged: Mutex<Amount>,
    _slot: Slot,
}

impl Session {
    pub fn start(
        server: &Arc<Server>,
        account: &Arc<Account>,
        peer: Peer,
    ) -> Result<Self, Refusal> {
        let grant = server.policy().grant(&peer);
        if !grant.attach {
            return Err(Refusal::Policy);
        }
        let slot = account.start_session()?;
        let process = Arc::new(Mutex::new(Process {
            actor: identify(&peer),
            protection: Protection::new(grant.default_mode),
        }));
        Ok(Self {
            key: server.list_process(Arc::clone(&process)),
            server: Arc::clone(server),
            account: Arc::clone(account),
            peer,
            process,
            charged: Mutex::default(),
            _slot: slot,
        })
    }

    pub fn peer(&self) -> &Peer {
        &self.peer
    }

    /// What the policy now in force gives this process.
    pub fn grant(&self) -> Grant {
        self.server.policy().grant(&self.peer)
    }

    /// Sets all that this process holds. Only growth can be refused.
    pub fn charge(&self, total: Amount) -> Result<(), OverQuota> {
        let charged = self.charge_within(total, self.grant().quota);
        charged.inspect_err(|_| self.server.metrics.add(Series::QuotaRefusals, 1))
    }

    /// Sets it whatever the quota, for memory that is already in use.
    pub fn adopt(&self, total: Amount) {
        let _ = self.charge_within(total, Amount::UNLIMITED);
    }

    /// How much more the user's processes may take.
    pub fn headroom(&self) -> Amount {
        let quota = self.grant().quota;
        quota.minus(*self.account.charged.lock())
    }

    fn charge_within(&self, total: Amount, quota: Amount) -> Result<(), OverQuota> {
        let mut of_user = self.account.charged.lock();
        let mut own = self.charged.lock();
        let (room, growth) = (quota.minus(*of_user), total.minus(*own));
        if !room.covers(growth) {
            return Err(OverQuota);
        }
        (*of_user, *own) = (of_user.minus(*own).plus(total), total);
        Ok(())
    }

    /// Changes what `status` shows of this process.
    pub fn update(&self, change: impl FnOnce(&mut Protection)) {
        let protection = &mut self.process.lock().protection;
        change(protection);
        for lines in [&mut protection.gpus, &mut protection.notes] {
            lines.truncate(MAX_LINES);
            lines.shrink_to_fit();
            for line in lines.iter_mut().filter(|line| line.len() > MAX_LINE_BYTES) {
                *line = process::shorten(line.as_bytes(), MAX_LINE_BYTES);
            }
        }
    }

    /// Logs a finding of this process. It is on disk when this returns `Ok`.
    pub fn record(&self, mut finding: Finding) -> Result<()> {
        let metrics = &self.server.metrics;
        let allowed = self.account.may_record_finding();
        metrics.add(Series::Findings(finding.kind.word()), 1);
        metrics.add(Series::FindingsDropped, u64::from(!allowed));
        ensure!(allowed, "this user's findings come too fast to be stored");

        let Process { actor, protection } = self.process.lock().clone();
        (finding.pid, finding.time_ms) = (self.peer.pid, clock::wall_ms());
        let mut event = Event {
            id: 0,
            time_ms: finding.time_ms,
            last_time_ms: finding.time_ms,
            count: finding.count.clamp(1, u32::MAX.into()),
            gpu: <[_; 1]>::try_from(protection.gpus).ok().map(|[only]| only),
            actor,
            incident: Incident::Finding {
                finding: Box::new(finding),
            },
        };
        let stored = self.server.store.append(&event);
        event.id = stored.as_ref().copied().unwrap_or(0);
        metrics.add(Series::FindingsDropped, u64::from(stored.is_err()));
        logging::event(&event, false);
        stored.map(drop)
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.adopt(Amount::default());
        self.server.unlist_process(self.key);
    }
}

/// The process may have exited since it connected, and its pid passed to another user's.
fn identify(peer: &Peer) -> Actor {
    let found = process::inspect(peer.pid).map(|found| found.actor);
    let actor = found.filter(|actor| actor.uid == Some(peer.uid));
    process::with_user_name(Actor {
        pid: Some(peer.pid).filter(|pid| *pid != 0),
        uid: Some(peer.uid),
        ..actor.unwrap_or_default()
    })
}
