//! How to wait for another process: spin briefly, then yield, then sleep.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};
use std::{hint, thread};

/// Longer than a peer takes to copy a chunk, and about what a sleep and wake-up would cost.
const SPIN: Duration = Duration::from_micros(50);
/// Spins between two looks at the clock.
const SPINS_PER_LOOK: u32 = 32;
/// When yielding gives way to sleeping.
const YIELD: Duration = Duration::from_millis(1);
/// A yield that took this long gave a whole time slice to a process that does not give it back.
const SLOW_YIELD: Duration = Duration::from_micros(600);
/// After a slow yield, waiters sleep at once for this many times its length, so that trying again
/// costs a few percent at most.
const SHYNESS: u32 = 32;
const LONGEST_SHYNESS: Duration = Duration::from_millis(250);

/// What the waiters of one process know about the machine.
#[derive(Debug)]
pub struct Patience {
    spin: bool,
    epoch: Instant,
    /// Nanoseconds after `epoch` until which yielding is not worth trying.
    shy_until: AtomicU64,
}

impl Patience {
    /// If `crowded`, the processes outnumber the CPUs, and spinning would only keep the awaited
    /// one from running.
    pub fn new(crowded: bool) -> Self {
        Self { spin: !crowded, epoch: Instant::now(), shy_until: AtomicU64::new(0) }
    }

    /// Begins a wait.
    #[inline]
    pub fn backoff(&self) -> Backoff<'_> {
        Backoff { patience: self, spins: if self.spin { SPINS_PER_LOOK } else { 0 }, started: None }
    }
}

/// The state of one wait.
#[derive(Debug)]
pub struct Backoff<'a> {
    patience: &'a Patience,
    spins: u32,
    started: Option<Instant>,
}

impl Backoff<'_> {
    /// Pauses briefly. Returns `false`, without pausing, once it is time to sleep instead.
    #[inline]
    pub fn snooze(&mut self) -> bool {
        if self.spins == 0 {
            return self.look();
        }
        self.spins -= 1;
        hint::spin_loop();
        true
    }

    fn look(&mut self) -> bool {
        let Patience { spin, epoch, shy_until } = self.patience;
        let now = Instant::now();
        let waited = now - *self.started.get_or_insert(now);
        if *spin && waited < SPIN {
            self.spins = SPINS_PER_LOOK;
            return true;
        }
        if waited >= YIELD || now - *epoch < Duration::from_nanos(shy_until.load(Ordering::Relaxed))
        {
            return false;
        }
        thread::yield_now();
        let took = now.elapsed();
        if took >= SLOW_YIELD {
            let until = now - *epoch + took + (took * SHYNESS).min(LONGEST_SHYNESS);
            shy_until.store(until.as_nanos() as u64, Ordering::Relaxed);
        }
        true
    }
}
