//! From what a call has noticed to the cause that all ranks will name.

use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use c10d_core::backend::{Control, GroupState};
use c10d_core::call::{CallId, Op, Stamp};
use c10d_core::failure::{Cause, Departure, Suspicion};
use c10d_core::log::RankStatus;
use c10d_sys::host::SILENCE_LIMIT;
use c10d_sys::process;
use futures_util::future::join_all;
use tokio::time::sleep;

use super::Plane;
use super::liveness::VERDICT_LIMIT;
use super::peers::{Dialled, Fate};
use super::questions::ANSWER_LIMIT;
use super::time::within;
use crate::diagnosis::{self, Divergence, Replies, Reply};
use crate::wire::{Answer, Question};

/// How long to wait for witnesses: further ranks, whose calls show which of two ranks that disagree
/// is in the minority.
const WITNESS_LIMIT: Duration = Duration::from_millis(200);
const WITNESSES: usize = 6;
/// How long news of a death, or of what made a rank leave, may take to cross the job.
const PROPAGATION_DELAY: Duration = Duration::from_millis(250);
/// How many ranks are asked at once. In a group no larger, a timeout asks them all.
const BATCH: usize = 64;
/// When a timeout stops following the chain of waiting ranks, and names those it has found.
const SURVEY_LIMIT: Duration = Duration::from_secs(5);
/// How long a call waits for a rank that is shrinking a group which this rank is not in. That
/// shrink does not need this rank, and may soon be over.
const OUTSIDER_WAIT: Duration = Duration::from_secs(1);

fn question(group: &GroupState, own: &RankStatus) -> Question {
    Question { group: group.identity.id, upto: own.entered, is_brief: false }
}

impl Plane {
    /// The cause behind a suspicion. `None` means that there is none, or that it is known already.
    pub(super) async fn find_cause(
        self: &Arc<Self>,
        group: &GroupState,
        call_id: CallId,
        suspicion: Suspicion,
    ) -> Option<Cause> {
        if group.failure().is_some() {
            return None;
        }
        let lost = |rank, how| Some(Cause::Lost { rank, how });
        match suspicion {
            Suspicion::Certain(cause) => Some(cause),
            Suspicion::Slow { rank, is_idle } => self.probe(group, call_id, rank, is_idle).await,
            Suspicion::Disagrees { rank, stamp } => {
                Some(self.explain_stamp(group, rank, stamp).await)
            }
            Suspicion::Gone(rank) => lost(rank, self.explain_absence(group, rank, false).await),
            Suspicion::Severed(rank) => lost(rank, self.explain_absence(group, rank, true).await),
            Suspicion::AllGone => {
                // If a rank gave up for a reason, or died, that news comes first.
                let rank = group.others().next()?;
                self.explain_absence(group, rank, false).await;
                lost(rank, Departure::AllLeft)
            }
            Suspicion::Expired { timeout, waiting_on, roll_call } => {
                Some(self.explain_timeout(group, call_id, timeout, &waiting_on, roll_call).await)
            }
        }
    }

    /// Asks some ranks of a group at once. It leaves out those that this rank cannot ask.
    async fn survey(
        self: &Arc<Self>,
        group: &GroupState,
        own: &RankStatus,
        ranks: impl IntoIterator<Item = usize>,
        base_limit: Duration,
    ) -> Replies {
        let ask = |rank: usize| async move {
            let reply = self.ask(group.identity.members[rank], question(group, own), base_limit);
            Some((rank, reply.await.ok()?))
        };
        let asked: Vec<_> =
            ranks.into_iter().filter(|&rank| rank != group.rank()).map(ask).collect();
        join_all(asked).await.into_iter().flatten().collect()
    }

