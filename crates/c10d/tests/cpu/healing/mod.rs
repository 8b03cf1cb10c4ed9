//! Jobs that grow, outlive their store, and keep a state through both.

mod elastic;
mod growth;
mod succession;

use c10d::{Elastic, ProcessGroup, ReduceOp, Result};
use c10d_testkit::Job;
use serde::{Deserialize, Serialize};

use crate::support::sleep_ms;

/// A state that depends on every step and on their order, but not on the ranks that took them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Tally {
    pub(crate) steps: u64,
    hash: u64,
    /// Makes the state take a while to send.
    ballast: Vec<u32>,
    pub(crate) is_done: bool,
}

/// The sum of a step, and whether it is the last.
type Sum = [u64; 2];

impl Tally {
    pub(crate) fn new(ballast: usize) -> Self {
        Self { ballast: vec![0; ballast], ..Self::default() }
    }

    fn share(&self, rank: usize, size: usize) -> u64 {
        (rank as u64..100).step_by(size).map(|item| (self.hash >> 20) % (item + 7)).sum()
    }

    /// The step is the last if any rank `is_done`.
    pub(crate) fn compute(&self, pg: &ProcessGroup, is_done: bool) -> Result<Sum> {
        let mut sum = [self.share(pg.rank(), pg.world_size()), is_done.into()];
        pg.all_reduce(&mut sum, ReduceOp::Sum)?;
        Ok(sum)
    }

    pub(crate) fn apply(&mut self, [sum, done]: Sum) {
        self.hash =
            (self.hash ^ sum ^ self.steps).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let slot = self.steps as usize % self.ballast.len().max(1);
        self.ballast.get_mut(slot).into_iter().for_each(|slot| *slot ^= self.hash as u32);
        self.steps += 1;
        self.is_done = done > 0;
    }

    /// Checks this against the same number of steps in one process.
    #[track_caller]
    pub(crate) fn assert_exact(&self) {
        let mut alone = Self::new(self.ballast.len());
        while alone.steps < self.steps {
            alone.apply([alone.share(0, 1), self.is_done.into()]);
        }
        assert!(alone == *self, "the state after {} steps is wrong", self.steps);
    }
}

/// Takes steps until one for which `is_last` holds on any rank. That may also bring about a fault.
fn run(job: &mut Elastic<Tally>, is_last: impl Fn(&ProcessGroup, &Tally) -> bool) -> Result<()> {
    while !job.state().is_done {
        job.step(|pg, tally| tally.compute(pg, is_last(pg, tally)), Tally::apply)?;
        sleep_ms(1);
    }
    Ok(())
}

/// Finishes, and checks that these ranks have the right state.
#[track_caller]
fn assert_finishes(job: Elastic<Tally>, job_ranks: &[usize]) {
    let (tally, pg) = job.finish().unwrap();
    tally.assert_exact();
    assert_eq!(pg.job_ranks(), job_ranks);
    assert_eq!(pg.all_gather_object(&tally.steps).unwrap(), vec![tally.steps; job_ranks.len()]);
}

/// Makes the processes from `founders` up to `size` newcomers.
fn with_newcomers(job: Job, founders: usize, size: usize) -> Job {
    (founders..size)
        .fold(job.env("WORLD_SIZE", founders), |job, rank| job.rank_env(rank, "C10D_JOIN", 1))
}
