//! A job and its faults, drawn from a seed.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use c10d_core::backend::Control;
use rand::rngs::Xoshiro256PlusPlus;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use tokio::time::sleep;

use crate::network::{Cut, Network};
use crate::program::{self, DEADLINE, Job, Story};

/// How long a job may take before it counts as hung.
const LONGEST_RUN: Duration = Duration::from_secs(300);

/// A fault that passes, and that should cost nothing.
#[derive(Clone, Debug)]
pub(crate) enum Hiccup {
    /// This share of a rank's connections is reset.
    Reset(usize, f64),
    Refusal(usize),
    /// A rank's host is cut off from the others.
    Outage(usize),
    Stop(usize),
    /// All ranks are stopped, for longer than the deadline.
    Suspension,
}

/// The fault that the job cannot go on with.
#[derive(Clone, Debug)]
pub(crate) enum Harm {
    None,
    Death(usize),
    /// The second rank dies this much later, when the others are shrinking or have just done so.
    TwoDeaths(usize, usize, Duration),
    Exit(usize),
    /// The rank is stopped until long after the others have gone on.
    Stop(usize),
    /// The rank's connections are reset, and new ones rejected both ways. It still has the store.
    Firewall(usize),
    /// The hosts below this one lose the others.
    Split(usize),
    /// These two hosts lose each other.
    CutLink(usize, usize),
}

impl Harm {
    pub(crate) const KINDS: usize = 8;

    pub(crate) fn name(&self) -> String {
        format!("{self:?}").split('(').next().unwrap().into()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum StoreFate {
    /// All ranks always reach it.
    Safe,
    /// It is lost to the ranks that are cut off from this host.
    OnHost(usize),
    /// This long after the first rank has failed, and so in the midst of the agreement.
    Dies(Duration),
}

#[derive(Clone, Debug)]
pub(crate) struct Scenario {
    pub(crate) seed: u64,
    pub(crate) size: usize,
    ranks_per_host: usize,
    pub(crate) round_trip: Duration,
    /// Whether ranks that are next to each other have a data connection as a sign of life.
    pub(crate) has_data_sockets: bool,
    /// Each with its start and its length.
    pub(crate) hiccups: Vec<(Hiccup, Duration, Duration)>,
    pub(crate) harm: Harm,
    pub(crate) harm_at: Duration,
    pub(crate) store: StoreFate,
    pub(crate) needs_majority: bool,
}

/// What came of a scenario.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Run {
    pub(crate) stories: Vec<Story>,
    /// The living ranks that no other could have told from dead ones.
    pub(crate) looked_dead: Vec<usize>,
    /// The ranks that any rank took for gone when the job was about to finish.
    pub(crate) taken_for_gone: Vec<usize>,
    /// Whether any rank took itself to be behind a firewall then.
    pub(crate) has_felt_barred: bool,
    pub(crate) keys: Vec<String>,
    connections: u64,
}

impl Scenario {
    pub(crate) fn draw(seed: u64, size: Option<usize>) -> Self {
        let random = &mut Xoshiro256PlusPlus::seed_from_u64(seed);
        let largest = if random.random_bool(0.9) { 8 } else { 24 };
        let size = size.unwrap_or(random.random_range(2..=largest));
        let ranks_per_host = if random.random() { 1 } else { random.random_range(1..size.min(9)) };
        let hosts = size.div_ceil(ranks_per_host);
        let round_trip = Duration::from_millis(*[0, 2, 2, 20, 150].choose(random).unwrap());
        let millis = |random: &mut Xoshiro256PlusPlus, most| {
            Duration::from_millis(random.random_range(0..most))
        };

        // Most hiccups strike one rank, since it is together that they look like a death.
        let unlucky = random.random_range(0..size);
        let hiccup = |random: &mut Xoshiro256PlusPlus| {
            let rank = if random.random_bool(0.7) { unlucky } else { random.random_range(0..size) };
            let (hiccup, length) = match random.random_range(0..20) {
                0..4 => (Hiccup::Reset(rank, 1.0), Duration::ZERO),
                4..8 => (Hiccup::Reset(rank, 0.5), Duration::ZERO),
                8..13 => (Hiccup::Refusal(rank), millis(random, 1500)),
                13..16 => (Hiccup::Outage(rank), millis(random, 1000)),
                16..19 => (Hiccup::Stop(rank), millis(random, 1000)),
                _ => (Hiccup::Suspension, DEADLINE + millis(random, 20_000)),
            };
            (hiccup, millis(random, 3000), length)
        };
        let hiccups = (0..random.random_range(0..5)).map(|_| hiccup(random)).collect();

        let rank = random.random_range(0..size);
        let host = random.random_range(0..hosts);
        let harm = match random.random_range(0..10) {
            0..2 => Harm::Death(rank),
            2 if size > 2 => {
                let second = (rank + random.random_range(1..size)) % size;
                Harm::TwoDeaths(rank, second, round_trip.mul_f64(random.random_range(0.0..30.0)))
            }
            3 => Harm::Exit(rank),
            4 => Harm::Stop(rank),
            5 => Harm::Split(random.random_range(1..hosts)),
            6 => Harm::CutLink(host, (host + random.random_range(1..hosts)) % hosts),
            7 if size > 2 && hosts == size => Harm::Firewall(rank),
            _ => Harm::None,
        };
        // The ranks have linked up by then, unless a hiccup is in the way.
        let harm_at = round_trip * 5 + Duration::from_millis(10) + millis(random, 2500);
        let has_data_sockets = random.random();
        let store = match random.random_range(0..4) {
            0 => StoreFate::OnHost(random.random_range(0..hosts)),
            1 => StoreFate::Dies(round_trip.mul_f64(random.random_range(0.0..25.0))),
            _ => StoreFate::Safe,
        };
        let needs_majority = random.random_bool(0.25);
        Self {
            seed,
            size,
            ranks_per_host,
            round_trip,
            has_data_sockets,
            hiccups,
            harm,
            harm_at,
            store,
            needs_majority,
        }
    }

