//! A summary as text: the totals, then as much as was asked for.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::shorten::shorten;
use super::{Paragraph, counted};
use crate::closed::holds_closed_reason;
use crate::{KernelCoverage, Summary, demangle};

const PARTLY: &str = "partly checked";
const GUARDED: &str = "by guard pages only";

/// How much a summary says after its first line.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Detail {
    /// At most one more line, with something that the user can do.
    Advice,
    /// Every note, and why kernels were not checked exactly.
    Reasons,
    /// Also the allocations and every kernel.
    Stats,
}

pub(crate) fn summary(summary: &Summary, detail: Detail) -> Paragraph {
    let (gaps, notes) = (gaps(summary), notes(summary));
    let mut headline = format!("{}; {}", findings(summary), kernels(summary, &gaps));
    let mut by_size = Vec::from_iter(&gaps);
    by_size.sort_by_key(|(_, names)| Reverse(names.len()));
    let reasons = by_size.into_iter().map(|((how, reason), names)| {
        let (count, example) = (
            counted(names.len() as u64, "kernel"),
            shorten(&demangle(names[0])),
        );
        let such_as = if names.len() > 1 { "such as " } else { "" };
        format!("{count} {how} ({such_as}{example}): {reason}")
    });
    let mut lines = Vec::from_iter(notes.iter().cloned().chain(reasons));
    if detail == Detail::Advice {
        lines = Vec::from_iter(lines.into_iter().find(|line| has_advice(line)));
        let hidden = notes.iter().filter(|note| !lines.contains(note)).count();
        if hidden > 0 {
            headline += &format!("; --stats shows {}", counted(hidden as u64, "note"));
        }
    }
    let mut text = Paragraph::new(headline);
    lines.iter().for_each(|line| text.add(0, line));
    if detail == Detail::Stats {
        add_stats(&mut text, summary);
    }
    text
}

/// A note or a reason says what to do about it after a semicolon. No one can rebuild a closed library.
fn has_advice(line: &str) -> bool {
    line.contains("; ") && !holds_closed_reason(line)
}

fn notes(summary: &Summary) -> Vec<String> {
    let unloaded = (summary.processes == 0).then(|| {
        "nothing was checked: the program made no CUDA call, or the runtime never loaded; see that \
         the program is neither static nor setuid, and keeps LD_PRELOAD"
            .to_owned()
    });
    let incomplete = (summary.incomplete > 0).then(|| {
        let count = counted(summary.incomplete, "process");
        format!("{count} left no last summary, so launches may be missing above")
    });
    let notes = unloaded
        .iter()
        .chain(&incomplete)
        .chain(&summary.activity.notes);
    notes.map(|note| format!("note: {note}")).collect()
}

/// The kernels with a launch that was checked neither exactly nor by its operands, by how and why.
type Gaps<'a> = BTreeMap<(&'static str, &'a str), Vec<&'a str>>;

fn gaps(summary: &Summary) -> Gaps<'_> {
    let mut gaps = Gaps::new();
    for (name, kernel) in &summary.activity.kernels {
        let how = match kernel.launches() {
            all if all == kernel.covered() => continue,
            all if all == kernel.guarded => GUARDED,
            _ => PARTLY,
        };
        let reason = kernel.reason.as_deref().unwrap_or("no reason is known");
        gaps.entry((how, reason)).or_default().push(name);
    }
    gaps
}

fn findings(summary: &Summary) -> String {
    let remarks = [
        (
            summary.repeats,
            counted(summary.repeats, "repeat") + " folded",
        ),
        (
            summary.unprinted,
            format!("{} beyond --print-limit", summary.unprinted),
        ),
        (
            summary.suppressed,
            format!("{} suppressed", summary.suppressed),
        ),
    ];
    let remarks: Vec<_> = remarks
        .into_iter()
        .filter_map(|(count, remark)| (count > 0).then_some(remark))
        .collect();
    let mut text = counted(summary.findings, "finding");
    if !remarks.is_empty() {
        text += &format!(" ({})", remarks.join(", "));
    }
    if summary.processes > 1 {
        text += &format!(" in {} processes", summary.processes);
    }
    text
}

fn kernels(summary: &Summary, gaps: &Gaps<'_>) -> String {
    let count = |wanted: &str| -> usize {
        let groups = gaps.iter().filter(|((how, _), _)| *how == wanted);
        groups.map(|(_, names)| names.len()).sum()
    };
    let (partly, guarded) = (count(PARTLY), count(GUARDED));
    let kernels = || summary.activity.kernels.values();
    let all = kernels().filter(|kernel| kernel.launches() > 0).count();
    let by_operands = kernels()
        .filter(|kernel| kernel.operands > 0 && kernel.covered() == kernel.launches())
        .count();
    let mut text = format!(
        "{} of {all} kernels checked exactly",
        all - by_operands - partly - guarded
    );
    if by_operands > 0 {
        text += &format!(", {by_operands} by operands");
    }
    if partly > 0 {
        text += &format!(", {partly} partly");
    }
    format!("{text}, {guarded} {GUARDED}")
}

fn add_stats(text: &mut Paragraph, summary: &Summary) {
    let memory = summary.activity.memory;
    text.add(
        0,
        format_args!(
            "{} of {} in all, the largest {}; {} freed",
            counted(memory.allocations, "allocation"),
            size(memory.bytes),
            size(memory.largest),
            memory.frees
        ),
    );
    let (live, overhead) = (size(memory.peak_bytes), size(memory.peak_overhead));
    text.add(
        0,
        format_args!("at the peak: {live} live, {overhead} of overhead"),
    );
    text.add(
        0,
        " launches    proved     exact  operands    partly   guarded  kernel",
    );
    for (name, kernel) in &summary.activity.kernels {
        let mut row = format!("{} {}", columns(kernel), shorten(&demangle(name)));
        if let Some(reason) = &kernel.reason {
            row += &format!(" ({reason})");
        }
        text.add(0, row);
    }
    text.add(0, columns(&summary.coverage()) + " in all");
}

fn columns(kernel: &KernelCoverage) -> String {
    [
        kernel.launches(),
        kernel.proved,
        kernel.exact,
        kernel.operands,
        kernel.partial,
        kernel.guarded,
    ]
    .map(|count| format!("{count:9} "))
    .concat()
}

/// A number of bytes as people read it: `1.5 GiB`.
pub fn size(bytes: u64) -> String {
    let units = [(30, "GiB"), (20, "MiB"), (10, "KiB")];
    match units.into_iter().find(|(shift, _)| bytes >> shift > 0) {
        Some((shift, unit)) => format!("{:.1} {unit}", bytes as f64 / f64::from(1 << shift)),
        None => counted(bytes, "byte"),
    }
}
