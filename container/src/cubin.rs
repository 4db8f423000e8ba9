//! Cubins: ELF files of machine code, with notes on how they were built and sometimes their PTX.

use std::borrow::Cow;
use std::collections::BTreeMap;

use object::LittleEndian as Le;
use object::elf::{EM_CUDA, FileHeader64, Rela64, SHT_REL, SHT_RELA, SHT_SYMTAB, STT_FUNC};
use object::read::elf::{FileHeader, NoteIterator, Rela, SectionHeader, SectionTable, Sym};

use super::lines::{self, LineTable};
use super::{CompileOptions, Error, Fields, Scope, Target, c_text};

/// From this ABI version on, the header's flags have another layout and notes hold the rest.
const NOTES_ABI: u8 = 8;
/// Marks an `a` target in the flags of older cubins.
const OLD_EXACT_FLAG: u32 = 0x800;
/// Marks a kernel in a symbol's `st_other`.
const ENTRY_SYMBOL: u8 = 0x10;
/// In `.nv.info`: a symbol's index and its register count.
const REGISTER_COUNT: u8 = 0x2f;
/// In `.nv.compat`: non-zero for an `a` target.
const EXACT_TARGET: u8 = 0x09;
/// Names share their endings, so together they may be longer than their file, but not by more.
const MAX_SHARING: usize = 8;

/// A kernel in a cubin.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Kernel {
    /// Mangled name.
    pub name: String,
    /// Registers per thread.
    pub registers: u32,
}

/// A view of a cubin.
#[derive(Clone, Copy, Debug)]
pub struct Cubin<'a> {
    bytes: &'a [u8],
    header: &'a FileHeader64<Le>,
    sections: SectionTable<'a, FileHeader64<Le>>,
}

impl<'a> Cubin<'a> {
    /// Reads the headers of a cubin.
    pub fn parse(bytes: &'a [u8]) -> Result<Self, Error> {
        let header = FileHeader64::<Le>::parse(bytes)?;
        if header.e_machine(Le) != EM_CUDA {
            return Err(Error::malformed("an ELF file that is not GPU code"));
        }
        let sections = header.sections(Le, bytes)?;
        let mut allowance = Allowance::of(bytes);
        for section in sections.iter() {
            allowance.spend(sections.section_name(Le, section)?)?;
        }
        Ok(Self {
            bytes,
            header,
            sections,
        })
    }

    /// The target of the machine code.
    pub fn target(&self) -> Target {
        let flags = self.header.e_flags(Le).0;
        let (sm, exact) = if self.has_notes() {
            let exact = attributes(self.section(".nv.compat"))
                .any(|(name, value)| name == EXACT_TARGET && value.first() == Some(&1));
            (flags >> 8 & 0xff, exact)
        } else {
            (flags & 0xff, flags & OLD_EXACT_FLAG != 0)
        };
        let scope = if exact { Scope::Exact } else { Scope::Portable };
        Target { sm, scope }
    }

    /// The `NN` of the `compute_NN` that it was compiled from, if recorded.
    pub fn virtual_sm(&self) -> Option<u32> {
        let sm = if self.has_notes() {
            let note = self
                .note(".note.nv.cuinfo")
                .or(self.note(".note.nv.cuver"))?;
            note.u16(2).ok()?.into()
        } else {
            self.header.e_flags(Le).0 >> 16 & 0xff
        };
        (sm != 0).then_some(sm)
    }

    /// The options that ptxas ran with. Older toolkits record none.
    pub fn options(&self) -> CompileOptions {
        let first = self.tools().next().filter(|(tool, _)| tool == "ptxas");
        CompileOptions::parse(&first.map(|(_, line)| line).unwrap_or_default())
    }

    /// The name and command line of each tool that made it, the last first.
    fn tools(&self) -> impl Iterator<Item = (Cow<'a, str>, Cow<'a, str>)> {
        const STRINGS: usize = 24;
        self.notes(".note.nv.tkinfo").filter_map(|note| {
            let string = |field| {
                Some(c_text(
                    note.0.get(STRINGS + note.u32(field).ok()? as usize..)?,
                ))
            };
            string(8).zip(string(20))
        })
    }

    /// The PTX of each unit that a cubin was linked from, and the options that all were compiled
    /// with. None unless each unit had `-lineinfo`, since a link without one is another program.
    pub fn linked_ptx(&self) -> Option<(Vec<String>, CompileOptions)> {
        let is_unit = |section: &&_| {
            let name = self.sections.section_name(Le, section);
            name.is_ok_and(|name| name.starts_with(b".nv_debug_ptx_txt."))
        };
        let mut allowance = Allowance::of(self.bytes);
        let units: Vec<String> = (self.sections.iter().filter(is_unit))
            .map(|section| allowance.spend(section.data(Le, self.bytes).ok()?).ok())
            .map(|section| section.map(ptx_text))
            .collect::<Option<_>>()?;
        let compiled = self.tools().filter(|(tool, _)| tool == "ptxas");
        let lines: Vec<_> = compiled.map(|(_, line)| line).collect();
        let first = lines.first()?;
        (lines.len() == units.len() && lines.iter().all(|line| line == first))
            .then(|| (units, CompileOptions::parse(first)))
    }

