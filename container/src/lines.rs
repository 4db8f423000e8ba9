//! Gives the PTX inside a cubin its source lines back.
//!
//! ptxas blanks each `.loc`, but keeps two DWARF line tables: one from machine code to the source,
//! and one from machine code to the PTX.

use std::collections::BTreeMap;
use std::fmt::Write;

use gimli::{DebugLine, DebugLineOffset, DwLne, LineInstruction, LineRow, LittleEndian, Reader};

/// NVIDIA's opcode that names the row, counted from 1, at which the next rows were inlined.
const INLINED_AT: DwLne = DwLne(0x90);
/// An inlined `.loc` must name its function, which nothing reads.
const NO_NAME: &str = "$L__gpusafe_inlined";

/// The most source files, and the longest part of a path, in a table that is read.
const MAX_FILES: usize = 1 << 14;
const MAX_PATH_BYTES: usize = 4096;
/// The most inlined calls that are told for one place.
const MAX_INLINING: usize = 64;

/// A place in the machine code: a section's index and an offset.
pub(super) type Place = (usize, u64);

/// A row of a [`LineTable`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Row {
    file: u64,
    line: u64,
    /// The index of an earlier row.
    inlined_at: Option<usize>,
}

/// Where machine code came from.
#[derive(Debug, Default)]
pub struct LineTable {
    /// Paths, for file numbers from 1.
    files: Vec<String>,
    rows: Vec<Row>,
    /// The row in force from each place on.
    places: BTreeMap<Place, usize>,
}

impl LineTable {
    /// Reads a table whose sequences begin at `starts`, which its relocations give.
    pub(super) fn parse(section: &[u8], starts: &[Place]) -> Option<Self> {
        let table = DebugLine::new(section, LittleEndian);
        let mut program = table.program(DebugLineOffset(0), 8, None, None).ok()?;
        let header = program.header().clone();
        if header.file_names().len() > MAX_FILES {
            return None;
        }
        let text = |value| match value {
            gimli::AttributeValue::String(bytes) => Some(gimli::EndianSlice::slice(&bytes))
                .filter(|bytes| bytes.len() <= MAX_PATH_BYTES)
                .map(super::c_text),
            _ => None,
        };
        let path = |file: &gimli::FileEntry<_>| {
            let name = text(file.path_name()).unwrap_or_default();
            match file.directory(&header).and_then(text) {
                Some(folder) if !name.starts_with('/') => format!("{folder}/{name}"),
                _ => name.into_owned(),
            }
        };
        let mut table = Self {
            files: header.file_names().iter().map(path).collect(),
            ..Self::default()
        };
        let (mut instructions, mut state) = (header.instructions(), LineRow::new(&header));
        let (mut starts, mut inlined_at, mut first_row) = (starts, None, 0);
        while let Some(instruction) = instructions.next_instruction(&header).ok()? {
            if let LineInstruction::UnknownExtended(INLINED_AT, mut operands) = instruction {
                let number = usize::try_from(operands.read_uleb128().ok()?).ok()?;
                inlined_at = number
                    .checked_sub(1)
                    .map(|row| row.saturating_add(first_row));
            } else if state.execute(instruction, &mut program).ok()? {
                let (&(section, start), later) = starts.split_first()?;
                if state.end_sequence() {
                    (starts, inlined_at, first_row) = (later, None, table.rows.len());
                } else {
                    let inlined_at = inlined_at.filter(|&row| row < table.rows.len());
                    let line = state.line().map_or(0, u64::from);
                    table.places.insert(
                        (section, start.checked_add(state.address())?),
                        table.rows.len(),
                    );
                    table.rows.push(Row {
                        file: state.file_index(),
                        line,
                        inlined_at,
                    });
                }
                state.reset(&header);
            }
        }
        Some(table)
    }