    /// Checks whether there is any point in waiting for a rank. A probe that fails is simply
    /// repeated later.
    async fn probe(
        self: &Arc<Self>,
        group: &GroupState,
        call_id: CallId,
        rank: usize,
        is_idle: bool,
    ) -> Option<Cause> {
        let job_rank = group.identity.members[rank];
        if self.peers.lock().get(job_rank).outage >= SILENCE_LIMIT {
            return Some(Cause::Lost { rank, how: Departure::Unreachable });
        }
        if !self.probing.lock().insert((group.identity.id, rank)) {
            return None;
        }
        let own = group.status(u64::MAX);
        let lease = self.lease(job_rank);
        let brief = Question { is_brief: true, ..question(group, &own) };
        let reply = self.ask(job_rank, brief, ANSWER_LIMIT).await;
        self.probing.lock().remove(&(group.identity.id, rank));
        self.linger(job_rank);
        drop(lease);

        let answer = reply.ok()?.into_answer()?;
        if answer.status.is_none() && !call_id.forms_group() {
            group.note_left(rank);
        }
        let is_away = !is_idle && self.is_kept_by_shrink(group, call_id, &answer);
        let mut replies = Replies::from([(rank, Reply::Alive(answer))]);
        if let Some(divergence) = Divergence::find(&own, &replies) {
            // The first call that differs may be an earlier one.
            let whole = self.survey(group, &own, [rank], WITNESS_LIMIT).await;
            replies.extend(whole.into_iter().filter(|(_, reply)| reply.status().is_some()));
            let divergence = Divergence::find(&own, &replies).unwrap_or(divergence);
            return Some(self.find_minority(group, &own, divergence, replies).await);
        }
        is_away.then_some(Cause::Shrinking { rank, elsewhere: true })
    }

    /// Whether a rank has gone into `shrink` instead of this call. It would wait there for this
    /// rank, which would wait here for it.
    fn is_kept_by_shrink(&self, group: &GroupState, call_id: CallId, answer: &Answer) -> bool {
        let entered = answer.status.as_ref().map(|status| status.entered);
        if call_id.op == Op::Close || call_id.seq.is_some_and(|seq| entered >= Some(seq)) {
            return false;
        }
        let outsider_wait = self.limit(OUTSIDER_WAIT);
        let knowledge = self.knowledge.lock();
        answer.shrinking.iter().any(|(id, arbiter, duration)| match knowledge.shrinks.get(id) {
            _ if *id == group.identity.id => false,
            // It has lost the arbiter before it heard which group to form.
            Some(own) => call_id.op == Op::Shrink && own.arbiter != *arbiter,
            None => knowledge.groups.contains_key(id) || *duration > outsider_wait,
        })
    }

    async fn explain_stamp(
        self: &Arc<Self>,
        group: &GroupState,
        rank: usize,
        stamp: Stamp,
    ) -> Cause {
        let own = group.status(u64::MAX);
        let replies = self.survey(group, &own, [rank], WITNESS_LIMIT).await;
        // If the rank does not answer, its stamp still shows most of what differed.
        match Divergence::find(&own, &replies).or_else(|| Divergence::from_stamp(&own, rank, stamp))
        {
            Some(divergence) => self.find_minority(group, &own, divergence, replies).await,
            None => Cause::Aborted {
                rank: group.rank(),
                reason: format!("rank {rank} sent it data out of turn"),
            },
        }
    }

    async fn explain_timeout(
        self: &Arc<Self>,
        group: &GroupState,
        call_id: CallId,
        timeout: Duration,
        waiting_on: &[usize],
        roll_call: bool,
    ) -> Cause {
        let own = group.status(u64::MAX);
        let needs_all_ranks = call_id.seq.is_some() || call_id.forms_group();
        let mut first: BTreeSet<usize> = waiting_on.iter().copied().collect();
        if needs_all_ranks && (roll_call || group.size() <= BATCH) {
            first.extend(group.others());
        }
        first.remove(&group.rank());
        let mut replies = Replies::new();
        let survey = self.follow_waits(group, &own, first, &mut replies);
        if let Some(Err(error)) = within(self.limit(SURVEY_LIMIT), survey).await {
            let reason = format!(
                "{call_id} timed out, and it cannot find out why: {}",
                process::explain(&error)
            );
            return Cause::Aborted { rank: group.rank(), reason };
        }
        if let Some(divergence) = Divergence::find(&own, &replies) {
            return divergence.into_cause(group.rank(), &replies);
        }
        let unheard = self.answer(question(group, &own)).unheard;
        let late = diagnosis::late_ranks(call_id, &group.identity, waiting_on, &unheard, &replies);
        Cause::Timeout { call_id, timeout, late }
    }

