//! How the members of a group agree on the one group that replaces it. No I/O: that is left to the
//! [`Surroundings`], so that a simulation can run the same code.
//!
//! A round has three keys at the [arbiter](Arbiter):
//!
//! 1. Each rank adds itself to `joined`, checks its links to the others, and adds what it found.
//! 2. Whoever first finds nobody left to wait for proposes a group, and compare-and-set picks one
//!    proposal as `chosen`.
//! 3. The chosen ranks form the group, and agree the same way on the `outcome`. If it did not
//!    form, they go into another round.
//!
//! A rank may come with a [`Candidate`], a group that it has connected already, and what is chosen
//! may be to adopt that. This is how a group grows, and how one stands whose arbiter died while
//! only some members had heard the outcome. For that, whoever goes on tells all ranks so first.
//!
//! Once a group stands, the arbiter's ledger says so and the keys are deleted.

mod ledger;
mod roll;
mod round;
mod selection;
mod standing;
mod surroundings;

use std::time::Duration;

use c10d_sys::wait::Pauses;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use self::ledger::Line;
use self::roll::{Entry, Roll, decode, encode};
pub use self::roll::{Progress, Survivors, parse_roll};
pub use self::round::Terms;
use self::round::{Finding, Round};
pub use self::standing::Standing;
pub use self::surroundings::Surroundings;
use crate::Error;
pub use crate::backend::{Arbiter, Request, Table};
use crate::failure::Cause;

/// How often a round may follow one that excluded nobody and failed all the same.
const IDLE_RETRIES: u32 = 2;
/// The pauses between two reads of the list.
const PAUSES: Pauses = Pauses::new(Duration::from_millis(2), Duration::from_millis(200));

/// A group that this rank has entered, and that may or may not come to stand.
#[derive(Debug)]
pub struct Candidate<G> {
    /// Tells it from the other candidates. That of a group which a round forms is the round's number.
    pub token: u64,
    pub group: G,
    /// Whether all members of the old group are known to have connected it.
    pub is_ready: bool,
}

#[derive(Debug)]
pub enum Ending<G> {
    /// The group stands. It may have failed since, even before this rank had connected.
    Formed(G),
    /// The same, but this rank has not heard so from the arbiter that decided it.
    Rumoured(G),
    /// The group did not form, and no further round would help.
    Failed(G),
    /// The others have gone on without this rank.
    Excluded,
}

#[derive(Debug)]
pub enum Setback {
    ArbiterLost(Error),
    /// These ranks may be alive, and may be going on elsewhere.
    NoQuorum(Vec<usize>),
    Other(Error),
}

type Result<T> = std::result::Result<T, Setback>;

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
enum Choice {
    Form(Survivors),
    /// The rank that says so first tidies the arbiter's keys.
    Adopt {
        token: u64,
        by: usize,
    },
}

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
enum Outcome {
    /// The rank that says so first tidies the arbiter's keys.
    Formed {
        by: usize,
    },
    Again,
    Failed,
}

/// One rank's run of the agreement.
#[allow(missing_debug_implementations, reason = "the surroundings have none")]
pub struct Agreement<'a, S: Surroundings> {
    terms: &'a Terms,
    around: &'a mut S,
    standing: &'a mut Standing,
    progress: Progress,
    candidate: Option<Candidate<S::Group>>,
    /// The tokens of earlier candidates, against which something else was chosen.
    discarded: Vec<u64>,
    /// The ledger, as this rank last read it.
    ledger: Vec<Line>,
}

impl<'a, S: Surroundings> Agreement<'a, S> {
    pub fn new(
        terms: &'a Terms,
        around: &'a mut S,
        standing: &'a mut Standing,
        progress: Progress,
        candidate: Option<Candidate<S::Group>>,
    ) -> Self {
        let (discarded, ledger) = (Vec::new(), Vec::new());
        Self { terms, around, standing, progress, candidate, discarded, ledger }
    }

    /// `cause` is the old group's failure.
    pub async fn run(mut self, cause: Option<&Cause>) -> Result<Ending<S::Group>> {
        loop {
            let everyone = (0..self.terms.members.len()).collect();
            let first =
                Round::after(self.terms, cause, self.standing.arbiter.first_round(), everyone);
            let outcome = self.run_rounds(first).await;
            let Err(Setback::ArbiterLost(error)) = outcome else { return outcome };
            if self.is_passed_over() || self.around.is_gone(self.terms.rank) {
                return Ok(Ending::Excluded);
            }
            if !self.move_to_successor(cause).await {
                return Err(Setback::ArbiterLost(error));
            }
        }
    }

