//! Compiles side by side, each job with a compiler of its own.
//!
//! The compiler's own option for that is of no use: an error on one of its threads aborts the program.

use std::sync::{Arc, mpsc};

use parking_lot::Mutex;

use crate::process;

/// Each job needs memory of its own, and the ranks of a job share the machine.
const MAX_THREADS: usize = 8;

/// Returns once this thread can use the dynamic loader, as the compiler will.
fn wait_for_loader() {
    // SAFETY: this only asks for the program's own handle.
    unsafe { libc::dlopen(std::ptr::null(), libc::RTLD_LAZY) };
}

/// The results of `work` for `jobs`, in their order.
///
/// The calling thread works too, and waits only for jobs that a helper has begun. In a library's
/// constructor it holds the loader's lock, so no helper begins one.
pub fn map<J, R>(jobs: Vec<J>, work: impl Fn(J) -> R + Send + Sync + 'static) -> Vec<R>
where
    J: Send + 'static,
    R: Send + 'static,
{
    let threads = std::thread::available_parallelism().map_or(1, |cpus| cpus.get());
    map_on(threads.min(MAX_THREADS), jobs, work)
}

fn map_on<J, R>(
    threads: usize,
    jobs: Vec<J>,
    work: impl Fn(J) -> R + Send + Sync + 'static,
) -> Vec<R>
where
    J: Send + 'static,
    R: Send + 'static,
{
    let helpers = threads.min(jobs.len()).saturating_sub(1);
    let channels = jobs.into_iter().map(|job| {
        let (sender, receiver) = mpsc::channel();
        ((job, sender), receiver)
    });
    let (queue, results): (Vec<_>, Vec<_>) = channels.unzip();
    let queue = Mutex::new(queue.into_iter());
    let drain = Arc::new(move || {
        for (job, result) in std::iter::from_fn(|| queue.lock().next()) {
            let _ = result.send(work(job));
        }
    });
    for _ in 0..helpers {
        let drain = drain.clone();
        // Without helpers it only takes longer.
        let _ = process::spawn("gpusafe-compile", move || {
            wait_for_loader();
            drain();
        });
    }
    drain();
    let results = results.into_iter().map(|result| result.recv());
    results
        .collect::<Result<_, _>>()
        .expect("no job has panicked")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_job_runs_once_and_all_threads_work_at_once() {
        let together = std::sync::Barrier::new(3);
        let jobs: Vec<_> = (0..6).collect();
        let results = map_on(3, jobs.clone(), move |job| (together.wait(), job).1);
        assert_eq!(results, jobs);
    }
}
