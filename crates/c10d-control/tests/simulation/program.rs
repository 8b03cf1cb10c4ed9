//! What each simulated rank runs: calls until its group fails or they are done, then `shrink`.
//!
//! The data plane is a model. A call needs one partner, at another distance each time, and ends once
//! that partner has entered it and can be reached.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use c10d_control::plane::Plane;
use c10d_core::agreement::{
    Agreement, Arbiter, Ending, Progress, Request, Setback, Standing, Surroundings, Survivors,
    Table, Terms,
};
use c10d_core::backend::{Control, GroupState};
use c10d_core::call::{CallId, Op, Signature};
use c10d_core::failure::{Cause, Suspicion};
use c10d_core::ranks::{Identity, distances};
use c10d_core::{Error, Result};
use c10d_kernels::DType;
use c10d_sys::clock::RunningTime;
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};
use tokio::time::{Instant, sleep, timeout};

use crate::network::Network;
use crate::scenario::StoreFate;

pub(crate) const DEADLINE: Duration = Duration::from_secs(8);
/// How long the client of a store that has died tries to connect again.
const REFUSAL_LIMIT: Duration = Duration::from_secs(2);
const CALLS: u64 = 50;
const STEP: Duration = RunningTime::STEP;

/// How a rank fared.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Story {
    pub(crate) has_started: bool,
    /// The world's failure, and when it came after the start.
    pub(crate) failure: Option<(Cause, Duration)>,
    pub(crate) end: Option<End>,
    /// The failure of the group that it went on in.
    pub(crate) later_failure: Option<Cause>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum End {
    WentOn {
        round: u64,
        members: Vec<usize>,
    },
    Failed,
    Excluded,
    /// It could not rule out that others go on.
    GaveUp,
}

/// What the ranks share, besides their control planes' connections.
pub(crate) struct Job {
    pub(crate) network: Arc<Network>,
    pub(crate) started: Instant,
    pub(crate) stories: Mutex<Vec<Story>>,
    pub(crate) store: Mutex<Table>,
    pub(crate) has_lost_store: AtomicBool,
    /// The last call that each rank has entered.
    entered: Mutex<Vec<u64>>,
    /// The ranks that have begun to form each round's group.
    forming: Mutex<BTreeMap<u64, BTreeSet<usize>>>,
}

impl Job {
    pub(crate) fn new(network: Arc<Network>) -> Arc<Self> {
        let size = network.scenario.size;
        Arc::new(Self {
            network,
            started: Instant::now(),
            stories: Mutex::new(vec![Story::default(); size]),
            store: Mutex::default(),
            entered: Mutex::new(vec![0; size]),
            forming: Mutex::default(),
            has_lost_store: false.into(),
        })
    }

    /// If `rank` cannot reach the store now, how long its client would keep trying.
    fn store_trouble(&self, rank: usize) -> Option<Duration> {
        let scenario = &self.network.scenario;
        match scenario.store {
            StoreFate::Dies(_) => {
                self.has_lost_store.load(Ordering::Relaxed).then_some(REFUSAL_LIMIT)
            }
            StoreFate::OnHost(host) => {
                let neighbour = (0..scenario.size).find(|&other| scenario.host(other) == host)?;
                self.network.is_cut(rank, neighbour).then_some(DEADLINE)
            }
            StoreFate::Safe => None,
        }
    }
}

pub(crate) struct Rank {
    job: Arc<Job>,
    plane: Arc<Plane>,
    world: Arc<GroupState>,
    running: RunningTime,
}

fn new_group(
    plane: &Arc<Plane>,
    id: u64,
    own: usize,
    members: Vec<usize>,
) -> (Arc<GroupState>, Arc<Notify>) {
    let rank = members.binary_search(&own).unwrap();
    let group = GroupState::new(Identity { id, name: String::new(), rank, members }, plane.clone());
    let failed = Arc::new(Notify::new());
    let signal = failed.clone();
    group.on_failure(move || signal.notify_one());
    (group, failed)
}

