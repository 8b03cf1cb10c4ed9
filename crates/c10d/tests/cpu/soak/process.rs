//! One trial in which a rank is killed, is stopped, or makes another call than the rest.

use std::time::Duration;

use c10d::{Error, ProcessGroup, ReduceOp, Result};
use c10d_testkit::Rank;
use c10d_testkit::conformance::{Check, Form};
use nix::sys::signal::Signal;
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};

use crate::support::*;

/// The deadline in trials with a stopped rank.
pub(super) const DEADLINE: Duration = Duration::from_millis(300);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Fault {
    Kill,
    Stop,
    Mismatch,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Trial {
    pub(super) fault: Fault,
    layout: Layout,
    wiring: Wiring,
    size: usize,
    culprit: usize,
    /// How long after the start the culprit is killed or stopped.
    delay: Duration,
    /// In which call the culprit differs from the others, if the fault is a mismatch.
    call: u64,
    seed: u64,
}

impl Trial {
    pub(super) fn draw(random: &mut Xoshiro256PlusPlus) -> Self {
        let size = random.random_range(2..=6);
        Self {
            fault: match random.random_range(0..20) {
                0..10 => Fault::Kill,
                10..13 => Fault::Stop,
                _ => Fault::Mismatch,
            },
            layout: LAYOUTS[random.random_range(0..LAYOUTS.len())],
            wiring: Wiring::ALL[random.random_range(0..Wiring::ALL.len())],
            size,
            culprit: random.random_range(0..size),
            delay: Duration::from_micros(random.random_range(0..30_000)),
            call: random.random_range(0..20),
            seed: random.random(),
        }
    }

    /// Makes checked calls until one fails.
    fn work(&self, pg: &ProcessGroup, rank: &Rank) -> Result<()> {
        let mut random = Xoshiro256PlusPlus::seed_from_u64(self.seed);
        for call in 0.. {
            let bits = random.random_range(1..17);
            let count = random.random_range(0..1usize << bits);
            let root = random.random_range(0..self.size);
            // The last form is a message and not a collective, so the mismatch may not use it.
            let forms = Form::ALL.len() - usize::from(call == self.call);
            let form = Form::ALL[random.random_range(0..forms)];
            // A third of the calls are on shared buffers, and a third on those of every other rank.
            let shares = [false, true, pg.rank().is_multiple_of(2)][random.random_range(0..3)];
            let check = Check::new(pg, count).root(root).salt(call).shared(shares);
            let variant = random.random_range(0..4);
            let step = random.random_range(0..10);
            if self.fault == Fault::Mismatch && call == self.call {
                rank.post(&format!("struck-{}", rank.rank), now_us());
                self.diverge(pg, form, count, root, variant)?;
            } else if step == 0 {
                pg.split(Some(0), 0)?.unwrap().barrier()?;
            } else {
                check.try_run::<f32>(form, ReduceOp::Sum)?;
            }
        }
        Ok(())
    }

    fn diverge(
        &self,
        pg: &ProcessGroup,
        form: Form,
        count: usize,
        root: usize,
        variant: usize,
    ) -> Result<()> {
        let check = |count, root| {
            Check::new(pg, count).root(root).salt(self.call).shared(self.seed.is_multiple_of(2))
        };
        match (pg.rank() == self.culprit, variant, form) {
            (false, ..) => check(count, root).try_run::<f32>(form, ReduceOp::Sum),
            (_, 0, form) if form != Form::Barrier => {
                check(count, root).try_run::<i32>(form, ReduceOp::Sum)
            }
            (_, 1, form) if form.reduces() => {
                check(count, root).try_run::<f32>(form, ReduceOp::Max)
            }
            (_, 1, Form::Broadcast | Form::Gather | Form::Scatter) => {
                check(count, (root + 1) % self.size).try_run::<f32>(form, ReduceOp::Sum)
            }
            (_, 2, form) if !matches!(form, Form::Barrier | Form::AllToAllV) => {
                check(3 * count + 2, root).try_run::<f32>(form, ReduceOp::Sum)
            }
            (_, _, Form::Broadcast) => pg.barrier(),
            _ => check(count, root).try_run::<f32>(Form::Broadcast, ReduceOp::Sum),
        }
    }

    fn run_rank(self, rank: Rank) {
        let usage = || (entries("/proc/self/fd"), entries("/proc/self/task"), segments());
        // The async runtime may keep a few descriptors for the life of the process.
        drop(c10d::builder().rank(0).world_size(1).init().unwrap());
        let before = usage();
        // The launcher's store has no certificate.
        let file = format!("file://{}/store", rank.directory().display());
        let pg = c10d::builder().init_method(if self.wiring.tls { &file } else { "env://" });
        let pg = pg.init().unwrap();
        rank.meet("formed", 0..self.size);
        if self.fault != Fault::Mismatch && rank.rank == self.culprit {
            let rank = rank.clone();
            std::thread::spawn(move || {
                std::thread::sleep(self.delay);
                rank.post(&format!("struck-{}", rank.rank), now_us());
                raise(if self.fault == Fault::Kill { Signal::SIGKILL } else { Signal::SIGSTOP });
            });
        }
        let timeout = if self.fault == Fault::Stop { DEADLINE } else { Duration::MAX };
        let error = self.work(&pg.with_timeout(timeout), &rank).unwrap_err();
        rank.post(&format!("noticed-{}", rank.rank), now_us());
        let is_named = match (self.fault, &error) {
            (Fault::Kill, Error::PeerLost { rank, .. }) => *rank == self.culprit,
            (Fault::Stop, Error::Timeout { ranks, .. }) => ranks == &[self.culprit],
            // Of two ranks, neither is the odd one.
            (Fault::Mismatch, Error::Mismatch { rank, other, .. }) => {
                *rank == self.culprit || (self.size == 2 && *other == self.culprit)
            }
            _ => false,
        };
        assert!(is_named, "{self:?}: {error}");
        drop(pg);
        eventually(
            "descriptors, threads and segments are given back",
            || matches!(usage(), (fds, threads, 0) if fds <= before.0 && threads <= before.1),
        );
    }

    /// The time from the fault to the last survivor's error. A hang, a wrong result, a crash, a
    /// leak or a wrong name fails the job.
    pub(super) fn run(self) -> Duration {
        let mut job =
            self.wiring.apply(job(self.size, self.layout)).deadline(Duration::from_secs(30));
        let mut delay = 0;
        if self.fault != Fault::Mismatch {
            job = job.expendable(self.culprit);
        }
        job.run_and_check(
            |rank| self.run_rank(rank),
            |outcome| {
                let last = |name: &str| {
                    (0..self.size)
                        .filter_map(|rank| outcome.posted::<u64>(&format!("{name}-{rank}")))
                        .max()
                        .unwrap()
                };
                delay = last("noticed").saturating_sub(last("struck"));
            },
        );
        Duration::from_micros(delay)
    }
}
