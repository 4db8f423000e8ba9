//! The text of a settings file.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

const MAX_BYTES: usize = 1 << 20;

/// The text of a file of at most 1 MiB.
pub fn read(path: &Path) -> io::Result<String> {
    let mut bytes = Vec::new();
    (File::open(path)?.take(MAX_BYTES as u64 + 1)).read_to_end(&mut bytes)?;
    if bytes.len() > MAX_BYTES {
        return Err(io::Error::other("it is larger than the limit of 1 MiB"));
    }
    Ok(decode(&bytes))
}

/// Reads UTF-8, or what a byte-order mark names. Each line then ends in a line feed.
pub fn decode(bytes: &[u8]) -> String {
    let (text, ..) = encoding_rs::UTF_8.decode(bytes);
    text.replace("\r\n", "\n").replace('\r', "\n")
}
