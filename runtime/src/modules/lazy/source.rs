//! Plans and compiles single kernels of a module, through the cache.

use std::collections::BTreeMap;
use std::sync::OnceLock;

use gpusafe_container::Selected;
use gpusafe_ptx::split::Split;
use gpusafe_ptx::{Entries, Entry, ModulePlan, Options};

use crate::modules::Modules;
use crate::modules::build::{self, Built, Request};
use crate::modules::job::{self, Refusal, Subject};
use crate::modules::key::Key;

/// A module's PTX, and where its kernels lie in that.
pub struct Source {
    /// A copy, since the program may free its own.
    image: Vec<u8>,
    jit_options: String,
    sm: u32,
    key: Key,
    pub split: Split,
    /// Unpacked when the cache first lacks something.
    selected: OnceLock<Selected>,
}

impl Source {
    pub fn new(request: &Request<'_>, key: Key, split: Split) -> Self {
        Self {
            image: request.image.to_vec(),
            jit_options: request.jit_options.clone(),
            sm: request.sm,
            key,
            split,
            selected: OnceLock::new(),
        }
    }

    /// The whole module, and the text of `kernel` alone.
    fn part(&self, kernel: &str) -> Result<(&Selected, String), Refusal> {
        let selected = match self.selected.get() {
            Some(selected) => selected,
            None => {
                let selected = build::select(&self.image, self.sm, &self.jit_options)?;
                self.selected.get_or_init(|| selected)
            }
        };
        let missing = || Refusal::Settled("it is not in its module's PTX".into());
        let text = self.split.text(&selected.ptx, kernel).ok_or_else(missing)?;
        Ok((selected, text))
    }

    /// The variants that `kernel` can have, and how a launch chooses among them. Compiles nothing.
    pub fn plan(&self, modules: &Modules, kernel: &str) -> Result<ModulePlan, String> {
        let key = self.key.with(kernel);
        let make = |_: &_| {
            let options = Options {
                entries: Entries::All,
                ..build::options(modules, self.sm, key.tag(), BTreeMap::new())
            };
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