    fn at(&self, place: Place) -> Option<Row> {
        let (_, &row) = self.places.range((place.0, 0)..=place).next_back()?;
        Some(self.rows[row]).filter(|row| (1..=self.files.len() as u64).contains(&row.file))
    }

    /// The file and line of the code at `offset` in a section, then those that it was inlined at.
    pub fn lines(&self, section: usize, offset: u64) -> impl Iterator<Item = (&str, u32)> {
        let rows = self
            .at((section, offset))
            .into_iter()
            .flat_map(|row| self.calls(row));
        rows.filter_map(|row| {
            let file = self
                .files
                .get(usize::try_from(row.file).ok()?.checked_sub(1)?)?;
            Some((
                file.as_str(),
                row.line.try_into().ok().filter(|&line| line > 0)?,
            ))
        })
    }

    /// A row, and those of the calls that it was inlined at.
    fn calls(&self, row: Row) -> impl Iterator<Item = Row> {
        std::iter::successors(Some(row), |row| Some(self.rows[row.inlined_at?])).take(MAX_INLINING)
    }

    /// Writes the `.loc` of a row after those of the calls that it was inlined at, and tells
    /// whether there were any.
    fn write_location(&self, out: &mut String, row: Row) -> bool {
        let chain: Vec<_> = self.calls(row).collect();
        let mut caller = None;
        for &Row { file, line, .. } in chain.iter().rev() {
            let _ = write!(out, ".loc {file} {line} 0");
            if let Some((file, line)) = caller.replace((file, line)) {
                let _ = write!(out, ", function_name {NO_NAME}, inlined_at {file} {line} 0");
            }
            out.push('\n');
        }
        chain.len() > 1
    }
}

/// `ptx` with `.loc` and `.file` directives, from the tables that lead to the source and to it.
pub(super) fn restore(ptx: &str, source: &LineTable, own: &LineTable) -> String {
    let mut sources: BTreeMap<u64, Vec<Row>> = BTreeMap::new();
    for (&place, &row) in &own.places {
        sources
            .entry(own.rows[row].line)
            .or_default()
            .extend(source.at(place));
    }
    let lines: Vec<_> = (1..).zip(ptx.lines().map(str::trim)).collect();
    let (mut out, mut inlines) = (String::new(), false);
    let (mut depth, mut between_statements) = (0_usize, false);
    // No `.loc` stood inside a run without blank lines, so all of its code has one source line.
    for run in lines.split(|(_, text)| text.is_empty()) {
        let mut placed = false;
        for &(number, text) in run {
            let is_instruction = text.starts_with(|c: char| c.is_ascii_lowercase() || c == '@');
            if !placed && depth > 0 && between_statements && is_instruction {
                let rows = sources
                    .range(number..run[0].0 + run.len() as u64)
                    .flat_map(|(_, rows)| rows);
                let unknown = Row {
                    file: 1,
                    line: 0,
                    inlined_at: None,
                };
                inlines |= source.write_location(&mut out, commonest(rows).unwrap_or(unknown));
                placed = true;
            }
            depth = (depth + text.matches('{').count()).saturating_sub(text.matches('}').count());
            between_statements = text.ends_with([';', ':']) || matches!(text, "{" | "}");
            out.extend([text, "\n"]);
        }
    }
    for (number, path) in (1..).zip(&source.files) {
        let path = path.replace(|c: char| c.is_control() || matches!(c, '"' | '\\'), "?");
        let _ = writeln!(out, ".file {number} \"{path}\"");
    }
    if inlines {
        let _ = writeln!(out, ".section .debug_str\n{{\n{NO_NAME}:\n.b8 0\n}}");
    }
    out
}

fn commonest<'r>(rows: impl Iterator<Item = &'r Row>) -> Option<Row> {
    let mut votes = BTreeMap::new();
    for row in rows {
        votes.entry((row.file, row.line)).or_insert((0, *row)).0 += 1;
    }
    votes.into_values().max().map(|(_, row)| row)
}
