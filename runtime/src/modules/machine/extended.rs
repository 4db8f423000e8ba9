//! A kernel that calls CUDA's device runtime cannot leave its module. So its checked copy is added to
//! the module before CUDA loads that.

use std::ffi::c_void;

use gpusafe_sass::{self as sass, Refusal};
use rustc_hash::FxHashSet;

use super::{MachineCode, copy};
use crate::cuda::Status;
use crate::modules::Modules;

pub(super) struct Extended {
    /// CUDA may read it for as long as the module is loaded.
    cubin: Vec<u8>,
    /// Those with a copy in it.
    kernels: FxHashSet<String>,
}

impl MachineCode {
    /// Adds the copies that its kernels need, if it has the device runtime. That unpacks it.
    pub(in crate::modules) fn extend(&mut self, modules: &Modules) {
        let Ok(source) = self.source() else { return };
        if !(source.kernels.iter()).any(|name| sass::is_device_runtime_kernel(name)) {
            return;
        }
        let mut extended = Extended {
            cubin: source.cubin.clone(),
            kernels: FxHashSet::default(),
        };
        let wanted = |name: &&String| modules.process.options.checks_kernel(name);
        for name in source.kernels.iter().filter(wanted) {
            let rewrite = |cubin, in_module| {
                let options = copy::options(modules, source, name, in_module);
                copy::rewrite(cubin, source.sm, name, &options, &mut sass::Offline)
            };
            if let Some(Err(Refusal::DeviceRuntime | Refusal::FunctionAddress)) =
                rewrite(&source.cubin, false)
                && let Some(Ok(rewritten)) = rewrite(&extended.cubin, true)
            {
                extended.cubin = rewritten.cubin;
                extended.kernels.insert(name.clone());
            }
        }
        self.extended = Some(extended).filter(|extended| !extended.kernels.is_empty());
    }

    /// Has CUDA `load` the module with those copies. False if it has none, or CUDA refuses them.
    pub(in crate::modules) fn load_extended(
        &mut self,
        load: impl Fn(*const c_void) -> Status,
    ) -> bool {
        (self.extended).take_if(|extended| !load(extended.cubin.as_ptr().cast()).is_ok());
        self.extended.is_some()
    }

    /// Whether the copy of kernel `name` is in the module.
    pub(super) fn holds_copy_of(&self, name: &str) -> bool {
        (self.extended.as_ref()).is_some_and(|extended| extended.kernels.contains(name))
    }
}
