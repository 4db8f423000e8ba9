//! Fatbins: lists of code for several targets, each entry perhaps compressed.

use std::borrow::Cow;
use std::ops::Range;

use super::target::ptx_version;
use super::{ANY_RATIO_BYTES, MAX_IMAGE_BYTES, MAX_PLAIN_BYTES, MAX_RATIO};
use super::{CompileOptions, Error, Fields, Scope, Target, c_text, limited};

pub(super) const MAGIC: u32 = 0xba55_ed50;
pub(super) const HEADER_BYTES: usize = 16;

/// Offsets in an entry's header.
pub(super) mod field {
    pub const KIND: usize = 0;
    pub const VERSION: usize = 2;
    pub const HEADER_SIZE: usize = 4;
    pub const PADDED_SIZE: usize = 8;
    pub const COMPRESSED_SIZE: usize = 16;
    /// Offset of a pair of `u32`: the offset and the length of the compiler's options.
    pub const OPTIONS: usize = 20;
    pub const CODE_VERSION: usize = 24;
    pub const SM: usize = 28;
    pub const FLAGS: usize = 40;
    pub const PLAIN_SIZE: usize = 56;
    pub const END: usize = 64;
}

/// Bits of [`field::FLAGS`].
pub(super) mod flag {
    pub const LINUX_64: u64 = 0x11;
    pub const DEBUG: u64 = 0x2;
    pub const LZ4: u64 = 0x2000;
    pub const ZSTD: u64 = 0x8000;
    pub const EXACT: u64 = 0x10_0000;
    pub const FAMILY: u64 = 0x20_0000;
}

/// What an entry holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// PTX text.
    Ptx,
    /// Machine code.
    Cubin,
    /// NVVM IR for link-time optimisation.
    Lto,
    /// Tile IR, which nvcc puts in a fatbin of its own.
    Tile,
    /// Several entries compressed as one.
    Concatenated,
    /// Something else, such as a symbol index.
    Other,
}

/// A fatbin's list of entries. Making it decompresses nothing.
#[derive(Clone, Debug)]
pub struct Fatbin<'a> {
    /// The whole fatbin, without what followed it.
    pub bytes: &'a [u8],
    /// Its entries, in order.
    pub entries: Vec<Entry<'a>>,
}

/// Code for one target.
#[derive(Clone, Copy, Debug)]
pub struct Entry<'a> {
    /// What it holds.
    pub kind: Kind,
    /// What it was compiled for.
    pub target: Target,
    header: &'a [u8],
    payload: &'a [u8],
}

/// Where the entries lie in the fatbin that starts with `header`.
pub(super) fn body(header: &[u8]) -> Result<Range<usize>, Error> {
    let fields = Fields(header);
    let start = fields.u16(6)?;
    if fields.u32(0)? != MAGIC || usize::from(start) < HEADER_BYTES {
        return Err(Error::malformed("no fatbin header"));
    }
    let end = fields.u64(8)?.saturating_add(start.into());
    Ok(start.into()..limited("the fatbin", end, MAX_IMAGE_BYTES)?)
}

impl<'a> Fatbin<'a> {
    /// Reads the fatbin at the start of `image`.
    pub fn parse(image: &'a [u8]) -> Result<Self, Error> {
        let body = body(image)?;
        let bytes = Fields(image).bytes(0, body.end)?;
        let mut rest = &bytes[body];
        let mut entries = Vec::new();
        while rest.iter().any(|&byte| byte != 0) {
            let entry = Entry::parse(Fields(rest))?;
            rest = &rest[entry.header.len() + entry.payload.len()..];
            entries.push(entry);
        }
        Ok(Self { bytes, entries })
    }

    /// Reads fatbins that follow one another, with or without padding, as in a linked section.
    pub fn parse_all(mut section: &'a [u8]) -> Result<Vec<Self>, Error> {
        let mut fatbins = Vec::new();
        while let Some(start) = section.iter().position(|&byte| byte != 0) {
            let fatbin = Self::parse(&section[start..])?;
            section = &section[start + fatbin.bytes.len()..];
            fatbins.push(fatbin);
        }
        Ok(fatbins)
    }
}

impl<'a> Entry<'a> {
    fn parse(fields: Fields<'a>) -> Result<Self, Error> {
        let header = fields.bytes(0, fields.u32(field::HEADER_SIZE)? as usize)?;
        let size = limited(
            "a fatbin entry",
            fields.u64(field::PADDED_SIZE)?,
            MAX_IMAGE_BYTES,
        )?;
        let payload = fields.bytes(header.len(), size)?;
        let fields = Fields(header);
        let kind = match fields.u16(field::KIND)? {
            1 => Kind::Ptx,
            2 => Kind::Cubin,
            8 => Kind::Lto,
            0x80 => Kind::Tile,
            0x100 => Kind::Concatenated,
            _ => Kind::Other,
        };
        let scope = match fields.u64(field::FLAGS)? {
            flags if flags & flag::EXACT != 0 => Scope::Exact,
            flags if flags & flag::FAMILY != 0 => Scope::Family,
            _ => Scope::Portable,
        };
        let target = Target {
            sm: fields.u32(field::SM)?,
            scope,
        };
        Ok(Self {
            kind,
            target,
            header,
            payload,
        })
    }

