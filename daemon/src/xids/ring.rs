//! The shim: its ring of Xids, and the callers that come through its device.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use gpusafe_control::Source;
use gpusafe_report::xid::{Pci, Xid};
use gpusafe_uapi::shim::{Service, Status, XidEvent};
use nix::poll::{PollFd, PollFlags};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tracing::info;

use super::stamp::Now;
use super::{IDLE_TICK, Place, Sighting};
use crate::listener::ACCEPT_PAUSE;
use crate::server::Server;
use crate::{deadline, spawn_vital};

/// Events wait this long for their lines in the kernel log, which name the process.
const HOLD: Duration = Duration::from_millis(50);
/// And this long while that log has more to give.
const LONGEST_HOLD: Duration = Duration::from_secs(5);

/// The next event to read.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Position {
    instance: u64,
    sequence: u64,
}

impl Position {
    /// Whether the event at `place` has been read.
    pub fn is_past(self, place: Place) -> bool {
        matches!(place, Place::Ring { instance, sequence }
            if instance == self.instance && sequence < self.sequence)
    }
}

/// The outcome of the last attempt to open the device.
type Opened = Arc<Mutex<io::Result<(Arc<Service>, Status)>>>;

pub struct Ring {
    path: PathBuf,
    opened: Opened,
    /// Set once it has been moved to the stored position.
    reading: Option<(Arc<Service>, Status)>,
    held: Vec<XidEvent>,
    held_since: Instant,
    pub lost: u64,
}

impl Ring {
    /// The module may be loaded at any time.
    pub fn start(path: &Path, server: &Arc<Server>) -> Result<Self> {
        let opened = Arc::new(Mutex::new(open(path)));
        let shared = (path.to_owned(), Arc::clone(&opened), Arc::clone(server));
        spawn_vital("shim", move || {
            admit_callers(&shared.0, &shared.1, &shared.2)
        })?;
        Ok(Self {
            path: path.to_owned(),
            opened,
            reading: None,
            held: Vec::new(),
            held_since: Instant::now(),
            lost: 0,
        })
    }

    pub fn hears(&self) -> bool {
        (self.opened.lock().as_ref()).is_ok_and(|(_, status)| status.source.hears())
    }

    pub fn problem(&self) -> Option<String> {
        let path = self.path.display();
        match &*self.opened.lock() {
            Ok((_, Status { source, .. })) => {
                (!source.hears()).then(|| format!("the shim {source}"))
            }
            Err(cause) if cause.kind() == ErrorKind::NotFound => None,
            Err(cause) => Some(format!("cannot use the shim at {path}: {cause}")),
        }
    }

    pub fn is_holding(&self) -> bool {
        !self.held.is_empty()
    }

    /// Readable when [`Ring::read`] has something new to fetch.
    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        let (service, _) = self.reading.as_ref().filter(|_| !self.is_holding())?;
        Some(service.as_fd())
    }

    /// The events that have waited long enough. `position` moves past them.
    pub fn read(&mut self, position: &mut Option<Position>, log_is_read: bool) -> Vec<Sighting> {
        self.refresh_status();
        if self.reading.is_none() {
            self.resume(*position);
        }
        let Some((service, Status { instance, .. })) = &self.reading else {
            return Vec::new();
        };
        if self.held.is_empty() {
            self.lost += service.read_events(&mut self.held).unwrap_or(0);
            self.held_since = Instant::now();
            return Vec::new();
        }
        let hold = if log_is_read { HOLD } else { LONGEST_HOLD };
        let Some(last) = self
            .held
            .last()
            .filter(|_| self.held_since.elapsed() >= hold)
        else {
            return Vec::new();
        };
        *position = Some(Position {
            instance: *instance,
            sequence: last.sequence + 1,
        });
        let (events, now) = (self.held.drain(..), Now::read());
        events
            .map(|event| sighting(&event, *instance, &now))
            .collect()
    }

    /// A driver with the tracepoint may come and go while the shim stays.
    fn refresh_status(&self) {
        if let Ok((service, status)) = &mut *self.opened.lock() {
            *status = service.status().unwrap_or(*status);
        }
    }

    fn resume(&mut self, position: Option<Position>) {
        if let Ok((service, status)) = &*self.opened.lock() {
            if let Some(position) = position.filter(|it| it.instance == status.instance) {
                // Only a position that this instance never reached is refused.
                let _ = service.seek(position.sequence);
            }
            self.reading = Some((Arc::clone(service), *status));
        }
    }
}

fn sighting(event: &XidEvent, instance: u64, now: &Now) -> Sighting {
    let pci = Pci {
        domain: event.pci_domain,
        bus: event.pci_bus,
        device: event.pci_device,
    };
    Sighting {
        xid: Xid::from_driver(pci, event.xid, &event.message),
        source: Source::Shim,
        when: now.since_boot(event.boot_ns / 1_000_000),
        place: Some(Place::Ring {
            instance,
            sequence: event.sequence,
        }),
    }
}

fn open(path: &Path) -> io::Result<(Arc<Service>, Status)> {
    let service = Service::open(path)?;
    let status = service.status()?;
    info!("using the shim, which {}", status.source);
    Ok((Arc::new(service), status))
}

fn admit_callers(path: &Path, opened: &Opened, server: &Arc<Server>) {
    let service = loop {
        if let Ok((service, _)) = &*opened.lock() {
            break Arc::clone(service);
        }
        thread::sleep(IDLE_TICK);
        let attempt = open(path);
        *opened.lock() = attempt;
    };
    loop {
        match service.accept() {
            Ok(Some(caller)) => server.admit(caller.into()),
            Ok(None) => {
                let callers = PollFd::new(service.as_fd(), PollFlags::POLLPRI);
                deadline::wait(&mut [callers], Duration::MAX);
            }
            Err(_) => thread::sleep(ACCEPT_PAUSE),
        }
    }
}
