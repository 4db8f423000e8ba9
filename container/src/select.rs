//! Which code of an image CUDA would run on a device, and the PTX of that very program.

use std::borrow::Cow;
use std::collections::BTreeMap;

use super::target::ptx_version;
use super::{CompileOptions, Cubin, Entry, Error, Fatbin, Format, Kind, Target, c_text, sniff};

/// The PTX of the code that a device would run.
#[derive(Clone, Debug)]
pub struct Selected {
    /// The text, without a NUL.
    pub ptx: String,
    /// What it was compiled for.
    pub target: Target,
    /// What to compile it with.
    pub options: CompileOptions,
    /// Registers per thread of each kernel. Empty if CUDA would have compiled the PTX itself.
    pub registers: BTreeMap<String, u32>,
}

impl Selected {
    /// Lowers the `.version` to the newest that a compiler knows. Machine code from a newer toolkit
    /// runs on an older driver, though that would refuse its PTX for the version alone. PTX that
    /// really uses something newer still fails to compile.
    pub fn limit_version(&mut self, (major, minor): (u16, u16)) {
        if let Some((text, _)) = ptx_version(&self.ptx).filter(|found| found.1 > (major, minor)) {
            let start = text.as_ptr().addr() - self.ptx.as_ptr().addr();
            self.ptx
                .replace_range(start..start + text.len(), &format!("{major}.{minor}"));
        }
    }
}

/// The code that CUDA takes from an image.
#[derive(Clone, Debug)]
pub struct Code<'a> {
    /// [`Kind::Cubin`] or [`Kind::Ptx`].
    pub kind: Kind,
    /// The code, decompressed.
    pub bytes: Cow<'a, [u8]>,
}

impl<'a> Fatbin<'a> {
    /// The entry that CUDA loads: the nearest machine code that runs, else the newest PTX that
    /// compiles. Decompresses nothing.
    pub fn choice(&self, device_sm: u32) -> Result<&Entry<'a>, Error> {
        if self.of_kind(Kind::Concatenated).next().is_some() {
            return Err(Error::Concatenated);
        }
        let best = |kind, serves: fn(Target, u32) -> bool| {
            let usable = self
                .of_kind(kind)
                .filter(|entry| serves(entry.target, device_sm));
            usable.rev().max_by_key(|entry| entry.target)
        };
        best(Kind::Cubin, Target::runs_on)
            .or_else(|| best(Kind::Ptx, Target::compiles_for))
            .ok_or_else(|| match best(Kind::Lto, Target::compiles_for) {
                Some(_) => Error::LtoOnly,
                None if self.has_tiles() => Error::Tile,
                None => Error::NoCode(device_sm),
            })
    }

    /// The newest target in it, for tools that have no device to ask.
    pub fn newest(&self) -> Option<Target> {
        let newest = |kind| self.of_kind(kind).map(|entry| entry.target).max();
        [Kind::Ptx, Kind::Cubin, Kind::Lto, Kind::Tile]
            .into_iter()
            .find_map(newest)
    }

    fn has_tiles(&self) -> bool {
        self.of_kind(Kind::Tile).next().is_some()
    }

    fn of_kind(&self, kind: Kind) -> impl DoubleEndedIterator<Item = &Entry<'a>> {
        self.entries.iter().filter(move |entry| entry.kind == kind)
    }
}

/// The code that CUDA would take from `image`. A unit without PTX is linked in this form.
pub fn choose(image: &[u8], device_sm: u32) -> Result<Code<'_>, Error> {
    let (kind, bytes) = match sniff(image) {
        Format::Fatbin => {
            let entry = *Fatbin::parse(image)?.choice(device_sm)?;
            (entry.kind, entry.contents()?)
        }
        Format::Elf => (Kind::Cubin, image.into()),
        Format::Ptx => (Kind::Ptx, image.into()),
        Format::Wrapper => return Err(wrapper_error()),
    };
    Ok(Code { kind, bytes })
}

