//! The licences of the crates that are linked into the packages' binaries.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::Deserialize;

use crate::{cargo, output};

/// What the packages call the file.
pub const NAME: &str = "THIRD-PARTY-NOTICES";

const INTRODUCTION: &str = "\
gpusafe's binaries contain Rust's standard library (MIT OR Apache-2.0, by the Rust Project's
contributors), SQLite (public domain), and the crates below. Their licence files follow the list.
";

/// How the names of the files that hold a crate's terms begin.
const LICENCE_FILES: [&str; 5] = ["COPYING", "COPYRIGHT", "LICEN", "NOTICE", "UNLICENSE"];

#[derive(Deserialize)]
struct Metadata {
    packages: Vec<Crate>,
}

#[derive(Deserialize)]
struct Crate {
    name: String,
    version: String,
    license: Option<String>,
    authors: Vec<String>,
    /// None for our own.
    source: Option<String>,
    manifest_path: PathBuf,
}

impl Crate {
    /// As `cargo tree` writes it.
    fn title(&self) -> String {
        format!("{} v{}", self.name, self.version)
    }
}

/// The text of the notices.
pub fn gather() -> Result<String> {
    write(&linked_crates()?)
}

/// Those of others. Macros and build scripts leave no code of their own in a binary.
fn linked_crates() -> Result<Vec<Crate>> {
    let tree = output(&mut cargo(
        "tree --locked --no-default-features --edges=normal,no-proc-macro --prefix=none",
    ))?;
    let titles: BTreeSet<_> = tree
        .lines()
        .filter_map(|line| line.split(" (").next())
        .collect();
    let metadata = output(&mut cargo(
        "metadata --locked --format-version=1 --filter-platform=x86_64-unknown-linux-gnu",
    ))?;
    let Metadata { mut packages } = serde_json::from_str(&metadata)?;
    packages.retain(|it| it.source.is_some() && titles.contains(&*it.title()));
    Ok(packages)
}

/// A text that many crates share stands once.
fn write(crates: &[Crate]) -> Result<String> {
    let mut notices = format!("{INTRODUCTION}\n");
    let mut users = BTreeMap::<String, BTreeSet<String>>::new();
    for it in crates {
        let title = it.title();
        let license = it.license.as_ref();
        let license = license.with_context(|| format!("{title} names no licence"))?;
        let texts = licence_texts(it.manifest_path.parent().context("no folder")?)?;
        write!(notices, "{title}: {license}")?;
        if texts.is_empty() {
            write!(notices, ", by {}", it.authors.join(", "))?;
        }
        notices.push('\n');
        for text in texts {
            users.entry(text).or_default().insert(title.clone());
        }
    }
    for (text, titles) in users {
        let (rule, titles) = ("=".repeat(80), Vec::from_iter(titles).join("\n"));
        write!(notices, "\n{rule}\n{titles}\n{rule}\n\n{text}\n")?;
    }
    Ok(notices)
}

fn licence_texts(folder: &Path) -> Result<Vec<String>> {
    let mut texts = Vec::new();
    for file in fs::read_dir(folder)? {
        let file = file?;
        let name = file.file_name().to_string_lossy().to_uppercase();
        if LICENCE_FILES.iter().any(|start| name.starts_with(start)) && file.path().is_file() {
            let text = String::from_utf8_lossy(&fs::read(file.path())?).replace('\r', "");
            texts.push(text.trim_start_matches('\n').trim_end().to_owned());
        }
    }
    Ok(texts)
}
