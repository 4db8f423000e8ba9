//! A finding as text: what happened, in which code, where in which object, then the stacks.

use std::fmt;
use std::time::{Duration, UNIX_EPOCH};

use super::shorten::shorten;
use super::{Paragraph, counted};
use crate::{Detector, Finding, Frame, KernelSite, Kind, Object, Origin, SourceLine, Space};

/// A fault's address is known to a page of this size.
const PAGE_BYTES: u64 = 4096;
const CANDIDATES_SHOWN: usize = 8;

impl Finding {
    /// What happened, in a few words.
    pub fn headline(&self) -> String {
        headline(self)
    }

    /// The report without the prefix of a live finding, escaped for a terminal.
    pub fn to_text(&self) -> String {
        describe(self).render_bare()
    }
}

/// The whole report, of a finding that this process has just made.
pub(crate) fn finding(finding: &Finding) -> String {
    let mut text = describe(finding);
    let time = UNIX_EPOCH + Duration::from_millis(finding.time_ms);
    let time = humantime::format_rfc3339_millis(time);
    text.add(0, format_args!("found at {time}"));
    text.render(finding.pid, "ERROR")
}

/// The report without its prefix.
pub(crate) fn describe(finding: &Finding) -> Paragraph {
    let mut text = Paragraph::new(headline(finding));
    match &finding.origin {
        Origin::Kernel(site) => add_site(&mut text, site),
        Origin::Call { name } => text.add(0, format_args!("in {name}")),
        Origin::Candidates { .. } | Origin::Unknown => {}
    }
    if let Some(assertion) = &finding.assertion {
        text.add(0, format_args!("assertion `{assertion}` failed"));
    }
    add_object(&mut text, finding);
    if !finding.stack.is_empty() {
        text.add(0, finding.site().map_or("called at:", |_| "launched at:"));
        add_stack(&mut text, 1, &finding.stack);
    }
    add_candidates(&mut text, finding);
    for note in &finding.notes {
        text.add(0, format_args!("note: {note}"));
    }
    if finding.detector == Detector::ExactCheck
        && finding.site().is_some_and(|site| site.lines.is_empty())
    {
        text.add(0, "note: build with `nvcc -lineinfo` to see the line");
    }
    if finding.count > 1 && finding.kind != Kind::Leak {
        text.add(0, format_args!("seen {} times", finding.count));
    }
    if let Some(rank) = finding.rank {
        text.add(0, format_args!("on rank {rank}"));
    }
    text
}

fn headline(finding: &Finding) -> String {
    let mut line = finding.kind.to_string();
    let operation = finding.operation;
    if let Some(operation) = operation.filter(|_| finding.kind != Kind::UninitialisedRead) {
        line += &format!(" {operation}");
    }
    if let Some(size) = finding.size {
        line += &format!(" of {}", counted(size, "byte"));
    }
    if let Some(space) = finding.space {
        line += &format!(" in {space} memory");
    }
    line
}

fn add_site(text: &mut Paragraph, site: &KernelSite) {
    let function = site.function.as_ref().filter(|name| **name != site.kernel);
    let mut line = format!("at {}", shorten(&function.unwrap_or(&site.kernel).name));
    match (site.lines.first(), site.offset) {
        (Some(source), _) => line += &format!(" {source}"),
        (None, Some(offset)) => line += &format!(" +{offset:#x}"),
        (None, None) => {}
    }
    if let (Some([x, y, z]), Some([bx, by, bz])) = (site.thread, site.block) {
        line += &format!(", thread ({x},{y},{z}) of block ({bx},{by},{bz})");
    }
    text.add(0, line);
    for source in site.lines.iter().skip(1) {
        text.add(1, format_args!("inlined at {source}"));
    }
    if function.is_some() {
        text.add(
            1,
            format_args!("called from kernel {}", shorten(&site.kernel.name)),
        );
    }
}

fn add_object(text: &mut Paragraph, finding: &Finding) {
    let Some(object) = &finding.object else {
        if let Some(address) = finding.address {
            let subject = subject(finding, address);
            match finding.kind {
                Kind::OutOfBounds | Kind::WildAccess | Kind::NullAccess => {
                    text.add(0, format_args!("{subject} is in no live object"));
                }
                _ => text.add(0, format_args!("{subject} is the address used")),
            }
        }
        return;
    };
    let noun = noun(finding, object);
    let line = match finding.address {
        Some(address) if finding.kind != Kind::Leak => {
            let position = position(finding, address, object);
            format!("{} {position} {noun}", subject(finding, address))
        }
        _ if finding.kind == Kind::Leak && finding.count > 1 => {
            let count = finding.count;
            format!("in {count} allocations, among them {noun}")
        }
        _ => format!("{:#014x} is {noun}", object.base),
    };
    if object.allocated.is_empty() {
        text.add(0, line);
    } else {
        text.add(0, format_args!("{line}, made at:"));
        add_stack(text, 1, &object.allocated);
    }
    if !object.freed.is_empty() {
        text.add(0, "freed at:");
        add_stack(text, 1, &object.freed);
    }
}