    /// Its header and its code as they are stored, which tell it from any other entry.
    pub fn stored(&self) -> [&'a [u8]; 2] {
        [self.header, self.payload]
    }

    /// A fatbin that holds only this entry.
    pub(super) fn alone(&self) -> Vec<u8> {
        let mut fatbin = [&[0; HEADER_BYTES], self.header, self.payload].concat();
        put_header(&mut fatbin);
        fatbin
    }

    /// The code, decompressed.
    pub fn contents(&self) -> Result<Cow<'a, [u8]>, Error> {
        let fields = Fields(self.header);
        let flags = fields.u64(field::FLAGS)?;
        if flags & (flag::LZ4 | flag::ZSTD) == 0 {
            return Ok(Cow::Borrowed(self.payload));
        }
        let packed = Fields(self.payload).bytes(0, fields.u32(field::COMPRESSED_SIZE)? as usize)?;
        let size = limited(
            "a decompressed entry",
            fields.u64(field::PLAIN_SIZE)?,
            (packed.len() * MAX_RATIO).clamp(ANY_RATIO_BYTES, MAX_PLAIN_BYTES),
        )?;
        let plain = if flags & flag::ZSTD != 0 {
            zstd::bulk::decompress(packed, size).map_err(Error::malformed)?
        } else {
            lz4_flex::block::decompress(packed, size).map_err(Error::malformed)?
        };
        if plain.len() != size {
            return Err(Error::malformed(
                "an entry does not decompress to its stated size",
            ));
        }
        Ok(Cow::Owned(plain))
    }

    /// The options that ptxas is to compile a PTX entry with.
    pub fn options(&self) -> Result<CompileOptions, Error> {
        let fields = Fields(self.header);
        let at = fields.u32(field::OPTIONS)? as usize;
        if self.kind != Kind::Ptx || at == 0 {
            return Ok(CompileOptions::default());
        }
        let text = fields.bytes(fields.u32(at)? as usize, fields.u32(at + 4)? as usize)?;
        Ok(CompileOptions::parse(&c_text(text)))
    }
}

/// Makes a fatbin of `ptx` alone. That is how to give the driver's compiler options that its API
/// has no name for. CUDA wants the result aligned to 8 bytes.
pub fn pack(ptx: &str, options: &CompileOptions) -> Result<Vec<u8>, Error> {
    let target = Target::of_ptx(ptx).ok_or_else(|| Error::malformed("PTX without .target"))?;
    let (_, (major, minor)) =
        ptx_version(ptx).ok_or_else(|| Error::malformed("PTX without .version"))?;
    let line = options.command_line();
    let line_at = field::END + 8;
    let header_size = (line_at + line.len() + 1).next_multiple_of(8);
    let padded_size = (ptx.len() + 1).next_multiple_of(8);
    let scope = match target.scope {
        Scope::Portable => 0,
        Scope::Family => flag::FAMILY,
        Scope::Exact => flag::EXACT,
    };
    let debug = if options.debug { flag::DEBUG } else { 0 };

    let mut fatbin = vec![0; HEADER_BYTES + header_size + padded_size];
    put_header(&mut fatbin);
    let entry = &mut fatbin[HEADER_BYTES..];
    for (offset, width, value) in [
        (field::KIND, 2, 1),
        (field::VERSION, 2, 0x101),
        (field::HEADER_SIZE, 4, header_size as u64),
        (field::PADDED_SIZE, 8, padded_size as u64),
        (field::OPTIONS, 4, field::END as u64),
        (
            field::CODE_VERSION,
            4,
            u64::from(major) << 16 | u64::from(minor),
        ),
        (field::SM, 4, target.sm.into()),
        (field::FLAGS, 8, flag::LINUX_64 | scope | debug),
        (field::END, 4, line_at as u64),
        (field::END + 4, 4, line.len() as u64),
    ] {
        put(entry, offset, width, value);
    }
    entry[line_at..][..line.len()].copy_from_slice(line.as_bytes());
    entry[header_size..][..ptx.len()].copy_from_slice(ptx.as_bytes());
    Ok(fatbin)
}

/// Fills in the first bytes of a fatbin whose entries are all that follows them.
fn put_header(fatbin: &mut [u8]) {
    let (header, entries) = fatbin.split_at_mut(HEADER_BYTES);
    put(header, 0, 4, MAGIC.into());
    put(header, 4, 2, 1);
    put(header, 6, 2, HEADER_BYTES as u64);
    put(header, 8, 8, entries.len() as u64);
}

pub(super) fn put(bytes: &mut [u8], offset: usize, width: usize, value: u64) {
    bytes[offset..][..width].copy_from_slice(&value.to_le_bytes()[..width]);
}
