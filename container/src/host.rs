//! The fatbins that nvcc leaves in executables, shared libraries and object files.

use object::LittleEndian as Le;
use object::elf::FileHeader64;
use object::read::elf::{FileHeader, SectionHeader};

use super::{Error, Fatbin, Format, sniff};

/// An image inside a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Embedded<'a> {
    /// What to give [`super::select`].
    pub image: &'a [u8],
    /// A unit of separate compilation (`-rdc`). The linked machine code is another image.
    pub unit: bool,
}

/// The images in any file of GPU code: those that a host ELF file embeds, each of a run of
/// fatbins, or else the file itself.
pub fn embedded(file: &[u8]) -> Result<Vec<Embedded<'_>>, Error> {
    let whole = || {
        Ok(vec![Embedded {
            image: file,
            unit: false,
        }])
    };
    let header = match sniff(file) {
        Format::Fatbin => return fatbins(file, false),
        Format::Elf => FileHeader64::<Le>::parse(file)?,
        Format::Wrapper | Format::Ptx => return whole(),
    };
    if header.e_machine(Le) == object::elf::EM_CUDA {
        return whole();
    }
    let sections = header.sections(Le, file)?;
    let mut images = Vec::new();
    for (name, unit) in [(".nv_fatbin", false), ("__nv_relfatbin", true)] {
        if let Some((_, section)) = sections.section_by_name(Le, name.as_bytes()) {
            images.extend(fatbins(section.data(Le, file)?, unit)?);
        }
    }
    Ok(images)
}

fn fatbins(run: &[u8], unit: bool) -> Result<Vec<Embedded<'_>>, Error> {
    let fatbins = Fatbin::parse_all(run)?.into_iter();
    Ok(fatbins
        .map(|fatbin| Embedded {
            image: fatbin.bytes,
            unit,
        })
        .collect())
}
