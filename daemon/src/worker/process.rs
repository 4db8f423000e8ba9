//! A worker's life: from the client's greeting to the end of the client or of the daemon.

use std::os::fd::{AsFd, FromRawFd};
use std::os::unix::net::UnixStream;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use gpusafe_mmu::{AddressSpace, Driver, DriverError, FaultListener, PageTables, Placer};
use gpusafe_uapi::protocol::{
    Activity, Answer, Batch, Channel, Error, Failure, Greeting, Hello, MAX_OPS, Op, Wait, Welcome,
};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags};
use nix::sys::signal::{SigSet, Signal, kill};
use nix::unistd::Pid;

use super::faults::Witness;
use super::ledger::Ledger;
use super::parent::{Message, Parent, Setup};
use super::privileges;
use super::throttle::Throttle;
use crate::amount::Amount;

/// How soon the main process hears of a change. A lease lasts no longer.
const TICK: Duration = Duration::from_millis(100);
/// How long an admitted allocation keeps its share of the quota while the client makes it.
const ADMISSION: Duration = Duration::from_secs(1);
/// Several times what the driver can do.
const OPS_PER_SECOND: u32 = 2_000_000;
const MAX_NOTES: usize = 40;
const LONGEST_NOTE: usize = 500;

struct Worker {
    client: Channel,
    pid: u32,
    placer: Placer,
    listener: Option<FaultListener>,
    witness: Witness,
    ledger: Ledger,
    lease: Amount,
    /// What the latest lease gave beyond the need.
    slack: Amount,
    admitted: Option<(Amount, Instant)>,
    activity: Option<Activity>,
    /// When the main process is to hear of what has changed.
    report_at: Option<Instant>,
    throttle: Throttle,
}

/// The hidden subcommand. Standard input is the client, and standard output the main process.
pub fn main() -> ExitCode {
    // SAFETY: this process is new, so nothing else uses its descriptors.
    let [client, control] = unsafe {
        libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0);
        [0, 1].map(|fd| UnixStream::from_raw_fd(fd))
    };
    let _ = nix::sys::prctl::set_name(c"gpusafe-worker");
    // Whoever reloads the daemon by name may signal its workers too.
    let _ = SigSet::from(Signal::SIGHUP).thread_set_mask();
    let Ok((mut parent, setup)) = Parent::open(Channel::taking_descriptors(control)) else {
        return ExitCode::FAILURE;
    };
    let served = Worker::greet(Channel::taking_descriptors(client), &setup).and_then(|mut it| {
        let outcome = it.run(&mut parent);
        it.finish(&mut parent);
        outcome
    });
    match served {
        Ok(()) | Err(Error::Closed) => ExitCode::SUCCESS,
        Err(error) => {
            let _ = parent.tell(&Message::Trouble(error.to_string()));
            ExitCode::FAILURE
        }
    }
}

/// Nothing is read from the client before the worker has its ids.
fn admit(
    client: &mut Channel,
    setup: &Setup,
) -> Result<(Hello, Result<AddressSpace, DriverError>), Error> {
    privileges::drop_to(setup).map_err(|errno| {
        Error::Refused(format!(
            "the daemon must be root to serve user {}: {errno}",
            setup.uid
        ))
    })?;
    let hello = client.receive()?;
    match client.take_descriptor().map(AddressSpace::verify) {
        Some(Err(wrong @ DriverError::WrongDevice(_))) => Err(Error::Refused(wrong.to_string())),
        uvm => Ok((hello, uvm.unwrap_or(Err(DriverError::NoAddressSpace)))),
    }
}

