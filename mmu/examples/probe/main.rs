//! Checks and measures the allocator on a real GPU. A check that ends in a fault needs a process
//! of its own, so the one argument names what to run.

mod cuda;
mod profile;

use cuda::Context;
use gpusafe_mmu::{Access, Driver, FaultListener, Granularity, PagePolicy, Policy, Request};
use nix::poll::{PollFd, PollFlags, poll};
use rand::SeedableRng;
use std::os::fd::AsFd;
use std::time::Instant;

type Allocator = gpusafe_mmu::Allocator<cuda::MappingCalls>;
type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;

fn main() -> Result {
    match std::env::args().nth(1).as_deref() {
        Some("overflow") => overflow(),
        Some("reset") => reset(),
        Some("dangling") => dangling(),
        Some("allocation") => allocation(),
        Some("reads") => reads(),
        _ => Err("usage: probe overflow|dangling|reset|allocation|reads".into()),
    }
}

fn allocator(policy: Policy) -> Result<Allocator> {
    let driver = Box::new(profile::TimedDriver(timed!(
        "open",
        Driver::for_this_process()
    )?));
    let rng = SeedableRng::from_rng(&mut rand::rng());
    Ok(Allocator::with_page_tables(
        cuda::MappingCalls,
        policy,
        Ok(driver),
        rng,
    ))
}

fn policies() -> Vec<(&'static str, Policy)> {
    let default = Policy::default();
    vec![
        ("default", default),
        (
            "single",
            Policy {
                pages: PagePolicy::Single,
                ..default
            },
        ),
        (
            "own",
            Policy {
                largest_shared: 0,
                ..default
            },
        ),
    ]
}

fn place(allocator: &mut Allocator, context: &Context, size: u64) -> Result<u64> {
    Ok(allocator.allocate(context.gpu, Request::new(size))?.base)
}

/// Kernels, copies and fills all see the same bytes, and no two objects share any.
fn exercise(allocator: &mut Allocator, context: &Context) -> Result {
    let mut objects = Vec::new();
    for size in [4, 4000, 4096, 64 * KIB, 300_000, MIB, 3_000_000, 8 * MIB] {
        let [first, second] = [
            place(allocator, context, size)?,
            place(allocator, context, size)?,
        ];
        context.run(c"iota", size / 4, &[first, size / 4])?;
        cuda::copy(second, first, size)?;
        cuda::clear(first, size)?;
        objects.push((first, second, size / 4));
    }
    for (first, second, words) in objects {
        assert!(cuda::download(first, words)?.iter().all(|&word| word == 0));
        assert!(
            cuda::download(second, words)?
                .into_iter()
                .map(u64::from)
                .eq(0..words)
        );
        allocator.free(first)?;
        allocator.free(second)?;
    }
    println!("contents are right; guards: {:?}", allocator.granularity());
    Ok(())
}

/// Stores just past a new object.
fn overflow_new_object(
    allocator: &mut Allocator,
    context: &Context,
    listener: &FaultListener,
) -> Result {
    assert_eq!(allocator.granularity(), Granularity::Page);
    let end = place(allocator, context, 4096)? + 4096;
    expect_fault(context, listener, end)
}

/// Stores into a page, and expects the listener to name it.
fn expect_fault(context: &Context, listener: &FaultListener, page: u64) -> Result {
    println!(
        "the store gives {:?}",
        context.run(c"iota", 1, &[page + 40, 1])
    );
    let ready = poll(
        &mut [PollFd::new(listener.as_fd(), PollFlags::POLLIN)],
        1000_u16,
    )?;
    let faults = listener.drain();
    println!("ready {ready}, heard {faults:x?}");
    assert_eq!(
        faults.first().map(|fault| (fault.address, fault.access)),
        Some((page, Access::Write))
    );
    assert_eq!(
        poll(
            &mut [PollFd::new(listener.as_fd(), PollFlags::POLLIN)],
            0_u16
        )?,
        0
    );
    Ok(())
}

fn overflow() -> Result {
    let context = Context::open()?;
    profile::take();
    let mut allocator = timed!("ALLOCATOR", allocator(Policy::default()))?;
    let listener = timed!("LISTENER", FaultListener::open())?;
    timed!("FIRST", place(&mut allocator, &context, 1))?;
    println!(
        "classes {:#x}; start-up:{}",
        allocator.owned_classes(),
        profile::take()
    );
    exercise(&mut allocator, &context)?;
    overflow_new_object(&mut allocator, &context, &listener)
}

/// Stores into an object that was freed many allocations ago.
fn dangling() -> Result {
    let context = Context::open()?;
    let mut allocator = allocator(Policy::default())?;
    let listener = FaultListener::open()?;
    let mut use_one = || -> Result<u64> {
        let base = place(&mut allocator, &context, 4096)?;
        context.run(c"iota", 1024, &[base, 1024])?;
        allocator.free(base)?;
        Ok(base)
    };
    let freed: Vec<u64> = (0..1000).map(|_| use_one()).collect::<Result<_>>()?;
    println!("guards: {:?};{}", allocator.granularity(), profile::take());
    expect_fault(&context, &listener, freed[600])
}

