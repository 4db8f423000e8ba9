//! Writes a cubin that holds one checked kernel, and none of the program's variables in global memory.

use std::collections::BTreeSet;

use gpusafe_plan::Param;
use object::elf;

use super::attributes::{self, Attribute};
use super::elf::{Elf, SYMBOLS, Section, Symbol, UNDEFINED};
use super::kernel::Kernel;
use super::relocations::{self, Link, Relocation};
use crate::Refusal;
use crate::isa::{WORD_BYTES, Word};

/// Beyond so many bytes, parameters are described in another form.
const SMALL_PARAMETERS_BYTES: u32 = 4096;

/// How the checked kernel differs from the original.
#[derive(Debug, Default)]
pub struct Changes {
    pub code: Vec<Word>,
    /// For each original instruction: the offset to enter it at, and its own.
    pub moved: Vec<(u32, u32)>,
    /// The offset of a list of branches, one for each original instruction.
    pub pads: u32,
    pub registers: u8,
    /// Bytes that it needs below the original's deepest frame.
    pub extra_stack: u32,
    /// The appended parameter.
    pub extra: Param,
    /// The known entries of [`super::ADDRESS_BANK`], by offset.
    pub addresses: Vec<(u32, u64)>,
    /// What the driver must still fill in, in that bank and in the code.
    pub bank_relocations: Vec<Relocation>,
    pub code_relocations: Vec<Relocation>,
}

impl Changes {
    fn relocations(&self) -> impl Iterator<Item = &Relocation> {
        self.bank_relocations.iter().chain(&self.code_relocations)
    }
}

pub fn write(kernel: &Kernel<'_>, changes: &Changes) -> Result<Vec<u8>, Refusal> {
    let (name, text) = (kernel.name(), kernel.functions[0].section.0);
    let code_relocations = [b".rela.text.", name].concat();
    let mut writer = Writer {
        kernel,
        changes,
        sections: Vec::new(),
        symbols: Vec::new(),
    };
    let old = &kernel.file;
    let missing = || Refusal::damaged("a section is missing");
    let info = old.find(".nv.info", b"").ok_or_else(missing)?;
    let own_info = old.find(".nv.info.", name).ok_or_else(missing)?;
    let parameters = old.find(".nv.constant0.", name).ok_or_else(missing)?;
    let (addresses, graph) = (
        old.find(".nv.constant4", b""),
        old.find(".nv.callgraph", b""),
    );

    let is_kept = |&(index, section): &(usize, &Section<'_>)| {
        let is_own = |prefix: &str| section.name.strip_prefix(prefix.as_bytes()) == Some(name);
        index <= SYMBOLS.into()
            || [
                Some(text),
                Some(info),
                Some(own_info),
                Some(parameters),
                addresses,
                graph,
            ]
            .contains(&Some(index))
            || changes
                .relocations()
                .any(|one| one.link == Link::Literal(index))
            || section.kind == elf::SHT_NOTE
            || is_own(".nv.constant2.")
            || is_own(".nv.shared.")
            || matches!(
                section.name,
                b".nv.compat" | b".nv.constant3" | b".nv.rel.action"
            )
            || section.name.starts_with(b".nv.shared.reserved.")
    };
    writer.sections = old
        .sections
        .iter()
        .enumerate()
        .filter(is_kept)
        .map(|(index, _)| Some(index))
        .collect();
    // Relocations come before all that is loaded.
    let lists = [
        (&changes.code_relocations, Some(text), &code_relocations[..]),
        (&changes.bank_relocations, addresses, b".rela.nv.constant4"),
    ];
    let lists: Vec<_> = lists
        .into_iter()
        .filter(|list| !list.0.is_empty())
        .collect();
    let is_loaded = |index: &Option<usize>| {
        index.is_some_and(|index| old.sections[index].flags.contains(elf::SHF_ALLOC))
    };
    let first_loaded = writer
        .sections
        .iter()
        .position(is_loaded)
        .ok_or_else(missing)?;
    writer
        .sections
        .splice(first_loaded..first_loaded, lists.iter().map(|_| None));
    writer.choose_symbols();

    let mut lists = lists.into_iter();
    let mut sections = Vec::new();
    for &index in &writer.sections {
        let Some(index) = index else {
            let (list, target, name) = lists.next().ok_or_else(missing)?;
            sections.push(writer.relocation_section(name, target.ok_or_else(missing)?, list));
            continue;
        };
        let mut section = writer.copy_section(index);
        if index == text {
            section.data = changes
                .code
                .iter()
                .flat_map(|word| word.0.to_le_bytes())
                .collect();
            // Older toolkits keep the register count here too.
            let registers = if section.info >> 24 == 0 {
                0
            } else {
                changes.registers
            };
            section.info = writer.symbol(kernel.functions[0].symbol) | u32::from(registers) << 24;
        } else if index == info {
            section.data = attributes::to_bytes(&writer.module_attributes(&section.data)?).into();
        } else if index == own_info {
            section.data = attributes::to_bytes(&writer.kernel_attributes(parameters)?).into();
        } else if index == parameters {
            let end = kernel.arch.parameter_base() + changes.extra.offset + changes.extra.size;
            section.data.to_mut().resize(end as usize, 0);
        } else if Some(index) == addresses {
            for &(offset, address) in &changes.addresses {
                section.data.to_mut()[offset as usize..][..8]
                    .copy_from_slice(&address.to_le_bytes());
            }
        } else if Some(index) == graph {
            section.data = writer.call_graph().into();
        }
        sections.push(section);
    }
    let symbols = writer
        .symbols
        .iter()
        .map(|&index| writer.copy_symbol(index))
        .collect();
    Ok(Elf {
        header: old.header,
        sections,
        symbols,
    }
    .to_bytes())
}

