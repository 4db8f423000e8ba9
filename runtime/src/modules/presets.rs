//! Launches as before CUDA 4, whose shape and arguments are set on the function beforehand.
//!
//! Such a launch can go to no variant. So a kernel's lookup entry gets the same settings.

use std::ffi::c_void;

use super::{MODULES, Modules};
use crate::cuda::{Function, Status};
use crate::interpose::{Call, hooks};

impl Modules {
    /// What to launch for `function` with the settings that it has.
    pub fn preset_function(&self, function: Function) -> Function {
        let lookup = || {
            let own = self.known(function)?;
            let context = self.contexts.get(own.context?).ok()?;
            own.lazy.as_ref()?.lookup(self, &context, &own, function)
        };
        lookup().unwrap_or(function)
    }
}

fn set<F: Copy>(
    modules: &Modules,
    call: &Call<'_, F>,
    function: Function,
    set: impl FnOnce(F, Function) -> Status,
) -> Status {
    let status = call.forward();
    match status.result().map(|()| modules.preset_function(function)) {
        Ok(lookup) if lookup != function => call.with(|driver| set(driver, lookup)),
        _ => status,
    }
}

hooks! {
    for MODULES;
    fn cuFuncSetBlockShape(function: Function, x: i32, y: i32, z: i32) =
        // SAFETY: the program's own call, for another function.
        |modules, call| set(modules, call, function, |driver, lookup| unsafe { driver(lookup, x, y, z) });
    fn cuFuncSetSharedSize | cuParamSetSize(function: Function, bytes: u32) =
        // SAFETY: the program's own call, for another function.
        |modules, call| set(modules, call, function, |driver, lookup| unsafe { driver(lookup, bytes) });
    fn cuParamSeti(function: Function, offset: i32, value: u32) =
        // SAFETY: the program's own call, for another function.
        |modules, call| set(modules, call, function, |driver, lookup| unsafe { driver(lookup, offset, value) });
    fn cuParamSetf(function: Function, offset: i32, value: f32) =
        // SAFETY: the program's own call, for another function.
        |modules, call| set(modules, call, function, |driver, lookup| unsafe { driver(lookup, offset, value) });
    fn cuParamSetv(function: Function, offset: i32, value: *const c_void, bytes: u32) =
        // SAFETY: the program's own call, for another function.
        |modules, call| set(modules, call, function, |driver, lookup| unsafe { driver(lookup, offset, value, bytes) });
}
