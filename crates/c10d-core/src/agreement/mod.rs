//! How the survivors of a failure agree on a group that works. No I/O: that is left to the
//! [`Surroundings`], so that a simulation can run the same code.
//!
//! A round has three keys in the store:
//!
//! 1. Each rank adds itself to `joined`, checks its links to the others, and adds what it found.
//! 2. Whoever first finds nobody left to wait for proposes a group, and compare-and-set picks one
//!    proposal as `chosen`.
//! 3. The chosen ranks form the group, and agree the same way on the `outcome`. If it did not
//!    form, they go into another round.
//!
//! Once a group has formed, one rank adds a line to the job's list of finished shrinks and then
//! deletes the keys. A slower rank may create them anew, so it trusts nothing that it has read from
//! them until it has looked at that list.

mod roll;
mod selection;

use std::time::Duration;

use c10d_sys::wait::Pauses;
use serde::{Deserialize, Serialize};

pub use self::roll::Survivors;
use self::roll::{Entry, Roll, decode, encode};
use crate::backend::LINKS_AT_ONCE;
use crate::failure::{Cause, Lateness};
use crate::{Error, Result};

/// How long the survivors wait for a rank that has already missed a deadline.
const GRACE_PERIOD: Duration = Duration::from_secs(1);
/// How long any other rank has to answer before the link to it counts as cut.
const LINK_LIMIT: Duration = Duration::from_secs(3);
/// How long after the deadline a rank that has joined may still report, for each batch of links.
const REPORT_LIMIT: Duration = Duration::from_secs(5);
/// How often a round may follow one that excluded nobody and failed all the same.
const IDLE_RETRIES: u32 = 2;
/// The pauses between two reads of the list.
const PAUSES: Pauses = Pauses::new(Duration::from_millis(2), Duration::from_millis(200));
/// Each finished shrink's group, with the round in which its successor formed.
const FINISHED: &str = "shrink/finished";

/// The store, the control plane, the backend and the clock. Ranks are ranks of the old group.
#[allow(async_fn_in_trait, reason = "no caller is generic over it and spawns")]
pub trait Surroundings {
    /// The new group, which may have failed to connect.
    type Group;

    /// A missing key is empty.
    async fn get(&mut self, key: &str) -> Result<Vec<u8>>;
    async fn append(&mut self, key: &str, value: Vec<u8>) -> Result<()>;
    /// Sets a key unless it is set, and returns its value.
    async fn propose(&mut self, key: &str, value: Vec<u8>) -> Result<Vec<u8>>;
    async fn delete(&mut self, key: &str) -> Result<()>;
    /// Whether a key is set within `limit`.
    async fn wait(&mut self, key: &str, limit: Duration) -> Result<bool>;

    /// The time for which this process has been running, from any start.
    fn now(&mut self) -> Duration;
    /// See [`Control`](crate::backend::Control) for these six.
    fn allow_for_delay(&self, limit: Duration) -> Duration;
    fn is_gone(&self, rank: usize) -> bool;
    fn is_barred(&self, rank: usize) -> bool;
    fn ping(&self, rank: usize);
    fn set_choosing(&self, is_choosing: bool);
    async fn check_links(&mut self, ranks: &[usize], limit: Duration) -> Vec<usize>;

    /// Forms a group. Gives the cause, in the new group's ranks, if it has failed to connect.
    async fn form(&mut self, round: u64, ranks: &Survivors)
    -> Result<(Self::Group, Option<Cause>)>;
}

/// One rank's part in shrinking a group.
#[derive(Debug)]
pub struct Shrink {
    pub group: u64,
    pub rank: usize,
    pub size: usize,
    /// The last call that this rank completed.
    pub completed: u64,
    pub timeout: Duration,
}

#[derive(Debug)]
pub enum Ending<G> {
    /// The group has formed. It may have failed since, even before this rank had connected.
    Formed(G),
    /// The group did not form, and no further round would help.
    Failed(G),
    /// The others have gone on without this rank.
    Excluded,
}

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
enum Outcome {
    /// The rank that says so first tidies the store.
    Formed {
        by: usize,
    },
    Again,
    Failed,
}

