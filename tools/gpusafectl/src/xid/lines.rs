//! The lines of a kernel log, however it was saved.

use std::borrow::Cow;
use std::io::{self, BufRead, BufReader, ErrorKind, Read};

use anyhow::{Result, bail};
use encoding_rs_io::DecodeReaderBytes;

/// What a line has beyond this is dropped. The kernel's own are at most 1 KiB.
const LONGEST_LINE: usize = 64 << 10;

/// The first bytes of files that hold a log but are not text, and the command that makes them text.
const PACKED: [(&[u8], &str); 6] = [
    (b"\x1f\x8b", "zcat"),
    (b"\xfd7zXZ", "xzcat"),
    (b"\x28\xb5\x2f\xfd", "zstdcat"),
    (b"BZh9", "bzcat"),
    (b"PK\x03\x04", "unzip -p"),
    (b"LPKSHHRH", "journalctl -k --file"),
];

/// Reads UTF-8, or what a byte-order mark names, with any line ending, in bounded memory.
pub struct Lines {
    input: Box<dyn BufRead>,
    line: Vec<u8>,
    after_return: bool,
}

impl Lines {
    pub fn new(input: impl Read + 'static) -> Result<Self> {
        // `/dev/kmsg` refuses a read that is smaller than its next record.
        let mut input = BufReader::with_capacity(LONGEST_LINE, Backlog(input));
        let start = input.fill_buf()?;
        if let Some((_, command)) = PACKED.iter().find(|(magic, _)| start.starts_with(magic)) {
            bail!("it is not text; try `{command} FILE | gpusafectl xid`");
        }
        Ok(Self {
            input: Box::new(BufReader::new(DecodeReaderBytes::new(input))),
            line: Vec::new(),
            after_return: false,
        })
    }

    /// The next line as plain text.
    pub fn next(&mut self) -> io::Result<Option<Cow<'_, str>>> {
        self.line.clear();
        loop {
            let bytes = self.input.fill_buf()?;
            if bytes.is_empty() {
                return Ok((!self.line.is_empty()).then(|| plain(&self.line)));
            }
            if std::mem::take(&mut self.after_return) && bytes[0] == b'\n' {
                self.input.consume(1);
                continue;
            }
            let end = memchr::memchr2(b'\n', b'\r', bytes);
            let length = end.unwrap_or(bytes.len());
            // A crash leaves a run of zeros in a log, and the next line straight after it.
            let text = bytes[..length].iter().filter(|&&byte| byte != 0);
            self.line.extend(text.take(LONGEST_LINE - self.line.len()));
            self.after_return = bytes.get(length) == Some(&b'\r');
            self.input.consume(length + usize::from(end.is_some()));
            if end.is_some() {
                return Ok(Some(plain(&self.line)));
            }
        }
    }
}

/// `line` less the wrapping of `journalctl -o json`, the colours of `dmesg --color`, and the
/// no-break spaces of text copied from a web page.
fn plain(line: &[u8]) -> Cow<'_, str> {
    #[derive(serde::Deserialize)]
    struct Entry {
        #[serde(rename = "MESSAGE")]
        message: String,
    }
    if line.starts_with(b"{")
        && let Ok(Entry { message }) = serde_json::from_slice(line)
    {
        return message.into();
    }
    let text = String::from_utf8_lossy(line);
    if text.is_ascii() && !text.contains('\x1b') {
        return text;
    }
    let mut pieces = text.split("\x1b[");
    let first = pieces.next();
    let rest = pieces.map(|piece| {
        let end = piece.trim_start_matches(|c: char| c.is_ascii_digit() || c == ';');
        end.strip_prefix(['m', 'K']).unwrap_or(piece)
    });
    let uncoloured: String = first.into_iter().chain(rest).collect();
    uncoloured.replace('\u{a0}', " ").into()
}

/// Ends `/dev/kmsg` where it would wait, and reads on where the kernel has overwritten records.
struct Backlog<R>(R);

impl<R: Read> Read for Backlog<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            match self.0.read(buffer).map_err(|error| (error.kind(), error)) {
                Err((ErrorKind::WouldBlock, _)) => return Ok(0),
                Err((ErrorKind::BrokenPipe | ErrorKind::Interrupted, _)) => {}
                read => return read.map_err(|(_, error)| error),
            }
        }
    }
}