fn subject(finding: &Finding, address: u64) -> String {
    match finding.detector {
        Detector::GuardPage => format!("the faulting page {address:#014x}"),
        _ => format!("{address:#014x}"),
    }
}

/// Where `address` lies, as the words between it and the object.
fn position(finding: &Finding, address: u64, object: &Object) -> String {
    let bytes = |count| counted(count, "byte");
    let end = object.base.saturating_add(object.size);
    if finding.detector == Detector::GuardPage {
        let last = address.saturating_add(PAGE_BYTES - 1);
        return if address >= end {
            format!("is {} to {} bytes after", address - end, last - end)
        } else if last < object.base {
            let (least, most) = (object.base - last, object.base - address);
            format!("is {least} to {most} bytes before")
        } else {
            "holds part of".to_owned()
        };
    }
    let reach = address.saturating_add(finding.size.unwrap_or(0));
    if address < object.base {
        format!("is {} before", bytes(object.base - address))
    } else if address >= end {
        format!("is {} after", bytes(address - end))
    } else if reach > end {
        let (inside, excess) = (bytes(address - object.base), bytes(reach - end));
        format!("is {inside} inside, and the access ends {excess} after,")
    } else {
        format!("is {} inside", bytes(address - object.base))
    }
}

fn noun(finding: &Finding, object: &Object) -> String {
    let size = object.size;
    if let Some(name) = &object.variable {
        return format!("the {size}-byte variable `{}`", shorten(name));
    }
    let freed =
        !object.freed.is_empty() || matches!(finding.kind, Kind::UseAfterFree | Kind::DoubleFree);
    let what = match finding.space {
        Some(Space::Shared | Space::Local | Space::Constant) => "array",
        _ => "allocation",
    };
    let article = if freed { "a freed" } else { article(size) };
    match &object.allocator {
        Some(allocator) => format!("{article} {size}-byte {what} from {allocator}"),
        None => format!("{article} {size}-byte {what}"),
    }
}

/// Eight, eleven and eighteen start with a vowel, also as thousands and millions.
fn article(number: u64) -> &'static str {
    match number {
        1000.. => article(number / 1000),
        8 | 11 | 18 | 80..=89 | 800..=899 => "an",
        _ => "a",
    }
}

fn add_candidates(text: &mut Paragraph, finding: &Finding) {
    let launches = finding.candidates();
    let given = launches.iter().take_while(|one| one.was_given).count();
    for (index, launch) in launches.iter().take(CANDIDATES_SHOWN).enumerate() {
        let heading = match (index, given) {
            (0, _) if launches.len() == 1 => {
                "by this launch, as no other was seen that could have:"
            }
            (0, 0) => "by one of these launches, the likeliest first:",
            (0, 1) => "most likely by this launch, which was given that allocation:",
            (0, _) => "most likely by one of these launches, which were given that allocation:",
            _ if index == given => "or else by one of these:",
            _ => "",
        };
        if !heading.is_empty() {
            text.add(0, heading);
        }
        text.add(1, shorten(&launch.kernel.name));
        add_stack(text, 2, &launch.stack);
    }
    if launches.len() > CANDIDATES_SHOWN {
        let more = launches.len() - CANDIDATES_SHOWN;
        text.add(1, format_args!("and {more} more"));
    }
}

fn add_stack(text: &mut Paragraph, depth: usize, stack: &[Frame]) {
    if let Some(own @ 1..) = stack.iter().position(Frame::is_programs_own) {
        text.add(depth, format_args!("in your code: #{own} {}", stack[own]));
    }
    for (index, frame) in stack.iter().enumerate() {
        text.add(depth, format_args!("#{index} {frame}"));
    }
}

impl fmt::Display for SourceLine {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}:{}", self.file, self.line)
    }
}

impl fmt::Display for Frame {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(function) = &self.function {
            write!(out, "{} ", shorten(function))?;
        }
        match (&self.file, self.line, &self.module) {
            (Some(file), Some(line), _) => write!(out, "{file}:{line}"),
            (_, _, Some(module)) => write!(out, "({module}+{:#x})", self.offset),
            _ => write!(out, "({:#x})", self.offset),
        }
    }
}
