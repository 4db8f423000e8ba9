//! Tests of the kernel shim. They load modules, so they run only as the init of the virtual machine
//! that `cargo xtask test-shim` starts.

mod callers;
mod container;
mod events;
mod machine;
mod service;
mod unloading;

use std::panic::catch_unwind;
use std::process::{self, ExitCode};
use std::time::Instant;
use std::{env, fs};

use nix::sys::reboot::{RebootMode, reboot};

macro_rules! tests {
    ($($test:path,)*) => { &[$((stringify!($test), $test)),*] };
}

const TESTS: &[(&str, fn())] = tests![
    events::each_kind_of_driver_is_heard,
    events::overflow_keeps_the_newest_and_counts_the_rest,
    events::a_long_message_is_cut,
    events::a_taken_callback_is_left_to_its_holder,
    events::built_alone_it_has_only_the_tracepoint,
    events::a_driver_with_the_tracepoint_may_come_and_go,
    callers::identity_is_the_callers_as_the_daemon_sees_it,
    callers::a_wrong_fd_is_refused,
    callers::bad_arguments_are_refused,
    callers::only_one_privileged_file_serves,
    callers::the_backlog_is_bounded_for_each_user,
    unloading::in_a_storm_through_the_tracepoint,
    unloading::in_a_storm_through_the_callback,
    unloading::while_callers_connect,
    service::xids_are_logged_once_across_a_restart,
    service::overflow_is_counted,
    service::the_kernel_log_adds_the_user,
    service::xids_are_logged_with_the_callback_taken,
    service::status_follows_a_driver_that_comes_and_goes,
    service::a_container_allocates_through_the_device_alone,
    // Last, since it taints the kernel.
    events::a_proprietary_driver_is_not_heard,
];

fn main() -> ExitCode {
    let argument = env::args().nth(1).unwrap_or_default();
    if let Some(role) = container::Role::named(&argument) {
        return container::main(role);
    }
    // The init of a container finds a /proc. That of the guest has to make it.
    if process::id() != 1 || fs::exists("/proc").unwrap_or(true) {
        eprintln!("this runs only in the guest of `cargo xtask test-shim`");
        return ExitCode::FAILURE;
    }
    machine::set_up();
    let chosen = TESTS.iter().filter(|(name, _)| name.contains(&argument));
    let outcomes: Vec<bool> = chosen.map(|&(name, test)| run(name, test)).collect();
    match outcomes.iter().filter(|&&passed| !passed).count() {
        _ if outcomes.is_empty() => println!("shim tests: none is named {argument}"),
        0 => println!("shim tests: all passed ({})", outcomes.len()),
        failed => println!("shim tests: {failed} of {} failed", outcomes.len()),
    }
    machine::flush_console();
    let Err(error) = reboot(RebootMode::RB_AUTOBOOT);
    panic!("cannot stop the machine: {error}");
}

fn run(name: &str, test: fn()) -> bool {
    let start = Instant::now();
    let passed = catch_unwind(test).is_ok() & catch_unwind(machine::reset).is_ok();
    let verdict = if passed { "ok" } else { "FAILED" };
    println!("test {name} ... {verdict} ({:.1?})", start.elapsed());
    passed
}