    /// Asks `pending`, then the ranks that those are waiting for in any group, and so on.
    async fn follow_waits(
        self: &Arc<Self>,
        group: &GroupState,
        own: &RankStatus,
        mut pending: BTreeSet<usize>,
        replies: &mut Replies,
    ) -> Result<(), Arc<io::Error>> {
        while !pending.is_empty() && group.failure().is_none() {
            let batch: Vec<usize> =
                std::iter::from_fn(|| pending.pop_first()).take(BATCH).collect();
            let ask = |&rank: &usize| {
                self.ask_by_any_path(group.identity.members[rank], question(group, own))
            };
            for (&rank, reply) in batch.iter().zip(join_all(batch.iter().map(ask)).await) {
                replies.insert(rank, reply?);
            }
            for &job_rank in batch.iter().flat_map(|rank| replies[rank].blocked_on()) {
                if let Some(rank) = group.rank_of(job_rank)
                    && rank != group.rank()
                    && !replies.contains_key(&rank)
                {
                    pending.insert(rank);
                }
            }
        }
        Ok(())
    }

    /// Asks witnesses which side of a divergence is in the minority, and blames that side.
    async fn find_minority(
        self: &Arc<Self>,
        group: &GroupState,
        own: &RankStatus,
        mut divergence: Divergence,
        mut replies: Replies,
    ) -> Cause {
        let started = tokio::time::Instant::now();
        while let Some(left) = WITNESS_LIMIT.checked_sub(started.elapsed())
            && group.failure().is_none()
        {
            let other = divergence.rank;
            let witnesses = group.others().filter(|&rank| rank != other).take(WITNESSES);
            let heard = self.survey(group, own, witnesses, left).await;
            replies.extend(heard.into_iter().filter(|(_, reply)| reply.status().is_some()));
            divergence = Divergence::find(own, &replies).unwrap_or(divergence);
            if divergence.margin(&replies) != 0 || !divergence.has_undecided(&replies) {
                break;
            }
            sleep(WITNESS_LIMIT / 20).await;
        }
        divergence.into_cause(group.rank(), &replies)
    }

    /// Finds out why a rank is missing, given whether the data connection to it `has_broken`.
    ///
    /// The rank may only have given up because of a third rank. In that case its answer, or news
    /// that is on its way, poisons the group with the true cause before this one is declared.
    async fn explain_absence(
        self: &Arc<Self>,
        group: &GroupState,
        rank: usize,
        has_broken: bool,
    ) -> Departure {
        let job_rank = group.identity.members[rank];
        let question = Question { group: group.identity.id, upto: 0, is_brief: true };
        let mut reply = self.ask(job_rank, question, ANSWER_LIMIT).await;
        let is_refusing = matches!(self.peers.lock().get(job_rank).dialled, Some(Dialled::Refused));
        if is_refusing && matches!(reply, Ok(Reply::Silent)) {
            reply = self.ask(job_rank, question, self.limit(VERDICT_LIMIT)).await;
        }
        match reply {
            Ok(Reply::Alive(Answer { status: Some(_), .. })) => {
                Departure::Disconnected(group.rank())
            }
            Ok(Reply::Alive(_)) => Departure::Left,
            Ok(Reply::Gone) if self.peers.lock().fate(job_rank) == Some(Fate::Left) => {
                Departure::Left
            }
            Ok(Reply::Gone) => {
                sleep(self.limit(PROPAGATION_DELAY)).await;
                Departure::Vanished
            }
            Ok(Reply::Silent) | Err(_) if has_broken && !self.is_gone(job_rank) => {
                Departure::Disconnected(group.rank())
            }
            Ok(Reply::Silent) | Err(_) => Departure::Vanished,
        }
    }

    pub(super) async fn compare_with_witnesses(
        self: &Arc<Self>,
        group: &GroupState,
    ) -> Option<Cause> {
        let own = group.status(u64::MAX);
        let replies = self.survey(group, &own, group.others().take(WITNESSES), WITNESS_LIMIT).await;
        let divergence = Divergence::find(&own, &replies)?;
        Some(divergence.into_cause(group.rank(), &replies))
    }
}
