//! Finds the machine code without PTX that calls one of the driver's functions.

use super::{Cubin, Embedded, choose, embedded, select};

/// A module that calls such a function.
#[derive(Clone, Debug)]
pub struct Caller {
    /// Its machine code.
    pub cubin: Vec<u8>,
    /// The architecture of that.
    pub sm: u32,
    /// The names of its kernels.
    pub kernels: Vec<String>,
    /// It is a unit of a link in which others have PTX.
    pub is_linked_with_ptx: bool,
}

impl Caller {
    /// The machine code that a GPU of `sm` runs of `image`, if that calls `function`.
    pub fn in_image(image: &[u8], sm: u32, function: &str) -> Option<Self> {
        let code = choose(image, sm).ok()?;
        let cubin = Cubin::parse(&code.bytes).ok()?;
        let kernels = cubin.imports(function).then(|| cubin.kernels().ok())??;
        Some(Self {
            sm: cubin.target().sm,
            kernels: kernels.into_iter().map(|kernel| kernel.name).collect(),
            cubin: code.bytes.into_owned(),
            is_linked_with_ptx: false,
        })
    }

    /// Those in an executable or library that have no PTX. A link counts as one module, unless some
    /// of its units have PTX. Then the others count.
    pub fn in_file(file: &[u8], sm: u32, function: &str) -> Vec<Self> {
        let images = embedded(file).unwrap_or_default();
        let units = images.iter().filter(|embedded| embedded.unit);
        let units = Vec::from_iter(units.filter_map(|unit| Some(select(unit.image, sm).ok()?.ptx)));
        let is_in_units = |kernel: &String| units.iter().any(|ptx| ptx.contains(kernel));
        let caller = |&Embedded { image, unit }: &Embedded<'_>| {
            let caller = Self::in_image(image, sm, function)?;
            let counts = match unit {
                true => !units.is_empty(),
                false => !caller.kernels.iter().any(is_in_units),
            };
            (counts && select(image, sm).is_err()).then_some(Self {
                is_linked_with_ptx: unit,
                ..caller
            })
        };
        images.iter().filter_map(caller).collect()
    }
}
