//! Where the hypervisor has put our CPUs.
//!
//! Under load it may move two virtual CPUs apart for many seconds. A cache line then takes four times
//! as long to cross between them, and a median that mixes such runs with others says nothing.

use std::sync::atomic::{AtomicU32, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;

use super::median;

/// An idle moment, in which the CPUs mostly come together again.
const REST: Duration = Duration::from_millis(200);
const MOST_RESTS: usize = 100;
const MOST_RUNS: usize = 4;
const THIS_THREAD: Pid = Pid::from_raw(0);

pub(super) struct Placement {
    /// The first two CPUs, unless there is only one.
    cpus: Option<[usize; 2]>,
    /// The shortest [`round_trip`] of an idle machine.
    nearest: f64,
}

/// Microseconds for a cache line to go from one CPU to the other and back.
fn round_trip(cpus: [usize; 2]) -> Result<f64> {
    const TRIPS: u32 = 1000;
    let turn = AtomicU32::new(0);
    let play = |side: u32| -> Result<f64> {
        let mut set = CpuSet::new();
        // The other side waits for this one, so it plays even if it cannot be bound.
        let bound =
            set.set(cpus[side as usize]).and_then(|()| sched_setaffinity(THIS_THREAD, &set));
        let batch = |batch: u32| {
            let started = Instant::now();
            for own in (batch * TRIPS..(batch + 1) * TRIPS).map(|trip| 2 * trip + side) {
                while turn.load(Ordering::Relaxed) != own {}
                turn.store(own + 1, Ordering::Relaxed);
            }
            started.elapsed().as_secs_f64() * 1e6 / f64::from(TRIPS)
        };
        let times = (0..9).map(batch).collect();
        Ok(bound.map(|()| median(times))?)
    };
    thread::scope(|scope| {
        let [first, second] = [0, 1].map(|side| scope.spawn(move || play(side)));
        first.join().unwrap().and(second.join().unwrap())
    })
}

impl Placement {
    pub(super) fn survey() -> Result<Self> {
        let allowed = sched_getaffinity(THIS_THREAD)?;
        let mut allowed = (0..CpuSet::count()).filter(|&cpu| allowed.is_set(cpu) == Ok(true));
        let Some(cpus) = allowed.next().zip(allowed.next()).map(Into::into) else {
            return Ok(Self { cpus: None, nearest: 0.0 });
        };
        let mut nearest = f64::MAX;
        for _ in 0..50 {
            thread::sleep(REST);
            nearest = nearest.min(round_trip(cpus)?);
        }
        println!("a cache line's round trip takes {nearest:.2} µs at best");
        Ok(Self { cpus: Some(cpus), nearest })
    }

    fn is_near(&self) -> Result<bool> {
        self.cpus.map_or(Ok(true), |cpus| Ok(round_trip(cpus)? < 2.5 * self.nearest))
    }

    /// Waits a while for the CPUs to be near each other, and tells whether they are.
    fn settle(&self) -> Result<bool> {
        for _ in 0..MOST_RESTS {
            if self.is_near()? {
                return Ok(true);
            }
            thread::sleep(REST);
        }
        Ok(false)
    }

    /// The result of a `run` that began and ended with the CPUs near each other, or else of the last try.
    pub(super) fn keep_near(&self, run: impl Fn() -> Result<f64>) -> Result<f64> {
        let mut result = f64::NAN;
        for _ in 0..MOST_RUNS {
            let began_near = self.settle()?;
            result = run()?;
            if began_near && self.is_near()? {
                return Ok(result);
            }
        }
        println!("keeping a run whose CPUs were far apart");
        Ok(result)
    }
}