struct Round {
    number: u64,
    candidates: Vec<usize>,
    /// The candidates that caused the timeout which led to this round.
    overdue: Vec<(usize, Lateness)>,
}

impl Round {
    /// `cause` is the failure of a group of the `candidates`.
    fn after(cause: Option<&Cause>, number: u64, candidates: Vec<usize>) -> Self {
        let late = if let Some(Cause::Timeout { late, .. }) = cause { &late[..] } else { &[] };
        let overdue = late.iter().filter_map(|&(rank, how)| Some((*candidates.get(rank)?, how)));
        Self { number, overdue: overdue.collect(), candidates }
    }

    fn lateness(&self, rank: usize) -> Option<Lateness> {
        self.overdue.iter().find(|(late, _)| *late == rank).map(|&(_, how)| how)
    }
}

impl Shrink {
    /// `cause` is the old group's failure. An error is the store's, or that of `form`.
    pub async fn run<S: Surroundings>(
        &self,
        around: &mut S,
        cause: Option<&Cause>,
    ) -> Result<Ending<S::Group>> {
        let mut round = Round::after(cause, 0, (0..self.size).collect());
        let mut idle_retries = 0;
        loop {
            around.set_choosing(true);
            let chosen = self.choose(around, &round).await;
            around.set_choosing(false);
            let Some(survivors) = chosen?.filter(|chosen| chosen.contains_key(&self.rank)) else {
                return Ok(Ending::Excluded);
            };
            idle_retries += u32::from(survivors.len() == round.candidates.len());
            let (group, failure) = around.form(round.number, &survivors).await?;
            let proposal = match failure {
                None => Outcome::Formed { by: self.rank },
                Some(Cause::Lost { .. } | Cause::Timeout { .. })
                    if idle_retries <= IDLE_RETRIES =>
                {
                    Outcome::Again
                }
                Some(_) => Outcome::Failed,
            };
            match self.settle(around, round.number, &proposal).await? {
                None => return Ok(Ending::Excluded),
                Some(Outcome::Formed { .. }) => return Ok(Ending::Formed(group)),
                Some(Outcome::Failed) => return Ok(Ending::Failed(group)),
                Some(Outcome::Again) => {
                    let candidates = survivors.into_keys().collect();
                    round = Round::after(failure.as_ref(), round.number + 1, candidates);
                }
            }
        }
    }

    fn key(&self, round: u64, name: &str) -> String {
        format!("shrink/{:016x}/{round}/{name}", self.group)
    }

    /// The ranks that are to form a group. `None` if the others have gone on without this rank.
    async fn choose(
        &self,
        around: &mut impl Surroundings,
        round: &Round,
    ) -> Result<Option<Survivors>> {
        let [joined_key, chosen_key] =
            ["joined", "chosen"].map(|name| self.key(round.number, name));
        let started = around.now();
        around.append(&joined_key, encode(&Entry::Joined(self.rank))).await?;
        let unreached = self.check_links(around, round).await;
        let report = Entry::checked(self.rank, self.completed, unreached);
        around.append(&joined_key, encode(&report)).await?;

        let mut pauses = PAUSES;
        loop {
            let waited = around.now().saturating_sub(started);
            let roll = Roll::parse(&around.get(&joined_key).await?);
            let chosen = match self.proposal(around, round, &roll, waited) {
                // The others take this rank for dead, and will not listen to it.
                _ if around.is_gone(self.rank) => return Ok(None),
                Some(survivors) => around.propose(&chosen_key, encode(&survivors)).await?,
                None if around.wait(&chosen_key, pauses.advance()).await? => {
                    around.get(&chosen_key).await?
                }
                None => Vec::new(),
            };
            if self.finished_round(around).await?.is_some() {
                self.tidy(around, round.number).await;
                return Ok(None);
            }
            if !chosen.is_empty() {
                return parse(&chosen_key, &chosen).map(Some);
            }
        }
    }

