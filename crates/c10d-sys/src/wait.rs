//! How to wait for another process: spin briefly, then yield, then sleep. All backends wait this
//! way.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::time::{Duration, Instant};
use std::{hint, thread};

/// Longer than a peer takes to copy a chunk, and about what a sleep and wake-up would cost.
const SPIN: Duration = Duration::from_micros(50);
/// Spins between two readings of the clock.
const SPINS_PER_CLOCK_READ: u32 = 32;
/// How long after the start of a wait yielding gives way to sleeping.
const YIELD: Duration = Duration::from_millis(1);
/// The longest sleep of a waiter that nothing will wake.
const LONGEST_PAUSE: Duration = Duration::from_millis(1);
/// A yield that took this long gave a whole time slice to a process that does not give it back.
const SLOW_YIELD: Duration = Duration::from_micros(600);
/// A slow yield adds this much to the slowness score, and a quick one subtracts 1. So a peer that
/// is busy for a moment, as all are at start-up, is not mistaken for an unrelated process that is
/// always busy.
const SLOW_WEIGHT: u32 = 16;
/// The slowness score at which waiters stop yielding for a while.
const TOO_SLOW: u32 = 3 * SLOW_WEIGHT;
/// Once yields are too slow, waiters skip yielding for this many times the length of the last one.
/// Trying again then costs a few percent at most.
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
    /// A score of how slow the recent yields were; see [`SLOW_WEIGHT`].
    slowness: AtomicU32,
}

impl WaitPolicy {
    /// If `oversubscribed`, the processes outnumber the CPUs, and spinning would only keep the
    /// awaited one from running.
    pub fn new(oversubscribed: bool) -> Self {
        Self {
            spin: !oversubscribed,
            limit: YIELD,
            epoch: Instant::now(),
            holdoff_until: AtomicU64::new(0),
            slowness: AtomicU32::new(0),
        }
    }

    /// Has waiters stop yielding, and go to sleep, after `limit` instead of the default.
    pub fn at_most(self, limit: Duration) -> Self {
        Self { limit, ..self }
    }

    /// Begins a wait.
    #[inline]
    pub fn backoff(&self) -> Backoff<'_> {
        Backoff {
            wait_policy: self,
            spins: if self.spin { SPINS_PER_CLOCK_READ } else { 0 },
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
            return self.snooze_by_clock();
        }
        self.spins -= 1;
        hint::spin_loop();
        true
    }

    /// Whether the wait has so far been a few spins at most.
    #[inline]
    pub fn is_young(&self) -> bool {
        self.started.is_none()
    }

    /// Reads the clock to choose between more spins, a yield and sleep.
    fn snooze_by_clock(&mut self) -> bool {
        let WaitPolicy { spin, limit, epoch, holdoff_until, slowness } = self.wait_policy;
        let now = Instant::now();
        let waited = now - *self.started.get_or_insert(now);
        if *spin && waited < SPIN {
            self.spins = SPINS_PER_CLOCK_READ;
            return true;
        }
        let holdoff_end = Duration::from_nanos(holdoff_until.load(Ordering::Relaxed));
        if waited >= *limit || now - *epoch < holdoff_end {
            return false;
        }
        thread::yield_now();
        let took = now.elapsed();
        // Threads may lose each other's updates, which only delays the holdoff.
        let before = slowness.load(Ordering::Relaxed);
        let is_slow = took >= SLOW_YIELD;
        let after = if is_slow {
            (before + SLOW_WEIGHT).min(2 * TOO_SLOW)
        } else {
            before.saturating_sub(1)
        };
        slowness.store(after, Ordering::Relaxed);
        if is_slow && after >= TOO_SLOW {
            let until = now - *epoch + took + (took * YIELD_HOLDOFF).min(LONGEST_HOLDOFF);
            holdoff_until.store(until.as_nanos() as u64, Ordering::Relaxed);
        }
        true
    }
}

/// Pauses between two polls of something that cannot wake this thread, such as MPI or a GPU. It
/// spins and yields as a [`Backoff`] does, and then sleeps for a small part of the time `since`
/// there was last progress.
pub fn pause(since: Instant, at_most: Duration) {
    match since.elapsed() {
        idle if idle < SPIN => hint::spin_loop(),
        idle if idle < YIELD => thread::yield_now(),
        idle => thread::sleep((idle / 16).min(LONGEST_PAUSE).min(at_most)),
    }
}

/// The pauses between attempts at something that may take long: each is half as long again as the
/// one before, up to a limit.
#[derive(Clone, Copy, Debug)]
pub struct Pauses {
    next: Duration,
    longest: Duration,
}

impl Pauses {
    pub const fn new(first: Duration, longest: Duration) -> Self {
        Self { next: first, longest }
    }

    /// The length of the next pause.
    pub fn advance(&mut self) -> Duration {
        let pause = self.next;
        self.next = (pause + pause / 2).min(self.longest);
        pause
    }
}
