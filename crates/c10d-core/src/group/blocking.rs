//! The real store, control plane and backend, as the [agreement](crate::agreement) sees them from
//! the thread that has called `shrink`.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use c10d_sys::clock::RunningTime;

use super::courier::Courier;
use super::{Job, Origin, ProcessGroup};
use crate::agreement::{Arbiter, Request, Surroundings, Survivors};
use crate::backend::{Control, GroupState};
use crate::call::Op;
use crate::failure::Cause;
use crate::{Error, Result};

/// The least time that an arbiter gets for a request, however short the deadline.
const LEAST_LIMIT: Duration = Duration::from_secs(1);
/// How often a wait for the store looks whether the rank that serves it has died. The store's client
/// would take seconds to be sure.
const GLANCE: Duration = Duration::from_millis(10);

pub(super) struct Blocking<'a> {
    parent: &'a ProcessGroup,
    courier: Courier,
    store_host: Option<usize>,
    started: Instant,
    running: RunningTime,
}

impl<'a> Blocking<'a> {
    pub(super) fn start(parent: &'a ProcessGroup, job: &Job) -> Result<Self> {
        Ok(Self {
            parent,
            courier: Courier::start(job.store.clone(), parent.group().stack_size)?,
            store_host: job.charter.store_host,
            started: Instant::now(),
            running: RunningTime::default(),
        })
    }

    fn state(&self) -> &'a GroupState {
        &self.parent.group().state
    }

    fn control(&self) -> &'a dyn Control {
        &*self.state().control
    }

    fn job_rank(&self, rank: usize) -> usize {
        self.state().identity.members[rank]
    }

    /// Waits for a reply until `is_over`, which is given the time so far.
    fn receive<T>(
        &mut self,
        reply: &mpsc::Receiver<T>,
        is_over: impl Fn(&Self, Duration) -> bool,
    ) -> Option<T> {
        let started = self.now();
        loop {
            let received = reply.recv_timeout(GLANCE);
            let waited = self.now().saturating_sub(started);
            if !matches!(received, Err(RecvTimeoutError::Timeout)) || is_over(self, waited) {
                return received.ok();
            }
        }
    }

    fn ask_store(&mut self, key: &str, request: Request, limit: Duration) -> Result<Vec<u8>> {
        let key = key.to_owned();
        let reply = self.courier.send(move |store| request.run_on(store, &key));
        let is_over = |this: &Self, waited| waited >= limit || this.has_ended(Arbiter::Store);
        self.receive(&reply, is_over).unwrap_or_else(|| {
            self.courier.abandon();
            Err(Error::unavailable(format!(
                "the store has not answered for {limit:.1?}; check the network"
            )))
        })
    }
}

impl Surroundings for Blocking<'_> {
    /// With what came of connecting it.
    type Group = (ProcessGroup, Result<()>);

    async fn request(&mut self, arbiter: Arbiter, key: &str, request: Request) -> Result<Vec<u8>> {
        let limit = self.allow_for_delay(self.parent.timeout.max(LEAST_LIMIT));
        let Arbiter::Member(host) = arbiter else { return self.ask_store(key, request, limit) };
        let (done, reply) = mpsc::channel();
        self.control().consult(host, key, request, limit, Box::new(move |it| drop(done.send(it))));
        self.receive(&reply, |_, _| false).flatten().ok_or_else(|| {
            let rank = self.state().rank_of(host);
            let name = rank.map_or("a rank outside this group".into(), |it| format!("rank {it}"));
            Error::unavailable(format!(
                "the store is lost, and {name}, which has taken its place, has not answered for {limit:.1?}; check the network"
            ))
        })
    }

    fn now(&mut self) -> Duration {
        self.running.update(self.started.elapsed())
    }

    fn has_ended(&self, arbiter: Arbiter) -> bool {
        let host = if let Arbiter::Member(rank) = arbiter { Some(rank) } else { self.store_host };
        host.is_some_and(|host| self.control().is_gone(host))
    }

    fn allow_for_delay(&self, limit: Duration) -> Duration {
        self.control().allow_for_delay(limit)
    }

    fn is_gone(&self, rank: usize) -> bool {
        self.control().is_gone(self.job_rank(rank))
    }

    fn is_barred(&self, rank: usize) -> bool {
        self.control().is_barred(self.job_rank(rank))
    }

    fn ping(&self, rank: usize) {
        self.control().ping(self.job_rank(rank));
    }

    fn set_choosing(&self, arbiter: Arbiter, is_choosing: bool) {
        self.control().set_shrinking(self.state(), arbiter, is_choosing);
    }

    fn announce_successor(&self, token: u64) {
        self.control().announce_successor(self.state().identity.id, token);
    }

    fn successors(&self) -> Vec<u64> {
        self.control().successors(self.state().identity.id)
    }

    async fn check_links(&mut self, ranks: &[usize], limit: Duration) -> Vec<usize> {
        let job_ranks = ranks.iter().map(|&rank| self.job_rank(rank)).collect();
        let (done, reply) = mpsc::channel();
        self.control().check_links(job_ranks, limit, Box::new(move |it| drop(done.send(it))));
        // There is no reply if the job has been closed, and then the group cannot form either.
        let unreached = self.receive(&reply, |_, _| false).unwrap_or_default();
        unreached.into_iter().filter_map(|job_rank| self.state().rank_of(job_rank)).collect()
    }

    fn disown(&self, (group, _): &Self::Group) {
        group.disown();
    }

    async fn form(
        &mut self,
        arbiter: Arbiter,
        round: u64,
        survivors: &Survivors,
    ) -> Result<(Self::Group, Option<Cause>)> {
        let (ranks, progress) = survivors.iter().map(|(&rank, &progress)| (rank, progress)).unzip();
        let succession = self.parent.group().succession.next(arbiter);
        let child = self.parent.child(Op::Shrink, round, Origin { ranks, progress }, succession)?;
        let connected = child.connect(Op::Shrink, None);
        let cause = child.group().state.failure().filter(|_| connected.is_err()).cloned();
        Ok(((child, connected), cause))
    }
}