struct Writer<'k, 'a> {
    kernel: &'k Kernel<'a>,
    changes: &'k Changes,
    /// For each section and symbol of the new file, its index in the old one.
    sections: Vec<Option<usize>>,
    symbols: Vec<usize>,
}

impl<'a> Writer<'_, 'a> {
    fn section(&self, old: usize) -> Option<u16> {
        let index = self
            .sections
            .iter()
            .position(|&section| section == Some(old))?;
        index.try_into().ok()
    }

    /// The new index of a symbol, or zero.
    fn symbol(&self, old: usize) -> u32 {
        self.symbols
            .binary_search(&old)
            .map_or(0, |index| index.try_into().unwrap_or_default())
    }

    /// The driver's functions that the new code calls, by their old index.
    fn externs(&self) -> BTreeSet<usize> {
        self.changes
            .relocations()
            .filter(|one| matches!(one.link, Link::Extern(_)))
            .map(|one| one.symbol)
            .collect()
    }

    fn choose_symbols(&mut self) {
        let externs = self.externs();
        let is_kept = |&(index, symbol): &(usize, &Symbol<'_>)| match symbol.section {
            UNDEFINED => {
                index == 0
                    || externs.contains(&index)
                    || symbol.name.starts_with(b".nv.reservedSmem.")
            }
            section
                if self
                    .changes
                    .relocations()
                    .any(|one| one.link == Link::Literal(section.into())) =>
            {
                symbol.info.st_type() == elf::STT_SECTION
                    || self.changes.relocations().any(|one| one.symbol == index)
            }
            section => self.section(section.into()).is_some(),
        };
        self.symbols = self
            .kernel
            .file
            .symbols
            .iter()
            .enumerate()
            .filter(is_kept)
            .map(|found| found.0)
            .collect();
    }

    fn copy_symbol(&self, index: usize) -> Symbol<'a> {
        let mut symbol = self.kernel.file.symbols[index];
        symbol.section = self.section(symbol.section.into()).unwrap_or_default();
        let functions = &self.kernel.functions;
        if let Some(number) = functions
            .iter()
            .position(|function| function.symbol == index)
        {
            let start = |number: usize| {
                functions
                    .get(number)
                    .map(|function| self.changes.moved[function.start].0.into())
            };
            let end = self.changes.code.len() as u64 * u64::from(WORD_BYTES);
            // The kernel spans its subroutines, and starts with code of its own before them all.
            (symbol.value, symbol.size) = match (number, start(number)) {
                (1.., Some(own)) => (own, start(number + 1).unwrap_or(end) - own),
                _ => (0, end),
            };
        }
        symbol
    }

    fn copy_section(&self, index: usize) -> Section<'a> {
        let mut section = self.kernel.file.sections[index].clone();
        let renumber = |old: u32| self.section(old as usize).unwrap_or_default().into();
        section.link = renumber(section.link);
        if index == SYMBOLS.into() {
            let locals = self
                .symbols
                .partition_point(|&symbol| symbol < section.info as usize);
            section.info = locals.try_into().unwrap_or_default();
        } else if !section.flags.contains(elf::SHF_EXECINSTR) {
            section.info = renumber(section.info);
        }
        section
    }

    fn relocation_section<'n>(
        &self,
        name: &'n [u8],
        target: usize,
        list: &[Relocation],
    ) -> Section<'n> {
        Section {
            name,
            kind: elf::SHT_RELA,
            flags: elf::SHF_INFO_LINK,
            link: SYMBOLS.into(),
            info: self.section(target).unwrap_or_default().into(),
            align: 8,
            entry_size: size_of::<elf::Rela64<object::LittleEndian>>() as u64,
            zeroed: 0,
            data: relocations::to_bytes(list.iter().map(|one| (one, self.symbol(one.symbol))))
                .into(),
        }
    }

    /// Pairs of caller and callee, then three empty lists. Each list starts with its negated number.
    fn call_graph(&self) -> Vec<u8> {
        let kernel = self.symbol(self.kernel.functions[0].symbol);
        let marker = |number: u32| [0, number.wrapping_neg()];
        let calls = self
            .externs()
            .into_iter()
            .map(|callee| [kernel, self.symbol(callee)]);
        let pairs = [marker(1)]
            .into_iter()
            .chain(calls)
            .chain([2, 3, 4].map(marker));
        pairs.flatten().flat_map(u32::to_le_bytes).collect()
    }

    fn module_attributes(&self, section: &[u8]) -> Result<Vec<Attribute>, Refusal> {
        let mut kept = Vec::new();
        for mut attribute in attributes::parse(section)? {
            match (attribute.name, &mut attribute.words[..]) {
                (
                    name @ (attributes::REGISTERS
                    | attributes::FRAME_SIZE
                    | attributes::STACK_SIZE
                    | attributes::MAX_STACK_SIZE),
                    [symbol, value],
                ) => {
                    if *symbol as usize == self.kernel.functions[0].symbol {
                        *value = match (name, *value) {
                            (attributes::REGISTERS, _) => self.changes.registers.into(),
                            (_, attributes::UNBOUNDED) | (attributes::MAX_STACK_SIZE, 0) => *value,
                            _ => value.saturating_add(self.changes.extra_stack),
                        };
                    }
                    *symbol = self.symbol(*symbol as usize);
                    if *symbol == 0 {
                        continue;
                    }
                }
                (_, []) => {}
                (name, _) => return Err(Refusal::Unknown(format!("attribute {name:#04x}"))),
            }
            kept.push(attribute);
        }
        Ok(kept)
    }

    fn kernel_attributes(&self, bank: usize) -> Result<Vec<Attribute>, Refusal> {
        let (kernel, changes) = (self.kernel, self.changes);
        let total = changes.extra.offset + changes.extra.size;
        let is_large = total > SMALL_PARAMETERS_BYTES
            || kernel
                .attributes
                .iter()
                .any(|attribute| attribute.name == attributes::LARGE_PARAMETER);
        let describe = |(number, param): (usize, &Param)| {
            let place = param.offset << 16 | u32::try_from(number).unwrap_or_default();
            match is_large {
                true => Attribute::sized(attributes::LARGE_PARAMETER, vec![0, place, param.size]),
                false => Attribute::sized(
                    attributes::PARAMETER,
                    vec![0, place, param.size << 18 | 0x1f << 12],
                ),
            }
        };
        let params: Vec<_> = kernel.params.iter().chain([&changes.extra]).collect();
        let mut kept: Vec<_> = params.into_iter().enumerate().rev().map(describe).collect();
        for mut attribute in kernel.attributes.iter().cloned() {
            for at in attribute.offsets()? {
                attribute.words[at] = changes.moved[(attribute.words[at] / WORD_BYTES) as usize].1;
            }
            match attribute.name {
                attributes::PARAMETER
                | attributes::LARGE_PARAMETER
                | attributes::PARAMETER_BANK
                | attributes::PARAMETER_BYTES
                | attributes::EXTERNS => continue,
                attributes::MAX_REGISTERS => {
                    attribute.half = attribute.half.max(changes.registers.into())
                }
                attributes::JUMP_TARGETS => {
                    for at in attribute.tables()?.into_iter().flat_map(|table| table.1) {
                        attribute.words[at] += changes.pads;
                    }
                }
                _ => {}
            }
            kept.push(attribute);
        }
        let externs: Vec<u32> = self
            .externs()
            .into_iter()
            .map(|symbol| self.symbol(symbol))
            .collect();
        if !externs.is_empty() {
            kept.push(Attribute::sized(attributes::EXTERNS, externs));
        }
        let names_bank = |symbol: &Symbol<'_>| {
            usize::from(symbol.section) == bank && symbol.info.st_type() == elf::STT_SECTION
        };
        let symbol = kernel.file.symbols.iter().position(names_bank);
        let symbol = symbol.ok_or_else(|| Refusal::damaged("its parameters have no symbol"))?;
        let place = total << 16 | kernel.arch.parameter_base();
        kept.push(Attribute::half(
            attributes::PARAMETER_BYTES,
            total.try_into().unwrap_or(u16::MAX),
        ));
        kept.push(Attribute::sized(
            attributes::PARAMETER_BANK,
            vec![self.symbol(symbol), place],
        ));
        Ok(kept)
    }
}
