//! Compiles side by side, each job with a compiler of its own.
//!
//! The compiler's own option for that is of no use: an error on one of its threads aborts the program.

use std::sync::mpsc;
use std::time::Duration;

use rayon::prelude::*;

use crate::process;

/// How many jobs run at once.
pub fn count() -> usize {
    /// Each needs memory of its own, and the ranks of a job share the machine.
    const MOST: usize = 8;
    std::thread::available_parallelism().map_or(1, |cpus| cpus.get().min(MOST))
}

/// Whether other threads can use the loader. In a library's constructor this thread holds its lock.
fn loader_is_free() -> bool {
    const PATIENCE: Duration = Duration::from_millis(200);
    let (done, wait) = mpsc::channel();
    let probe = process::spawn("gpusafe-probe", move || {
        // SAFETY: this only asks for the program's own handle.
        unsafe { libc::dlopen(std::ptr::null(), libc::RTLD_LAZY) };
        let _ = done.send(());
    });
    probe.is_ok() && wait.recv_timeout(PATIENCE).is_ok()
}

/// The results of `work` for `jobs`. Empty if no thread can be had for them.
pub fn map<J: Send, R: Send>(jobs: Vec<J>, work: impl Fn(J) -> R + Sync) -> Vec<R> {
    if !loader_is_free() {
        return Vec::new();
    }
    let threads = rayon::ThreadPoolBuilder::new()
        .num_threads(count())
        .thread_name(|_| "gpusafe-compile".into());
    let run = |pool: rayon::ThreadPool| {
        pool.install(|| jobs.into_par_iter().with_max_len(1).map(&work).collect())
    };
    process::without_signals(|| threads.build().map_err(std::io::Error::other))
        .map_or_else(|_| Vec::new(), run)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_job_runs_once_and_all_threads_work_at_once() {
        let together = std::sync::Barrier::new(count());
        let jobs: Vec<_> = (0..2 * count()).collect();
        // On a busy machine the probe may come too late.
        let tries = std::iter::repeat_with(|| map(jobs.clone(), |job| (together.wait(), job).1));
        let results = tries.take(100).find(|results| !results.is_empty()).unwrap();
        assert_eq!(results, jobs);
    }
}