impl Worker {
    fn greet(mut client: Channel, setup: &Setup) -> Result<Self, Error> {
        let (hello, uvm) = admit(&mut client, setup).inspect_err(|error| {
            let reason = match error {
                Error::Refused(reason) => reason.clone(),
                other => other.to_string(),
            };
            let _ = client.send(&Greeting::Err(reason), None);
        })?;
        let listener = (uvm.as_ref().ok()).and_then(|uvm| FaultListener::attach(uvm).ok());
        let driver = uvm.and_then(Driver::attach);
        let mode = hello
            .mode
            .unwrap_or(setup.default_mode)
            .max(setup.minimum_mode);
        let no_tables = driver.as_ref().err().map(ToString::to_string);
        client.send(&Greeting::Ok(Welcome { mode, no_tables }), None)?;
        let tables = driver.ok().map(|it| Box::new(it) as Box<dyn PageTables>);
        Ok(Self {
            client,
            pid: setup.pid,
            placer: Placer::new(hello.classes, tables),
            listener,
            witness: Witness::default(),
            ledger: Ledger::default(),
            lease: Amount::default(),
            slack: Amount::default(),
            admitted: None,
            activity: Some(Activity {
                mode,
                launches: 0,
                launches_checked: 0,
                notes: Vec::new(),
            }),
            report_at: Some(Instant::now()),
            throttle: Throttle::per_second(OPS_PER_SECOND),
        })
    }

    /// Returns when the client has ended or hung up, or the daemon has ended.
    fn run(&mut self, parent: &mut Parent) -> Result<(), Error> {
        let mut next_probe = parent.pidfd.is_none().then(Instant::now);
        loop {
            while let Some(batch) = self.client.buffered()? {
                self.carry_out(batch, parent)?;
            }
            let now = Instant::now();
            let due = |time: Option<Instant>| time.is_some_and(|time| time <= now);
            if due(self.report_at) {
                self.report(parent)?;
            }
            if due(self.witness.deadline())
                && let Some(json) = self.unreported()
            {
                let _ = parent.record(json)?;
            }
            if due(next_probe) {
                next_probe = Some(now + 2 * TICK);
                if kill(Pid::from_raw(self.pid.cast_signed()), None) == Err(Errno::ESRCH)
                    && self.pid != 0
                {
                    return Ok(());
                }
            }
            let timers = [self.report_at, self.witness.deadline(), next_probe];
            let soonest = timers.into_iter().flatten().min();
            if !self.wait(parent, soonest.map_or(Duration::MAX, |time| time - now))? {
                return Ok(());
            }
        }
    }

    /// Takes in what the client sends and the faults that it raises. False if it is time to end.
    fn wait(&mut self, parent: &Parent, limit: Duration) -> Result<bool, Error> {
        // The main process never speaks first, so it is readable only when it has gone.
        let pidfd = parent.pidfd.as_ref().map_or(parent.as_fd(), AsFd::as_fd);
        let faults = self.listener.as_ref().map_or(parent.as_fd(), AsFd::as_fd);
        let watched = [self.client.as_fd(), parent.as_fd(), pidfd, faults];
        let mut fds = watched.map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        match Wait::at_most(limit).on(&mut fds) {
            Err(Error::Late) => return Ok(true),
            woken => woken?,
        }
        let [client, daemon, pidfd, faults] =
            fds.map(|fd| fd.revents().unwrap_or(PollFlags::all()));
        // A client that has hung up edits its page tables itself: what it asked before is void.
        if client.contains(PollFlags::POLLHUP) || !(daemon | pidfd).is_empty() {
            return Ok(false);
        }
        // The client's messages come first: the fault may be on an allocation that they announce.
        if !self.client.fill()? && !faults.is_empty() {
            self.hear_faults();
            // After a fatal error of a GPU, the driver answers every poll with this at once.
            self.listener
                .take_if(|_| faults.contains(PollFlags::POLLERR));
        }
        Ok(true)
    }

    fn hear_faults(&mut self) {
        let faults = self.listener.as_ref().map(FaultListener::drain);
        self.witness
            .hear(&faults.unwrap_or_default(), &self.ledger, Instant::now());
    }

    fn unreported(&mut self) -> Option<String> {
        serde_json::to_string(&self.witness.take()?).ok()
    }

