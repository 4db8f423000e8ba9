//! The records that failed checks leave in the log.

use std::sync::atomic::{Ordering, fence};

use gpusafe_plan::Site;
use gpusafe_report::{
    self as report, Detector, Finding, KernelSite, Kind, Name, Operation, Origin, Verdict,
};
use gpusafe_stacks::resolve;
use gpusafe_uapi::device::{Cause, LOG_RECORDS, Record, Space, TAG_REACH_BYTES};
use rustc_hash::FxHashMap;

use super::Findings;
use super::{attach, classify, raise, running};
use crate::history::{Launched, Read};
use gpusafe_memory::objects::{Object, Source};

#[derive(Default)]
pub struct LogReader {
    /// The sequence number last taken from each place in the ring.
    taken: Vec<u32>,
    /// What became of each site's record, by unit and site.
    pub verdicts: FxHashMap<(u64, u32), Verdict>,
    /// Likewise, the counts of the sites in machine code, which all contexts share.
    pub tallies: FxHashMap<(u64, u32), crate::modules::Tally>,
}

/// Reports the records that have appeared. Costs a few reads if there are none.
#[inline]
pub fn collect(findings: &Findings) {
    if !findings.shared.log_is_read() {
        take_records(findings);
    }
    super::excused::look(findings);
}

#[cold]
fn take_records(findings: &Findings) {
    let mut reader = findings.log.lock();
    reader.taken.resize(LOG_RECORDS, 0);
    let (mut records, mut passed) = (Vec::new(), 0_u32);
    for (index, taken) in reader.taken.iter_mut().enumerate() {
        // SAFETY: the log is mapped for good, and GPUs write it. A record is whole once its sequence number is there.
        unsafe {
            let place = &raw const (*findings.shared.log().as_ptr()).records[index];
            let sequence = (&raw const (*place).sequence).read_volatile();
            if sequence != *taken {
                fence(Ordering::Acquire);
                records.push(place.read_volatile());
                let laps = |sequence: u32| (sequence as usize).div_ceil(LOG_RECORDS);
                passed = passed.wrapping_add(
                    u32::try_from(laps(sequence).saturating_sub(laps(*taken))).unwrap_or(1),
                );
                *taken = sequence;
            }
        }
    }
    if passed as usize > records.len() {
        findings
            .process
            .note("so many places failed at once that some were not reported".into());
    }
    records.sort_by_key(|record| record.sequence);
    for record in records {
        if let Some(finding) = describe(findings, &record) {
            let verdict = raise(findings, finding);
            reader
                .verdicts
                .insert((record.module, record.site), verdict);
            findings.spent.store(true, Ordering::Relaxed);
        } else if [Cause::Beside, Cause::Unwritten, Cause::UnwrittenWord]
            .map(|cause| cause as u32)
            .contains(&record.cause)
        {
            super::repeats::read_from_log(findings, (record.module, record.site), true);
        }
    }
    // Only now, so that another thread that waits for the same kernel does not run ahead.
    findings
        .shared
        .records_taken
        .fetch_add(passed, Ordering::Release);
}