    /// Gives up the arbiter for the next, unless no other could decide anything.
    async fn move_to_successor(&mut self, cause: Option<&Cause>) -> bool {
        let Terms { members, needs_majority, .. } = self.terms;
        let lost = self.standing.arbiter;
        if lost != Arbiter::Store && !needs_majority && !self.around.has_ended(lost) {
            return false;
        }
        let mut passed = vec![lost];
        if *needs_majority {
            let round = Round::after(self.terms, cause, 0, (0..members.len()).collect());
            let unreached = round.check_links(self.around).await;
            passed.extend(unreached.into_iter().map(|rank| Arbiter::Member(members[rank])));
        }
        self.standing.abandoned.extend(passed);
        let is_left = |next: &Arbiter| {
            !self.standing.abandoned.contains(next) && !self.around.has_ended(*next)
        };
        let Some(next) = members.iter().map(|&rank| Arbiter::Member(rank)).find(is_left) else {
            return false;
        };
        tracing::debug!("lost the arbiter {lost:?}, and turning to {next:?}");
        self.standing.arbiter = next;
        self.standing.doubt(0);
        true
    }

    async fn run_rounds(&mut self, mut round: Round<'a>) -> Result<Ending<S::Group>> {
        let arbiter = self.standing.arbiter;
        let mut idle_retries = 0;
        loop {
            let choice = self.choose(&round).await;
            self.around.set_choosing(arbiter, false);
            let survivors = match choice? {
                Some(Choice::Form(survivors)) if survivors.contains_key(&self.terms.rank) => {
                    survivors
                }
                Some(Choice::Adopt { token, .. }) => return Ok(self.go_on(token)),
                _ => return Ok(Ending::Excluded),
            };
            // A quorum has come here, so nothing that was begun elsewhere can go on.
            if let Some(Candidate { token, group, .. }) = self.candidate.take() {
                self.around.disown(&group);
                self.discarded.push(token);
            }
            self.standing.trust();
            self.standing.pledges.push(survivors.keys().copied().collect());

            idle_retries += u32::from(survivors.len() == round.candidates.len());
            let forming = self.around.form(arbiter, round.number, &survivors);
            let (group, failure) = forming.await.map_err(Setback::Other)?;
            self.candidate = Some(Candidate { token: round.number, group, is_ready: false });
            let proposal = match &failure {
                None => Outcome::Formed { by: self.terms.rank },
                Some(cause) if cause.is_survivable() && idle_retries <= IDLE_RETRIES => {
                    Outcome::Again
                }
                Some(_) => Outcome::Failed,
            };
            let outcome = self.settle(round.number, &proposal).await?;
            if let Some(Outcome::Formed { .. }) = outcome {
                return Ok(self.go_on(round.number));
            }
            self.standing.pledges.pop();
            let tried = self.candidate.take().expect("it was just set").group;
            match outcome {
                Some(Outcome::Again) => {
                    let candidates = survivors.into_keys().collect();
                    round =
                        Round::after(self.terms, failure.as_ref(), round.number + 1, candidates);
                }
                Some(_) => return Ok(Ending::Failed(tried)),
                None => return Ok(Ending::Excluded),
            }
        }
    }

    /// Takes up the candidate with this token, if this rank has it.
    fn go_on(&mut self, token: u64) -> Ending<S::Group> {
        let Some(Candidate { group, .. }) = self.candidate.take_if(|it| it.token == token) else {
            return Ending::Excluded;
        };
        self.around.announce_successor(token);
        if self.standing.is_common { Ending::Formed(group) } else { Ending::Rumoured(group) }
    }

    /// Whether some rank has gone on in a group that this one never entered.
    fn is_passed_over(&self) -> bool {
        let own = self.candidate.as_ref().map(|candidate| candidate.token);
        let is_foreign = |token: &u64| Some(*token) != own && !self.discarded.contains(token);
        self.around.successors().iter().any(is_foreign)
    }