pub(crate) async fn run(job: Arc<Job>, plane: Arc<Plane>, own: usize) {
    let size = job.network.scenario.size;
    let (world, failed) = new_group(&plane, 0, own, (0..size).collect());
    let mut rank = Rank {
        job: job.clone(),
        plane: plane.clone(),
        world: world.clone(),
        running: RunningTime::default(),
    };
    let work = async {
        plane.clone().link_neighbours().await.unwrap();
        job.stories.lock()[own].has_started = true;
        let distances: Vec<usize> = distances(size).collect();
        for seq in 1..=CALLS {
            world.enter(Signature::message(Op::AllReduce, DType::F32, 1));
            job.entered.lock()[own] = seq;
            let partner = (own + distances[seq as usize % distances.len()]) % size;
            let awaited = || {
                (job.entered.lock()[partner] < seq || !job.network.connects(own, partner))
                    .then_some(partner)
            };
            sleep(STEP).await;
            rank.wait(&world, CallId { op: Op::AllReduce, seq: Some(seq) }, awaited).await;
        }
        let cause = Cause::Aborted { rank: own, reason: "it is done".into() };
        plane.investigate(world.clone(), Op::Abort.into(), Suspicion::Certain(cause));
    };
    unless_failed(&failed, async {
        work.await;
        std::future::pending().await
    })
    .await;
    job.stories.lock()[own].failure =
        Some((world.failure().unwrap().clone(), job.started.elapsed()));

    let needs_majority = job.network.scenario.needs_majority;
    let members = (0..size).collect();
    let terms = Terms { group: 0, rank: own, members, timeout: DEADLINE, needs_majority };
    let mut standing = Standing::new(Arbiter::Store);
    let agreement = Agreement::new(&terms, &mut rank, &mut standing, Progress::default(), None);
    let ending = agreement.run(world.failure()).await;
    job.stories.lock()[own].end = Some(match &ending {
        Ok(Ending::Formed(group) | Ending::Rumoured(group)) => {
            End::WentOn { round: group.identity.id - 1, members: group.identity.members.clone() }
        }
        Ok(Ending::Failed(_)) => End::Failed,
        Ok(Ending::Excluded) => End::Excluded,
        Err(Setback::ArbiterLost(_) | Setback::NoQuorum(_)) => End::GaveUp,
        Err(Setback::Other(error)) => panic!("{error}"),
    });
    if let Ok(Ending::Formed(group) | Ending::Rumoured(group)) = &ending {
        let failed = Arc::downgrade(group);
        group.on_failure(move || {
            job.stories.lock()[own].later_failure = failed.upgrade().unwrap().failure().cloned();
        });
    }
    // The groups stay open until the process ends.
    std::future::pending().await
}

async fn unless_failed(failed: &Notify, task: impl Future<Output = ()>) {
    tokio::select! {
        biased;
        () = failed.notified() => {}
        () = task => {}
    }
}

impl Rank {
    /// Waits as a backend does, until no rank of the group is `awaited`. After a fault it waits for
    /// ever.
    async fn wait(
        &self,
        group: &Arc<GroupState>,
        call_id: CallId,
        awaited: impl Fn() -> Option<usize>,
    ) {
        let network = &self.job.network;
        for step in 0.. {
            let Some(rank) = awaited() else { return group.set_waiting_on(Vec::new()) };
            let job_rank = group.identity.members[rank];
            let has_ended = network.state().processes[job_rank].ended.is_some()
                || network.is_barred(self.world.rank(), job_rank);
            let suspicion = if has_ended && !network.is_cut(self.world.rank(), job_rank) {
                Suspicion::Severed(rank)
            } else if STEP * step >= DEADLINE {
                Suspicion::Expired { timeout: DEADLINE, waiting_on: vec![rank], roll_call: false }
            } else {
                if step % 4 == 1 {
                    group.set_waiting_on(vec![rank]);
                    self.plane.investigate(
                        group.clone(),
                        call_id,
                        Suspicion::Slow { rank, is_idle: false },
                    );
                }
                sleep(STEP).await;
                continue;
            };
            self.plane.investigate(group.clone(), call_id, suspicion);
            std::future::pending::<()>().await;
        }
    }

    /// Sleeps, and keeps the running time.
    async fn pause(&mut self, length: Duration) {
        self.during(sleep(length)).await;
    }