fn describe(findings: &Findings, record: &Record) -> Option<Finding> {
    let (site, reaching) = findings.modules.catalog.site(record.module, record.site)?;
    let (cause, space) = (
        Cause::from_wire(record.cause)?,
        Space::from_wire(record.space)?,
    );
    let kind = match cause {
        Cause::Bounds | Cause::Beside => Kind::OutOfBounds,
        Cause::Unwritten | Cause::UnwrittenWord => Kind::UninitialisedRead,
        Cause::Misaligned => Kind::Misaligned,
        Cause::UseAfterReturn => Kind::UseAfterReturn,
        Cause::UseAfterFree => Kind::UseAfterFree,
        Cause::DoubleFree => Kind::DoubleFree,
        Cause::InvalidFree => Kind::InvalidFree,
        Cause::CorruptHeader => Kind::CorruptHeapHeader,
    };
    let record = &match cause {
        Cause::Beside => {
            let owner = {
                let objects = findings.objects.read();
                // A kernel may have looked while entries were being merged.
                if objects.is_in_some_node(record.address) {
                    return None;
                }
                objects.owner(record.address).cloned()
            };
            let padded = owner.or_else(|| findings.history.allocation_nodes.before(record.address));
            let padded = padded.filter(|object| !object.holds(record.address, record.length))?;
            Record {
                object_base: padded.base,
                object_size: padded.size,
                ..*record
            }
        }
        _ => *record,
    };
    let mut finding = Finding::new(kind, Detector::ExactCheck);
    finding.address = Some(record.address);
    finding.operation = match site.operation {
        gpusafe_plan::Operation::Read => Some(Operation::Read),
        gpusafe_plan::Operation::Write => Some(Operation::Write),
        gpusafe_plan::Operation::Atomic => Some(Operation::Atomic),
        gpusafe_plan::Operation::Free => None,
    };
    finding.size = finding.operation.map(|_| record.length);
    let mut launches = launches_of(findings, &reaching, record);
    match space {
        Space::Global if kind == Kind::UninitialisedRead => {
            let object = unwritten_object(findings, record, cause, &launches)?;
            attach(&mut finding, Some(&object));
        }
        Space::Global => add_global_object(findings, record, &mut launches, &mut finding),
        Space::Shared => finding.space = Some(report::Space::Shared),
        Space::Local => finding.space = Some(report::Space::Local),
        Space::Constant => finding.space = Some(report::Space::Constant),
        Space::Heap => finding.space = Some(report::Space::Heap),
    }
    if finding.object.is_none() && (record.object_base, record.object_size) != (0, 0) {
        finding.object = Some(report::Object {
            base: record.object_base,
            size: record.object_size,
            allocator: (space == Space::Heap).then(|| "in-kernel malloc".into()),
            variable: site.object.as_ref().map(|name| report::demangle(name)),
            ..Default::default()
        });
    }
    if site.offset.is_some() && space == Space::Local && record.address < record.object_base {
        finding.notes.push(
            "that is below the stack pointer, where the frames of functions that have returned lie"
                .into(),
        );
    }
    add_origin(
        findings,
        (&reaching, &launches),
        &site,
        record,
        &mut finding,
    )
    .then_some(finding)
}

/// The object in which a read has met the pattern, unless that may have been written there.
fn unwritten_object(
    findings: &Findings,
    record: &Record,
    cause: Cause,
    launches: &[Launched],
) -> Option<Object> {
    let position = launches.first().map_or(u64::MAX, Launched::position);
    let object = findings
        .objects
        .read()
        .holder_at(position, record.address)
        .cloned();
    let object = object.or_else(|| findings.history.allocation_nodes.before(record.address))?;
    let read = Read {
        address: record.address,
        length: record.length,
        is_lone_word: cause == Cause::UnwrittenWord,
        position,
    };
    (!findings.history.writes.excuses(&object, read)).then_some(object)
}

/// Finds the object that a global access was meant for, and with it tells what the bug is, and which
/// of the `launches` can have made it.
fn add_global_object(
    findings: &Findings,
    record: &Record,
    launches: &mut Vec<Launched>,
    finding: &mut Finding,
) {
    let (base, size) = (record.object_base, record.object_size);
    let in_graph = findings.history.allocation_nodes.at(base);
    let object: Option<Object> = {
        let objects = findings.objects.read();
        let given = |launch: &Launched| objects.given_at(launch.position(), base, size);
        match base {
            0 => objects.suspect(record.address, 1).cloned(),
            _ => {
                let mut meant = launches.iter().filter_map(given);
                let first = meant.next();
                if first.is_some_and(|first| meant.any(|other| other.allocated != first.allocated)) {
                    finding.notes.push("later launches that were queued had other objects at that address; --blocking-launches tells which it was".into());
                }
                first
            }
                .or_else(|| objects.pooled_root(base, size, record.address))
                .or_else(|| objects.at(base))
                .or_else(|| objects.owner(base).filter(|_| objects.is_tagged(base)))
                .cloned()
                .or(in_graph)
                .or_else(|| objects.former_owner(base).cloned()),
        }
    };
    // Several allocation nodes may have had that address.
    let object = object.map(|object| match object.source {
        Source::Graph if size != 0 && object.base == base => Object { size, ..object },
        _ => object,
    });
    if finding.kind == Kind::OutOfBounds {
        finding.kind = match (base, size) {
            (0, _) => classify(record.address, 1, object.as_ref()),
            (_, 0) => Kind::UseAfterFree,
            _ => Kind::OutOfBounds,
        };
    }
    if let Some(object) = object
        .as_ref()
        .filter(|_| finding.kind == Kind::UseAfterFree)
    {
        let is_late = |launch: &Launched| launch.position() >= object.died;
        if launches.iter().any(is_late) {
            launches.retain(is_late);
        }
    }
    attach(finding, object.as_ref());
}

