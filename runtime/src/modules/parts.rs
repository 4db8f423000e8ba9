//! Large modules whose kernels share nothing. CUDA is given the program's own image, and a kernel
//! is checked and loaded as a library of its own when the program first asks for it. If it asks
//! for many, the others are compiled ahead.

use std::ptr::null_mut;
use std::sync::Arc;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::build::{self, Form, Request};
use super::costs::Costs;
use super::load::{adopt, unload};
use super::{not_loaded, threads};
use crate::cuda::driver::{cuLibraryLoadData, cuLibraryUnload};
use crate::cuda::{Image, Relaxed, get};
use crate::process::Runtime;

/// A kernel's own library, or why it has none and runs unchanged.
pub type Part = Result<Image, Arc<str>>;

pub struct Parts {
    /// A copy, since the program may free its own.
    image: Vec<u8>,
    jit_options: String,
    sm: u32,
    costs: Costs,
    made: Mutex<FxHashMap<String, Part>>,
    /// The kernels that were compiled ahead and are not loaded yet. None until that is done.
    ahead: Mutex<Option<FxHashMap<String, Result<Form, String>>>>,
}

impl Parts {
    pub fn new(request: &Request<'_>, costs: Costs) -> Self {
        Self {
            image: request.image.to_vec(),
            jit_options: request.jit_options.clone(),
            sm: request.sm,
            costs,
            made: Mutex::default(),
            ahead: Mutex::default(),
        }
    }

    /// The library that holds the checked form of `kernel`.
    pub fn get(&self, runtime: &Runtime, kernel: &str) -> Part {
        if let Some(part) = self.made.lock().get(kernel) {
            return part.clone();
        }
        // Built without the lock: other kernels need not wait for this one.
        let form = self
            .built_ahead(runtime, kernel)
            .unwrap_or_else(|| self.build(runtime, kernel));
        let load = || {
            let Form::Checked(built) = form? else {
                return Err("it cannot be compiled apart from its module".into());
            };
            let (code, none, _relaxed) = (built.cubin.as_ptr().cast(), null_mut(), Relaxed::new());
            // SAFETY: the code is a cubin, and there are no options.
            let library = get(|library| unsafe {
                cuLibraryLoadData(library, code, none, null_mut(), 0, none, null_mut(), 0)
            });
            let library = library.map_err(not_loaded)?;
            adopt(runtime, library, true, Ok(built), None, None);
            Ok(library)
        };
        self.made
            .lock()
            .entry(kernel.to_owned())
            .or_insert_with(load)
            .clone()
    }

    fn build(&self, runtime: &Runtime, kernel: &str) -> Result<Form, String> {
        let request = Request {
            image: &self.image,
            units: Vec::new(),
            jit_options: self.jit_options.clone(),
            sm: self.sm,
            kernel: Some(kernel),
        };
        build::build(runtime, &request)
    }

    /// `kernel` from among all that were left, if it has become time to compile those together.
    fn built_ahead(&self, runtime: &Runtime, kernel: &str) -> Option<Result<Form, String>> {
        // A thread that finds another at this work goes its own way.
        let mut ahead = self.ahead.try_lock()?;
        if ahead.is_none() {
            let made = self.made.lock();
            let rest = self
                .costs
                .rest(|kernel| made.contains_key(kernel), threads::count())?;
            drop(made);
            let forms = threads::map(rest, |kernel| {
                (kernel.to_owned(), self.build(runtime, kernel))
            });
            *ahead = Some(forms.into_iter().collect());
        }
        ahead.as_mut()?.remove(kernel)
    }

    /// Whether `library` is one of the parts.
    pub fn holds(&self, library: Image) -> bool {
        self.made
            .lock()
            .values()
            .flatten()
            .any(|&part| part == library)
    }

    pub fn unload(&self, runtime: &Runtime) {
        let made = std::mem::take(&mut *self.made.lock());
        for library in made.into_values().flatten() {
            let _ = unload(runtime, library, &|| cuLibraryUnload(library).into());
        }
    }
}
