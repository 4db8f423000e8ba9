//! Waiting for a peer that usually answers within microseconds.

use std::cell::Cell;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, PollTimeout, poll};

use super::{DEADLINE, Error};

/// Longer than a client takes to open a window, and so to come back.
const SPIN: Duration = Duration::from_micros(200);
/// Longer than a worker takes to wake up and import memory.
const SPIN_WHEN_DUE: Duration = Duration::from_millis(1);
/// A yield that takes this long has lost a time slice to other work.
const LOST_SLICE: Duration = Duration::from_micros(700);
/// How long a thread then waits by sleeping, which the scheduler rewards with a prompt wake-up.
const CROWDED_FOR: Duration = Duration::from_millis(200);

thread_local! {
    static CROWDED_UNTIL: Cell<Option<Instant>> = const { Cell::new(None) };
}

/// A wait that spins at first: waking a sleeper takes as long as mapping a page.
#[derive(Clone, Copy)]
pub struct Wait {
    start: Instant,
    spin: Duration,
    limit: Duration,
}

impl Wait {
    /// A wait that starts now.
    pub fn at_most(limit: Duration) -> Self {
        let (start, spin) = (Instant::now(), SPIN);
        Self { start, spin, limit }
    }

    /// A wait for a message that is sure to come soon.
    pub(super) fn due() -> Self {
        let spin = SPIN_WHEN_DUE;
        Self {
            spin,
            ..Self::at_most(DEADLINE)
        }
    }

    /// Returns once one of `fds` is ready, or with [`Error::Late`].
    pub fn on(&self, fds: &mut [PollFd<'_>]) -> Result<(), Error> {
        loop {
            let now = Instant::now();
            let left = self.limit.saturating_sub(now - self.start);
            let spins =
                now - self.start < self.spin && CROWDED_UNTIL.get().is_none_or(|end| end < now);
            let timeout = if spins || left.is_zero() {
                PollTimeout::ZERO
            } else {
                PollTimeout::try_from(left.as_millis() + 1).unwrap_or(PollTimeout::MAX)
            };
            match poll(fds, timeout) {
                Ok(0) if left.is_zero() => return Err(Error::Late),
                Ok(0) if spins => give_way(now),
                Ok(0) | Err(Errno::EINTR) => {}
                ready => return Ok(ready.map(drop)?),
            }
        }
    }
}

/// The peer may need this very processor.
fn give_way(since: Instant) {
    std::thread::yield_now();
    let now = Instant::now();
    if now - since > LOST_SLICE {
        CROWDED_UNTIL.set(Some(now + CROWDED_FOR));
    }
}
