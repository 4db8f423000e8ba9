//! Runs nvdisasm.

use std::fs;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use gpusafe_sass::isa::{WORD_BYTES, Word};
use gpusafe_suite::nvcc;

fn run(bytes: &[u8], arguments: &[&str]) -> Result<String> {
    let nvdisasm =
        nvcc::find_tool("nvdisasm").context("cannot find nvdisasm: run `cargo xtask test`")?;
    let file = tempfile::NamedTempFile::new()?;
    fs::write(&file, bytes)?;
    let output = Command::new(nvdisasm)
        .args(arguments)
        .arg(file.path())
        .output()?;
    let complaints = String::from_utf8_lossy(&output.stderr);
    ensure!(
        output.status.success() && complaints.is_empty(),
        "nvdisasm: {}",
        complaints.lines().next().unwrap_or_default()
    );
    Ok(String::from_utf8(output.stdout)?)
}

/// All that nvdisasm prints of a cubin.
pub fn cubin(cubin: &[u8]) -> Result<String> {
    run(cubin, &[])
}

/// What it prints of one function, by the index of its symbol.
pub fn function(cubin: &[u8], symbol: usize) -> Result<String> {
    run(
        cubin,
        &["--print-code", "--cuda-function-index", &symbol.to_string()],
    )
}

/// The text of each of `words`, without its semicolon.
pub fn words(words: &[Word], sm: u32) -> Result<Vec<String>> {
    let bytes: Vec<u8> = words.iter().flat_map(|word| word.0.to_le_bytes()).collect();
    let listing = run(
        &bytes,
        &[
            "--no-dataflow",
            "--binary",
            &format!("SM{sm}{}", if sm == 90 { "a" } else { "" }),
        ],
    )?;
    let mut texts = vec![String::new(); words.len()];
    for line in listing.lines() {
        if let Some((offset, text)) = line
            .trim_start()
            .strip_prefix("/*")
            .and_then(|line| line.split_once("*/"))
        {
            let index = usize::from_str_radix(offset, 16)? / WORD_BYTES as usize;
            texts[index] = text.split(';').next().unwrap_or_default().trim().into();
        }
    }
    Ok(texts)
}
