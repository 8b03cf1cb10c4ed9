//! Finding the ranks that the others wait for in a job that runs.
//!
//! Ranks that call each other take equally long for a step, so the one that spends the least of its
//! time in calls spends the most on its own work. That share is a ratio of two lengths of time on one
//! clock, so no two clocks are compared.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::record::{CAPACITY, CallRecord, CallState};
use crate::ranks;

/// So many of the longest calls, and of the longest pauses between calls, are left out. A late start
/// or a checkpoint makes no straggler.
const OUTLIERS: usize = 2;
/// Less than this says more about the scheduler than about the program.
const FEWEST_CALLS: usize = 16;
const SHORTEST_SPAN: Duration = Duration::from_millis(100);
/// A straggler works this many times as long as the typical rank, which waits this share of its time for it.
const LEAST_RATIO: f64 = 1.1;
const LEAST_SHARE: f64 = 0.05;

/// How a rank has lately divided its time.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pace {
    /// The share that it spent outside calls, from 0 to 1.
    pub working: f64,
}

/// Ranks that hold the job up.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Stragglers {
    /// The slowest of them is first.
    pub ranks: Vec<usize>,
    /// The share of its time that the typical rank waits for the slowest.
    pub share: f64,
}

impl Pace {
    /// `None` if the calls of a record are too few to tell.
    pub fn of(calls: &[CallRecord]) -> Option<Self> {
        let latest = &calls[calls.len().saturating_sub(CAPACITY)..];
        let mut counted =
            latest.iter().filter(|it| it.state == CallState::Completed && it.needs_other_ranks());
        let (mut waits, mut pauses) = (Vec::new(), Vec::new());
        let mut now = counted.next()?.end_ns?;
        // The calls of several threads may overlap.
        for call in counted {
            let (start, end) = (call.start_ns.max(now), call.end_ns?.max(call.start_ns).max(now));
            pauses.push(start - now);
            waits.push(end - start);
            now = end;
        }
        let kept = waits.len().checked_sub(OUTLIERS).filter(|&kept| kept >= FEWEST_CALLS)?;
        let [waited, worked] = [waits, pauses].map(|mut lengths| {
            lengths.sort_unstable();
            Duration::from_nanos(lengths[..kept].iter().sum())
        });
        let span = waited + worked;
        (span >= SHORTEST_SPAN).then(|| Self { working: worked.div_duration_f64(span) })
    }
}

impl Stragglers {
    /// `None` in a job that is even.
    pub fn among(paces: impl IntoIterator<Item = (usize, Pace)>) -> Option<Self> {
        let mut paces = Vec::from_iter(paces);
        paces.sort_by(|(_, a), (_, b)| b.working.total_cmp(&a.working));
        let typical = paces.get(paces.len() / 2)?.1.working;
        let least = (typical * LEAST_RATIO).max(typical + LEAST_SHARE);
        let slow = paces.iter().take_while(|(_, pace)| pace.working >= least);
        let ranks = Vec::from_iter(slow.map(|&(rank, _)| rank));
        (!ranks.is_empty()).then(|| Self { ranks, share: paces[0].1.working - typical })
    }
}

impl fmt::Display for Stragglers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (slowest, percent) = (self.ranks[0], self.share * 100.0);
        if self.ranks.len() > 1 {
            let mut all = self.ranks.clone();
            all.sort_unstable();
            write!(f, "{} are stragglers, and rank {slowest} the slowest", ranks::brief(&all))?;
        } else {
            write!(f, "rank {slowest} is a straggler")?;
        }
        write!(f, ": the others spend {percent:.0}% of their time waiting for it")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Ranks that work for `millis(rank, step)` and then meet. Their clocks differ in zero and in rate.
    fn judge(ranks: u64, steps: u64, millis: impl Fn(u64, u64) -> u64) -> Option<Stragglers> {
        let pace = |rank: u64| {
            let clock =
                |millis: u64| rank * 3_600_000_000_000 + millis * (1_000_000 + rank * 90_000);
            let mut now = 0;
            let call = |step| {
                let start = now + millis(rank, step);
                now += (0..ranks).map(|rank| millis(rank, step)).max().unwrap() + 5;
                CallRecord {
                    seq: Some(step + 1),
                    state: CallState::Completed,
                    start_ns: clock(start),
                    end_ns: Some(clock(now)),
                    ..CallRecord::default()
                }
            };
            Some((rank as usize, Pace::of(&Vec::from_iter((0..steps).map(call)))?))
        };
        Stragglers::among((0..ranks).filter_map(pace))
    }

    #[test]
    fn ranks_that_are_a_fifth_slower_are_named_whatever_the_clocks_say() {
        for (ranks, slow) in [(2, 1..2), (5, 0..1), (8, 4..8)] {
            let millis = |rank, _| if slow.contains(&rank) { 120 } else { 100 };
            let mut found = judge(ranks, 50, millis).unwrap();
            found.ranks.sort_unstable();
            assert_eq!(found.ranks, Vec::from_iter(slow.map(|rank| rank as usize)));
            assert!((found.share - 20.0 / 125.0).abs() < 1e-6, "{found:?}");
        }
    }

    #[test]
    fn taking_turns_a_checkpoint_and_too_few_calls_make_no_straggler() {
        assert_eq!(judge(4, 50, |rank, step| if step % 4 == rank { 150 } else { 100 }), None);
        assert_eq!(
            judge(4, 50, |rank, step| if (rank, step) == (0, 9) { 60_000 } else { 1 }),
            None
        );
        assert_eq!(judge(4, 10, |rank, _| if rank == 0 { 500 } else { 100 }), None);
    }
}
