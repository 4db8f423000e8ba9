//! Plans and compiles single kernels of a module, through the cache.

use std::collections::BTreeMap;
use std::sync::OnceLock;

use gpusafe_container::Selected;
use gpusafe_ptx::split::{Sharing, Split};
use gpusafe_ptx::{Entries, Entry, ModulePlan, Options};

use crate::modules::Modules;
use crate::modules::build::{self, Built, Request};
use crate::modules::job::{self, Refusal, Subject};
use crate::modules::key::Key;

/// A module's PTX, and where its kernels lie in that.
pub struct Source {
    /// A copy, since the program may free its own.
    image: Vec<u8>,
    units: Vec<Vec<u8>>,
    jit_options: String,
    sm: u32,
    key: Key,
    splits: Vec<Split>,
    /// Unpacked when the cache first lacks something.
    selected: OnceLock<Vec<Selected>>,
}

impl Source {
    pub fn new(request: &Request<'_>, key: Key, splits: Vec<Split>) -> Self {
        Self {
            image: request.image.to_vec(),
            units: request.units.iter().map(|unit| unit.to_vec()).collect(),
            jit_options: request.jit_options.clone(),
            sm: request.sm,
            key,
            splits,
            selected: OnceLock::new(),
        }
    }

    /// Each kernel, and what it shares.
    pub fn kernels(&self) -> BTreeMap<&str, Sharing> {
        Split::kernels_of(&self.splits)
    }

    /// The names of the program's variables in global memory.
    pub fn variables(&self) -> impl Iterator<Item = &String> {
        self.splits.iter().flat_map(|split| &split.variables)
    }

    /// The unit of `kernel`, and the text of that alone.
    fn part(&self, kernel: &str) -> Result<(&Selected, String), Refusal> {
        let units = match self.selected.get() {
            Some(units) => units,
            None => {
                let mut units = build::texts(&Request {
                    image: &self.image,
                    units: self.units.iter().map(Vec::as_slice).collect(),
                    jit_options: self.jit_options.clone(),
                    sm: self.sm,
                })?;
                // A part has all that it calls.
                (units.iter_mut()).for_each(|unit| unit.options.relocatable = false);
                self.selected.get_or_init(|| units)
            }
        };
        (units.iter().zip(&self.splits))
            .find_map(|(unit, split)| Some((unit, split.text(&unit.ptx, kernel)?)))
            .ok_or_else(|| Refusal::Settled("it is not in its module's PTX".into()))
    }

    /// The variants that `kernel` can have, and how a launch chooses among them. Compiles nothing.
    pub fn plan(&self, modules: &Modules, kernel: &str) -> Result<ModulePlan, String> {
        let key = self.key.with(kernel);
        let make = |_: &_| {
            let options = build::options(modules, self.sm, key.tag(), BTreeMap::new());
            build::plan(&self.part(kernel)?.1, &options)
        };
        job::cached(modules, key, || Subject::Kernel(kernel.into()), make)
    }

    /// One entry of `kernel`, whose original has this many `registers`.
    pub fn compile(
        &self,
        modules: &Modules,
        kernel: &str,
        entry: Entry,
        registers: u32,
    ) -> Result<Built, String> {
        let key = self.key.with((kernel, entry, registers));
        let make = |_: &_| {
            tracing::debug!("compiling {entry:?} of {kernel}");
            let (selected, text) = self.part(kernel)?;
            let registers = [(kernel.to_owned(), registers)].into();
            let options = Options {
                entries: Entries::Only(entry),
                ..build::options(modules, self.sm, key.tag(), registers)
            };
            build::compile(&text, selected, &options).map(Built::from)
        };
        job::cached(modules, key, || Subject::Kernel(kernel.into()), make)
    }
}
