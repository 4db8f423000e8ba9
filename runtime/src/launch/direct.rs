//! Launches into a stream: the hot path of the runtime.

use std::ptr::null_mut;
use std::sync::atomic::Ordering;

use gpusafe_memory::timeline::Waits;
use gpusafe_plan::Resolved;

use super::arguments::{Arguments, Shape};
use super::{LAUNCHES, Launches};
use super::{announce, waits};
use crate::cuda::{
    self, Function, LaunchAttribute, LaunchConfig, LaunchParams, Pointers, Status, Stream,
};
use crate::history::{self, Invocation, Work};
use crate::interpose::{Call, hooks, read, slice};
use crate::libraries::in_checked_call;
use crate::modules::{Plan, likely_kernels, pass, preloaded_kernels};
use crate::pools::prepare_lookups;

/// What the launch calls have in common.
struct Request {
    function: Function,
    shape: Shape,
    stream: Stream,
    params: Pointers,
    extra: Pointers,
    /// `function` has its arguments already, and may not be the one that the program named.
    is_preset: bool,
}

/// Launches the fastest variant that is safe for these arguments. `submit` repeats the program's
/// call for another function and other `kernelParams`.
#[inline]
fn launch<F: Copy>(
    launches: &Launches,
    call: &Call<'_, F>,
    request: &Request,
    submit: impl Fn(F, Function, Pointers) -> Status,
) -> Status {
    let stream = call.stream(request.stream);
    // A graph keeps the program's own function and arguments. It gets bounds when it is launched.
    if cuda::is_captured(stream) {
        return call.then(|| {
            launches.modules.learn_function(request.function);
            let kernel = launches.modules.entry(request.function).kernel;
            kernel
                .captured_in_checked_call
                .store(in_checked_call(), Ordering::Relaxed);
        });
    }
    let Ok((context, stream_info)) = launches.contexts.stream(stream) else {
        return call.forward();
    };
    let own = launches.modules.entry(request.function);
    own.make_ready(launches.modules, &context);
    let entry = own.checked(launches.modules, &context, Some(stream), request.function);
    let kernel = entry.kernel;
    // Most launches of a Python program are the framework's own, whose native frames say nothing.
    let stack = match kernel.plan {
        Ok(Plan::Ptx(_)) if !kernel.is_unchecked() => {
            gpusafe_stacks::capture_for(std::ptr::from_ref(kernel).addr())
        }
        _ => gpusafe_stacks::capture_script(),
    };
    let waits = request.shape.waits(kernel);
    if waits >= Waits::Perhaps && request.shape.is_one_warp() {
        let allowed = (waits == Waits::Likely).then_some(Waits::Never);
        likely_kernels(launches.modules, &context, allowed);
    }
    let mut queuing = launches.timeline.queue(stream_info);
    queuing.waits(waits);
    // It may come to use what the program allocates or maps after this call.
    let is_late = kernel.reads_afresh || queuing.may_be_held();
    let mut pointers = history::Pointers::new();
    // SAFETY: pointer arguments of the launch.
    let read = |layout| unsafe { Arguments::read(layout, request.params, request.extra) };
    let params = entry.params().filter(|_| !request.is_preset);
    let chosen = params.and_then(read).and_then(|mut arguments| {
        let choice = entry.provide(launches.modules, &context, |among| {
            let objects = launches.objects.read();
            let meets_unknown = is_late && kernel.loads_offsets || objects.has_tagged_pools;
            let mut resolve = |pointer| {
                let resolved = match objects.resolve(pointer) {
                    resolved if is_late => objects.with_growth(resolved),
                    resolved => resolved,
                };
                let is_object =
                    !matches!(resolved, Resolved::Unknown | Resolved::Dead { base: 0, .. });
                // A repeat does no harm, and a kernel may have hundreds.
                let mut recent = pointers.iter().rev().take(pointers.inline_size());
                if is_object && recent.all(|&known| known != pointer) {
                    pointers.push(pointer);
                }
                resolved
            };
            let occasion = (queuing.position(), meets_unknown, among);
            arguments.choose(&entry, &context, request.shape, occasion, &mut resolve)
        })?;
        Some((arguments, choice))
    });
    if entry.params().is_none() && !request.is_preset {
        let layout = (kernel.plan.as_ref())
            .map_or_else(|_| own.layout(request.function), |plan| plan.params());
        pointers = Some(layout)
            .filter(|layout| !layout.is_empty())
            .and_then(read)
            .map(|arguments| arguments.pointers())
            .unwrap_or_default();
    }
    if waits == Waits::Likely {
        preloaded_kernels(launches.modules, &context);
    }
    let has_no_checks = chosen
        .as_ref()
        .is_some_and(|(_, choice)| choice.has_no_checks);
    let work = Work::Kernel(Invocation {
        kernel,
        pointers,
        has_no_checks,
    });
    context.follow_set_up(stream);
    let place = (context.gpu, stream_info);
    let watched = announce(
        launches,
        work,
        kernel.is_unchecked(),
        stack,
        place,
        &mut queuing,
    );

    let choice = chosen.and_then(|(arguments, choice)| {
        entry
            .copy
            .iter()
            .try_for_each(|copy| copy.update_constants(stream))
            .ok()?;
        prepare_lookups(
            launches.pools,
            &context,
            stream_info,
            &mut queuing,
            choice.reads,
        );
        let function = choice.function.unwrap_or(request.function);
        let _pass = pass(&context, waits);
        let status =
            arguments.submit(|params| call.with(|driver| submit(driver, function, params)));
        // Whatever kept the variant from launching, the original decides what the program hears.
        let launched = status.result().map_err(|status| {
            tracing::debug!("cannot launch the checked {}: {status}", kernel.name)
        });
        launched.ok().map(|()| choice)
    });
    match choice {
        Some(choice) => kernel.count_launch(choice.proved, false),
        None => {
            prepare_lookups(
                launches.pools,
                &context,
                stream_info,
                &mut queuing,
                own.reads(),
            );
            let _pass = pass(&context, waits);
            let status = if request.is_preset {
                call.with(|driver| submit(driver, request.function, null_mut()))
            } else {
                call.forward()
            };
            if let Err(status) = status.result() {
                return status;
            }
            entry.own_kernel().count_launch(false, in_checked_call());
        }
    }
    super::read_canaries(launches, watched);
    drop(queuing);
    waits::after_launch(launches, stream)
}

