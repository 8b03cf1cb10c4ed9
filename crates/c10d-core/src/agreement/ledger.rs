//! The arbiter's list of replaced groups, which lets their keys be deleted.
//!
//! Once a group stands, one rank adds a line and then deletes the keys. A slower rank may create them
//! anew, so it trusts nothing that it has read from them until it has looked at the ledger, and then
//! deletes them itself.
//!
//! Either rank may die first. So the members add a missing line when they next regroup, and whoever
//! adds a line in its turn also deletes the keys of earlier lines' groups again.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};

use super::roll::{decode, encode};
use super::{Agreement, Request, Result, Surroundings, key};

const LEDGER: &str = "shrink/finished";
/// After how many more lines a group's keys are deleted a second time. A dead rank's last request
/// may still arrive during the next few.
const SWEEP_LAG: usize = 16;

/// The names are short because every look at the ledger fetches all lines.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Line {
    #[serde(rename = "g")]
    group: u64,
    /// That of the group's successor.
    #[serde(rename = "t")]
    pub(super) token: u64,
    /// The last that has keys.
    #[serde(rename = "r")]
    round: u64,
}

impl<S: Surroundings> Agreement<'_, S> {
    /// The group's line, if the ledger has one.
    pub(super) async fn finished(&mut self) -> Result<Option<Line>> {
        let lines = self.request(LEDGER, Request::Get).await?;
        // Several members may have added the same missing line.
        let mut groups = HashSet::new();
        self.ledger = decode(&lines).filter(|line: &Line| groups.insert(line.group)).collect();
        Ok(self.ledger.iter().copied().find(|line| line.group == self.terms.group))
    }

    /// Follows up a decision that is not in the ledger yet, and that rank `by` is to enter.
    pub(super) async fn finish(&mut self, round: u64, token: u64, by: usize) {
        let line = Line { group: self.terms.group, token, round };
        if by == self.terms.rank {
            // First, in case the arbiter has just died and takes long to say so.
            self.around.announce_successor(token);
            if self.enter(line).await {
                self.sweep().await;
            }
        }
        self.remember(line).await;
    }

    /// Keeps the group's line for its successor to check, and checks that of its predecessor.
    pub(super) async fn remember(&mut self, line: Line) {
        let arbiter = self.standing.arbiter;
        if let Some((decider, before)) = self.standing.last_line.replace((arbiter, line))
            && decider == arbiter
            && !self.ledger.contains(&before)
        {
            self.enter(before).await;
        }
    }

    /// Adds a line and deletes its group's keys. Tells whether it could.
    async fn enter(&mut self, line: Line) -> bool {
        self.request(LEDGER, Request::Append(encode(&line))).await.is_ok()
            && self.tidy(line.group, line.round).await
    }

    /// Deletes the keys of two earlier groups again, so that each has two turns: a rank may die
    /// before its sweep, and a line that is added late has none.
    async fn sweep(&mut self) {
        let due = Vec::from_iter(self.ledger.iter().rev().skip(SWEEP_LAG - 1).take(2).copied());
        for Line { group, round, .. } in due {
            if !self.tidy(group, round).await {
                return;
            }
        }
    }

    /// Deletes a group's keys of the rounds up to `last`, and tells whether it could. Keys that stay
    /// only take room.
    pub(super) async fn tidy(&mut self, group: u64, last: u64) -> bool {
        for round in self.standing.arbiter.first_round()..=last {
            for name in ["joined", "chosen", "outcome"] {
                if self.request(&key(group, round, name), Request::Delete).await.is_err() {
                    return false;
                }
            }
        }
        true
    }
}