    /// The PTX that `-lineinfo` and `-G` leave in a cubin, with its source lines
    /// restored. Its debug sections are blank.
    pub fn ptx(&self) -> Option<String> {
        let text = ptx_text(self.section(".nv_debug_ptx_txt"));
        // The linker joins the text of several units, which is no module.
        let modules = text
            .lines()
            .filter(|line| line.trim_start().starts_with(".version"));
        if modules.count() != 1 {
            return None;
        }
        Some(
            match self
                .source_lines()
                .zip(self.line_table(".nv_debug_line_sass"))
            {
                Some((source, own)) => lines::restore(&text, &source, &own),
                None => text,
            },
        )
    }

    /// The source lines of its machine code, if it was built with them.
    pub fn source_lines(&self) -> Option<LineTable> {
        self.line_table(".debug_line")
    }

    fn line_table(&self, name: &str) -> Option<LineTable> {
        let (table, _) = self.sections.section_by_name(Le, name.as_bytes())?;
        let symbols = self.sections.symbols(Le, self.bytes, SHT_SYMTAB).ok()?;
        let mut relocations: Vec<Rela64<Le>> = Vec::new();
        let targeting = self
            .sections
            .iter()
            .filter(|section| section.info_link(Le) == table);
        // One section of each kind at most.
        for section in targeting
            .filter(|section| matches!(section.sh_type(Le), SHT_REL | SHT_RELA))
            .take(2)
        {
            let (plain, with_addend) = (
                section.rel(Le, self.bytes).ok()?,
                section.rela(Le, self.bytes).ok()?,
            );
            relocations.extend(
                plain
                    .iter()
                    .flat_map(|found| found.0)
                    .map(|&plain| Rela64::from(plain)),
            );
            relocations.extend(with_addend.iter().flat_map(|found| found.0));
        }
        relocations.sort_by_key(|relocation| relocation.r_offset(Le));
        let start = |relocation: &Rela64<Le>| {
            let index = relocation.symbol(Le, false)?;
            let symbol = symbols
                .symbol(index)
                .ok()
                .filter(|symbol| symbol.st_type() == STT_FUNC)?;
            let section = symbols.symbol_section(Le, symbol, index).ok()??;
            Some((
                section.0,
                symbol
                    .st_value(Le)
                    .wrapping_add_signed(relocation.r_addend(Le)),
            ))
        };
        let starts: Vec<_> = relocations.iter().filter_map(start).collect();
        LineTable::parse(self.section(name), &starts).filter(|_| !starts.is_empty())
    }

    /// The kernels that it defines.
    pub fn kernels(&self) -> Result<Vec<Kernel>, Error> {
        let kernels = self.kernels_with_counts()?.into_iter();
        Ok(kernels.map(|(kernel, _)| kernel).collect())
    }

    /// Each kernel, and the offsets in the file of the bytes that tell its registers.
    fn kernels_with_counts(&self) -> Result<Vec<(Kernel, Vec<usize>)>, Error> {
        let offset = |field: *const u8| field.addr() - self.bytes.as_ptr().addr();
        let counts: BTreeMap<u32, (u32, usize)> = attributes(self.section(".nv.info"))
            .filter(|&(name, _)| name == REGISTER_COUNT)
            .filter_map(|(_, value)| {
                let (symbol, count) = (Fields(value).u32(0).ok()?, Fields(value).u32(4).ok()?);
                Some((symbol, (count, offset(value.as_ptr()) + 4)))
            })
            .collect();
        let symbols = self.sections.symbols(Le, self.bytes, SHT_SYMTAB)?;
        let (mut kernels, mut allowance) = (Vec::new(), Allowance::of(self.bytes));
        for (number, (index, symbol)) in (0..).zip(symbols.enumerate()) {
            if symbol.st_type() != STT_FUNC || symbol.st_other().0 & ENTRY_SYMBOL == 0 {
                continue;
            }
            let Some(code) = symbols.symbol_section(Le, symbol, index)? else {
                continue;
            };
            // Older toolkits keep the count in the top byte of the section's `sh_info`.
            let info = &self.sections.section(code)?.sh_info;
            let in_section = (info.get(Le) >> 24, offset((&raw const *info).cast()) + 3);
            let stated = counts.get(&number).copied().into_iter();
            let stated = Vec::from_iter(stated.chain((in_section.0 != 0).then_some(in_section)));
            let kernel = Kernel {
                name: c_text(allowance.spend(symbols.symbol_name(Le, symbol)?)?).into_owned(),
                registers: stated.first().map_or(0, |&(count, _)| count),
            };
            kernels.push((kernel, stated.iter().map(|&(_, at)| at).collect()));
        }
        Ok(kernels)
    }

