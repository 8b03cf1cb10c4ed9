//! Time limits that stand still while the process is suspended.
//!
//! No clock of the kernel's leaves out the time between `SIGSTOP` and `SIGCONT`. So each thread
//! keeps one of its own, which every reading moves on by a second at most. A waiting thread
//! reads it more often than that, so only a suspension is cut short. All countdowns of a thread
//! share that clock, so an outer one runs on while the thread waits under an inner one.
//!
//! A wait that moves between threads, as a call's deadline does, has a
//! [`RunningTime`](crate::clock::RunningTime) instead.

use std::cell::Cell;
use std::marker::PhantomData;
use std::time::{Duration, Instant};

/// The most that one suspension counts for.
const LONGEST_STEP: Duration = Duration::from_secs(1);

thread_local! {
    /// When this thread's clock was last read, and what it showed.
    static CLOCK: Cell<(Instant, Duration)> = Cell::new((Instant::now(), Duration::ZERO));
}

fn advance(at_most: Duration) -> Duration {
    let (read_at, shown) = CLOCK.get();
    let now = Instant::now();
    let shown = shown + (now - read_at).min(at_most);
    CLOCK.set((now, shown));
    shown
}

/// Runs a blocking call that cannot be cut into steps, and counts all the time that it takes.
pub fn count_in_full<T>(call: impl FnOnce() -> T) -> T {
    advance(LONGEST_STEP);
    let result = call();
    advance(Duration::MAX);
    result
}

/// A time limit for a thread that looks at this or another countdown at least once a second.
#[derive(Clone, Copy, Debug)]
pub struct Countdown {
    start: Duration,
    end: Duration,
    /// Those mean nothing on another thread's clock.
    not_send: PhantomData<*const ()>,
}

impl Countdown {
    /// Starts to count down from `limit`.
    pub fn start(limit: Duration) -> Self {
        let start = advance(LONGEST_STEP);
        Self { start, end: start.saturating_add(limit), not_send: PhantomData }
    }

    /// The time since the start, which goes on after the limit.
    pub fn elapsed(self) -> Duration {
        advance(LONGEST_STEP) - self.start
    }

    /// The time that is left.
    pub fn left(self) -> Duration {
        self.end.saturating_sub(advance(LONGEST_STEP))
    }

    /// Whether no time is left.
    pub fn is_over(self) -> bool {
        self.left().is_zero()
    }
}