    async fn check_links(&self, around: &mut impl Surroundings, round: &Round) -> Vec<usize> {
        // Each rank starts after itself, so that not all call the same ranks at once.
        let (before, after) =
            round.candidates.split_at(round.candidates.partition_point(|&rank| rank < self.rank));
        let (overdue, others): (Vec<usize>, Vec<usize>) =
            after.iter().skip(1).chain(before).partition(|&&rank| round.lateness(rank).is_some());
        let mut unreached = around.check_links(&overdue, GRACE_PERIOD).await;
        unreached.extend(
            around.check_links(&others, self.timeout.clamp(GRACE_PERIOD, LINK_LIMIT)).await,
        );
        unreached
    }

    /// The group to propose, unless a rank is still to be waited for.
    fn proposal(
        &self,
        around: &impl Surroundings,
        round: &Round,
        roll: &Roll,
        waited: Duration,
    ) -> Option<Survivors> {
        let living: Vec<usize> = round
            .candidates
            .iter()
            .copied()
            .filter(|&rank| !around.is_gone(rank) || around.is_barred(rank))
            .collect();
        let reported = living.iter().filter(|&&rank| roll.has_reported(rank)).count();
        let grace = around.allow_for_delay(GRACE_PERIOD);
        let batches = round.candidates.len().div_ceil(LINKS_AT_ONCE) as u32;
        let last_call = self.timeout.saturating_add(around.allow_for_delay(REPORT_LIMIT) * batches);
        let lateness =
            |rank| around.is_barred(rank).then_some(Lateness::Silent).or(round.lateness(rank));
        let patience = |rank: usize| match lateness(rank) {
            _ if roll.has_joined(rank) => last_call,
            // If most ranks seem silent, it is more likely this side that is cut off. They come when
            // their own calls have timed out.
            Some(Lateness::Silent) if 2 * reported < living.len() => last_call,
            Some(_) => grace.min(around.allow_for_delay(self.timeout)),
            None => around.allow_for_delay(self.timeout),
        };
        let mut missing = living.iter().copied().filter(|&rank| !roll.has_reported(rank));
        if let Some(rank) = missing.find(|&rank| waited < patience(rank)) {
            // A rank that exits tells only those that it has links to.
            around.ping(rank);
            return None;
        }
        Some(roll.select(&living))
    }

    /// Agrees on a round's outcome. `None` if a later round has formed a group without this rank.
    async fn settle(
        &self,
        around: &mut impl Surroundings,
        round: u64,
        proposal: &Outcome,
    ) -> Result<Option<Outcome>> {
        let key = self.key(round, "outcome");
        let outcome = parse(&key, &around.propose(&key, encode(proposal)).await?)?;
        let is_own = outcome == *proposal;
        if let Some(finished) = self.finished_round(around).await? {
            if is_own {
                self.tidy(around, round).await;
            }
            return Ok((finished == round).then_some(Outcome::Formed { by: self.rank }));
        }
        if outcome == (Outcome::Formed { by: self.rank })
            && around.append(FINISHED, encode(&(self.group, round))).await.is_ok()
        {
            self.tidy(around, round).await;
        }
        Ok(Some(outcome))
    }

    async fn finished_round(&self, around: &mut impl Surroundings) -> Result<Option<u64>> {
        let finished = around.get(FINISHED).await?;
        Ok(decode::<(u64, u64)>(&finished).find(|line| line.0 == self.group).map(|line| line.1))
    }

    /// Deletes the keys of the rounds up to `last`. Keys that stay do no harm.
    async fn tidy(&self, around: &mut impl Surroundings, last: u64) {
        for round in 0..=last {
            for name in ["joined", "chosen", "outcome"] {
                if around.delete(&self.key(round, name)).await.is_err() {
                    return;
                }
            }
        }
    }
}

fn parse<T: serde::de::DeserializeOwned>(key: &str, bytes: &[u8]) -> Result<T> {
    let foreign = || Error::unavailable(format!("another program has written to the key {key}"));
    decode(bytes).next().ok_or_else(foreign)
}
