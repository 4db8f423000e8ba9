//! Launches into a stream: the hot path of the runtime.

use std::ptr::null_mut;

use super::arguments::{Arguments, Shape};
use super::history::Work;
use super::{announce, waits};
use crate::cuda::{Function, LaunchConfig, Pointers, Status, Stream};
use crate::interpose::{Call, hooks, read};
use crate::pools::Lookups;
use crate::process::Runtime;

/// What the launch calls have in common.
struct Request {
    function: Function,
    shape: Shape,
    stream: Stream,
    params: Pointers,
    extra: Pointers,
}

/// Launches the fastest variant that is safe for these arguments. `submit` repeats the program's
/// call for another function and other `kernelParams`.
#[inline]
fn launch<F: Copy>(
    runtime: &Runtime,
    call: &Call<'_, F>,
    request: &Request,
    submit: impl Fn(F, Function, Pointers) -> Status,
) -> Status {
    let stream = call.stream(request.stream);
    // A graph keeps the program's own function and arguments. It gets bounds when it is launched.
    if runtime.captures.holds(stream) {
        return call.then(|| runtime.learn_function(request.function));
    }
    let Ok(context) = runtime.context_of(stream) else {
        return call.forward();
    };
    let entry = runtime.entry(request.function);
    entry.make_ready(runtime, &context);
    let (kernel, unchecked) = (entry.kernel, entry.kernel.is_unchecked());
    // Most launches of a Python program are the framework's own, whose native frames say nothing.
    let stack = if unchecked {
        gpusafe_stacks::capture_script()
    } else {
        gpusafe_stacks::capture()
    };
    announce(
        runtime,
        Work::Kernel(kernel),
        unchecked,
        stack,
        &context,
        stream,
    );

    let plan = kernel.plan.as_ref().ok().copied();
    let begin_lookups = || Lookups::begin(runtime, &context, stream);
    let by_variant = plan
        .filter(|_| !entry.variants.is_empty())
        .and_then(|plan| {
            // SAFETY: pointer arguments of the launch.
            let mut arguments = unsafe { Arguments::read(plan, request.params, request.extra) }?;
            let index = {
                let objects = runtime.objects.read();
                arguments.choose(request.shape, &mut |pointer| objects.resolve(pointer))?
            };
            let variant = &plan.variants[index];
            let _lookups = variant.uses_table.then(begin_lookups);
            let status = arguments
                .submit(|params| call.with(|driver| submit(driver, entry.variants[index], params)));
            // Whatever kept the variant from launching, the original decides what the program hears.
            status
                .result()
                .map_err(|status| tracing::debug!("cannot launch {}: {status}", variant.name))
                .ok()?;
            Some(variant.proved)
        });
    if by_variant.is_none() {
        let looks_up = plan.is_some_and(|plan| plan.uses_table) || entry.may_reach_checks();
        let _lookups = looks_up.then(begin_lookups);
        if let Err(status) = call.forward().result() {
            return status;
        }
    }
    kernel.count_launch(by_variant == Some(true));
    waits::after_launch(runtime, stream)
}

/// A launch whose shape and arguments earlier calls have set on the function itself, so that no
/// variant can stand in for it.
fn preset<F: Copy>(
    runtime: &Runtime,
    call: &Call<'_, F>,
    function: Function,
    stream: Stream,
) -> Status {
    let shape = Shape {
        grid: [1; 3],
        block: [1; 3],
        shared: 0,
    };
    let request = Request {
        function,
        shape,
        stream,
        params: null_mut(),
        extra: null_mut(),
    };
    launch(runtime, call, &request, |_, _, _| Status::INVALID_VALUE)
}

hooks! {
    fn cuLaunch(function: Function) = |runtime, call| preset(runtime, call, function, Stream::default());
    fn cuLaunchGrid(function: Function, width: i32, height: i32) = |runtime, call| preset(runtime, call, function, Stream::default());
    fn cuLaunchGridAsync(function: Function, width: i32, height: i32, stream: Stream) = |runtime, call| preset(runtime, call, function, stream);
    fn cuLaunchKernel | cuLaunchKernel_ptsz(
        function: Function, gx: u32, gy: u32, gz: u32, bx: u32, by: u32, bz: u32, shared: u32,
        stream: Stream, params: Pointers, extra: Pointers
    ) = |runtime, call| {
        let request = Request { function, shape: Shape { grid: [gx, gy, gz], block: [bx, by, bz], shared }, stream, params, extra };
        // SAFETY: the program's own launch, of a variant with its arguments.
        launch(runtime, call, &request, |driver, variant, params| unsafe { driver(variant, gx, gy, gz, bx, by, bz, shared, stream, params, null_mut()) })
    };
    fn cuLaunchCooperativeKernel | cuLaunchCooperativeKernel_ptsz(
        function: Function, gx: u32, gy: u32, gz: u32, bx: u32, by: u32, bz: u32, shared: u32, stream: Stream, params: Pointers
    ) = |runtime, call| {
        let request = Request { function, shape: Shape { grid: [gx, gy, gz], block: [bx, by, bz], shared }, stream, params, extra: null_mut() };
        // SAFETY: the program's own launch, of a variant with its arguments.
        launch(runtime, call, &request, |driver, variant, params| unsafe { driver(variant, gx, gy, gz, bx, by, bz, shared, stream, params) })
    };
    fn cuLaunchKernelEx | cuLaunchKernelEx_ptsz(config: *const LaunchConfig, function: Function, params: Pointers, extra: Pointers) = |runtime, call| {
        // SAFETY: a pointer argument.
        let Some(LaunchConfig { grid, block, shared, stream, .. }) = (unsafe { read(config) }) else {
            return call.forward();
        };
        let request = Request { function, shape: Shape { grid, block, shared }, stream, params, extra };
        // SAFETY: the program's own launch, of a variant with its arguments.
        launch(runtime, call, &request, |driver, variant, params| unsafe { driver(config, variant, params, null_mut()) })
    };
}
