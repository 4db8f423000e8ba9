//! gpusafed with 1,000 open connections and a million Xid lines: its memory, and the time of `status`.

#[allow(dead_code)]
#[path = "../tests/daemon/harness.rs"]
mod harness;

use std::process::ExitCode;
use std::time::{Duration, Instant};
use std::{fs, thread};

use harness::{Daemon, NO_PID, eventually, xid_31};

const CONNECTIONS: usize = 1000;
const LINES: u32 = 1_000_000;
const LINES_PER_WRITE: usize = 10_000;
const MAX_MIB: u64 = 100;
const LONGEST_STATUS: Duration = Duration::from_millis(100);

fn main() -> ExitCode {
    println!(
        "| Xids from | Seconds | Events | Peak memory | `status`: median | worst |\n|---|---|---|---|---|---|"
    );
    let met = [("one process", 1), ("a million processes", LINES)]
        .map(|(name, pids)| measure(name, pids));
    if met.contains(&false) {
        eprintln!("over {MAX_MIB} MiB or {LONGEST_STATUS:?}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}

/// Prints a row, and returns whether it is within the limits.
fn measure(name: &str, pids: u32) -> bool {
    let daemon = Daemon::running("");
    let _stalled = daemon.stalled_connections(CONNECTIONS);
    assert!(daemon.status().connections > CONNECTIONS);

    let (start, mut times) = (Instant::now(), Vec::new());
    thread::scope(|scope| {
        scope.spawn(|| {
            for first in (0..LINES).step_by(LINES_PER_WRITE) {
                let lines = (first..)
                    .take(LINES_PER_WRITE)
                    .map(|it| xid_31(NO_PID + it % pids));
                daemon.append_to_kernel_log(&lines.collect::<String>());
            }
        });
        eventually(|| {
            let asked = Instant::now();
            let status = daemon.status();
            times.push(asked.elapsed());
            (status.xids.logged >= LINES.into()).then_some(())
        });
    });
    let seconds = start.elapsed().as_secs_f64();
    let events = daemon.events_counting(LINES.into()).len();

    times.sort();
    let (median, worst, mib) = (
        times[times.len() / 2],
        times[times.len() - 1],
        peak_mib(daemon.pid()),
    );
    println!("| {name} | {seconds:.1} | {events} | {mib} MiB | {median:.1?} | {worst:.1?} |");
    mib < MAX_MIB && worst < LONGEST_STATUS
}

fn peak_mib(pid: u32) -> u64 {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:"));
    let kib: u64 = line.unwrap().trim_end_matches("kB").trim().parse().unwrap();
    kib.div_ceil(1024)
}