/// Objects may outlive their context, and may be freed while there is none.
fn reset() -> Result {
    let context = Context::open()?;
    let mut allocator = allocator(Policy::default())?;
    let listener = FaultListener::open()?;
    let small: Vec<u64> = (0..40)
        .map(|_| place(&mut allocator, &context, 4096))
        .collect::<Result<_>>()?;
    let large = place(&mut allocator, &context, 3 * MIB)?;
    let (kept, dropped) = small.split_at(20);
    for &base in kept {
        context.run(c"iota", 1024, &[base, 1024])?;
    }
    context.reset()?;
    for &base in dropped.iter().chain([&large]) {
        if let Err(error) = allocator.free(base) {
            println!("free with no context: {error}");
        }
    }
    allocator.trim(0);
    let context = Context::open()?;
    for &base in kept {
        context.run(c"iota", 512, &[base, 512])?;
        assert!(cuda::download(base, 1024)?.into_iter().eq(0..1024));
    }
    println!("objects outlived their context");
    exercise(&mut allocator, &context)?;
    kept.iter().try_for_each(|&base| allocator.free(base))?;
    allocator.trim(0);
    println!("{:?}", allocator.statistics());
    overflow_new_object(&mut allocator, &context, &listener)
}

/// The mean time of `step` in microseconds.
fn mean_time(count: u32, mut step: impl FnMut() -> Result) -> Result<f64> {
    step()?;
    profile::take();
    let start = Instant::now();
    (0..count).try_for_each(|_| step())?;
    Ok(start.elapsed().as_secs_f64() * 1e6 / f64::from(count))
}

fn allocation() -> Result {
    let context = Context::open()?;
    let _keeps_a_native_block = cuda::malloc(1)?;
    for size in [
        KIB,
        16 * KIB,
        64 * KIB,
        100_000,
        MIB,
        2 * MIB,
        3_000_000,
        1024 * MIB,
    ] {
        let count = if size < MIB { 512 } else { 40 };
        let native = mean_time(count, || Ok(cuda::free(cuda::malloc(size)?)?))?;
        println!("{size} bytes, allocate and free: native {native:.0} us");
        for (name, policy) in policies() {
            let mut allocator = allocator(policy)?;
            let time = mean_time(count, || {
                let base = place(&mut allocator, &context, size)?;
                Ok(allocator.free(base)?)
            })?;
            println!("  {name} {time:.0} us:{}", profile::take());
            allocator.trim(0);
        }
    }
    Ok(())
}

/// Allocates buffers, and times random reads over all of them. Returns the buffers.
fn read_at_random(
    context: &Context,
    name: &str,
    (count, size): (u64, u64),
    mut allocate: impl FnMut() -> Result<u64>,
) -> Result<Vec<u64>> {
    let table = cuda::malloc(4 * MIB)?;
    let (free_before, start) = (cuda::free_memory()?, Instant::now());
    let buffers: Vec<u64> = (0..count).map(|_| allocate()).collect::<Result<_>>()?;
    let each = start.elapsed().as_micros() / u128::from(count);
    let memory = free_before.saturating_sub(cuda::free_memory()?) / MIB;
    cuda::upload(table, &buffers)?;
    let time = |per_block| {
        mean_time(3, || {
            Ok(context.run(c"gather", 1 << 19, &[table, count, size / 4, per_block])?)
        })
    };
    let (by_thread, by_block) = (time(0)?, time(1)?);
    println!(
        "  {name}: a buffer a load {by_thread:.0} us, a buffer a block {by_block:.0} us, {memory} MiB, {each} us to allocate each"
    );
    cuda::free(table)?;
    Ok(buffers)
}

fn reads() -> Result {
    let context = Context::open()?;
    let shapes = [
        (1000, 4000),
        (300, 40_000),
        (4, 300_000),
        (30, 300_000),
        (300, 300_000),
        (200, MIB),
        (200, 1_500_000),
    ];
    for shape @ (count, size) in shapes {
        println!("{count} buffers of {size} bytes");
        let buffers = read_at_random(&context, "native", shape, || Ok(cuda::malloc(size)?))?;
        buffers.into_iter().try_for_each(cuda::free)?;
        for (name, policy) in policies() {
            let mut allocator = allocator(policy)?;
            let buffers = read_at_random(&context, name, shape, || {
                place(&mut allocator, &context, size)
            })?;
            buffers
                .into_iter()
                .try_for_each(|base| allocator.free(base))?;
            allocator.trim(0);
        }
    }
    Ok(())
}
