//! Counters for Prometheus. Anyone who can reach them may read them, so none names a user.

mod http;

use std::collections::BTreeMap;
use std::fmt::Write;

use gpusafe_report::xid::Blame;
use gpusafe_report::{Keyword, Kind};
use parking_lot::Mutex;

pub use http::Exporter;

use crate::accounts::Refusal;
use crate::server::Server;

const MAX_SERIES: usize = 4096;

/// One line of the page.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Series {
    Findings(&'static str),
    FindingsDropped,
    Xids(&'static str),
    XidsOfGpu { gpu: String, pci: String, xid: u32 },
    XidsLost(&'static str),
    Connections,
    Refusals(&'static str),
    QuotaRefusals,
    OpenConnections,
    Processes,
    Bytes,
    SourceUp(&'static str),
    StoreUp,
    StoreSetAside,
    LogLinesDropped,
    PolicyValid,
}

impl Series {
    /// Its family's name and help, and its own labels.
    #[rustfmt::skip]
    fn describe(&self) -> (&'static str, &'static str, Vec<(&'static str, String)>) {
        let one = |label, value: &str| vec![(label, value.to_owned())];
        match self {
            Self::Findings(kind) => ("findings_total", "Memory errors that clients reported.", one("kind", kind)),
            Self::FindingsDropped => ("findings_dropped_total", "Findings that were not stored.", vec![]),
            Self::Xids(blame) => ("xids_total", "Xids, by what they point to.", one("blame", blame)),
            Self::XidsOfGpu { gpu, pci, xid } => ("gpu_xids_total", "Xids, by GPU and number.",
                vec![("gpu", gpu.clone()), ("pci", pci.clone()), ("xid", xid.to_string())]),
            Self::XidsLost(source) => ("records_lost_total", "Records that a source of Xids lost unread.", one("source", source)),
            Self::Connections => ("connections_total", "Connections to the daemon.", vec![]),
            Self::Refusals(reason) => ("refusals_total", "Connections that were turned away.", one("reason", reason)),
            Self::QuotaRefusals => ("quota_refusals_total", "Requests for memory beyond a quota.", vec![]),
            Self::OpenConnections => ("open_connections", "Connections now open.", vec![]),
            Self::Processes => ("protected_processes", "Processes now attached.", vec![]),
            Self::Bytes => ("protected_bytes", "GPU memory that they have allocated.", vec![]),
            Self::SourceUp(source) => ("xid_source_up", "1 while Xids are read from this source.", one("source", source)),
            Self::StoreUp => ("store_up", "1 while events can be stored.", vec![]),
            Self::StoreSetAside => ("store_files_set_aside", "Damaged or replaced files of events that are kept.", vec![]),
            Self::LogLinesDropped => ("log_lines_dropped_total", "Lines that the daemon's own log had no room for.", vec![]),
            Self::PolicyValid => ("policy_valid", "0 if the last reload of the policy failed.", vec![]),
        }
    }
}

/// The counts since the daemon started.
pub struct Metrics(Mutex<BTreeMap<Series, u64>>);

impl Metrics {
    /// Every series that can be foreseen starts at 0, or `increase()` would miss its first step.
    pub fn new() -> Self {
        let series = [
            Series::FindingsDropped,
            Series::Connections,
            Series::QuotaRefusals,
        ];
        let series = (series.into_iter())
            .chain(Kind::words().map(Series::Findings))
            .chain(Blame::words().map(Series::Xids))
            .chain(Refusal::words().map(Series::Refusals));
        Self(Mutex::new(series.map(|series| (series, 0)).collect()))
    }

    pub fn add(&self, series: Series, amount: u64) {
        let mut counts = self.0.lock();
        if counts.len() < MAX_SERIES || counts.contains_key(&series) {
            *counts.entry(series).or_default() += amount;
        }
    }
}

/// The page, in Prometheus's text format.
fn render(server: &Server) -> String {
    let mut values = server.metrics.0.lock().clone();
    let (xids, processes) = (server.xids.lock().clone(), server.processes(None));
    let bytes = processes.iter().map(|process| process.protection.bytes);
    values.extend([
        (Series::XidsLost("shim"), xids.lost_by_shim),
        (Series::XidsLost("kernel-log"), xids.lost_by_kernel_log),
        (
            Series::OpenConnections,
            server.accounts.connections() as u64,
        ),
        (Series::Processes, processes.len() as u64),
        (Series::Bytes, bytes.fold(0, u64::saturating_add)),
        (Series::SourceUp("shim"), xids.shim.into()),
        (Series::SourceUp("kernel-log"), xids.kernel_log.into()),
        (Series::StoreUp, server.store.problem().is_none().into()),
        (Series::StoreSetAside, server.store.set_aside().len() as u64),
        (Series::LogLinesDropped, crate::logging::dropped()),
        (
            Series::PolicyValid,
            server.reload_problem().is_none().into(),
        ),
    ]);
    let (mut page, mut family) = (String::new(), "");
    for (series, value) in values {
        let (name, help, labels) = series.describe();
        if std::mem::replace(&mut family, name) != name {
            let kind = if name.ends_with("_total") {
                "counter"
            } else {
                "gauge"
            };
            let _ = writeln!(
                page,
                "# HELP gpusafe_{name} {help}\n# TYPE gpusafe_{name} {kind}"
            );
        }
        let labels: Vec<_> = labels
            .iter()
            .map(|(name, value)| label(name, value))
            .collect();
        let _ = match labels.join(",").as_str() {
            "" => writeln!(page, "gpusafe_{name} {value}"),
            labels => writeln!(page, "gpusafe_{name}{{{labels}}} {value}"),
        };
    }
    page
}

fn label(name: &str, value: &str) -> String {
    let value = value.replace('\\', r"\\").replace('"', "\\\"");
    format!("{name}=\"{}\"", value.replace('\n', r"\n"))
}
