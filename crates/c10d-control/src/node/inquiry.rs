//! Asking other ranks for their status, and answering them.
//!
//! Each question has a connection of its own, so asking leaves no descriptor behind.

use std::collections::BTreeSet;
use std::io;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use c10d_core::backend::GroupState;
use c10d_core::call::CallId;
use c10d_core::failure::{Cause, Departure, Suspicion};
use c10d_core::log::RankStatus;
use c10d_sys::process;
use c10d_sys::process::CloseOnFork;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::task::JoinSet;

use super::{Node, persist};
use crate::diagnosis::{self, Divergence, Replies, Reply};
use crate::handshake::{Failure, Purpose};
use crate::wire::{self, Answer, Notice, Question};

/// A rank that takes longer than this to answer counts as stopped or cut off.
const ANSWER_LIMIT: Duration = Duration::from_millis(750);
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

impl Node {
    pub(crate) async fn answer_question(
        &self,
        mut stream: CloseOnFork<TcpStream>,
    ) -> io::Result<()> {
        let Question { group: id, upto } =
            tokio::time::timeout(SURVEY_LIMIT, wire::read(&mut *stream)).await??;
        let healthy = self.groups().into_iter().filter(|group| group.failure().is_none());
        let blocked_on = healthy.flat_map(|group| group.blocked_on()).collect();
        let answer = {
            let knowledge = self.knowledge.lock();
            let is_relevant =
                |notice: &&Notice| !matches!(notice, Notice::Failed { group, .. } if *group != id);
            let status =
                knowledge.groups.get(&id).and_then(Weak::upgrade).map(|group| group.status(upto));
            Answer {
                notices: knowledge.notices.iter().filter(is_relevant).cloned().collect(),
                status,
                blocked_on,
            }
        };
        stream.write_all(&wire::encode(&answer)).await
    }

    /// Asks a rank of the job, and learns what it knows. An error means that this rank cannot ask.
    async fn ask(
        &self,
        job_rank: usize,
        question: &Question,
        limit: Duration,
    ) -> io::Result<Reply> {
        let attempt = || async {
            let mut stream = self.dial(job_rank, Purpose::Query).await?;
            // Ending with a reset keeps a long wait from filling the port range with `TIME_WAIT`.
            socket2::SockRef::from(&*stream).set_linger(Some(Duration::ZERO))?;
            stream.write_all(&wire::encode(question)).await?;
            Ok(wire::read::<Answer>(&mut *stream).await?)
        };
        match tokio::time::timeout(limit, persist(attempt)).await {
            Ok(Ok(answer)) => {
                for notice in answer.notices {
                    self.learn(notice).await;
                }
                Ok(Reply::Alive { status: answer.status, blocked_on: answer.blocked_on })
            }
            Ok(Err(Failure::Gone(_))) => {
                self.knowledge.lock().gone.insert(job_rank);
                Ok(Reply::Gone)
            }
            Ok(Err(Failure::Fatal(error) | Failure::Transient(error))) => Err(error),
            Err(_) => Ok(Reply::Silent),
        }
    }

    /// Asks a rank only to find out whether it is gone. An error means that this rank cannot ask.
    pub(crate) async fn check_presence(&self, job_rank: usize) -> io::Result<()> {
        self.ask(job_rank, &Question { group: 0, upto: 0 }, ANSWER_LIMIT).await.map(drop)
    }

    /// Asks some ranks of a group at once, and adds their replies.
    async fn survey(
        self: &Arc<Self>,
        group: &GroupState,
        own: &RankStatus,
        ranks: impl IntoIterator<Item = usize>,
        limit: Duration,
        replies: &mut Replies,
    ) -> io::Result<()> {
        let mut asked = JoinSet::new();
        for rank in ranks.into_iter().filter(|&rank| rank != group.rank()) {
            let node = self.clone();
            let job_rank = group.identity.members[rank];
            let question = Question { group: group.identity.id, upto: own.entered };
            asked.spawn(async move {
                node.ask(job_rank, &question, limit).await.map(|reply| (rank, reply))
            });
        }
        let mut outcome = Ok(());
        for result in asked.join_all().await {
            match result {
                Ok((rank, reply)) => {
                    replies.insert(rank, reply);
                }
                Err(error) if outcome.is_ok() => outcome = Err(error),
                Err(_) => {}
            }
        }
        outcome
    }

