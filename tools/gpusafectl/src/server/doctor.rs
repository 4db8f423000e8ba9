//! `gpusafectl doctor`: what is wrong with a machine's set-up, and the fix.

use std::path::Path;

use anyhow::Result;
use gpusafe_control::machine::Machine;
use gpusafe_control::{DEFAULT_CONFIG, Status};
use gpusafe_options::{Settings, Switch};
use gpusafe_report::{counted, escape, json_line, keywords};
use gpusafe_uapi::nvidia::{CONTROL_DEVICE, DriverAbi, UVM_DEVICE};
use libloading::Library;
use nix::unistd::{AccessFlags, access};
use serde::Serialize;

use super::Arguments;
use super::facts::Facts;
use crate::run;

const LIBRARIES: [&str; 2] = ["libcuda.so.1", "libnvidia-ptxjitcompiler.so.1"];

keywords! {
    /// How a check came out.
    Verdict {
        /// All is well.
        Ok = "ok",
        /// gpusafe works, with less than it could offer.
        Warning = "warning",
        /// Something does not work.
        Problem = "problem",
    }
}

#[derive(Debug, Serialize)]
struct Check {
    name: &'static str,
    verdict: Verdict,
    detail: String,
    fix: Option<&'static str>,
}

fn fine(name: &'static str, detail: impl ToString) -> Check {
    Check {
        name,
        verdict: Verdict::Ok,
        detail: detail.to_string(),
        fix: None,
    }
}

fn warning(name: &'static str, detail: impl ToString, fix: &'static str) -> Check {
    Check {
        verdict: Verdict::Warning,
        fix: Some(fix),
        ..fine(name, detail)
    }
}

fn problem(name: &'static str, detail: impl ToString, fix: &'static str) -> Check {
    Check {
        verdict: Verdict::Problem,
        ..warning(name, detail, fix)
    }
}

/// Returns the exit status: 1 if there is a problem.
pub fn main(arguments: &Arguments) -> Result<u8> {
    let facts = Facts::gather(&arguments.client());
    let mut checks = vec![runtime(), options()];
    checks.extend(hardware(&facts.machine));
    if facts.machine.driver.is_some() {
        checks.extend([CONTROL_DEVICE, UVM_DEVICE].map(device));
        checks.extend(LIBRARIES.map(library));
    }
    let expected = arguments.named_socket().is_some() || Path::new(DEFAULT_CONFIG).exists();
    checks.extend(service(&facts, expected));

    let ok = checks.iter().all(|check| check.verdict != Verdict::Problem);
    let line = |check: &Check| {
        let fix = check
            .fix
            .map_or(String::new(), |fix| format!("{:18}fix: {fix}\n", ""));
        format!(
            "{:9}{:9}{}\n{fix}",
            check.verdict,
            check.name,
            escape(&check.detail)
        )
    };
    crate::print(&match arguments.json {
        true => json_line(&serde_json::json!({ "ok": ok, "checks": checks })),
        false => checks.iter().map(line).collect(),
    })?;
    Ok(u8::from(!ok))
}

fn runtime() -> Check {
    match run::library::Library::find() {
        Ok(library) => fine("runtime", library.path().display()),
        Err(error) => problem(
            "runtime",
            format!("{error:#}"),
            "build or install gpusafe again",
        ),
    }
}

fn options() -> Check {
    let settings = Switch::from_env().and_then(Settings::from_env);
    match settings.and_then(|settings| settings.options()) {
        Ok(_) => fine("options", "GPUSAFE and GPUSAFE_OPTIONS are valid or unset"),
        Err(error) => problem("options", error, "correct the variable, or unset it"),
    }
}

fn hardware(machine: &Machine) -> Vec<Check> {
    let Some(version) = &machine.driver else {
        return vec![match machine.cards {
            0 => problem(
                "gpu",
                "there is no NVIDIA GPU, so only instrument, xid, status and events are of use",
                "use a machine that has one; start a container with `--gpus all`",
            ),
            _ => problem(
                "driver",
                "there is an NVIDIA GPU, but its driver is not loaded",
                "install NVIDIA's open kernel driver, then run `sudo modprobe nvidia`",
            ),
        }];
    };
    let driver = match DriverAbi::of(version) {
        Some(_) => fine("driver", version),
        None => warning(
            "driver",
            format!("gpusafe does not know {version}, so guards are 2 MiB coarse"),
            "use a driver that the support matrix lists, or a newer gpusafe",
        ),
    };
    let gpus = match (machine.gpus.len(), machine.fallback()) {
        (0, _) => problem(
            "gpu",
            "the driver has no GPU",
            "look for the cause with `sudo dmesg | grep NVRM`",
        ),
        (_, Some(cause)) => warning(
            "gpu",
            format!("under {cause}, guards are 2 MiB coarse; exact checks are not affected"),
            "for guards of 4 KiB, run on a whole GPU without it",
        ),
        (count, None) => fine("gpu", counted(count as u64, "GPU")),
    };
    vec![driver, gpus]
}

fn device(path: &str) -> Check {
    match access(path, AccessFlags::R_OK | AccessFlags::W_OK) {
        Ok(()) => fine("device", path),
        Err(nix::Error::ENOENT) => problem(
            "device",
            format!("{path} is missing"),
            "run `nvidia-modprobe -u -c 0`; in a container, pass the device in",
        ),
        Err(cause) => problem(
            "device",
            format!("cannot use {path}: {}", cause.desc()),
            "join the group that owns it (`ls -l /dev/nvidia*`)",
        ),
    }
}

