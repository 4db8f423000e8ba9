//! Adds a checked kernel to its whole module, under another name. All other code stays as it is, and
//! every symbol keeps its index.

use object::elf;

use super::attributes::{self, Attribute};
use super::changes::Changes;
use super::elf::{Elf, SYMBOLS, Section, Symbol};
use super::kernel::Kernel;
use super::relocations::{self, Link};
use crate::Refusal;

/// The sections that a kernel may have, by what comes before its name.
const OWN_SECTIONS: [&str; 5] = [TEXT, INFO, PARAMETERS, ".nv.constant2.", ".nv.shared."];
const TEXT: &str = ".text.";
const INFO: &str = ".nv.info.";
const PARAMETERS: &str = ".nv.constant0.";
/// Starts the call graph's list of the functions whose address is taken.
const ADDRESS_TAKEN: u32 = 2_u32.wrapping_neg();

/// What a section of the new file is made from.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Origin {
    Same(usize),
    /// The checked kernel's form of this one.
    Checked(usize),
    Relocations,
}

pub fn extend(kernel: &Kernel<'_>, changes: &Changes) -> Result<Vec<u8>, Refusal> {
    let (old, original) = (&kernel.file, kernel.functions[0].symbol);
    let name = gpusafe_plan::name_in_module(&kernel.functions[0].name, 0);
    let missing = || Refusal::damaged("a section is missing");
    let find = |prefix| old.find(prefix, kernel.name());
    let [text, own_info, parameters] = [TEXT, INFO, PARAMETERS].map(find);
    let (text, parameters) = text.zip(parameters).ok_or_else(missing)?;
    let names = OWN_SECTIONS.map(|prefix| (find(prefix), format!("{prefix}{name}")));
    let new_name = |index| names.iter().find(|name| name.0 == Some(index));
    let relocations_name = format!(".rela{TEXT}{name}");

    // Each new section follows its like, and relocations come before all that is loaded.
    let is_loaded = |section: &Section<'_>| section.flags.contains(elf::SHF_ALLOC);
    let first_loaded = old.sections.iter().position(is_loaded);
    let mut origins = Vec::new();
    for index in 0..old.sections.len() {
        if Some(index) == first_loaded && !changes.code_relocations.is_empty() {
            origins.push(Origin::Relocations);
        }
        origins.push(Origin::Same(index));
        origins.extend(new_name(index).map(|_| Origin::Checked(index)));
    }
    if origins.len() >= usize::from(elf::SHN_LORESERVE) {
        return Err(Refusal::Limit("sections"));
    }
    let mut places = vec![0_u16; old.sections.len()];
    for (&origin, place) in origins.iter().zip(0..) {
        if let Origin::Same(index) = origin {
            places[index] = place;
        }
    }
    let place = |old: u32| places.get(old as usize).map_or(old, |&new| new.into());
    let checked = |old: usize| places[old] + 1;

    let mut symbols = old.symbols.clone();
    for symbol in &mut symbols {
        symbol.section = *places
            .get(usize::from(symbol.section))
            .unwrap_or(&symbol.section);
    }
    let own = u32::try_from(symbols.len()).map_err(|_| Refusal::Limit("symbols"))?;
    symbols.push(Symbol {
        name: name.as_bytes(),
        section: checked(text),
        size: size_of_val(&changes.code[..]) as u64,
        ..old.symbols[original]
    });
    symbols.push(Symbol {
        name: new_name(parameters).ok_or_else(missing)?.1.as_bytes(),
        section: checked(parameters),
        ..old.symbols[old.section_symbol(parameters)?]
    });

    let mut sections = Vec::new();
    for origin in origins {
        let (Origin::Same(index) | Origin::Checked(index)) = origin else {
            let list = changes.code_relocations.iter().map(|one| match one.link {
                Link::Code(_) => (one, own),
                _ => (one, one.symbol.try_into().unwrap_or_default()),
            });
            sections.push(relocations::section(
                relocations_name.as_bytes(),
                checked(text),
                list,
            ));
            continue;
        };
        let mut section = old.sections[index].clone();
        section.link = place(section.link);
        if index != SYMBOLS.into() && !section.flags.contains(elf::SHF_EXECINSTR) {
            section.info = place(section.info);
        }
        if origin == Origin::Checked(index) {
            section.name = new_name(index).ok_or_else(missing)?.1.as_bytes();
            if index == text {
                changes.set_code(&mut section, own);
            } else {
                section.info = checked(text).into();
            }
            if index == parameters {
                changes.widen_parameters(kernel, &mut section);
            } else if Some(index) == own_info {
                let externs = kernel.words_of(attributes::EXTERNS);
                let externs = externs.flat_map(|list| list.words.clone()).collect();
                let all = changes.attributes(kernel, externs, own + 1)?;
                section.data = attributes::to_bytes(&all).into();
            }
        } else if section.name == b".nv.info" {
            let needs = needs(&section.data, changes, original, own)?;
            section.data.to_mut().extend(attributes::to_bytes(&needs));
        } else if section.name == b".nv.callgraph" {
            section.data = call_graph(&section.data, original, own).into();
        }
        sections.push(section);
    }
    let header = old.header;
    Ok(Elf {
        header,
        sections,
        symbols,
    }
    .to_bytes())
}

/// What the module's attributes must state for symbol `own`, the checked form of `original`.
fn needs(
    module: &[u8],
    changes: &Changes,
    original: usize,
    own: u32,
) -> Result<Vec<Attribute>, Refusal> {
    let mut needs = Vec::new();
    for mut attribute in attributes::parse(module)? {
        if attribute.function()? == Some(original) {
            changes.raise(&mut attribute);
            attribute.words[0] = own;
            needs.push(attribute);
        }
    }
    Ok(needs)
}

/// The call `graph`, in which symbol `own` calls and refers to all that `original` does.
fn call_graph(graph: &[u8], original: usize, own: u32) -> Vec<u8> {
    let words: Vec<u32> = (graph.as_chunks().0.iter().copied().map(u32::from_le_bytes)).collect();
    let (mut list, mut pairs) = (0, Vec::new());
    for &[from, to] in words.as_chunks().0 {
        pairs.push([from, to]);
        if from == 0 {
            list = to;
        } else if from as usize == original && list != ADDRESS_TAKEN {
            pairs.push([own, to]);
        }
    }
    pairs
        .into_iter()
        .flatten()
        .flat_map(u32::to_le_bytes)
        .collect()
}
