//! The addresses that the driver fills in as it loads a cubin.

use object::LittleEndian as Le;
use object::elf::{self, Rel64, Rela64};

use rustc_hash::FxHashSet;

use super::elf::{Elf, SYMBOLS, Section, UNDEFINED};
use crate::Refusal;

/// A whole address, in a constant bank.
const ADDRESS: u32 = 0x02;
/// The low and the high word of an address, as an instruction's immediate.
const LOW_WORD: u32 = 0x38;
const HIGH_WORD: u32 = 0x39;

/// A variable of the module.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Variable {
    /// Mangled name.
    pub name: String,
    /// In bytes.
    pub size: u64,
}

/// What a relocation stands for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Link {
    /// A variable. The checked kernel must use the program's own.
    Variable(Variable),
    /// A string whose name is not unique in a linked module, in this section. The checked kernel has a
    /// copy of its own.
    Literal(usize),
    /// A function that stays as it is: one of the driver's, such as `vprintf`, or of the module around
    /// the checked kernel.
    Extern(String),
    /// Code of the module, in this section.
    Code(usize),
    /// Something that the checked kernel cannot share with the original.
    Other(String),
}

#[derive(Clone, Debug)]
pub struct Relocation {
    /// Where it applies.
    pub offset: u32,
    pub kind: u32,
    pub symbol: usize,
    /// What is added to the symbol's address. For code, the offset in its section.
    pub addend: i64,
    pub link: Link,
}

impl Relocation {
    /// Which word of the address it puts into an immediate, if it does that.
    pub fn half(&self) -> Option<usize> {
        [LOW_WORD, HIGH_WORD]
            .iter()
            .position(|&kind| kind == self.kind)
    }

    /// Whether the driver fills it in for the checked kernel as it would for the original.
    pub fn is_kept(&self) -> bool {
        matches!(self.link, Link::Extern(_) | Link::Literal(_))
    }

    pub fn is_address(&self) -> bool {
        self.kind == ADDRESS
    }

    /// The same symbol, as one word of its address in an immediate.
    pub fn as_half(&self, half: usize) -> Self {
        Self {
            kind: [LOW_WORD, HIGH_WORD][half],
            ..self.clone()
        }
    }

    pub fn unknown(&self) -> Refusal {
        Refusal::Unknown(format!("relocation {:#04x}", self.kind))
    }
}

/// The relocations of section `target`.
pub fn read(file: &Elf<'_>, target: usize) -> Result<Vec<Relocation>, Refusal> {
    let mut records: Vec<Rela64<Le>> = Vec::new();
    let cut_short = |()| Refusal::damaged("a relocation is cut short");
    for section in file
        .sections
        .iter()
        .filter(|section| section.info as usize == target)
    {
        if section.kind == elf::SHT_RELA {
            records.extend(
                object::slice_from_all_bytes::<Rela64<Le>>(&section.data).map_err(cut_short)?,
            );
        } else if section.kind == elf::SHT_REL {
            let plain =
                object::slice_from_all_bytes::<Rel64<Le>>(&section.data).map_err(cut_short)?;
            records.extend(plain.iter().map(|&plain| Rela64::from(plain)));
        }
    }
    let size = file.sections[target].data.len() as u64;
    let mut seen = FxHashSet::default();
    let variables = file
        .symbols
        .iter()
        .filter(|symbol| !records.is_empty() && symbol.size > 0 && !symbol.is_function());
    let ambiguous: FxHashSet<&[u8]> = variables
        .map(|symbol| symbol.name)
        .filter(|&name| !seen.insert(name))
        .collect();
    let relocation = |record: Rela64<Le>| {
        let index = record.r_sym(Le, false) as usize;
        let symbol = file.symbols.get(index)?;
        let home = file.sections.get(usize::from(symbol.section))?.name;
        let mut addend = record.r_addend.get(Le);
        let link = match (symbol.is_function(), symbol.section) {
            (true, UNDEFINED) => Link::Extern(symbol.text()),
            (true, section) => {
                addend = addend.checked_add_unsigned(symbol.value)?;
                Link::Code(section.into())
            }
            (_, section) if symbol.size > 0 && ambiguous.contains(symbol.name) => {
                match symbol.name.starts_with(b"$") || symbol.name.starts_with(b"__unnamed_") {
                    true if home == b".nv.global.init" => Link::Literal(section.into()),
                    _ => Link::Other(symbol.text()),
                }
            }
            _ if symbol.size > 0
                && (home.starts_with(b".nv.global") || home == b".nv.constant3") =>
            {
                Link::Variable(Variable {
                    name: symbol.text(),
                    size: symbol.size,
                })
            }
            _ => Link::Other(symbol.text()),
        };
        let offset = record.r_offset.get(Le);
        Some(Relocation {
            offset: u32::try_from(offset).ok().filter(|_| offset + 8 <= size)?,
            kind: record.r_type(Le, false).0,
            symbol: index,
            addend,
            link,
        })
    };
    let relocations = records.into_iter().map(relocation).collect::<Option<_>>();
    relocations.ok_or_else(|| Refusal::damaged("a relocation points nowhere"))
}

/// A section of `relocations`, each with its new symbol, for section `target`.
pub fn section<'n, 'r>(
    name: &'n [u8],
    target: u16,
    relocations: impl Iterator<Item = (&'r Relocation, u32)>,
) -> Section<'n> {
    let mut bytes = Vec::new();
    for (relocation, symbol) in relocations {
        bytes.extend(u64::from(relocation.offset).to_le_bytes());
        bytes.extend(
            [relocation.kind, symbol]
                .map(u32::to_le_bytes)
                .as_flattened(),
        );
        bytes.extend(relocation.addend.to_le_bytes());
    }
    Section {
        name,
        kind: elf::SHT_RELA,
        flags: elf::SHF_INFO_LINK,
        link: SYMBOLS.into(),
        info: target.into(),
        align: 8,
        entry_size: size_of::<Rela64<Le>>() as u64,
        zeroed: 0,
        data: bytes.into(),
    }
}