    /// The proposal to adopt this rank's candidate, if it is known to be fit for that.
    fn adoption(&self, has_quorum: bool) -> Option<Choice> {
        let &Candidate { token, is_ready, .. } = self.candidate.as_ref()?;
        let is_fit = (is_ready && has_quorum) || self.around.successors().contains(&token);
        is_fit.then_some(Choice::Adopt { token, by: self.terms.rank })
    }

    /// What is to replace the group. `None` if the others have gone on without this rank.
    async fn choose(&mut self, round: &Round<'_>) -> Result<Option<Choice>> {
        let [joined_key, chosen_key] =
            ["joined", "chosen"].map(|name| key(self.terms.group, round.number, name));
        let Standing { arbiter, is_common, .. } = *self.standing;
        let rank = self.terms.rank;
        let started = self.around.now();
        if self.adoption(is_common).is_none() {
            self.around.set_choosing(arbiter, true);
            self.request(&joined_key, Request::Append(encode(&Entry::Joined(rank)))).await?;
            let unreached = round.check_links(self.around).await;
            let report = Entry::checked(rank, self.progress, &self.standing.pledges, unreached);
            self.request(&joined_key, Request::Append(encode(&report))).await?;
        }

        let mut pauses = PAUSES;
        loop {
            let waited = self.around.now().saturating_sub(started);
            let mut proposal = self.adoption(is_common);
            if proposal.is_none() {
                let roll = Roll::parse(&self.request(&joined_key, Request::Get).await?);
                proposal = match round.examine(self.around, &roll, self.standing, waited) {
                    // The others take this rank for dead, and will not listen to it.
                    _ if self.around.is_gone(rank) => return Ok(None),
                    // Ranks that have gone on and grown leave this job, and so look gone. They tell of
                    // their successor first, which is why this is asked after the roll is examined.
                    _ if self.is_passed_over() => None,
                    Finding::Wait => None,
                    Finding::Propose(survivors) => {
                        let has_everyone = survivors.len() == self.terms.members.len();
                        self.adoption(has_everyone).or(Some(Choice::Form(survivors)))
                    }
                    Finding::NoQuorum(needed) => return Err(Setback::NoQuorum(needed)),
                };
            }
            let request = match &proposal {
                Some(choice) => Request::Propose(encode(choice)),
                None => Request::Await(pauses.advance()),
            };
            let chosen = self.request(&chosen_key, request).await?;
            if let Some(line) = self.finished().await? {
                self.tidy(self.terms.group, round.number).await;
                self.remember(line).await;
                return Ok(Some(Choice::Adopt { token: line.token, by: rank }));
            }
            if !chosen.is_empty() {
                let choice = parse(&chosen_key, &chosen)?;
                if let Choice::Adopt { token, by } = choice {
                    self.finish(round.number, token, by).await;
                }
                return Ok(Some(choice));
            }
            if self.is_passed_over() {
                return Ok(None);
            }
        }
    }

    /// Agrees on a round's outcome. `None` if a later round has formed a group without this rank.
    async fn settle(&mut self, round: u64, proposal: &Outcome) -> Result<Option<Outcome>> {
        let key = key(self.terms.group, round, "outcome");
        let outcome = parse(&key, &self.request(&key, Request::Propose(encode(proposal))).await?)?;
        if let Some(line) = self.finished().await? {
            if outcome == *proposal {
                self.tidy(self.terms.group, round).await;
            }
            self.remember(line).await;
            return Ok((line.token == round).then_some(Outcome::Formed { by: self.terms.rank }));
        }
        if let Outcome::Formed { by } = outcome {
            self.finish(round, round, by).await;
        }
        Ok(Some(outcome))
    }

    async fn request(&mut self, key: &str, request: Request) -> Result<Vec<u8>> {
        self.around.request(self.standing.arbiter, key, request).await.map_err(Setback::ArbiterLost)
    }
}

fn key(group: u64, round: u64, name: &str) -> String {
    format!("shrink/{group:016x}/{round}/{name}")
}

fn parse<T: DeserializeOwned>(key: &str, bytes: &[u8]) -> Result<T> {
    let foreign = || Error::unavailable(format!("another program has written to the key {key}"));
    decode(bytes).next().ok_or_else(|| Setback::Other(foreign()))
}
