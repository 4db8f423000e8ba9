//! Adds up the time spent in each call to CUDA and to the driver.

use gpusafe_mmu::{Driver, DriverError, Gpu, Mapping, MemoryId, PageTables};
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::time::Duration;

thread_local! {
    static CALLS: RefCell<BTreeMap<&'static str, (u32, Duration)>> = RefCell::default();
}

/// Evaluates an expression, and counts its time under a name.
#[macro_export]
macro_rules! timed {
    ($name:expr, $call:expr) => {{
        let start = std::time::Instant::now();
        let result = $call;
        $crate::profile::count($name, start.elapsed());
        result
    }};
}

pub fn count(name: &'static str, time: Duration) {
    CALLS.with_borrow_mut(|calls| {
        let (count, total) = calls.entry(name).or_default();
        *count += 1;
        *total += time;
    });
}

/// The calls since this was last asked: how many, and the mean time in microseconds.
pub fn take() -> String {
    let describe = |(name, (count, total)): (_, (u32, Duration))| {
        format!(" {name} {count}x{}", (total / count).as_micros())
    };
    CALLS.take().into_iter().map(describe).collect()
}

pub struct TimedDriver(pub Driver);

impl PageTables for TimedDriver {
    fn import(&mut self, gpu: Gpu, exported: BorrowedFd<'_>) -> Result<MemoryId, DriverError> {
        timed!("import", self.0.import(gpu, exported))
    }

    fn forget(&mut self, memory: MemoryId) -> Result<(), DriverError> {
        timed!("forget", self.0.forget(memory))
    }

    fn map(&mut self, gpu: Gpu, mapping: Mapping) -> Result<(), DriverError> {
        timed!("map", self.0.map(gpu, mapping))
    }

    fn unmap(&mut self, gpu: Gpu, pages: Range<u64>) -> Result<(), DriverError> {
        timed!("unmap", self.0.unmap(gpu, pages))
    }
}
