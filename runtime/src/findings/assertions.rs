//! Assertions that fail in kernels. Checked kernels record theirs, before CUDA ends the context.

use std::sync::atomic::{Ordering, fence};

use gpusafe_report::{Detector, Finding, KernelSite, Kind, Name, Origin, SourceLine};
use gpusafe_uapi::device::Assertion;

use super::checks::{add_launch, numbered};
use super::{Findings, blame, raise, under_way};
use crate::history::Launched;

fn recorded(findings: &Findings) -> Option<Assertion> {
    // SAFETY: the log is mapped for good, and GPUs write it. The record is whole once it says so.
    unsafe {
        let place = &raw const (*findings.shared.log().as_ptr()).assertion;
        let is_written = (&raw const (*place).is_written).read_volatile() != 0;
        fence(Ordering::Acquire);
        is_written.then(|| place.read_volatile())
    }
}

fn text(bytes: &[u8]) -> String {
    let before_zero = bytes.split(|&byte| byte == 0).next();
    String::from_utf8_lossy(before_zero.unwrap_or_default()).into_owned()
}

fn describe(findings: &Findings, record: &Assertion) -> Finding {
    let mut finding = Finding::new(Kind::DeviceAssert, Detector::ExactCheck);
    finding.assertion = Some(text(&record.message));
    let kernels = findings.modules.catalog.kernels_of(record.module);
    let is_own = |one: &Launched| kernels.contains(&one.kernel().name.as_str());
    let launches = (record.launch.checked_sub(1))
        .and_then(|number| numbered(findings, number, is_own))
        .unwrap_or_else(|| {
            let (own, others): (Vec<_>, _) = under_way(findings).into_iter().partition(is_own);
            // A linked unit's function is reached from the kernels of another.
            if own.is_empty() { others } else { own }
        });
    let line = SourceLine {
        file: text(&record.file),
        line: record.line,
    };
    match launches.first().map(Launched::kernel) {
        Some(kernel) if launches.iter().all(|one| one.kernel().name == kernel.name) => {
            finding.origin = Origin::Kernel(KernelSite {
                kernel: Name::new(&kernel.name),
                function: None,
                lines: vec![line],
                offset: None,
                thread: Some(record.thread),
                block: Some(record.block),
            });
            add_launch(&launches, &mut finding);
        }
        _ => {
            finding
                .notes
                .push(format!("it is at {}:{}", line.file, line.line));
            blame(&mut finding, launches, |_| true);
        }
    }
    finding
}

/// Reports the assertion that a kernel has recorded, if there is one.
pub fn collect(findings: &Findings) {
    if recorded(findings).is_some() {
        explain(findings);
    }
}

/// Reports the assertion that has ended a context.
pub fn explain(findings: &Findings) {
    let mut faulted = findings.faulted.lock();
    if std::mem::replace(&mut *faulted, true) {
        return;
    }
    let finding = recorded(findings).map_or_else(
        || {
            let mut finding = Finding::new(Kind::DeviceAssert, Detector::GuardPage);
            finding.notes.push(
                "its kernel has no checks, so only CUDA's own message has the assertion".into(),
            );
            blame(&mut finding, under_way(findings), |one| {
                one.kernel().plan.is_err()
            });
            finding
        },
        |record| describe(findings, &record),
    );
    raise(findings, finding);
}
