//! What an image is and how long it is. CUDA passes images as bare pointers, so both answers come
//! from a prefix, and never ask for a byte past the image's end.

use object::LittleEndian as Le;
use object::elf::{ELFMAG, FileHeader64, ProgramHeader64, SectionHeader64};
use object::read::elf::{FileHeader, SectionHeader};

use super::{Error, Fields, MAX_IMAGE_BYTES, fatbin, limited};

/// The forms in which CUDA takes code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// A [`Wrapper`], which points at a fatbin.
    Wrapper,
    /// Code for several targets.
    Fatbin,
    /// An ELF file: a cubin, when CUDA is given it.
    Elf,
    /// Anything else, which CUDA reads as PTX up to a NUL.
    Ptx,
}

const MAGICS: [([u8; 4], Format); 3] = [
    (0x4662_43b1_u32.to_le_bytes(), Format::Wrapper),
    (fatbin::MAGIC.to_le_bytes(), Format::Fatbin),
    (ELFMAG, Format::Elf),
];

/// Tells the format from an image's first four bytes.
pub fn sniff(image: &[u8]) -> Format {
    let known = MAGICS.iter().find(|(magic, _)| image.starts_with(magic));
    known.map_or(Format::Ptx, |&(_, format)| format)
}

/// What a prefix tells about an image's length.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Extent {
    /// The image has at least this many bytes. Ask again with those.
    AtLeast(usize),
    /// The image has this many bytes.
    Total(usize),
    /// The image is text that ends at a NUL.
    UntilNul,
}

/// Measures the image that starts with `prefix`. Begin with an empty prefix.
pub fn extent(prefix: &[u8]) -> Result<Extent, Error> {
    // No magic holds a NUL, so even an empty string is not read past its end.
    if prefix.len() < 4 && MAGICS.iter().any(|(magic, _)| magic.starts_with(prefix)) {
        return Ok(Extent::AtLeast(prefix.len() + 1));
    }
    match sniff(prefix) {
        Format::Wrapper => Ok(Extent::Total(Wrapper::BYTES)),
        Format::Fatbin if prefix.len() < fatbin::HEADER_BYTES => {
            Ok(Extent::AtLeast(fatbin::HEADER_BYTES))
        }
        Format::Fatbin => Ok(Extent::Total(fatbin::body(prefix)?.end)),
        Format::Elf => elf_extent(prefix),
        Format::Ptx => Ok(Extent::UntilNul),
    }
}

fn elf_extent(prefix: &[u8]) -> Result<Extent, Error> {
    let header_bytes = size_of::<FileHeader64<Le>>();
    if prefix.len() < header_bytes {
        return Ok(Extent::AtLeast(header_bytes));
    }
    let end =
        |offset: u64, size: u64| limited("the cubin", offset.saturating_add(size), MAX_IMAGE_BYTES);
    let header = FileHeader64::<Le>::parse(prefix)?;
    let sections = header.e_shoff(Le);
    let section_bytes = size_of::<SectionHeader64<Le>>() as u64;

    // A count too large for the file header is kept in the first section header.
    let first = end(sections, section_bytes)?;
    if sections != 0 && prefix.len() < first {
        return Ok(Extent::AtLeast(first));
    }
    let count = header.shnum(Le, prefix)? as u64;
    let table = end(sections, count.saturating_mul(section_bytes))?;
    if prefix.len() < table {
        return Ok(Extent::AtLeast(table));
    }

    let segment_bytes =
        u64::from(header.phnum(Le, prefix)?) * size_of::<ProgramHeader64<Le>>() as u64;
    let mut total = end(header.e_phoff(Le), segment_bytes)?
        .max(table)
        .max(header_bytes);
    // Relocatable cubins give their zero-filled sections types of their own, and sizes that take
    // no room in the file. Every tool puts the tables last, so only look further if they are not.
    let headers = header.section_headers(Le, prefix)?;
    for (offset, size) in headers.iter().filter_map(|section| section.file_range(Le)) {
        if offset >= table as u64 {
            total = total.max(end(offset, size)?);
        }
    }
    Ok(Extent::Total(total))
}

/// What nvcc registers for a translation unit, or for a device-linked program.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Wrapper {
    /// Address of the fatbin.
    pub fatbin: u64,
    /// After a device link: address of a null-terminated array with the fatbin of each unit that
    /// was linked in. Only those hold PTX.
    pub units: Option<u64>,
}

impl Wrapper {
    /// Size of a wrapper.
    pub const BYTES: usize = 24;

    /// Reads an image of [`Format::Wrapper`].
    pub fn parse(image: &[u8]) -> Result<Self, Error> {
        let fields = Fields(image);
        let units = match fields.u32(4)? {
            1 => None,
            2 => Some(fields.u64(16)?).filter(|&address| address != 0),
            version => {
                return Err(Error::malformed(format!(
                    "fatbin wrapper of version {version}"
                )));
            }
        };
        match fields.u64(8)? {
            0 => Err(Error::malformed("the fatbin wrapper points at nothing")),
            fatbin => Ok(Self { fatbin, units }),
        }
    }
}
