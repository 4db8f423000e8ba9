//! From an Xid to an event: its GPU, its process and its explanation.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::Result;
use gpusafe_control::machine::Machine;
use gpusafe_control::{Actor, Event, Exception, Incident};
use gpusafe_report::xid::Pci;

use super::Sighting;
use crate::process::{self, Roster};

const MAX_GPUS: usize = 1024;
const MAX_MESSAGE_BYTES: usize = 1024;
/// The name of the one process that owns the GPU for all clients of MPS.
const MPS_SERVER: &str = "nvidia-cuda-mps";
const MPS_ADVICE: &str = " The process is the MPS server, so any of its clients may be the cause.";

#[derive(Default)]
pub struct Attribution {
    roster: Arc<Roster>,
    /// `None` where the driver was asked and did not know.
    uuids: HashMap<Pci, Option<String>>,
}

impl Attribution {
    pub fn start() -> Result<Self> {
        Ok(Self {
            roster: Roster::start()?,
            uuids: HashMap::new(),
        })
    }

    pub fn learn_gpu(&mut self, pci: Pci, uuid: Option<String>) {
        if self.uuids.len() < MAX_GPUS || self.uuids.contains_key(&pci) {
            self.uuids.insert(pci, uuid);
        }
    }

    /// Of a process that is forgotten, only what the Xid itself says.
    pub fn actor(&self, sighting: &Sighting) -> Actor {
        let xid = &sighting.xid;
        let process = xid.pid.zip(sighting.when.boot_ms);
        let found = process.and_then(|(pid, boot_ms)| self.roster.find(pid, boot_ms));
        found.unwrap_or_else(|| Actor {
            pid: xid.pid,
            command: xid.name.clone(),
            ..Actor::default()
        })
    }

    pub fn event(&mut self, sighting: &Sighting, actor: Actor) -> Event {
        let time_ms = sighting.when.wall_ms;
        let (xid, meaning) = (&sighting.xid, sighting.xid.meaning());
        let under_mps = xid
            .name
            .as_deref()
            .is_some_and(|name| name.starts_with(MPS_SERVER));
        Event {
            id: 0,
            time_ms,
            last_time_ms: time_ms,
            count: 1,
            gpu: self.uuid(xid.pci),
            actor: process::with_user_name(actor),
            incident: Incident::Xid(Exception {
                xid: xid.xid,
                pci: xid.pci.to_string(),
                address: xid.address.map(|address| format!("{address:#x}")),
                message: process::shorten(xid.message.as_bytes(), MAX_MESSAGE_BYTES),
                title: meaning.title.to_owned(),
                blame: meaning.blame.to_string(),
                advice: [meaning.advice, if under_mps { MPS_ADVICE } else { "" }].concat(),
                source: sighting.source,
            }),
        }
    }

    /// The driver names a GPU in the log only once, which may have been before a restart.
    fn uuid(&mut self, pci: Pci) -> Option<String> {
        if !self.uuids.contains_key(&pci) && self.uuids.len() < MAX_GPUS {
            let mut gpus = Machine::inspect().gpus.into_iter();
            let gpu = gpus.find(|gpu| gpu.pci.parse().ok() == Some(pci));
            self.learn_gpu(pci, gpu.and_then(|gpu| gpu.uuid));
        }
        self.uuids.get(&pci)?.clone()
    }
}
