//! The SARIF 2.1.0 form: one document for a whole run.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};

use crate::{Finding, Frame, Keyword, Kind, SourceLine, Summary, text};

const ESCAPED_IN_PATH: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'/')
    .remove(b'.')
    .remove(b'-')
    .remove(b'_');

/// Stands for the file of a finding that has neither source nor stack.
const NO_FILE: &str = "unknown-source";

/// The document, on one line.
pub(crate) fn document(findings: &[Finding], summary: &Summary) -> String {
    let rules: Vec<_> = Kind::ALL
        .iter()
        .map(|kind| json!({ "id": kind, "shortDescription": { "text": description(*kind) } }))
        .collect();
    crate::json::line(&json!({
        "$schema": "https://json.schemastore.org/sarif-2.1.0.json",
        "version": "2.1.0",
        "runs": [{
            "tool": { "driver": {
                "name": "gpusafe",
                "version": env!("CARGO_PKG_VERSION"),
                "rules": rules,
            } },
            "results": findings.iter().map(result).collect::<Vec<_>>(),
            "properties": { "summary": summary },
        }],
    }))
}

fn description(kind: Kind) -> &'static str {
    match kind {
        Kind::OutOfBounds => "Access outside an object",
        Kind::UseAfterFree => "Access to freed memory",
        Kind::UseAfterReturn => "Access to the frame of a function that has returned",
        Kind::DoubleFree => "Second free of one allocation",
        Kind::InvalidFree => "Free of a pointer that the allocator did not return",
        Kind::Misaligned => "Address that is not a multiple of the access size",
        Kind::NullAccess => "Access through a null pointer",
        Kind::WildAccess => "Access far from any object",
        Kind::CanaryOverwritten => "Write to the bytes next to an allocation",
        Kind::CorruptHeapHeader => "Write to the header of a device-heap allocation",
        Kind::Leak => "Allocation that was never freed",
        Kind::TensorMapOutOfBounds => "Tensor map larger than its allocation",
        Kind::UninitialisedRead => "Read of memory that nothing has written",
        Kind::DeviceAssert => "Failed assertion in a kernel",
    }
}

fn result(finding: &Finding) -> Value {
    let candidates = finding.candidates().iter();
    let stacks: Vec<_> = candidates
        .map(|launch| (format!("{} launched", launch.kernel.name), &*launch.stack))
        .chain(finding.stacks().map(|(verb, frames)| (verb.into(), frames)))
        .collect();
    let mut frames: Vec<_> = stacks.iter().flat_map(|(_, frames)| *frames).collect();
    frames.sort_by_key(|frame| !frame.is_programs_own());
    let source = anchor(finding, &frames);
    let kernel = finding.site().map(|site| &*site.kernel.name);
    let mut stacks: Vec<_> = stacks
        .iter()
        .map(|(verb, frames)| stack(verb, frames))
        .collect();
    // The schema forbids equal stacks, which a kernel launched in a loop gives.
    let mut seen = std::collections::HashSet::new();
    stacks.retain(|stack| seen.insert(stack.to_string()));
    json!({
        "ruleId": finding.kind,
        "level": "error",
        "message": message(text::describe(finding).render_bare().trim_end()),
        "locations": [location(Some(source), kernel)],
        "stacks": stacks,
        "occurrenceCount": finding.count,
        "properties": { "finding": finding },
    })
}

/// GitHub refuses a whole document if one result has no file. Without a line, a binary must do.
fn anchor(finding: &Finding, frames: &[&Frame]) -> SourceLine {
    let start_of = |file| SourceLine { file, line: 1 };
    let in_kernel = finding.site().into_iter().flat_map(|site| &site.lines);
    let on_host = frames.iter().filter_map(|frame| frame.source());
    let binaries = frames.iter().filter_map(|frame| frame.module.clone());
    (in_kernel
        .cloned()
        .chain(on_host)
        .chain(binaries.map(start_of)))
    .find(|source| !source.file.is_empty())
    .unwrap_or_else(|| start_of(NO_FILE.to_owned()))
}

/// Single braces, which the names of lambdas have, would mark a placeholder.
fn message(text: &str) -> Value {
    json!({ "text": text.replace('{', "{{").replace('}', "}}") })
}

fn stack(verb: &str, frames: &[Frame]) -> Value {
    let frames: Vec<_> = frames
        .iter()
        .map(|frame| json!({ "location": location(frame.source(), frame.function.as_deref()) }))
        .collect();
    json!({ "message": message(verb), "frames": frames })
}

fn location(source: Option<SourceLine>, function: Option<&str>) -> Value {
    let mut location = json!({});
    if let Some(SourceLine { file, line }) = source.filter(|it| !it.file.is_empty()) {
        let scheme = if file.starts_with('/') { "file://" } else { "" };
        let uri = format!("{scheme}{}", utf8_percent_encode(&file, ESCAPED_IN_PATH));
        location["physicalLocation"] = json!({
            "artifactLocation": { "uri": uri },
            "region": { "startLine": line.max(1) },
        });
    }
    if let Some(function) = function {
        location["logicalLocations"] = json!([{ "fullyQualifiedName": function }]);
    }
    location
}