/// A launch whose shape and arguments earlier calls have set on the function itself, so that no
/// variant can stand in for it.
fn preset<F: Copy>(
    launches: &Launches,
    call: &Call<'_, F>,
    function: Function,
    stream: Stream,
    submit: impl Fn(F, Function) -> Status,
) -> Status {
    let shape = Shape {
        grid: [1; 3],
        block: [1; 3],
        shared: 0,
        cluster_blocks: 0,
    };
    let request = Request {
        function: launches.modules.preset_function(function),
        shape,
        stream,
        params: null_mut(),
        extra: null_mut(),
        is_preset: true,
    };
    launch(launches, call, &request, |driver, function, _| {
        submit(driver, function)
    })
}

hooks! {
    for LAUNCHES;
    fn cuLaunch(function: Function) =
        // SAFETY: the program's own launch, of a function with the same settings.
        |launches, call| preset(launches, call, function, Stream::default(), |driver, own| unsafe { driver(own) });
    fn cuLaunchGrid(function: Function, width: i32, height: i32) =
        // SAFETY: the program's own launch, of a function with the same settings.
        |launches, call| preset(launches, call, function, Stream::default(), |driver, own| unsafe { driver(own, width, height) });
    fn cuLaunchGridAsync(function: Function, width: i32, height: i32, stream: Stream) =
        // SAFETY: the program's own launch, of a function with the same settings.
        |launches, call| preset(launches, call, function, stream, |driver, own| unsafe { driver(own, width, height, stream) });
    fn cuLaunchKernel | cuLaunchKernel_ptsz(
        function: Function, gx: u32, gy: u32, gz: u32, bx: u32, by: u32, bz: u32, shared: u32,
        stream: Stream, params: Pointers, extra: Pointers
    ) = |launches, call| {
        let request = Request { function, shape: Shape { grid: [gx, gy, gz], block: [bx, by, bz], shared, cluster_blocks: 0 }, stream, params, extra, is_preset: false };
        // SAFETY: the program's own launch, of a variant with its arguments.
        launch(launches, call, &request, |driver, variant, params| unsafe { driver(variant, gx, gy, gz, bx, by, bz, shared, stream, params, null_mut()) })
    };
    fn cuLaunchCooperativeKernel | cuLaunchCooperativeKernel_ptsz(
        function: Function, gx: u32, gy: u32, gz: u32, bx: u32, by: u32, bz: u32, shared: u32, stream: Stream, params: Pointers
    ) = |launches, call| {
        let request = Request { function, shape: Shape { grid: [gx, gy, gz], block: [bx, by, bz], shared, cluster_blocks: 0 }, stream, params, extra: null_mut(), is_preset: false };
        // SAFETY: the program's own launch, of a variant with its arguments.
        launch(launches, call, &request, |driver, variant, params| unsafe { driver(variant, gx, gy, gz, bx, by, bz, shared, stream, params) })
    };
    fn cuLaunchCooperativeKernelMultiDevice(all: *const LaunchParams, count: u32, flags: u32) = |launches, call| {
        launches.process.note("the kernels of cuLaunchCooperativeKernelMultiDevice are checked only if they have PTX, and are not counted here".into());
        // SAFETY: a pointer argument.
        let streams = unsafe { slice(all, count as usize) }.iter().map(|one| one.stream);
        let mut all = Vec::from_iter(streams.filter_map(|stream| launches.captures.queue(stream)));
        for queuing in &mut all {
            queuing.checked();
            queuing.waits(Waits::Unknown);
        }
        call.forward()
    };
    fn cuLaunchKernelEx | cuLaunchKernelEx_ptsz(config: *const LaunchConfig, function: Function, params: Pointers, extra: Pointers) = |launches, call| {
        // SAFETY: a pointer argument.
        let Some(LaunchConfig { grid, block, shared, stream, attributes, attribute_count }) = (unsafe { read(config) }) else {
            return call.forward();
        };
        // SAFETY: a pointer argument.
        let attributes = unsafe { slice(attributes, attribute_count as usize) };
        for event in attributes.iter().filter_map(LaunchAttribute::event) {
            launches.timeline.record(event, None, || true);
        }
        let cluster = attributes.iter().rfind(|one| one.id == LaunchAttribute::CLUSTER);
        let cluster_blocks = cluster.map_or(0, |cluster| LaunchAttribute::cluster_blocks(cluster.value));
        let request = Request { function, shape: Shape { grid, block, shared, cluster_blocks }, stream, params, extra, is_preset: false };
        // SAFETY: the program's own launch, of a variant with its arguments.
        launch(launches, call, &request, |driver, variant, params| unsafe { driver(config, variant, params, null_mut()) })
    };
}
