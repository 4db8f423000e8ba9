//! `gpusafectl xid`: explains the Xids of a kernel log, with no daemon and no GPU.

mod lines;

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File};
use std::io::{self, IsTerminal, Write};
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use gpusafe_report::xid::{Blame, Line, Meaning, Xid};
use gpusafe_report::{counted, escape, json_line};
use serde::Serialize;

use lines::Lines;

/// Bounds what is remembered of a log that names GPUs or Xid numbers without end.
const MAX_REMEMBERED: usize = 4096;

#[derive(clap::Args)]
pub struct Arguments {
    /// The output of dmesg or journalctl, or a copy of /dev/kmsg [default: standard input, or
    /// /dev/kmsg if that is a terminal]
    file: Option<PathBuf>,
    /// Print one JSON object a line for each Xid
    #[arg(long)]
    json: bool,
}

/// An Xid with all that the log and gpusafe know about it.
#[derive(Serialize)]
struct Explained<'a> {
    line: u64,
    #[serde(flatten)]
    xid: &'a Xid,
    uuid: Option<&'a String>,
    #[serde(flatten)]
    meaning: &'static Meaning,
}

pub fn main(arguments: &Arguments) -> Result<()> {
    let path = match arguments.file.as_deref() {
        None if io::stdin().is_terminal() => Some(Path::new("/dev/kmsg")),
        path => path.filter(|&path| path != Path::new("-")),
    };
    let name = path.map_or("standard input".into(), Path::to_string_lossy);
    let lines = path.map_or_else(|| Lines::new(io::stdin()), open);
    let lines = lines.with_context(|| format!("cannot read {name}"))?;
    match explain(lines, arguments.json, &mut io::stdout().lock()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        done => done.with_context(|| format!("cannot explain {name}")),
    }
}

fn open(path: &Path) -> Result<Lines> {
    let is_device = fs::metadata(path)?.file_type().is_char_device();
    let flags = if is_device { libc::O_NONBLOCK } else { 0 };
    Lines::new(File::options().read(true).custom_flags(flags).open(path)?)
}

fn explain(mut lines: Lines, json: bool, out: &mut impl Write) -> io::Result<()> {
    let mut uuids = HashMap::new();
    let mut tally = Tally::default();
    let mut number = 0;
    while let Some(line) = lines.next()? {
        number += 1;
        match Line::parse(&line) {
            Some(Line::Xid(xid)) => {
                let explained = Explained {
                    line: number,
                    xid: &xid,
                    uuid: uuids.get(&xid.pci),
                    meaning: xid.meaning(),
                };
                let text = match json {
                    true => json_line(&explained),
                    false => explained.to_text(),
                };
                out.write_all(text.as_bytes())?;
                tally.add(&xid);
            }
            Some(Line::Gpu { pci, uuid }) if uuids.len() < MAX_REMEMBERED => {
                uuids.insert(pci, uuid);
            }
            None if line.contains("NVRM: Xid (") => {
                crate::print_error(format_args!("line {number} has an Xid that cannot be read"));
            }
            _ => {}
        }
    }
    if json {
        Ok(())
    } else {
        tally.write(number, out)
    }
}

impl Explained<'_> {
    fn to_text(&self) -> String {
        let Self { line, xid, .. } = self;
        let uuid = self.uuid.map(|uuid| format!("    {uuid}\n"));
        let message = escape(&xid.message);
        format!(
            "line {line}: {xid}\n{}    {message}\n",
            uuid.unwrap_or_default()
        )
    }
}

/// How often each number was seen, so that a storm gets its advice once.
#[derive(Default)]
struct Tally {
    total: u64,
    by_number: BTreeMap<u32, (u64, &'static Meaning)>,
}

impl Tally {
    fn add(&mut self, xid: &Xid) {
        self.total += 1;
        if let Some((count, _)) = self.by_number.get_mut(&xid.xid) {
            *count += 1;
        } else if self.by_number.len() < MAX_REMEMBERED {
            self.by_number.insert(xid.xid, (1, xid.meaning()));
        }
    }

    fn write(&self, lines: u64, out: &mut impl Write) -> io::Result<()> {
        for (number, &(count, meaning)) in &self.by_number {
            let cause = match meaning.blame {
                Blame::Application => "Points to the application.",
                Blame::Hardware => "Points to the hardware.",
                Blame::Driver => "Points to the driver or firmware.",
                Blame::Aftermath => "Follows from something else.",
                Blame::Unknown => "May be the application, the driver or the hardware.",
            };
            let Meaning { title, advice, .. } = meaning;
            let times = counted(count, "time");
            writeln!(
                out,
                "\nXid {number}, {times}: {title}\n    {cause}\n    {advice}"
            )?;
        }
        let gap = if self.total == 0 { "" } else { "\n" };
        let (xids, lines) = (counted(self.total, "Xid"), counted(lines, "line"));
        writeln!(out, "{gap}{xids} in {lines}")
    }
}
