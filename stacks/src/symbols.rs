//! Names and source lines for places in code, from symbol tables and DWARF.

use std::collections::HashMap;
use std::fs::File;
use std::ops::Range;
use std::path::Path;
use std::sync::{Mutex, PoisonError};

use gimli::{EndianSlice, NativeEndian};
use gpusafe_report::{Frame, demangle};
use object::read::elf::ElfFile64;
use object::{Object, ObjectSection, ObjectSymbol, SymbolKind};

use crate::memo::{Interner, mix};
use crate::modules::Location;

type Files = HashMap<&'static Path, Option<Symbols>>;

/// By process id: the child of a `fork` must not wait for a lock that its parent held.
static FILES: Interner<Mutex<Files>, 64> = Interner::new();

/// The frames at `location`: the functions inlined there, then the one that holds them.
pub(crate) fn frames(location: &Location) -> Vec<Frame> {
    let bare = Frame {
        module: location.module.map(|module| module.name.clone()),
        offset: location.offset,
        ..Frame::default()
    };
    let files = FILES.intern(mix(1, std::process::id().into()), Mutex::default);
    let (Some(module), Some(files)) = (location.module, files) else {
        return vec![bare];
    };
    let mut files = files.lock().unwrap_or_else(PoisonError::into_inner);
    match files
        .entry(&module.path)
        .or_insert_with(|| Symbols::read(&module.path))
    {
        Some(symbols) => symbols.describe(bare),
        None => vec![bare],
    }
}

/// What one file says about its code.
struct Symbols {
    /// Sorted by start.
    functions: Vec<(Range<u64>, &'static str)>,
    dwarf: Option<addr2line::Context<EndianSlice<'static, NativeEndian>>>,
}

impl Symbols {
    fn read(path: &Path) -> Option<Self> {
        // SAFETY: the process runs code from this file, so it already relies on it not changing.
        let map = unsafe { memmap2::Mmap::map(&File::open(path).ok()?) }.ok()?;
        let bytes: &'static [u8] = Box::leak(Box::new(map));
        let elf = ElfFile64::<object::Endianness>::parse(bytes).ok()?;

        let mut functions: Vec<_> = elf
            .symbols()
            .chain(elf.dynamic_symbols())
            .filter(|symbol| symbol.kind() == SymbolKind::Text && symbol.size() > 0)
            .filter_map(|symbol| {
                let end = symbol.address().checked_add(symbol.size())?;
                Some((symbol.address()..end, symbol.name().ok()?))
            })
            .collect();
        functions.sort_by_key(|(range, _)| range.start);

        let section = |id: gimli::SectionId| -> Result<_, gimli::Error> {
            let section = elf.section_by_name(id.name());
            let data = section.and_then(|section| section.compressed_data().ok());
            let plain = data.filter(|data| data.format == object::CompressionFormat::None);
            Ok(EndianSlice::new(
                plain.map_or(&[], |data| data.data),
                NativeEndian,
            ))
        };
        let dwarf = gimli::Dwarf::load(section).and_then(addr2line::Context::from_dwarf);
        Some(Self {
            functions,
            dwarf: dwarf.ok(),
        })
    }

    fn function(&self, offset: u64) -> Option<&str> {
        let after = self
            .functions
            .partition_point(|(range, _)| range.start <= offset);
        let (range, name) = self.functions[..after].last()?;
        range.contains(&offset).then(|| without_endings(name))
    }

    fn describe(&self, bare: Frame) -> Vec<Frame> {
        let mut frames = Vec::new();
        let lookup = self
            .dwarf
            .as_ref()
            .map(|dwarf| dwarf.find_frames(bare.offset));
        if let Some(Ok(mut found)) = lookup.map(addr2line::LookupResult::skip_all_loads) {
            while let Ok(Some(frame)) = found.next() {
                let source = frame.location.as_ref();
                let name = frame
                    .function
                    .as_ref()
                    .and_then(|name| name.raw_name().ok());
                frames.push(Frame {
                    function: name.map(|name| demangle(&name)),
                    file: source.and_then(|source| source.file).map(Into::into),
                    line: source.and_then(|source| source.line),
                    ..bare.clone()
                });
            }
        }
        // DWARF has only the short name of a static function; the symbol has its signature.
        let symbol = self.function(bare.offset).map(demangle);
        let mut outermost = frames.pop().unwrap_or(bare);
        outermost.function = symbol.or(outermost.function);
        frames.push(outermost);
        frames
    }
}

/// The compiler's copies of a function have endings such as `.cold` and `.constprop.0`. Rust's
/// older names have dots too, but the `E` that closes them is in no such ending.
fn without_endings(mut name: &str) -> &str {
    while let Some((rest, ending)) = name.rsplit_once('.')
        && !ending.ends_with('E')
    {
        name = rest;
    }
    name
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_compilers_endings_are_cut_from_a_name() {
        let method = "_ZN38_$LT$app..Gpu$u20$as$u20$app..Load$GT$4load17h8d0c70cc20a88085E";
        for (name, ending) in [
            ("main", ".cold"),
            ("_Z4stepi", ".constprop.0.isra.0"),
            ("_Z4stepi", "._omp_fn.1"),
            (method, ""),
            (method, ".llvm.4711"),
        ] {
            let symbols = Symbols {
                functions: vec![(0..1, format!("{name}{ending}").leak())],
                dwarf: None,
            };
            assert_eq!(symbols.function(0), Some(name));
        }
    }
}
