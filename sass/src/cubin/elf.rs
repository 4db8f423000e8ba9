//! An ELF file as a list of sections and a list of symbols.

use std::borrow::Cow;

use object::elf::{self, FileHeader64, ProgramHeader64, SectionHeader64, Sym64};
use object::read::elf::{FileHeader, SectionHeader, Sym};
use object::{LittleEndian as Le, U16, U32, U64, bytes_of};

use crate::Refusal;

/// Where every cubin has its tables of section names, symbol names and symbols.
pub const SECTION_NAMES: u16 = 1;
pub const SYMBOL_NAMES: u16 = 2;
pub const SYMBOLS: u16 = 3;
/// The section of a symbol that the file does not define.
pub const UNDEFINED: u16 = elf::SHN_UNDEF.0;
/// More than any section needs.
const MAX_ALIGN: u64 = 1 << 16;

#[derive(Clone, Debug, Default)]
pub struct Section<'a> {
    pub name: &'a [u8],
    pub kind: elf::SectionType,
    pub flags: elf::SectionFlags,
    pub link: u32,
    pub info: u32,
    pub align: u64,
    pub entry_size: u64,
    /// The size of a section that takes no room in the file.
    pub zeroed: u64,
    pub data: Cow<'a, [u8]>,
}

impl Section<'_> {
    fn size(&self) -> u64 {
        self.zeroed + self.data.len() as u64
    }

    /// The access rights of the segment that holds it, if it is loaded.
    fn rights(&self) -> Option<elf::ProgramFlags> {
        let has = |flag| self.flags.contains(flag);
        let right = |flag, right| {
            if has(flag) {
                right
            } else {
                elf::ProgramFlags(0)
            }
        };
        has(elf::SHF_ALLOC).then(|| {
            elf::PF_R | right(elf::SHF_WRITE, elf::PF_W) | right(elf::SHF_EXECINSTR, elf::PF_X)
        })
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Symbol<'a> {
    pub name: &'a [u8],
    pub info: elf::SymbolInfo,
    pub other: elf::SymbolOther,
    pub section: u16,
    pub value: u64,
    pub size: u64,
}

impl Symbol<'_> {
    pub fn is_function(&self) -> bool {
        self.info.st_type() == elf::STT_FUNC
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(self.name).into_owned()
    }
}

#[derive(Clone, Debug)]
pub struct Elf<'a> {
    pub header: FileHeader64<Le>,
    pub sections: Vec<Section<'a>>,
    pub symbols: Vec<Symbol<'a>>,
}

