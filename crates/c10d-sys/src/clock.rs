//! Clocks that are cheap enough for every call.
//!
//! Two readings of `Instant` would be a fifth of a small all-reduce. Deadlines start from the
//! kernel's coarse clock instead, and the recorder notes the processor's counter.

#![allow(unsafe_code)]

use std::iter;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

#[inline]
fn read(
    with: unsafe extern "C" fn(libc::clockid_t, *mut libc::timespec) -> libc::c_int,
    clock: libc::clockid_t,
) -> u64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is valid for the write. The monotonic clock and its coarse form exist in every
    // supported kernel.
    unsafe { with(clock, &mut time) };
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

fn monotonic() -> u64 {
    read(libc::clock_gettime, libc::CLOCK_MONOTONIC)
}

/// A moment, known to within a timer tick: 10 ms at most.
#[derive(Clone, Copy, Debug)]
pub struct CoarseInstant(u64);

impl CoarseInstant {
    #[inline]
    pub fn now() -> Self {
        Self(read(libc::clock_gettime, libc::CLOCK_MONOTONIC_COARSE))
    }

    /// Errs on the short side, so that a deadline does not come early.
    pub fn elapsed(self) -> Duration {
        let lag = 2 * read(libc::clock_getres, libc::CLOCK_MONOTONIC_COARSE);
        Duration::from_nanos(monotonic().saturating_sub(self.0 + lag))
    }
}

/// The part of a wait during which this process was running.
///
/// No clock stands still for `SIGSTOP`, a frozen cgroup or a paused virtual machine. But a waiter
/// that wakes every [`STEP`](Self::STEP) can tell from a long gap that it did not run.
#[derive(Clone, Copy, Debug, Default)]
pub struct RunningTime {
    seen: Duration,
    counted: Duration,
}

impl RunningTime {
    /// The longest that a waiter may sleep between two updates.
    pub const STEP: Duration = Duration::from_millis(100);
    /// A longer gap between two updates counts as one step.
    const LONGEST_GAP: Duration = Duration::from_millis(250);

    /// A wait that has lasted `elapsed` by the clock, and `counted` in running time.
    pub fn at(elapsed: Duration, counted: Duration) -> Self {
        Self { seen: elapsed, counted: counted.min(elapsed) }
    }

    /// Takes the length of the wait by the clock, and returns its length in running time.
    pub fn update(&mut self, elapsed: Duration) -> Duration {
        let gap = elapsed.saturating_sub(self.seen);
        self.seen += gap;
        self.counted += if gap > Self::LONGEST_GAP { Self::STEP } else { gap };
        self.counted
    }

    /// The lengths of the sleeps that make up a wait of `limit`, starting now.
    pub fn steps(limit: Duration) -> impl Iterator<Item = Duration> {
        let started = Instant::now();
        let mut running = Self::default();
        iter::from_fn(move || {
            let left = limit.saturating_sub(running.update(started.elapsed()));
            (!left.is_zero()).then(|| left.min(Self::STEP))
        })
    }
}

/// Gives fine readings in units that are worked out only when they are needed. The readings of
/// all stopwatches of a process can be compared.
#[derive(Debug)]
pub struct Stopwatch {
    uses_counter: bool,
    first_reading: u64,
    /// The monotonic time at which `first_reading` was taken.
    first_nanos: u64,
}

impl Stopwatch {
    pub fn start() -> Self {
        // The kernel keeps time by the counter only if it is steady, and the same on all CPUs.
        static USES_COUNTER: LazyLock<bool> = LazyLock::new(|| {
            let source = "/sys/devices/system/clocksource/clocksource0/current_clocksource";
            std::fs::read(source).is_ok_and(|source| source == b"tsc\n")
        });
        let stopwatch = Self { uses_counter: *USES_COUNTER, first_reading: 0, first_nanos: 0 };
        Self { first_reading: stopwatch.read(), first_nanos: monotonic(), ..stopwatch }
    }

    #[inline]
    pub fn read(&self) -> u64 {
        if self.uses_counter {
            // SAFETY: every x86-64 processor has `rdtsc`.
            #[cfg(target_arch = "x86_64")]
            return unsafe { std::arch::x86_64::_rdtsc() };
        }
        monotonic()
    }

    /// A reading, and the nanoseconds in one of its units.
    fn calibrate(&self) -> (u64, f64) {
        let reading = self.read();
        let nanos = (monotonic() - self.first_nanos) as f64;
        (reading, nanos / reading.saturating_sub(self.first_reading).max(1) as f64)
    }

    /// The time that a difference of readings stands for.
    pub fn length(&self, units: u64) -> Duration {
        Duration::from_nanos((units as f64 * self.calibrate().1) as u64)
    }

    /// A function that tells how long ago a reading was taken.
    pub fn ages(&self) -> impl Fn(u64) -> Duration + use<> {
        let (reading, nanos_per_unit) = self.calibrate();
        move |then| {
            Duration::from_nanos((reading.saturating_sub(then) as f64 * nanos_per_unit) as u64)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_suspension_counts_as_one_step() {
        let mut running = RunningTime::default();
        let counted = [90, 200, 60_200, 60_250].map(|ms| running.update(Duration::from_millis(ms)));
        assert_eq!(counted, [90, 200, 300, 350].map(Duration::from_millis));
    }

    #[test]
    fn both_clocks_agree_with_instant() {
        let pause = Duration::from_millis(100);
        let without_counter =
            Stopwatch { uses_counter: false, first_reading: monotonic(), first_nanos: monotonic() };
        for stopwatch in [Stopwatch::start(), without_counter] {
            let before = Instant::now();
            let coarse = CoarseInstant::now();
            let fine = stopwatch.read();
            std::thread::sleep(pause);
            for elapsed in [coarse.elapsed(), stopwatch.ages()(fine)] {
                assert!((pause / 2..before.elapsed() * 3 / 2).contains(&elapsed), "{elapsed:?}");
            }
        }
    }
}