    pub(crate) fn host(&self, rank: usize) -> usize {
        rank / self.ranks_per_host
    }

    pub(crate) fn are_neighbours(&self, a: usize, b: usize) -> bool {
        a.abs_diff(b).is_power_of_two() || (self.size - a.abs_diff(b)).is_power_of_two()
    }

    pub(crate) fn kills(&self, rank: usize) -> bool {
        match self.harm {
            Harm::Death(victim) => rank == victim,
            Harm::TwoDeaths(first, second, _) => rank == first || rank == second,
            _ => false,
        }
    }

    fn cut(&self, is_left: impl Fn(usize) -> bool, is_right: impl Fn(usize) -> bool) -> Cut {
        let hosts = 0..=self.host(self.size - 1);
        [hosts.clone().map(is_left).collect(), hosts.map(is_right).collect()]
    }

    pub(crate) fn run(&self) -> Run {
        let mut builder = tokio::runtime::Builder::new_current_thread();
        let runtime = builder.enable_time().start_paused(true).build().unwrap();
        let network = Network::new(self);
        let run = runtime.block_on(self.direct(&network));
        drop(runtime);
        network.dismantle();
        run
    }

    async fn direct(&self, network: &Arc<Network>) -> Run {
        let job = Job::new(network.clone());
        let planes: Vec<_> = (0..self.size).map(|rank| network.start_plane(rank)).collect();
        for (rank, plane) in planes.iter().enumerate() {
            network.spawn(rank, Box::pin(program::run(job.clone(), plane.clone(), rank)));
        }
        let hiccups: Vec<_> = self
            .hiccups
            .iter()
            .cloned()
            .map(|it| tokio::spawn(pass(network.clone(), it)))
            .collect();

        if let StoreFate::Dies(delay) = self.store {
            let job = job.clone();
            tokio::spawn(async move {
                while job.stories.lock().iter().all(|story| story.failure.is_none()) {
                    sleep(Duration::from_millis(5)).await;
                }
                sleep(delay).await;
                job.has_lost_store.store(true, Ordering::Relaxed);
            });
        }

        sleep(self.harm_at).await;
        // A job that never starts has no group to shrink. But it must notice a death.
        let is_starting = |story: &Story| !story.has_started && story.failure.is_none();
        while !matches!(self.harm, Harm::Death(_)) && job.stories.lock().iter().any(is_starting) {
            assert!(job.started.elapsed() < LONGEST_RUN, "the job did not start");
            sleep(Duration::from_millis(10)).await;
        }
        let mut stopped = None;
        match self.harm {
            Harm::None => {}
            Harm::Death(rank) => network.end(rank),
            Harm::TwoDeaths(first, second, gap) => {
                network.end(first);
                sleep(gap).await;
                network.end(second);
            }
            Harm::Exit(rank) => planes[rank].shutdown(),
            Harm::Stop(rank) => {
                network.state().processes[rank].stops += 1;
                stopped = Some(rank);
            }
            Harm::Firewall(rank) => {
                network.state().barred = Some(rank);
                network.reset(rank, 1.0);
            }
            Harm::Split(first) => network.cut(self.cut(|host| host < first, |host| host >= first)),
            Harm::CutLink(a, b) => network.cut(self.cut(|host| host == a, |host| host == b)),
        }
        for hiccup in hiccups {
            hiccup.await.unwrap();
        }

        let all_ended_but = async |except: Option<usize>| {
            let has_ended = |rank: usize| {
                job.stories.lock()[rank].end.is_some()
                    || network.state().processes[rank].ended.is_some()
            };
            while job.started.elapsed() < LONGEST_RUN
                && !(0..self.size).all(|rank| Some(rank) == except || has_ended(rank))
            {
                sleep(Duration::from_millis(200)).await;
            }
        };
        all_ended_but(stopped).await;
        if let Some(rank) = stopped {
            sleep(Duration::from_secs(self.seed % 60)).await;
            network.resume(rank);
            all_ended_but(None).await;
        }

        let is_gone = |&rank: &usize| {
            planes.iter().any(|plane| plane.is_gone(rank) && !plane.is_barred(rank))
        };
        let taken_for_gone = (0..self.size).filter(is_gone).collect();
        let has_felt_barred =
            planes.iter().any(|plane| (0..self.size).any(|it| plane.is_barred(it)));

        // Whatever a barred rank has concluded must do no harm once it is heard again.
        if network.state().barred.take().is_some() {
            sleep(Duration::from_secs(2)).await;
        }

        // The ranks finish at about the same time, and none of that may look like a death.
        for plane in &planes {
            plane.shutdown();
            sleep(self.round_trip / 8).await;
        }
        sleep(Duration::from_secs(5)).await;
        let state = network.state();
        Run {
            stories: job.stories.lock().clone(),
            looked_dead: (0..self.size)
                .filter(|&rank| state.processes[rank].has_looked_dead)
                .collect(),
            taken_for_gone,
            has_felt_barred,
            keys: job.store.lock().0.keys().cloned().collect(),
            connections: state.connections,
        }
    }
}

async fn pass(network: Arc<Network>, (hiccup, start, length): (Hiccup, Duration, Duration)) {
    let scenario = &network.scenario;
    sleep(start).await;
    let stop = async |ranks: std::ops::Range<usize>| {
        ranks.clone().for_each(|rank| network.state().processes[rank].stops += 1);
        sleep(length).await;
        ranks.for_each(|rank| network.resume(rank));
    };
    match hiccup {
        Hiccup::Reset(rank, share) => network.reset(rank, share),
        Hiccup::Refusal(rank) => {
            network.state().processes[rank].refusals += 1;
            sleep(length).await;
            network.state().processes[rank].refusals -= 1;
        }
        Hiccup::Outage(rank) => {
            let cut = scenario
                .cut(|host| host == scenario.host(rank), |host| host != scenario.host(rank));
            network.cut(cut.clone());
            sleep(length).await;
            network.heal(&cut);
        }
        Hiccup::Stop(rank) => stop(rank..rank + 1).await,
        Hiccup::Suspension => stop(0..scenario.size).await,
    }
}
