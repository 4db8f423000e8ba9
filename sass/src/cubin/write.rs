//! Writes a cubin that holds one checked kernel, and none of the program's variables in global memory.

use std::collections::BTreeSet;

use object::elf;

use super::attributes::{self, Attribute};
use super::changes::Changes;
use super::elf::{Elf, SYMBOLS, Section, Symbol, UNDEFINED};
use super::kernel::Kernel;
use super::relocations::{self, Link};
use crate::Refusal;
use crate::isa::WORD_BYTES;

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
            let target = target.and_then(|target| writer.section(target));
            let list = list.iter().map(|one| (one, writer.symbol(one.symbol)));
            sections.push(relocations::section(
                name,
                target.ok_or_else(missing)?,
                list,
            ));
            continue;
        };
        let mut section = writer.copy_section(index);
        if index == text {
            changes.set_code(&mut section, writer.symbol(kernel.functions[0].symbol));
        } else if index == info {
            section.data = attributes::to_bytes(&writer.module_attributes(&section.data)?).into();
        } else if index == own_info {
            section.data = attributes::to_bytes(&writer.kernel_attributes(parameters)?).into();
        } else if index == parameters {
            changes.widen_parameters(kernel, &mut section);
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
            if let Some(symbol) = attribute.function()? {
                if symbol == self.kernel.functions[0].symbol {
                    self.changes.raise(&mut attribute);
                }
                attribute.words[0] = self.symbol(symbol);
                if attribute.words[0] == 0 {
                    continue;
                }
            }
            kept.push(attribute);
        }
        Ok(kept)
    }

    fn kernel_attributes(&self, bank: usize) -> Result<Vec<Attribute>, Refusal> {
        let externs = self.externs().into_iter();
        let externs = externs.map(|symbol| self.symbol(symbol)).collect();
        let bank = self.symbol(self.kernel.file.section_symbol(bank)?);
        self.changes.attributes(self.kernel, externs, bank)
    }
}