    fn carry_out(&mut self, batch: Batch, parent: &mut Parent) -> Result<(), Error> {
        if batch.ops.len() > MAX_OPS {
            return Err(Error::Malformed("a batch is too long"));
        }
        self.throttle.pass();
        let mut answer: Answer = Ok(None);
        for op in batch.ops {
            let Ok(window) = answer else { break };
            self.throttle.pass();
            answer = self.placer.apply(&op, || self.client.take_descriptor());
            if let Ok(drawn) = answer {
                answer = self.account(op, parent)?.map(|()| drawn.or(window));
            }
        }
        // The user's other processes must not wait for a large free, or miss what came unadmitted.
        let (held, slack) = (self.held(), self.slack.plus(self.slack));
        if !self.lease.covers(held) || !held.plus(slack).covers(self.lease) {
            self.report_usage(parent)?;
        }
        self.report_at.get_or_insert_with(|| Instant::now() + TICK);
        if batch.answered {
            self.client.send(&answer, None)?;
        }
        Ok(())
    }

    /// Does what `op` asks beyond addresses and pages.
    fn account(&mut self, op: Op, parent: &mut Parent) -> Result<Result<(), Failure>, Error> {
        match op {
            Op::Admit { bytes } => {
                self.admitted = None;
                let needed = self.ledger.total().plus(Amount::one(bytes));
                if !self.lease.covers(needed) {
                    let Some(lease) = parent.lease(needed)? else {
                        return Ok(Err(Failure::OverQuota));
                    };
                    (self.lease, self.slack) = (lease, lease.minus(needed));
                }
                self.admitted = Some((Amount::one(bytes), Instant::now()));
            }
            Op::Allocated(allocation) => {
                self.admitted = None;
                return Ok(self.ledger.add(allocation));
            }
            Op::Freed(base) => self.ledger.remove(base),
            Op::Finding(json) => {
                let Ok(finding) = serde_json::from_str(&json) else {
                    return Ok(Err(Failure::Other("this is not a finding".into())));
                };
                self.witness.reported(&finding, Instant::now());
                return parent.record(json);
            }
            Op::Activity(mut activity) => {
                activity.notes.truncate(MAX_NOTES);
                for note in &mut activity.notes {
                    *note = note.chars().take(LONGEST_NOTE).collect();
                }
                self.activity = Some(activity);
            }
            _ => {}
        }
        Ok(Ok(()))
    }

    fn held(&self) -> Amount {
        let admitted = self.admitted.map(|(amount, _)| amount);
        self.ledger.total().plus(admitted.unwrap_or_default())
    }

    fn report(&mut self, parent: &mut Parent) -> Result<(), Error> {
        self.admitted
            .take_if(|(_, since)| since.elapsed() > ADMISSION);
        self.report_at = self.admitted.map(|_| Instant::now() + TICK);
        if let Some(activity) = self.activity.take() {
            parent.tell(&Message::Activity(activity))?;
        }
        self.report_usage(parent)
    }

    fn report_usage(&mut self, parent: &mut Parent) -> Result<(), Error> {
        self.lease = self.held();
        parent.tell(&Message::Usage {
            live: self.ledger.total(),
            held: self.lease,
            gpus: self.ledger.gpus(),
        })
    }

    /// Lets go of the client's GPU memory, and then saves what the client could not.
    fn finish(mut self, parent: &mut Parent) {
        self.client.hang_up();
        self.placer.release();
        let faults = self.listener.take().map(|listener| listener.drain());
        let mut findings = Vec::new();
        loop {
            match self.client.buffered::<Batch>() {
                Ok(Some(batch)) => batch.ops.into_iter().for_each(|op| match op {
                    Op::Allocated(allocation) => _ = self.ledger.add(allocation),
                    Op::Freed(base) => self.ledger.remove(base),
                    Op::Finding(json) => findings.push(json),
                    _ => {}
                }),
                Ok(None) if matches!(self.client.fill(), Ok(true)) => {}
                _ => break,
            }
        }
        let now = Instant::now();
        self.witness
            .hear(&faults.unwrap_or_default(), &self.ledger, now);
        for finding in findings.iter().flat_map(|json| serde_json::from_str(json)) {
            self.witness.reported(&finding, now);
        }
        let _ = self.report_usage(parent);
        for json in findings.into_iter().chain(self.unreported()) {
            let _ = parent.tell(&Message::Finding(json));
        }
    }
}