fn library(name: &str) -> Check {
    // SAFETY: the driver's initialisers have no preconditions, and it is never unloaded.
    match unsafe { Library::new(name) }.map(std::mem::forget) {
        Ok(()) => fine("library", name),
        Err(error) => problem(
            "library",
            error,
            "install the driver's compute libraries, or add their folder to LD_LIBRARY_PATH",
        ),
    }
}

/// The daemon is optional, unless the machine is set up for it and it is thus `expected`.
fn service(facts: &Facts, expected: bool) -> Vec<Check> {
    let absent = format!("not running on {}", facts.socket);
    let mut checks = match (&facts.daemon, &facts.daemon_problem) {
        (Some(status), _) => daemon(status),
        (None, Some(cause)) => vec![problem(
            "daemon",
            cause,
            "check the socket's path and permissions, then restart gpusafed",
        )],
        (None, None) if expected => vec![problem(
            "daemon",
            absent,
            "start gpusafed (`sudo systemctl start gpusafed`); if it will not start, run `gpusafed --check-config` and read its log",
        )],
        (None, None) => vec![fine("daemon", absent + "; only shared servers need it")],
    };
    checks.push(match &facts.shim {
        None => fine("shim", "not loaded; it is optional"),
        Some(shim) if !shim.hears => warning(
            "shim",
            &shim.state,
            "load it again after nvidia.ko (`sudo modprobe -r gpusafe; sudo modprobe gpusafe`), with gpusafed stopped",
        ),
        Some(shim) if !shim.serving => warning("shim", "no daemon uses it", "run gpusafed as root"),
        Some(shim) => fine("shim", &shim.state),
    });
    checks
}

fn daemon(status: &Status) -> Vec<Check> {
    let Status {
        version, pid, xids, ..
    } = status;
    let mut checks = vec![fine("daemon", format!("gpusafed {version}, pid {pid}"))];
    let warnings = [
        (
            version != env!("CARGO_PKG_VERSION"),
            "daemon",
            "its release is not that of gpusafectl",
            "restart gpusafed after an upgrade",
        ),
        (
            !status.privileged,
            "daemon",
            "it serves only its own user",
            "run gpusafed as root",
        ),
        (
            !status.may_attach,
            "policy",
            "your programs may not attach, so they are protected in-process",
            "ask an administrator to set `attach = true` for you",
        ),
        (
            !xids.kernel_log && xids.shim,
            "xids",
            "without the kernel log, Xids have no process",
            "let gpusafed read /dev/kmsg",
        ),
        (
            xids.lost_by_kernel_log > 0,
            "xids",
            "the kernel log lost records before they were read",
            "boot with a larger `log_buf_len`, or load the shim; rotate a file with `delaycompress`",
        ),
        (
            status.log_lines_dropped > 0,
            "log",
            "its own log was read too slowly, and lacks lines; no event was lost by that",
            "see to whatever reads its standard error, or to the journal",
        ),
    ];
    let raised = warnings.into_iter().filter(|(raised, ..)| *raised);
    checks.extend(raised.map(|(_, name, detail, fix)| warning(name, detail, fix)));

    let of_xids = if xids.shim || xids.kernel_log {
        warning
    } else {
        problem
    };
    let fix =
        "run gpusafed as root, in the host's namespaces, with access to /dev/kmsg and /dev/gpusafe";
    checks.extend(
        xids.problems
            .iter()
            .map(|it| of_xids("xids", it.clone(), fix)),
    );
    let fix = "correct the file, then send gpusafed SIGHUP";
    checks.extend(
        status
            .policy_problems
            .iter()
            .map(|it| problem("policy", it, fix)),
    );
    checks.push(match &status.store_problem {
        Some(cause) => problem(
            "store",
            cause,
            "give it a folder that it can write to, with room; gpusafed keeps trying",
        ),
        None => fine("store", "events are being stored"),
    });
    checks.extend(status.store_set_aside.iter().map(|file| {
        problem(
            "store",
            format!("it was rebuilt, and may lack events of {file}"),
            "check the disk; `sqlite3 FILE .recover` may find more; then move that file away",
        )
    }));
    checks
}

#[cfg(test)]
mod tests {
    use gpusafe_control::machine::Gpu;

    use super::*;

    #[test]
    fn each_kind_of_machine_gets_its_verdict() {
        let machine = |driver: Option<&str>, cards, mig| Machine {
            driver: driver.map(str::to_owned),
            gpus: vec![
                Gpu {
                    mig,
                    ..Gpu::default()
                };
                cards
            ],
            cards,
            ..Machine::default()
        };
        for (machine, expected) in [
            (machine(None, 0, false), "problem gpu"),
            (machine(None, 1, false), "problem driver"),
            (machine(Some("580.65.06"), 2, false), "ok driver, ok gpu"),
            (
                machine(Some("525.147.05"), 1, false),
                "warning driver, ok gpu",
            ),
            (
                machine(Some("580.65.06"), 1, true),
                "ok driver, warning gpu",
            ),
        ] {
            let checks = hardware(&machine);
            let verdicts = checks
                .iter()
                .map(|it| format!("{} {}", it.verdict, it.name));
            assert_eq!(verdicts.collect::<Vec<_>>().join(", "), expected);
        }
    }
}