/// A copy of `image` with only the code that CUDA would take from it, still compressed.
pub fn extract(image: &[u8], device_sm: u32) -> Result<Vec<u8>, Error> {
    match sniff(image) {
        Format::Fatbin => Ok(Fatbin::parse(image)?.choice(device_sm)?.alone()),
        Format::Elf | Format::Ptx => Ok(image.into()),
        Format::Wrapper => Err(wrapper_error()),
    }
}

/// The PTX of what a device would run from `image`: a fatbin, a cubin or PTX text.
///
/// Without a device, it is the newest PTX in the image.
pub fn select(image: &[u8], device_sm: impl Into<Option<u32>>) -> Result<Selected, Error> {
    let device_sm = device_sm.into();
    let selected = match sniff(image) {
        Format::Fatbin => from_fatbin(&Fatbin::parse(image)?, device_sm)?,
        Format::Elf => {
            let cubin = Cubin::parse(image)?;
            if let Some(sm) = device_sm.filter(|&sm| !cubin.target().runs_on(sm)) {
                return Err(Error::NoCode(sm));
            }
            from_cubin(&cubin)?.ok_or(Error::MachineCodeOnly(cubin.target()))?
        }
        Format::Ptx => from_text(c_text(image).into_owned(), CompileOptions::default())?,
        Format::Wrapper => return Err(wrapper_error()),
    };
    match device_sm {
        Some(sm) if !selected.target.compiles_for(sm) => Err(Error::NoCode(sm)),
        _ => Ok(selected),
    }
}

fn wrapper_error() -> Error {
    Error::malformed("a fatbin wrapper holds only an address, which means nothing here")
}

fn from_fatbin(fatbin: &Fatbin<'_>, device_sm: Option<u32>) -> Result<Selected, Error> {
    let sm = device_sm.or(fatbin.newest().map(|target| target.sm));
    let chosen = fatbin.choice(sm.ok_or_else(|| Error::malformed("the fatbin holds no code"))?)?;
    if fatbin.has_tiles() {
        return Err(Error::Tile);
    }
    if chosen.kind == Kind::Ptx {
        return from_entry(chosen);
    }
    let bytes = chosen.contents()?;
    let cubin = Cubin::parse(&bytes)?;
    let wanted = Target {
        sm: cubin.virtual_sm().unwrap_or(chosen.target.sm),
        scope: chosen.target.scope,
    };
    let texts = || fatbin.of_kind(Kind::Ptx);
    if let Some(entry) = texts().find(|entry| entry.target == wanted) {
        let registers = registers(&cubin)?;
        return Ok(Selected {
            registers,
            ..from_entry(entry)?
        });
    }
    if let Some(selected) = from_cubin(&cubin)? {
        return Ok(selected);
    }
    match texts().min_by_key(|entry| entry.target.sm.abs_diff(wanted.sm)) {
        Some(entry) if device_sm.is_none() => from_entry(entry),
        Some(entry) => Err(Error::OtherTarget {
            wanted,
            found: entry.target,
        }),
        None => Err(Error::MachineCodeOnly(wanted)),
    }
}

fn from_entry(entry: &Entry<'_>) -> Result<Selected, Error> {
    from_text(c_text(&entry.contents()?).into_owned(), entry.options()?)
}

fn from_cubin(cubin: &Cubin<'_>) -> Result<Option<Selected>, Error> {
    let Some(ptx) = cubin.ptx() else {
        return Ok(None);
    };
    let registers = registers(cubin)?;
    Ok(Some(Selected {
        registers,
        ..from_text(ptx, cubin.options())?
    }))
}

fn from_text(ptx: String, options: CompileOptions) -> Result<Selected, Error> {
    let target = Target::of_ptx(&ptx)
        .ok_or_else(|| Error::malformed("neither a fatbin, a cubin, nor PTX with a .target"))?;
    Ok(Selected {
        ptx,
        target,
        options,
        registers: BTreeMap::new(),
    })
}

fn registers(cubin: &Cubin<'_>) -> Result<BTreeMap<String, u32>, Error> {
    let kernels = cubin.kernels()?.into_iter();
    Ok(kernels
        .map(|kernel| (kernel.name, kernel.registers))
        .collect())
}
