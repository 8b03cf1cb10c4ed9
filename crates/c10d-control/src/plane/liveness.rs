//! Deciding whether a rank that refuses calls is gone.
//!
//! A connection is not a process: the network can reset links and refuse calls too. So a rank is
//! gone only if its lifeline says so, or if it refuses calls, all its connections have ended, and a
//! second rank finds the same. The witnesses are its neighbours, which would have links to it.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::Instant;

use super::peers::{self, Dialled, Fate, Peer, Stage};
use super::questions::Outcome;
use super::time::within;
use super::{Break, Plane, Sign};
use crate::wire::{Message, Notice, Request, Response, Testimony};

/// How long a witness has to testify. One that is stopped or cut off delays a verdict by this.
const WITNESS_LIMIT: Duration = Duration::from_millis(200);
/// How long refusals must last, with no sign of life, if the rank's link did not end as a dead
/// process's does.
const PATIENCE: Duration = Duration::from_millis(500);
/// How long they must last while ranks have no links yet that could speak for them.
const PATIENCE_AT_START: Duration = Duration::from_secs(2);
/// By when a rank that refuses calls is found to be gone, if witnesses can be heard at all.
pub(super) const VERDICT_LIMIT: Duration = Duration::from_secs(2);

impl Plane {
    /// Dials a rank until it answers or is found to be gone.
    pub(crate) fn suspect(self: &Arc<Self>, rank: usize) {
        self.update(rank, |peer| peer.is_suspect |= peer.links.is_empty());
    }

    /// Waits until a rank is known to be gone.
    pub(crate) async fn await_gone(&self, rank: usize) {
        self.until(rank, |peer| peer.fate).await;
    }

    /// Weighs the evidence after a rank has refused a call, and acts if it is enough.
    /// `lifeless_since` is the first of a run of refusals with no sign of life.
    pub(super) async fn examine(
        self: &Arc<Self>,
        rank: usize,
        lifeless_since: &mut Option<Instant>,
    ) {
        match self.verdict(rank, lifeless_since).await {
            Some(Fate::Died) => self.learn(Notice::Died(rank)).await,
            Some(fate) => self.settle(rank, fate),
            None => {}
        }
    }

    async fn verdict(
        self: &Arc<Self>,
        rank: usize,
        lifeless_since: &mut Option<Instant>,
    ) -> Option<Fate> {
        if self.host.sign_of(rank) == Sign::Dead {
            return Some(Fate::Died);
        }
        // A rank that was dialled only as a witness, or for one, is not examined. Otherwise one
        // examination at the end of a job would lead to one of every rank.
        if !self.peers.lock().is_watched(rank) {
            return None;
        }
        let refused_at = Instant::now();
        let earlier = lifeless_since.take();
        self.case_against(rank)?;
        let witnesses = self.witnesses(rank);
        let limit = self.limit(WITNESS_LIMIT);
        let hear = |&witness: &usize| self.request(witness, Request::Testify(rank), limit);
        let mut testimonies = Vec::new();
        let mut is_anyone_silent = false;
        for outcome in join_all(witnesses.iter().map(hear)).await {
            match outcome {
                Outcome::Heard(Response::Testimony(testimony)) => testimonies.push(testimony),
                Outcome::Absent => {}
                _ => is_anyone_silent = true,
            }
        }
        let says = |testimony| testimonies.contains(&testimony);
        if says(Testimony::Left) {
            return Some(Fate::Left);
        }

        // The rank may have called meanwhile.
        let (broke, stage) = self.case_against(rank)?;
        let was_closed = broke == Some(Break::Closed);
        if says(Testimony::Alive) || (says(Testimony::Attached) && !was_closed) {
            return None;
        }
        let waited = refused_at - *lifeless_since.insert(earlier.unwrap_or(refused_at));
        let patience = if stage == Stage::Starting { PATIENCE_AT_START } else { PATIENCE };
        let has_lasted = waited >= self.limit(patience);
        if !was_closed && !has_lasted {
            None
        } else if says(Testimony::Refused) || says(Testimony::Attached) || witnesses.is_empty() {
            Some(if broke.is_some() { Fate::Died } else { Fate::Vanished })
        } else if is_anyone_silent || !testimonies.is_empty() {
            // No second rank can confirm it. Only the rank's own host closes a link in good order.
            (was_closed && has_lasted).then_some(Fate::Died)
        } else if was_closed {
            Some(Fate::Died)
        } else {
            // Every witness refuses too. They have all ended, or this rank is behind a firewall.
            Some(if self.peers.lock().were_links_reset() { Fate::Barred } else { Fate::Vanished })
        }
    }

    /// How the rank's last link ended, if a goodbye was due on it, and this rank's stage.
    /// `None` if there is nothing to decide, or this rank itself has a sign of life.
    fn case_against(&self, rank: usize) -> Option<(Option<Break>, Stage)> {
        let sign = self.host.sign_of(rank);
        let mut peers = self.peers.lock();
        let stage = peers.stage;
        let peer = peers.get(rank);
        let is_attached = sign == Sign::Attached && peer.broke != Some(Break::Closed);
        let is_alive = sign == Sign::Alive || is_attached || peer.link().is_some();
        let broke = peer.broke.filter(|_| peer.owed_goodbye);
        (!is_alive && peer.fate.is_none() && stage != Stage::Leaving).then_some((broke, stage))
    }

    /// The rank's neighbours, the ranks that would have replaced them, and one that is sure to
    /// answer.
    fn witnesses(&self, rank: usize) -> BTreeSet<usize> {
        let peers = self.peers.lock();
        let nearest = [true, false].into_iter().filter_map(|way| peers.nearest(rank, way));
        let linked = peers.known.iter().find(|(_, peer)| peer.is_linked());
        let has_ended = |witness| peers.fate(witness).is_some_and(Fate::is_final);
        peers::neighbours(rank, self.size)
            .chain(nearest)
            .chain(linked.map(|(&witness, _)| witness))
            .filter(|&witness| witness != self.rank && !has_ended(witness))
            .collect()
    }

    /// What this rank sees of `rank`. If it has no link, it dials.
    pub(super) async fn testify(self: &Arc<Self>, rank: usize) -> Testimony {
        let _lease = self.lease(rank);
        let finding = |peer: &mut Peer| {
            // The link may have ended unnoticed, and would then protect a dead rank for long.
            peer.link().inspect(|link| link.send(Message::Ping));
            match (peer.fate, &peer.dialled) {
                (Some(Fate::Left), _) => Some(Testimony::Left),
                _ if peer.link().is_some() => Some(Testimony::Alive),
                (Some(Fate::Barred), _) => Some(Testimony::Unsure),
                (Some(_), _) | (_, Some(Dialled::Refused)) => Some(Testimony::Refused),
                (_, Some(Dialled::Unreached | Dialled::Failed(_))) => Some(Testimony::Unsure),
                _ => None,
            }
        };
        let finding = within(self.limit(WITNESS_LIMIT) / 2, self.until(rank, finding)).await;
        match (finding.unwrap_or(Testimony::Unsure), self.host.sign_of(rank)) {
            (Testimony::Left, _) => Testimony::Left,
            (_, Sign::Alive) => Testimony::Alive,
            (Testimony::Refused, Sign::Attached) => Testimony::Attached,
            (testimony, _) => testimony,
        }
    }
}