impl<'a> Elf<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self, Refusal> {
        let header = FileHeader64::<Le>::parse(bytes)?;
        let table = header.sections(Le, bytes)?;
        let section = |section: &'a SectionHeader64<Le>| {
            let is_zeroed = section.sh_type(Le) == elf::SHT_NOBITS;
            Ok(Section {
                name: table.section_name(Le, section)?,
                kind: section.sh_type(Le),
                flags: section.sh_flags(Le),
                link: section.sh_link(Le),
                info: section.sh_info(Le),
                align: section.sh_addralign(Le).clamp(1, MAX_ALIGN),
                entry_size: section.sh_entsize(Le),
                zeroed: if is_zeroed {
                    section.sh_size(Le).min(u32::MAX.into())
                } else {
                    0
                },
                data: section.data(Le, bytes)?.into(),
            })
        };
        let symbols = table.symbols(Le, bytes, elf::SHT_SYMTAB)?;
        let symbol = |symbol: &Sym64<Le>| {
            Ok(Symbol {
                name: symbols.symbol_name(Le, symbol)?,
                info: symbol.st_info(),
                other: symbol.st_other(),
                section: symbol.st_shndx(Le).0,
                value: symbol.st_value(Le),
                size: symbol.st_size(Le),
            })
        };
        let is_usual = header.e_shstrndx(Le).0 == SECTION_NAMES
            && symbols.string_section().0 == usize::from(SYMBOL_NAMES)
            && symbols.section().0 == usize::from(SYMBOLS)
            && table.len() < usize::from(elf::SHN_LORESERVE);
        if header.e_type(Le) != elf::ET_EXEC || !is_usual {
            return Err(Refusal::Unknown(
                "a cubin that is not linked, or is laid out unusually".into(),
            ));
        }
        Ok(Self {
            header: *header,
            sections: table.iter().map(section).collect::<object::Result<_>>()?,
            symbols: symbols.iter().map(symbol).collect::<object::Result<_>>()?,
        })
    }

    /// The index of the section whose name is `prefix` and then `rest`.
    pub fn find(&self, prefix: &str, rest: &[u8]) -> Option<usize> {
        let is_named =
            |section: &Section<'_>| section.name.strip_prefix(prefix.as_bytes()) == Some(rest);
        self.sections.iter().position(is_named)
    }

    /// The index of the symbol that stands for a whole section.
    pub fn section_symbol(&self, section: usize) -> Result<usize, Refusal> {
        let is_own = |symbol: &Symbol<'_>| {
            usize::from(symbol.section) == section && symbol.info.st_type() == elf::STT_SECTION
        };
        let symbol = self.symbols.iter().position(is_own);
        symbol.ok_or_else(|| Refusal::damaged("a section has no symbol"))
    }

    /// The contents of the section that [`Elf::find`] gives; nothing if there is none.
    pub fn contents(&self, prefix: &str, rest: &[u8]) -> &[u8] {
        self.find(prefix, rest)
            .map_or(&[], |index| &self.sections[index].data)
    }

    /// The file, with its tables of names and symbols and its segments made anew.
    pub fn to_bytes(&self) -> Vec<u8> {
        let (section_names, section_starts) =
            strings(self.sections.iter().map(|section| section.name));
        let (symbol_names, symbol_starts) = strings(self.symbols.iter().map(|symbol| symbol.name));
        let symbols = (self.symbols.iter().zip(symbol_starts)).map(|(symbol, name)| Sym64 {
            st_name: name,
            st_info: symbol.info,
            st_other: symbol.other,
            st_shndx: U16::new(Le, elf::SymbolSection(symbol.section)),
            st_value: U64::new(Le, symbol.value),
            st_size: U64::new(Le, symbol.size),
        });
        let symbols = object::bytes_of_slice(&symbols.collect::<Vec<_>>()).to_vec();
        let tables = [section_names, symbol_names, symbols];

        let mut file = bytes_of(&self.header).to_vec();
        let (mut headers, mut segments) = (Vec::new(), Vec::<Segment>::new());
        for (index, (section, name)) in self.sections.iter().zip(section_starts).enumerate() {
            let mut section = Section {
                data: Cow::Borrowed(&section.data),
                ..*section
            };
            if let Some(table) = index.checked_sub(1).and_then(|index| tables.get(index)) {
                section.data = table.into();
            }
            let offset = if index == 0 {
                0
            } else {
                pad(&mut file, section.align)
            };
            file.extend_from_slice(&section.data);
            headers.push(section_header(&section, name, offset));
            if let Some(rights) = section.rights() {
                if segments.last().is_none_or(|last| last.rights != rights) {
                    segments.push(Segment {
                        rights,
                        offset,
                        stored: 0,
                        zeroed: 0,
                    });
                }
                if let Some(last) = segments.last_mut() {
                    last.stored = file.len() as u64 - last.offset;
                    last.zeroed += section.zeroed;
                }
            }
        }
        let mut header = self.header;
        header.e_shoff.set(Le, pad(&mut file, 8));
        file.extend_from_slice(object::bytes_of_slice(&headers));
        let table = Segment {
            rights: elf::PF_R,
            offset: file.len() as u64,
            stored: ((segments.len() + 2) * size_of::<ProgramHeader64<Le>>()) as u64,
            zeroed: 0,
        };
        file.extend_from_slice(bytes_of(&table.header(elf::PT_PHDR)));
        for segment in [&table].into_iter().chain(&segments) {
            file.extend_from_slice(bytes_of(&segment.header(elf::PT_LOAD)));
        }
        header.e_phoff.set(Le, table.offset);
        header
            .e_phnum
            .set(Le, u16::try_from(segments.len() + 2).unwrap_or(u16::MAX));
        header
            .e_shnum
            .set(Le, u16::try_from(headers.len()).unwrap_or(u16::MAX));
        file[..size_of_val(&header)].copy_from_slice(bytes_of(&header));
        file
    }
}

/// A run of sections with the same rights.
struct Segment {
    rights: elf::ProgramFlags,
    offset: u64,
    stored: u64,
    zeroed: u64,
}

impl Segment {
    fn header(&self, kind: elf::ProgramType) -> ProgramHeader64<Le> {
        ProgramHeader64 {
            p_type: U32::new(Le, kind),
            p_flags: U32::new(Le, self.rights),
            p_offset: U64::new(Le, self.offset),
            p_vaddr: U64::default(),
            p_paddr: U64::default(),
            p_filesz: U64::new(Le, self.stored),
            p_memsz: U64::new(Le, self.stored + self.zeroed),
            p_align: U64::new(Le, 8),
        }
    }
}

fn section_header(section: &Section<'_>, name: U32<Le>, offset: u64) -> SectionHeader64<Le> {
    SectionHeader64 {
        sh_name: name,
        sh_type: U32::new(Le, section.kind),
        sh_flags: U64::new(Le, section.flags),
        sh_addr: U64::default(),
        sh_offset: U64::new(Le, offset),
        sh_size: U64::new(Le, section.size()),
        sh_link: U32::new(Le, section.link),
        sh_info: U32::new(Le, section.info),
        sh_addralign: U64::new(Le, if offset == 0 { 0 } else { section.align }),
        sh_entsize: U64::new(Le, section.entry_size),
    }
}

/// Pads `file` to a multiple of `align`, and gives its length.
fn pad(file: &mut Vec<u8>, align: u64) -> u64 {
    file.resize(
        file.len()
            .next_multiple_of(usize::try_from(align).unwrap_or(1).max(1)),
        0,
    );
    file.len() as u64
}

/// A string table, and where each name starts in it.
fn strings<'n>(names: impl Iterator<Item = &'n [u8]>) -> (Vec<u8>, Vec<U32<Le>>) {
    let mut table = vec![0];
    let starts = names.map(|name| {
        if name.is_empty() {
            return U32::default();
        }
        let start = u32::try_from(table.len()).unwrap_or_default();
        table.extend_from_slice(name);
        table.push(0);
        U32::new(Le, start)
    });
    let starts = starts.collect();
    (table, starts)
}