/// The launch that was given `number` with its bounds. A graph's nodes keep theirs from launch to launch.
pub fn numbered(
    findings: &Findings,
    number: u64,
    is_wanted: impl Fn(&Launched) -> bool,
) -> Option<Vec<Launched>> {
    let mut own = findings
        .history
        .launches
        .lock()
        .select(|end| end.position == number + 1);
    own.retain(|one| is_wanted(one) && !one.in_graph);
    if own.is_empty() {
        own = running(findings);
        own.retain(|one| is_wanted(one) && one.in_graph && one.position() >= number);
    }
    Some(own).filter(|own| !own.is_empty())
}

/// The launches that may have made `record`, the oldest first.
fn launches_of(findings: &Findings, reaching: &[&str], record: &Record) -> Vec<Launched> {
    let reaches = |one: &Launched| reaching.contains(&one.kernel().name.as_str());
    let is_numbered = record.launch != Record::UNKNOWN_LAUNCH;
    let reach = u64::from(TAG_REACH_BYTES);
    let root = record.object_base.saturating_sub(reach)
        ..=record
            .object_base
            .saturating_add(record.object_size + reach);
    let (running, all) = (
        running(findings),
        findings.history.launches.lock().select(|_| true),
    );
    // A proof is about bounds only.
    let is_unwritten = matches!(
        Cause::from_wire(record.cause),
        Some(Cause::Unwritten | Cause::UnwrittenWord)
    );
    let may_fail = |one: &Launched| reaches(one) && (is_unwritten || !one.invocation.has_no_checks);
    let select = |from: &[Launched], wanted: &dyn Fn(&Launched) -> bool| {
        Some(Vec::from_iter(
            from.iter().filter(|one| wanted(one)).cloned(),
        ))
        .filter(|found| !found.is_empty())
    };
    (is_numbered
        .then(|| numbered(findings, record.launch, reaches))
        .flatten())
    .or_else(|| select(&running, &|one| may_fail(one) && one.was_given(&root)))
    .or_else(|| select(&running, &may_fail))
    .or_else(|| select(&running, &reaches))
    // A linked unit's function, or a kernel launched by another, is reached from elsewhere.
    .or_else(|| select(&running, &|_| true))
    .or_else(|| select(&all, &reaches))
    .unwrap_or_default()
}

/// Says which kernel failed, and where it was launched. False if the user excluded that kernel.
fn add_origin(
    findings: &Findings,
    (reaching, launches): (&[&str], &[Launched]),
    site: &Site,
    record: &Record,
    finding: &mut Finding,
) -> bool {
    let in_kernel = reaching.contains(&site.function.as_str());
    let launched = launches.first().map(|one| one.kernel().name.as_str());
    let kernel = launched
        .filter(|_| !in_kernel)
        .or(reaching.first().copied())
        .unwrap_or(&site.function);
    let lines = site
        .lines
        .iter()
        .map(|line| report::SourceLine {
            file: line.file.clone(),
            line: line.line,
        })
        .collect();
    let function = (kernel != site.function).then(|| Name::new(&site.function));
    finding.origin = Origin::Kernel(KernelSite {
        kernel: Name::new(kernel),
        function,
        lines,
        offset: site.offset,
        thread: Some(record.thread),
        block: Some(record.block),
    });
    add_launch(launches, finding);
    findings.process.options.checks_kernel(kernel)
}

/// Says where the first of `launches` was made.
pub fn add_launch(launches: &[Launched], finding: &mut Finding) {
    if let Some(first) = launches.first() {
        finding.stack = resolve(first.stack);
    }
    if launches.iter().any(|one| one.stack != launches[0].stack) {
        finding.notes.push("that is the first of several launches that were queued; --blocking-launches tells which it was".into());
    }
}
