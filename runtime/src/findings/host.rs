//! Findings that the host makes itself: bad calls, changed canaries and leaks.

use std::sync::atomic::Ordering;

use gpusafe_memory::heap::Damage;
use gpusafe_report::{Detector, Finding, Kind, Operation, Origin, Verdict};
use gpusafe_stacks::{StackId, capture, resolve};
use rustc_hash::FxHashMap;

use super::Findings;
use super::Span;
use super::{attach, blame, classify, collect, raise, space_of};
use gpusafe_memory::objects::Object;

fn bad_call(
    findings: &Findings,
    name: &str,
    mut finding: Finding,
    object: Option<&Object>,
) -> Verdict {
    // What a kernel did before this call comes first.
    collect(findings);
    finding.origin = Origin::Call {
        name: name.to_owned(),
    };
    finding.stack = resolve(capture());
    attach(&mut finding, object);
    raise(findings, finding)
}

pub fn bad_free(
    findings: &Findings,
    name: &str,
    kind: Kind,
    address: u64,
    object: Option<&Object>,
) {
    bad_call(
        findings,
        name,
        Finding {
            address: Some(address),
            ..Finding::new(kind, Detector::HostCall)
        },
        object,
    );
}

fn of_span(span: Span, object: Option<&Object>) -> Finding {
    let kind = classify(span.address, span.length, object);
    Finding {
        operation: Some(span.operation),
        address: Some(span.address),
        size: Some(span.length),
        ..Finding::new(kind, Detector::HostCall)
    }
}

pub fn bad_span(findings: &Findings, name: &str, span: Span, object: Option<&Object>) -> Verdict {
    bad_call(findings, name, of_span(span, object), object)
}

/// `span` is an operand of the library call `name`, and `notes` say which.
pub fn bad_operand(
    findings: &Findings,
    name: &str,
    span: Span,
    object: Option<&Object>,
    notes: Vec<String>,
) -> Verdict {
    bad_call(
        findings,
        name,
        Finding {
            notes,
            ..of_span(span, object)
        },
        object,
    )
}

/// The copy that the call `name` queued at `stack` has not run, and its block is another's by now.
pub fn copy_outlives_block(
    findings: &Findings,
    name: &str,
    stack: StackId,
    span: Span,
    object: Option<&Object>,
) {
    let mut finding = of_span(span, object);
    finding.origin = Origin::Call {
        name: name.to_owned(),
    };
    finding.stack = resolve(stack);
    finding
        .notes
        .push("the copy was still queued when its pinned memory was handed out again".into());
    attach(&mut finding, object);
    raise(findings, finding);
}

pub fn bad_tensor_map(findings: &Findings, name: &str, span: Span, object: Option<&Object>) {
    let mut finding = Finding {
        operation: None,
        ..of_span(span, object)
    };
    if finding.kind == Kind::OutOfBounds {
        finding.kind = Kind::TensorMapOutOfBounds;
    }
    bad_call(findings, name, finding, object);
}

pub fn bad_canary(findings: &Findings, damage: &Damage) {
    // An overrun that has reached a guard page has been reported as that.
    let context = (damage.object.as_ref()).and_then(|object| findings.contexts.on(object.device));
    if context.is_some_and(|context| context.failed.load(Ordering::Relaxed)) {
        return;
    }
    let mut finding = Finding::new(Kind::CanaryOverwritten, Detector::Canary);
    (finding.operation, finding.address) = (Some(Operation::Write), Some(damage.address));
    attach(&mut finding, damage.object.as_ref());
    let mut launches = findings
        .history
        .launches
        .lock()
        .select(|end| end.position > damage.since);
    launches.retain(|one| one.kernel().is_unchecked());
    launches.reverse();
    blame(&mut finding, launches, |_| true);
    raise(findings, finding);
}

/// Reports the allocations among `objects`, which are live for the last time, if the user asked.
pub fn leaks(findings: &Findings, objects: &[Object]) {
    if !findings.process.options.leak_check {
        return;
    }
    let mut by_stack = FxHashMap::<_, Vec<&Object>>::default();
    for object in objects
        .iter()
        .filter(|object| object.source.is_allocation())
    {
        let key = (space_of(object), object.allocated);
        by_stack.entry(key).or_default().push(object);
    }
    // Stacks that differ only in frames which no report shows make one finding.
    let mut by_place = FxHashMap::<_, Vec<&Object>>::default();
    for ((space, stack), group) in by_stack {
        by_place
            .entry((space, resolve(stack)))
            .or_default()
            .extend(group);
    }
    let bytes = |group: &[&Object]| group.iter().map(|object| object.size).sum::<u64>();
    let mut groups: Vec<_> = by_place.into_values().collect();
    groups.sort_by_key(|group| std::cmp::Reverse(bytes(group)));
    for group in groups {
        let mut finding = Finding::new(Kind::Leak, Detector::LeakCheck);
        (finding.size, finding.count) = (Some(bytes(&group)), group.len() as u64);
        attach(
            &mut finding,
            group.iter().copied().min_by_key(|object| object.id),
        );
        raise(findings, finding);
    }
}
