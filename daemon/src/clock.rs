//! The clocks that events are timed by, in milliseconds.

use std::time::{Duration, SystemTime};

use nix::time::ClockId;

/// Since the Unix epoch.
pub fn wall_ms() -> u64 {
    milliseconds(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default())
}

/// Since boot: the clock of the shim and of the start times of processes.
pub fn boot_ms() -> u64 {
    read(ClockId::CLOCK_BOOTTIME)
}

/// Since boot, less the time asleep: the nearest to the clock of the kernel log.
pub fn awake_ms() -> u64 {
    read(ClockId::CLOCK_MONOTONIC)
}

fn read(clock: ClockId) -> u64 {
    clock.now().map_or(0, |time| milliseconds(time.into()))
}

fn milliseconds(time: Duration) -> u64 {
    time.as_millis().try_into().unwrap_or(u64::MAX)
}
