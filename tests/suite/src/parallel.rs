//! Runs independent jobs on a fixed number of threads.

use std::num::NonZeroUsize;

use rayon::ThreadPoolBuilder;
use rayon::prelude::*;

/// Applies `work` to each item, `jobs` at a time, and gives the results in the order of the items.
pub fn map<T: Sync, R: Send>(
    items: &[T],
    jobs: NonZeroUsize,
    work: impl Fn(&T) -> R + Sync,
) -> Vec<R> {
    let pool = ThreadPoolBuilder::new().num_threads(jobs.get()).build();
    // One at a time, since an item may take minutes.
    let all = || items.par_iter().with_max_len(1).map(&work).collect();
    pool.expect("threads can be started").install(all)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn results_keep_the_order_of_the_items() {
        let items: Vec<u32> = (0..100).collect();
        let squares = map(&items, NonZeroUsize::new(4).unwrap(), |n| n * n);
        assert!(squares.into_iter().eq(items.iter().map(|n| n * n)));
    }
}
