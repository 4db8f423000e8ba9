//! A program's connection to its worker, which may come and go.

use super::tables::{LinkedTables, Opener};
use crate::{Error, Gpu, PageTables};
use gpusafe_uapi::protocol::{self, Allocation, Answer, Client, Failure, Need, Op};
use parking_lot::{Mutex, MutexGuard};
use rustc_hash::{FxHashMap, FxHashSet};
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

/// Leads to a worker while attached, and keeps what the next worker will have to be told.
///
/// No method waits longer than the protocol's deadlines. A worker that misses one is dropped.
#[derive(Clone, Default)]
pub struct Link(Arc<Mutex<State>>);

#[derive(Default)]
pub(super) struct State {
    client: Option<Client>,
    /// Counts the workers so far.
    epoch: u64,
    /// Why the worker does not edit the page tables.
    pub no_tables: Option<String>,
    /// Why the last worker was dropped.
    loss: Option<String>,
    /// Goes out with the next batch.
    queue: Vec<Op>,
    /// The size of an allocation that is to be admitted when its pages are mapped.
    pub unadmitted: Option<u64>,
    allocations: FxHashMap<u64, Allocation>,
    windows: FxHashSet<u64>,
}

/// Ends an allocation or a free when dropped, by sending what no batch has carried yet.
pub struct Pending(Link);

impl Drop for Pending {
    fn drop(&mut self) {
        self.0.state().flush();
    }
}

impl State {
    /// Names the worker that edits the page tables, if one does.
    pub fn editor(&self) -> Option<u64> {
        (self.client.is_some() && self.no_tables.is_none()).then_some(self.epoch)
    }

    pub fn push(&mut self, op: Op) {
        if self.client.is_some() {
            self.queue.push(op);
        }
    }

    /// The worker's answer to what is queued and `op`, unless there is no worker any more.
    pub fn ask(&mut self, op: Op, exported: Option<BorrowedFd<'_>>) -> Option<Answer> {
        self.push(op);
        self.send(|client, ops| client.ask(ops, exported))
    }

    fn flush(&mut self) {
        self.send(Client::tell);
    }

    fn send<T>(
        &mut self,
        send: impl FnOnce(&mut Client, &[Op]) -> Result<T, protocol::Error>,
    ) -> Option<T> {
        let outcome = send(self.client.as_mut()?, &self.queue);
        self.queue.clear();
        outcome
            .map_err(|error| (self.client, self.loss) = (None, Some(error.to_string())))
            .ok()
    }
}

impl Link {
    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock()
    }

    /// For a report or an exit, which must not wait for a worker that is stuck.
    fn try_state(&self) -> Option<MutexGuard<'_, State>> {
        self.0.try_lock_for(Duration::from_millis(50))
    }

    /// Takes a worker, and tells it what is live. `no_tables` is from its welcome.
    pub fn attach(&self, client: Client, no_tables: Option<String>) {
        let state = &mut *self.state();
        let windows = state.windows.iter().copied().map(Op::Opened);
        let allocations = state.allocations.values().copied().map(Op::Allocated);
        state.queue = windows.chain(allocations).collect();
        state.epoch += 1;
        (state.client, state.no_tables) = (Some(client), no_tables);
        state.flush();
        state.queue.shrink_to_fit();
    }

    /// Lets the worker go, unless it is stuck.
    pub fn detach(&self) {
        if let Some(mut state) = self.try_state() {
            state.client = None;
        }
    }

    /// Sends what is queued, and says whether the worker is still there.
    pub fn is_attached(&self) -> bool {
        let alive = |client: &mut Client, ops: &[Op]| client.tell(ops).and(client.check());
        self.state().send(alive).is_some()
    }

    /// Why a worker was lost, if one has been.
    pub fn last_loss(&self) -> Option<String> {
        self.try_state()?.loss.clone()
    }

    /// Why the worker that is attached leaves the page tables to this process.
    pub fn no_tables(&self) -> Option<String> {
        let state = self.try_state()?;
        state.client.as_ref().and(state.no_tables.clone())
    }

    /// Has the worker carry out `op`, if there is a worker.
    pub fn ask(&self, op: Op) -> Option<Answer> {
        self.state().ask(op, None)
    }

    /// Sends `op` without waiting for it.
    pub fn tell(&self, op: Op) {
        let mut state = self.state();
        state.push(op);
        state.flush();
    }

    /// Asks whether the quota has room for `bytes`. With no worker there is no quota.
    pub fn admit(&self, bytes: u64) -> Result<Pending, Error> {
        match self.ask(Op::Admit { bytes }) {
            Some(Err(Failure::OverQuota)) => Err(Error::OverQuota),
            _ => Ok(Pending(self.clone())),
        }
    }

    /// Counts an allocation against the quota. The worker hears of it as the admission ends.
    pub fn allocated(&self, gpu: Gpu, base: u64, size: u64) {
        let gpu = gpu.uuid;
        let allocation = Allocation { gpu, base, size };
        let mut state = self.state();
        state.allocations.insert(base, allocation);
        state.push(Op::Allocated(allocation));
    }

    /// Stops counting the allocation at `base`, if there is one.
    pub fn freed(&self, base: u64) -> Pending {
        let mut state = self.state();
        if state.allocations.remove(&base).is_some() {
            state.push(Op::Freed(base));
        }
        Pending(self.clone())
    }

    /// Like [`Self::admit`], but if the worker will map pages, one round trip does both.
    /// Holds until [`Self::end_admission`].
    pub(crate) fn admit_with_pages(&self, bytes: u64, maps: bool) -> Result<Pending, Error> {
        let mut state = self.state();
        if maps && state.editor().is_some() {
            state.unadmitted = Some(bytes);
            return Ok(Pending(self.clone()));
        }
        drop(state);
        self.admit(bytes)
    }

    pub(crate) fn end_admission(&self) {
        self.state().unadmitted = None;
    }

    pub(crate) fn draw(&self, need: Need) -> Option<u64> {
        self.ask(Op::Draw(need))?.ok()?
    }

    pub(crate) fn opened(&self, window: u64) {
        let mut state = self.state();
        state.windows.insert(window);
        state.push(Op::Opened(window));
    }

    pub(crate) fn closed(&self, window: u64) {
        let mut state = self.state();
        state.windows.remove(&window);
        state.push(Op::Closed(window));
    }

    pub(crate) fn page_tables(&self, open: Opener) -> Box<dyn PageTables> {
        Box::new(LinkedTables::new(self.clone(), open))
    }
}
