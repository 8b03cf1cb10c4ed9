//! Choosing the one rank that warns of a hang.
//!
//! A rank whose call has waited too long floods a claim, and after a moment the lowest claimant warns.
//! That stands for all calls which are waiting by then. The ranks in those tell the rest, so that one which
//! comes late to such a collective does not warn again. No particular rank is needed, since any may be the
//! one that is stopped. If the job is cut in two, each side warns.

use std::collections::BTreeMap;
use std::time::Duration;

use c10d_core::backend::{Control, MAX_SLEEP, Wait};
use c10d_core::call::Op;
use tokio::time::{Instant, sleep};

use super::Plane;
use crate::wire::{Claim, Message, Notice};

/// How long a claim may take to cross the job.
const CONTEST: Duration = Duration::from_millis(250);

#[derive(Default)]
pub(super) struct Claims {
    /// The best claim of the latest contest, and when that began.
    best: Option<(Claim, Instant)>,
    /// Each rank's latest claim, so that none goes round twice.
    serials: BTreeMap<usize, u64>,
}

impl Plane {
    pub(super) fn hear_claim(&self, claim: Claim) {
        let length = self.limit(CONTEST) * 2;
        let mut claims = self.claims.lock();
        let latest = claims.serials.entry(claim.rank).or_default();
        if claim.serial <= *latest {
            return;
        }
        *latest = claim.serial;
        let contest = claims.best.filter(|(_, since)| since.elapsed() < length);
        let is_best = contest.is_none_or(|(best, _)| claim.rank <= best.rank);
        if is_best {
            claims.best = Some((claim, contest.map_or_else(Instant::now, |(_, since)| since)));
        }
        drop(claims);
        if is_best {
            self.peers.lock().send_all(&Message::Claim(claim));
        }
        for group in self.groups() {
            group.waits.mark_warned();
            if let Some(seq) = group.waits.list().iter().filter_map(|it| it.call_id.seq).max() {
                self.spread(&Notice::Warned { group: group.identity.id, seq });
            }
        }
    }

    /// The longest wait that no warning stands for, with its group's name.
    fn longest_wait(&self) -> Option<(String, Wait)> {
        let mut waits = Vec::new();
        for group in self.groups().iter().filter(|group| group.failure().is_none()) {
            let (name, id) = (&group.identity.name, group.identity.id);
            let is_warned = |seq| self.knowledge.lock().knows(&Notice::Warned { group: id, seq });
            // The start and the end of a job have notices of their own.
            let is_new = |wait: &Wait| {
                !wait.is_warned
                    && !matches!(wait.call_id.op, Op::Init | Op::Close)
                    && !wait.call_id.seq.is_some_and(is_warned)
            };
            waits
                .extend(group.waits.list().into_iter().filter(is_new).map(|it| (name.clone(), it)));
        }
        waits.into_iter().max_by_key(|(_, wait)| wait.waited)
    }

    /// Returns when this rank is to warn of a call that has waited for `limit`, with its group's name.
    pub(crate) async fn await_turn_to_warn(&self, limit: Duration) -> (String, Wait) {
        loop {
            match self.longest_wait() {
                Some((name, wait)) if wait.waited >= limit => {
                    let serial = self.peers.lock().next_serial();
                    let claim = Claim { rank: self.rank, serial };
                    self.hear_claim(claim);
                    sleep(self.limit(CONTEST)).await;
                    if self.claims.lock().best.is_some_and(|(best, _)| best == claim) {
                        return (name, wait);
                    }
                }
                // No call that has yet to begin is due any sooner.
                longest => {
                    let waited = longest.map_or(Duration::ZERO, |(_, wait)| wait.waited);
                    sleep(limit.saturating_sub(waited).max(MAX_SLEEP)).await;
                }
            }
        }
    }
}