    async fn during<T>(&mut self, task: impl Future<Output = T>) -> T {
        let mut task = std::pin::pin!(task);
        loop {
            let outcome = timeout(STEP, &mut task).await;
            self.now();
            if let Ok(value) = outcome {
                return value;
            }
        }
    }
}

impl Surroundings for Rank {
    type Group = Arc<GroupState>;

    async fn request(&mut self, arbiter: Arbiter, key: &str, request: Request) -> Result<Vec<u8>> {
        let lost = || Error::unavailable("the arbiter is lost");
        if let Arbiter::Member(host) = arbiter {
            let (done, reply) = oneshot::channel();
            let limit = self.allow_for_delay(DEADLINE);
            self.plane.consult(host, key, request, limit, Box::new(|value| drop(done.send(value))));
            return self.during(reply).await.unwrap().ok_or_else(lost);
        }
        let (network, own) = (self.job.network.clone(), self.world.rank());
        let one_way = network.scenario.round_trip / 2;
        // A request and its reply each wait for the store to be reachable, until the deadline.
        let travel = async |rank: &mut Self| {
            let started = rank.now();
            rank.pause(one_way).await;
            while let Some(patience) = rank.job.store_trouble(own) {
                if rank.now() - started >= patience {
                    return Err(lost());
                }
                rank.pause(STEP).await;
            }
            Ok(())
        };
        if let Request::Await(limit) = request {
            self.pause(limit).await;
        }
        travel(self).await?;
        let value = self.job.store.lock().serve(key, request);
        travel(self).await.map(|()| value)
    }

    fn has_ended(&self, arbiter: Arbiter) -> bool {
        matches!(arbiter, Arbiter::Member(rank) if self.plane.is_gone(rank))
    }

    fn now(&mut self) -> Duration {
        self.running.update(self.job.started.elapsed())
    }

    fn allow_for_delay(&self, limit: Duration) -> Duration {
        self.plane.allow_for_delay(limit)
    }

    fn is_gone(&self, rank: usize) -> bool {
        self.plane.is_gone(rank)
    }

    fn is_barred(&self, rank: usize) -> bool {
        self.plane.is_barred(rank)
    }

    fn ping(&self, rank: usize) {
        self.plane.ping(rank);
    }

    fn set_choosing(&self, arbiter: Arbiter, is_choosing: bool) {
        self.plane.set_shrinking(&self.world, arbiter, is_choosing);
    }

    fn announce_successor(&self, token: u64) {
        self.plane.announce_successor(0, token);
    }

    fn successors(&self) -> Vec<u64> {
        self.plane.successors(0)
    }

    async fn check_links(&mut self, ranks: &[usize], limit: Duration) -> Vec<usize> {
        let (done, unreached) = oneshot::channel();
        self.plane.check_links(ranks.to_vec(), limit, Box::new(|ranks| drop(done.send(ranks))));
        self.during(unreached).await.unwrap()
    }

    fn disown(&self, group: &Self::Group) {
        self.plane.announce_successor(group.identity.id, u64::MAX);
    }

    async fn form(
        &mut self,
        _: Arbiter,
        round: u64,
        ranks: &Survivors,
    ) -> Result<(Self::Group, Option<Cause>)> {
        let own = self.world.rank();
        let (group, failed) =
            new_group(&self.plane, round + 1, own, ranks.keys().copied().collect());
        self.job.forming.lock().entry(round).or_default().insert(own);
        let members = &group.identity.members;
        let awaited = || {
            let forming = &self.job.forming.lock()[&round];
            if forming.len() < members.len() {
                return members.iter().position(|member| !forming.contains(member));
            }
            let mut partners =
                distances(members.len()).map(|distance| (group.rank() + distance) % members.len());
            partners.find(|&partner| !self.job.network.connects(own, members[partner]))
        };
        let mut is_connected = false;
        unless_failed(&failed, async {
            Rank::wait(self, &group, Op::Shrink.into(), awaited).await;
            is_connected = true;
        })
        .await;
        let cause = group.failure().filter(|_| !is_connected).cloned();
        Ok((group, cause))
    }
}
