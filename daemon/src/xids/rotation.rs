//! Finds the files that a log was rotated to, by rename or by copy.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::input::{Input, Position, modified_ns};

const COMPRESSED: [&str; 6] = [".gz", ".xz", ".zst", ".bz2", ".lz4", ".zip"];

/// A file beside the log.
pub struct Sibling {
    pub path: PathBuf,
    pub inode: u64,
    pub modified_ns: u64,
    pub name: Name,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Name {
    /// The log's, and then a number or a date.
    Rotated,
    /// The same, and then the ending of a compressor.
    Compressed,
    Other,
}

/// The other plain files in the folder of `log`, least recently written first.
pub fn siblings(log: &Path) -> Vec<Sibling> {
    let log = fs::canonicalize(log).or_else(|_| std::path::absolute(log));
    let log = log.unwrap_or_default();
    let own_name = log.file_name().unwrap_or_default().to_string_lossy();
    let entries = log.parent().and_then(|folder| fs::read_dir(folder).ok());
    let sibling = |entry: fs::DirEntry| {
        let file = entry.metadata().ok().filter(|file| file.is_file())?;
        Some(Sibling {
            path: Some(entry.path()).filter(|path| *path != log)?,
            inode: file.ino(),
            modified_ns: modified_ns(&file),
            name: classify(&own_name, &entry.file_name().to_string_lossy()),
        })
    };
    let entries = entries.into_iter().flatten().flatten();
    let mut siblings: Vec<_> = entries.filter_map(sibling).collect();
    siblings.sort_by_key(|it| it.modified_ns);
    siblings
}

/// Opens the file of `position` there, under whatever name, or else its latest rotated copy.
pub fn reopen(siblings: &[Sibling], position: &Position) -> Option<Input> {
    let renamed = siblings
        .iter()
        .filter(|it| Some(it.inode) == position.inode());
    // Any file starts as an empty one does.
    let has_start = !matches!(position, Position::Byte { offset: 0, .. });
    let copies = siblings
        .iter()
        .rev()
        .filter(|it| has_start && it.name == Name::Rotated);
    let mut inputs = (renamed
        .chain(copies)
        .filter(|it| it.name != Name::Compressed))
    .filter_map(|it| Input::open(&it.path).ok());
    let mut input = inputs.find(|input| input.is_copy_of(position))?;
    input.resume(position).ok()?;
    Some(input)
}

fn classify(log: &str, name: &str) -> Name {
    let packed = COMPRESSED.iter().find_map(|end| name.strip_suffix(end));
    let suffix = packed.unwrap_or(name).strip_prefix(log).unwrap_or_default();
    let is_number = |c: char| c.is_ascii_digit() || ".-_".contains(c);
    match suffix.starts_with(['.', '-', '_']) && suffix.chars().all(is_number) {
        true if packed.is_some() => Name::Compressed,
        true => Name::Rotated,
        false => Name::Other,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_numbers_and_dates_mark_a_rotated_log() {
        for (name, expected) in [
            ("kern.log.1", Name::Rotated),
            ("kern.log-2026-03-03", Name::Rotated),
            ("kern.log.2.gz", Name::Compressed),
            ("kern.log.bak", Name::Other),
            ("kern.log2", Name::Other),
            ("auth.log.1", Name::Other),
        ] {
            assert_eq!(classify("kern.log", name), expected, "{name}");
        }
    }
}