    /// The cause behind a suspicion. `None` means that there is none, or that it is known already.
    pub(crate) async fn find_cause(
        self: &Arc<Self>,
        group: &GroupState,
        call_id: CallId,
        suspicion: Suspicion,
    ) -> Option<Cause> {
        if group.failure().is_some() {
            return None;
        }
        let own = group.status(u64::MAX);
        let mut replies = Replies::new();
        match suspicion {
            Suspicion::Certain(cause) => Some(cause),
            Suspicion::Slow(rank) => {
                let probe = (group.identity.id, rank);
                if !self.knowledge.lock().probing.insert(probe) {
                    return None;
                }
                // A probe that fails is simply repeated later.
                let _ = self.survey(group, &own, [rank], ANSWER_LIMIT, &mut replies).await;
                self.knowledge.lock().probing.remove(&probe);
                let is_outside_group =
                    matches!(replies.get(&rank), Some(Reply::Alive { status: None, .. }));
                if is_outside_group && !call_id.forms_group() {
                    group.note_left(rank);
                }
                let divergence = Divergence::find(&own, &replies)?;
                Some(self.find_minority(group, &own, divergence, replies).await)
            }
            Suspicion::Disagrees { rank, stamp } => {
                // If the rank does not answer, its stamp still shows most of what differed.
                let _ = self.survey(group, &own, [rank], WITNESS_LIMIT, &mut replies).await;
                let divergence = Divergence::find(&own, &replies)
                    .or_else(|| Divergence::from_stamp(&own, rank, stamp));
                match divergence {
                    Some(divergence) => {
                        Some(self.find_minority(group, &own, divergence, replies).await)
                    }
                    None => Some(Cause::Aborted {
                        rank: group.rank(),
                        reason: format!("rank {rank} sent it data out of turn"),
                    }),
                }
            }
            Suspicion::Gone(rank) => Some(self.explain_absence(group, &own, rank).await),
            Suspicion::Expired { timeout, waiting_on, roll_call } => {
                let needs_all_ranks = call_id.seq.is_some() || call_id.forms_group();
                let mut first: BTreeSet<usize> = waiting_on.iter().copied().collect();
                if needs_all_ranks && (roll_call || group.size() <= BATCH) {
                    first.extend(group.others());
                }
                if let Err(error) = self.follow_waits(group, &own, first, &mut replies).await {
                    let reason = format!(
                        "{call_id} timed out, and it cannot find out why: {}",
                        process::explain(&error)
                    );
                    return Some(Cause::Aborted { rank: group.rank(), reason });
                }
                if let Some(divergence) = Divergence::find(&own, &replies) {
                    return Some(divergence.into_cause(group.rank(), &replies));
                }
                let members = &group.identity.members;
                let late = diagnosis::late_ranks(call_id, &waiting_on, &replies, members);
                Some(Cause::Timeout { call_id, timeout, late })
            }
        }
    }

    /// Asks `pending`, then the ranks that those are waiting for in any group, and so on.
    async fn follow_waits(
        self: &Arc<Self>,
        group: &GroupState,
        own: &RankStatus,
        mut pending: BTreeSet<usize>,
        replies: &mut Replies,
    ) -> io::Result<()> {
        let started = Instant::now();
        while !pending.is_empty() && started.elapsed() < SURVEY_LIMIT && group.failure().is_none() {
            let batch: Vec<usize> =
                std::iter::from_fn(|| pending.pop_first()).take(BATCH).collect();
            self.survey(group, own, batch.iter().copied(), ANSWER_LIMIT, replies).await?;
            let blocked_on =
                batch.iter().filter_map(|rank| replies.get(rank)).flat_map(Reply::blocked_on);
            for &job_rank in blocked_on {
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
        let started = Instant::now();
        while let Some(left) = WITNESS_LIMIT.checked_sub(started.elapsed())
            && group.failure().is_none()
        {
            let mut heard = Replies::new();
            let witnesses = group.others().filter(|&rank| rank != divergence.rank).take(WITNESSES);
            let _ = self.survey(group, own, witnesses, left, &mut heard).await;
            replies.extend(heard.into_iter().filter(|(_, reply)| reply.status().is_some()));
            divergence = Divergence::find(own, &replies).unwrap_or(divergence);
            if divergence.margin(&replies) != 0 || !divergence.has_undecided(&replies) {
                break;
            }
            tokio::time::sleep(WITNESS_LIMIT / 20).await;
        }
        divergence.into_cause(group.rank(), &replies)
    }

    /// Finds out how a rank came to be gone.
    ///
    /// The rank may only have given up because of a third rank. In that case its answer, or news
    /// that is on its way, poisons the group with the true cause before this one is declared.
    async fn explain_absence(
        self: &Arc<Self>,
        group: &GroupState,
        own: &RankStatus,
        rank: usize,
    ) -> Cause {
        let has_left = || self.knowledge.lock().left.contains(&group.identity.members[rank]);
        let mut replies = Replies::new();
        if !has_left() {
            let _ = self.survey(group, own, [rank], PROPAGATION_DELAY, &mut replies).await;
        }
        let how = match replies.get(&rank) {
            Some(Reply::Alive { status: Some(_), .. }) => Departure::Disconnected,
            Some(Reply::Alive { .. }) => Departure::Left,
            _ => {
                let started = Instant::now();
                while !has_left()
                    && started.elapsed() < PROPAGATION_DELAY
                    && group.failure().is_none()
                {
                    tokio::time::sleep(PROPAGATION_DELAY / 25).await;
                }
                if has_left() { Departure::Left } else { Departure::Vanished }
            }
        };
        Cause::Lost { rank, how }
    }

    pub(crate) async fn compare_with_witnesses(
        self: &Arc<Self>,
        group: &GroupState,
    ) -> Option<Cause> {
        let own = group.status(u64::MAX);
        let mut replies = Replies::new();
        let witnesses = group.others().take(WITNESSES);
        let _ = self.survey(group, &own, witnesses, WITNESS_LIMIT, &mut replies).await;
        let divergence = Divergence::find(&own, &replies)?;
        Some(divergence.into_cause(group.rank(), &replies))
    }
}
