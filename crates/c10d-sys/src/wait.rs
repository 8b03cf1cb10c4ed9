//! How to wait for another process: spin briefly, then yield, then sleep.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::time::{Duration, Instant};
use std::{hint, thread};

/// Longer than a peer takes to copy a chunk, and about what a sleep and wake-up would cost.
const SPIN: Duration = Duration::from_micros(50);
/// Spins between two looks at the clock.
const SPINS_PER_LOOK: u32 = 32;
const YIELD: Duration = Duration::from_millis(1);
/// A yield that took this long gave a whole time slice to a process that does not give it back.
const SLOW_YIELD: Duration = Duration::from_micros(600);
/// A slow yield counts this much and a quick one takes off 1. A peer that was busy for a moment, as
/// all are at start-up, must not pass for a stranger who always is.
const SLOW_WEIGHT: u32 = 16;
const SUSPICIOUS: u32 = 3 * SLOW_WEIGHT;
/// After slow yields, waiters sleep at once for this many times its length, so that trying again
/// costs a few percent at most.
const YIELD_HOLDOFF: u32 = 32;
const LONGEST_HOLDOFF: Duration = Duration::from_millis(250);

/// What the waiters of one process know about the machine.
#[derive(Debug)]
pub struct WaitPolicy {
    spin: bool,
    /// When yielding gives way to sleeping.
    limit: Duration,
    epoch: Instant,
    /// Nanoseconds after `epoch` until which yielding is not worth trying.
    holdoff_until: AtomicU64,
    suspicion: AtomicU32,
}

impl WaitPolicy {
    /// If `crowded`, the processes outnumber the CPUs, and spinning would only keep the awaited
    /// one from running.
    pub fn new(crowded: bool) -> Self {
        Self {
            spin: !crowded,
            limit: YIELD,
            epoch: Instant::now(),
            holdoff_until: AtomicU64::new(0),
            suspicion: AtomicU32::new(0),
        }
    }

    pub fn at_most(self, limit: Duration) -> Self {
        Self { limit, ..self }
    }

    /// Begins a wait.
    #[inline]
    pub fn backoff(&self) -> Backoff<'_> {
        Backoff {
            wait_policy: self,
            spins: if self.spin { SPINS_PER_LOOK } else { 0 },
            started: None,
        }
    }
}

/// The state of one wait.
#[derive(Debug)]
pub struct Backoff<'a> {
    wait_policy: &'a WaitPolicy,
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
        let WaitPolicy { spin, limit, epoch, holdoff_until, suspicion } = self.wait_policy;
        let now = Instant::now();
        let waited = now - *self.started.get_or_insert(now);
        if *spin && waited < SPIN {
            self.spins = SPINS_PER_LOOK;
            return true;
        }
        if waited >= *limit
            || now - *epoch < Duration::from_nanos(holdoff_until.load(Ordering::Relaxed))
        {
            return false;
        }
        thread::yield_now();
        let took = now.elapsed();
        // Threads may lose each other's updates, which only delays the verdict.
        let (before, is_slow) = (suspicion.load(Ordering::Relaxed), took >= SLOW_YIELD);
        let after = if is_slow {
            (before + SLOW_WEIGHT).min(2 * SUSPICIOUS)
        } else {
            before.saturating_sub(1)
        };
        suspicion.store(after, Ordering::Relaxed);
        if is_slow && after >= SUSPICIOUS {
            let until = now - *epoch + took + (took * YIELD_HOLDOFF).min(LONGEST_HOLDOFF);
            holdoff_until.store(until.as_nanos() as u64, Ordering::Relaxed);
        }
        true
    }
}

/// How long a poller makes no system call.
const SPINNING: Duration = Duration::from_micros(50);
/// Until when it only yields, and the longest that it then sleeps.
const POLLING: Duration = Duration::from_millis(1);

/// Pauses between two looks at something that cannot wake this thread, for a small part of the time
/// `since` there was last progress.
pub fn pause(since: Instant, at_most: Duration) {
    match since.elapsed() {
        idle if idle < SPINNING => std::hint::spin_loop(),
        idle if idle < POLLING => thread::yield_now(),
        idle => thread::sleep((idle / 16).min(POLLING).min(at_most)),
    }
}
