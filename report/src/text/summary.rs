//! A summary as text: the totals, then what was not checked exactly and why.

use std::collections::BTreeMap;

use super::{Paragraph, counted};
use crate::{KernelCoverage, Summary, demangle};

const PARTLY: &str = "partly checked";
const GUARDED: &str = "by guard pages only";
/// Kernels named for each reason, unless all are listed anyway.
const KERNELS_SHOWN: usize = 3;
const NAME_CHARS_SHOWN: usize = 120;

/// The whole summary; with `stats`, also the allocations and every kernel.
pub(crate) fn summary(summary: &Summary, stats: bool) -> Paragraph {
    let gaps = gaps(summary);
    let mut text = Paragraph::new(format!(
        "{}; {}",
        findings(summary),
        kernels(summary, &gaps)
    ));
    for ((how, reason), names) in &gaps {
        let count = counted(names.len() as u64, "kernel");
        text.add(0, format_args!("{count} {how}: {reason}"));
        if stats {
            continue;
        }
        for name in names.iter().take(KERNELS_SHOWN) {
            text.add(1, shortened(&demangle(name)));
        }
        if names.len() > KERNELS_SHOWN {
            let more = names.len() - KERNELS_SHOWN;
            text.add(1, format_args!("and {more} more, which --stats lists"));
        }
    }
    if summary.processes == 0 {
        text.add(
            0,
            "note: nothing was checked: the program made no CUDA call, or the runtime never \
             loaded (as in a static or setuid program, or one that clears LD_PRELOAD)",
        );
    }
    if summary.incomplete > 0 {
        let count = counted(summary.incomplete, "process");
        let note = "left no last summary, so launches may be missing above";
        text.add(0, format_args!("note: {count} {note}"));
    }
    for note in &summary.activity.notes {
        text.add(0, format_args!("note: {note}"));
    }
    if stats {
        add_stats(&mut text, summary);
    }
    text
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
        let mut row = format!("{} {}", columns(kernel), demangle(name));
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

fn shortened(name: &str) -> String {
    match name.char_indices().nth(NAME_CHARS_SHOWN) {
        Some((end, _)) => format!("{}...", &name[..end]),
        None => name.to_owned(),
    }
}
