//! What `status` and `doctor` learn about the machine, the shim and the daemon.

use std::io::ErrorKind;
use std::path::Path;
use std::process::Command;

use gpusafe_control::machine::{Gpu, Machine};
use gpusafe_control::{Client, Error, Status};
use gpusafe_uapi::nvidia::CONTROL_DEVICE;
use gpusafe_uapi::shim;
use serde::Serialize;

/// Also the JSON of `status`.
#[derive(Default, Serialize)]
pub struct Facts {
    #[serde(flatten)]
    pub machine: Machine,
    /// `None` if it is not loaded.
    pub shim: Option<Shim>,
    pub socket: String,
    pub daemon: Option<Status>,
    /// Why a daemon that seems to be there gave no answer.
    pub daemon_problem: Option<String>,
}

#[derive(Serialize)]
pub struct Shim {
    /// Whether it hears Xids.
    pub hears: bool,
    /// That in words, with the reason.
    pub state: String,
    /// Whether a daemon uses it.
    pub serving: bool,
}

impl Facts {
    pub fn gather(client: &Client) -> Self {
        let (daemon, daemon_problem) = match client.status() {
            Ok(status) => (Some(status), None),
            Err(Error::NotRunning(_)) => (None, None),
            Err(error) => (None, Some(error.to_string())),
        };
        let mut machine = Machine::inspect();
        if machine.gpus.is_empty() && Path::new(CONTROL_DEVICE).exists() {
            add_from_smi(&mut machine, &ask_smi().unwrap_or_default());
        }
        Self {
            machine,
            shim: Shim::inspect(),
            socket: client.socket().display().to_string(),
            daemon,
            daemon_problem,
        }
    }
}

impl Shim {
    fn inspect() -> Option<Self> {
        let (hears, state, serving) = match shim::status(shim::DEVICE) {
            Ok(status) => (
                status.source.hears(),
                status.source.to_string(),
                status.serving,
            ),
            Err(error) if error.kind() == ErrorKind::NotFound => return None,
            Err(error) => (false, format!("cannot be used: {error}"), false),
        };
        Some(Self {
            hears,
            state,
            serving,
        })
    }
}

/// Sandboxes offer the driver's devices without its files in `/proc`.
fn ask_smi() -> Option<String> {
    let fields = "--query-gpu=driver_version,uuid,pci.bus_id,mig.mode.current,name";
    let output = Command::new("nvidia-smi")
        .args([fields, "--format=csv,noheader"])
        .output();
    String::from_utf8(output.ok().filter(|it| it.status.success())?.stdout).ok()
}

fn add_from_smi(machine: &mut Machine, table: &str) {
    for line in table.lines() {
        if let [driver, uuid, pci, mig, model] = line.splitn(5, ", ").collect::<Vec<_>>()[..] {
            machine.driver = Some(driver.to_owned());
            machine.gpus.push(Gpu {
                uuid: Some(uuid.to_owned()),
                model: Some(model.to_owned()),
                pci: pci.to_ascii_lowercase(),
                mig: mig == "Enabled",
            });
        }
    }
}
