//! Whom a round waits for, and when those who have come may go on.

use std::collections::BTreeSet;
use std::time::Duration;

use super::roll::{Roll, Survivors};
use super::standing::Standing;
use super::surroundings::Surroundings;
use crate::backend::LINKS_AT_ONCE;
use crate::failure::{Cause, Lateness};

/// How long the survivors wait for a rank that has already missed a deadline.
const GRACE_PERIOD: Duration = Duration::from_secs(1);
/// How long any other rank has to answer before the link to it counts as cut.
const LINK_LIMIT: Duration = Duration::from_secs(3);
/// How long after the deadline a rank that has joined may still report, for each batch of links.
const REPORT_LIMIT: Duration = Duration::from_secs(5);

/// One rank's part in replacing a group.
#[derive(Debug)]
pub struct Terms {
    pub group: u64,
    pub rank: usize,
    /// The job's rank for each of the group's.
    pub members: Vec<usize>,
    pub timeout: Duration,
    /// Whether only a majority of the members may go on without any that live.
    pub needs_majority: bool,
}

pub(super) struct Round<'a> {
    terms: &'a Terms,
    pub(super) number: u64,
    pub(super) candidates: Vec<usize>,
    /// The candidates that caused the timeout which led to this round.
    overdue: Vec<(usize, Lateness)>,
}

/// What a rank makes of the roll so far.
pub(super) enum Finding {
    Wait,
    Propose(Survivors),
    /// Time is up, and nothing can be decided without these ranks.
    NoQuorum(Vec<usize>),
}

impl<'a> Round<'a> {
    /// `cause` is the failure of a group of the `candidates`.
    pub(super) fn after(
        terms: &'a Terms,
        cause: Option<&Cause>,
        number: u64,
        candidates: Vec<usize>,
    ) -> Self {
        let late = if let Some(Cause::Timeout { late, .. }) = cause { &late[..] } else { &[] };
        let overdue = late.iter().filter_map(|&(rank, how)| Some((*candidates.get(rank)?, how)));
        Self { terms, number, overdue: overdue.collect(), candidates }
    }

    fn lateness(&self, rank: usize) -> Option<Lateness> {
        self.overdue.iter().find(|(late, _)| *late == rank).map(|&(_, how)| how)
    }

    /// The candidates that do not answer.
    pub(super) async fn check_links(&self, around: &mut impl Surroundings) -> Vec<usize> {
        // Each rank starts after itself, so that not all call the same ranks at once.
        let own = self.candidates.partition_point(|&rank| rank < self.terms.rank);
        let (before, after) = self.candidates.split_at(own);
        let (overdue, others): (Vec<usize>, Vec<usize>) =
            after.iter().skip(1).chain(before).partition(|&&rank| self.lateness(rank).is_some());
        let mut unreached = around.check_links(&overdue, GRACE_PERIOD).await;
        let limit = self.terms.timeout.clamp(GRACE_PERIOD, LINK_LIMIT);
        unreached.extend(around.check_links(&others, limit).await);
        unreached
    }

    pub(super) fn examine(
        &self,
        around: &impl Surroundings,
        roll: &Roll,
        standing: &Standing,
        waited: Duration,
    ) -> Finding {
        let Terms { timeout, needs_majority, ref members, .. } = *self.terms;
        let may_live = |&rank: &usize| !around.is_gone(rank) || around.is_barred(rank);
        let living: Vec<usize> = self.candidates.iter().copied().filter(may_live).collect();
        let missing: Vec<usize> =
            living.iter().copied().filter(|&rank| !roll.has_reported(rank)).collect();
        let grace = around.allow_for_delay(GRACE_PERIOD);
        let batches = self.candidates.len().div_ceil(LINKS_AT_ONCE) as u32;
        let last_call = timeout.saturating_add(around.allow_for_delay(REPORT_LIMIT) * batches);
        let lateness =
            |rank| around.is_barred(rank).then_some(Lateness::Silent).or(self.lateness(rank));
        let patience = |rank: usize| match lateness(rank) {
            _ if roll.has_joined(rank) => last_call,
            // If most ranks seem silent, it is more likely this side that is cut off. They come when
            // their own calls have timed out.
            Some(Lateness::Silent) if 2 * missing.len() > living.len() => last_call,
            Some(_) => grace.min(around.allow_for_delay(timeout)),
            None => around.allow_for_delay(timeout),
        };
        if let Some(&rank) = missing.iter().find(|&&rank| waited < patience(rank)) {
            // A rank that exits tells only those that it has links to.
            around.ping(rank);
            return Finding::Wait;
        }

        let survivors = roll.select(&living);
        let short_of_majority = |ranks: Vec<usize>| {
            let left_out =
                Vec::from_iter(ranks.iter().copied().filter(|it| !survivors.contains_key(it)));
            let has_majority = 2 * left_out.len() < ranks.len();
            left_out.into_iter().filter(move |rank| !has_majority && may_live(rank))
        };
        let needed = match needs_majority {
            true => {
                let groups = roll.pledges(members.len()).chain([(0..members.len()).collect()]);
                BTreeSet::from_iter(groups.flat_map(short_of_majority)).into_iter().collect()
            }
            false if standing.is_common => Vec::new(),
            false if 2 * survivors.range(..standing.elders).count() > standing.elders => Vec::new(),
            false => missing,
        };
        match needed.first() {
            None => Finding::Propose(survivors),
            Some(_) if waited >= last_call => Finding::NoQuorum(needed),
            Some(&rank) => {
                around.ping(rank);
                Finding::Wait
            }
        }
    }
}