    /// The names of the program's variables in global memory. What the compiler made for strings and
    /// empty objects is left out.
    pub fn variables(&self) -> Result<Vec<String>, Error> {
        let symbols = self.sections.symbols(Le, self.bytes, SHT_SYMTAB)?;
        let (mut names, mut allowance) = (Vec::new(), Allowance::of(self.bytes));
        for (index, symbol) in symbols
            .enumerate()
            .filter(|(_, symbol)| symbol.st_size(Le) > 1)
        {
            let Some(section) = symbols.symbol_section(Le, symbol, index)? else {
                continue;
            };
            if self
                .sections
                .section_name(Le, self.sections.section(section)?)?
                .starts_with(b".nv.global")
            {
                let name = allowance.spend(symbols.symbol_name(Le, symbol)?)?;
                if !name.starts_with(b"$") && !name.starts_with(b"__unnamed_") {
                    names.push(c_text(name).into_owned());
                }
            }
        }
        Ok(names)
    }

    /// Whether it uses a function of this name that it does not define.
    pub fn imports(&self, name: &str) -> bool {
        let symbols = self.sections.symbols(Le, self.bytes, SHT_SYMTAB);
        symbols.is_ok_and(|symbols| {
            let mut undefined = symbols.iter().filter(|symbol| symbol.is_undefined(Le));
            undefined.any(|symbol| symbols.symbol_name(Le, symbol) == Ok(name.as_bytes()))
        })
    }

    /// Whether its code needs constants other than parameters and addresses.
    pub fn has_constant_data(&self) -> bool {
        let filled = self
            .sections
            .iter()
            .filter(|section| section.sh_size(Le) > 0);
        let mut banks = filled.filter_map(|section| {
            self.sections
                .section_name(Le, section)
                .ok()?
                .strip_prefix(b".nv.constant")
        });
        banks.any(|bank| matches!(bank.first(), Some(b'2' | b'3')))
    }

    fn has_notes(&self) -> bool {
        self.header.e_ident.abi_version >= NOTES_ABI
    }

    /// The contents of a section; empty if there is none.
    fn section(&self, name: &str) -> &'a [u8] {
        let section = self.sections.section_by_name(Le, name.as_bytes());
        section
            .and_then(|(_, section)| section.data(Le, self.bytes).ok())
            .unwrap_or_default()
    }

    /// The body of the first note in a section.
    fn note(&self, name: &str) -> Option<Fields<'a>> {
        self.notes(name).next()
    }

    fn notes(&self, name: &str) -> impl Iterator<Item = Fields<'a>> + use<'a> {
        let mut notes = NoteIterator::<FileHeader64<Le>>::new(Le, 4, self.section(name)).ok();
        std::iter::from_fn(move || Some(Fields(notes.as_mut()?.next().ok()??.desc())))
    }
}

/// Makes each kernel of `cubin` take at least as many registers as `least` has for its name. From
/// sm_100 on nothing changes, since the code is there in a second form, with counts of its own.
pub fn raise_registers(cubin: &mut [u8], least: &BTreeMap<String, u32>) -> Result<(), Error> {
    let parsed = Cubin::parse(cubin)?;
    if parsed.target().sm >= 100 {
        return Ok(());
    }
    for (kernel, counts) in parsed.kernels_with_counts()? {
        let least = (least.get(&kernel.name)).filter(|&&least| least > kernel.registers);
        if let Some(least) = least.and_then(|&least| u8::try_from(least).ok()) {
            counts.into_iter().for_each(|at| cubin[at] = least);
        }
    }
    Ok(())
}

/// Any number of a file's records may point at the same bytes. Counting what is read through them
/// keeps time and memory linear in the file's size.
struct Allowance(usize);

impl Allowance {
    fn of(file: &[u8]) -> Self {
        Self(file.len() * MAX_SHARING)
    }

    fn spend<'b>(&mut self, bytes: &'b [u8]) -> Result<&'b [u8], Error> {
        let left = self.0.checked_sub(bytes.len());
        self.0 = left.ok_or_else(|| Error::malformed("its names or sections overlap"))?;
        Ok(bytes)
    }
}

/// Debug sections end each line of PTX with a NUL.
fn ptx_text(section: &[u8]) -> String {
    String::from_utf8_lossy(section).replace('\0', "\n")
}

/// The names and values in an attribute section. A record is a format byte, a name byte, and
/// two bytes that are the value or the length of the value that follows.
fn attributes(mut section: &[u8]) -> impl Iterator<Item = (u8, &[u8])> {
    const SIZED: u8 = 4;
    std::iter::from_fn(move || {
        let (head @ &[format, name, low, high], rest) = section.split_first_chunk()?;
        let (value, rest) = match format {
            SIZED => rest.split_at_checked(u16::from_le_bytes([low, high]).into())?,
            _ => (&head[2..], rest),
        };
        section = rest;
        Some((name, value))
    })
}
