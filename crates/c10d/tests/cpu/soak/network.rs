//! One trial with a fault of the network, after which the ranks regroup.
//!
//! No living rank that the others can reach may be declared dead or excluded, the survivors must
//! agree on who they are, and only one group may go on.

use std::thread;
use std::time::{Duration, Instant};

use c10d::{Error, ProcessGroup, ReduceOp, Result};
use c10d_testkit::conformance::{Check, Form};
use c10d_testkit::{Link, Rank};
use rand::rngs::Xoshiro256PlusPlus;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};

use crate::network::bed::*;
use crate::support::*;

/// The deadline of calls in trials with a partition.
const DEADLINE: Duration = Duration::from_millis(500);
const SHRINK_DEADLINE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Fault {
    ControlReset,
    DataReset,
    StoreReset,
    /// A host refuses connections for a while, and its control connections are reset meanwhile.
    Refusal,
    /// A host is cut off from everything for a while.
    Outage,
    /// Two sets of hosts lose each other for good. Any further host, and the store, reach both.
    Partition,
    /// Nothing but a long round trip.
    Delay,
}

#[derive(Clone, Debug)]
pub(super) struct Trial {
    pub(super) fault: Fault,
    /// The host of each rank.
    hosts: Vec<usize>,
    round_trip: Duration,
    wiring: Wiring,
    /// The two sides of a partition. Other faults strike the first host on the left, and a data
    /// reset its connections to the first on the right.
    sides: [Vec<usize>; 2],
    /// How long after the start the fault strikes.
    delay: Duration,
    /// How long a refusal or an outage lasts.
    length: Duration,
    /// A rank that dies after the fault, and before the others regroup.
    victim: Option<usize>,
    seed: u64,
}

impl Trial {
    pub(super) fn draw(random: &mut Xoshiro256PlusPlus) -> Self {
        let fault = match random.random_range(0..20) {
            0..4 => Fault::ControlReset,
            4..8 => Fault::DataReset,
            8..10 => Fault::StoreReset,
            10..13 => Fault::Refusal,
            13..16 => Fault::Outage,
            16..19 => Fault::Partition,
            _ => Fault::Delay,
        };
        let count = random.random_range(2..=4);
        let mut hosts = Vec::from_iter(0..count);
        hosts.shuffle(random);
        let left = random.random_range(1..count);
        let sides = [&hosts[..left], &hosts[left..random.random_range(left + 1..=count)]];
        let sides = sides.map(<[usize]>::to_vec);
        for _ in 0..random.random_range(0..=2) {
            hosts.push(random.random_range(0..count));
        }
        let round_trips = if fault == Fault::Delay { 20_000..80_000 } else { 0..2000 };
        let victim = random.random_range(0..hosts.len());
        let has_victim = match fault {
            Fault::Partition => false,
            // Rank 0 is the one that is struck, and it next needs the store when it regroups.
            Fault::StoreReset if victim == 0 => false,
            _ => random.random(),
        };
        Self {
            fault,
            round_trip: Duration::from_micros(random.random_range(round_trips)),
            wiring: Wiring::ALL[random.random_range(0..Wiring::ALL.len())],
            sides,
            delay: Duration::from_micros(random.random_range(0..30_000)),
            length: Duration::from_millis(random.random_range(10..400)),
            victim: has_victim.then_some(victim),
            hosts,
            seed: random.random(),
        }
    }

    fn ranks_on(&self, hosts: &[usize]) -> Vec<usize> {
        (0..self.hosts.len()).filter(|&rank| hosts.contains(&self.hosts[rank])).collect()
    }

    /// Brings about the fault, and returns when all of it that ends has ended.
    fn strike(&self, rank: &Rank) {
        let network = rank.network();
        let [left, right] = &self.sides;
        match self.fault {
            Fault::ControlReset => assert!(reset(rank, Kind::Control, None) > 0),
            Fault::DataReset => assert!(reset(rank, Kind::Data, Some(right[0])) > 0),
            Fault::StoreReset => assert!(reset(rank, Kind::Store, None) > 0),
            Fault::Refusal => {
                network.refuse_connections(left[0]);
                assert!(reset(rank, Kind::Control, None) > 0);
            }
            Fault::Outage => network.isolate(left[0], &[]),
            Fault::Partition => network.partition(left, right),
            Fault::Delay => {}
        }
        if matches!(self.fault, Fault::Refusal | Fault::Outage) {
            thread::sleep(self.length);
            network.heal();
        }
    }

    /// Makes checked calls until the fault is over, and then needs every link once more.
    fn work(&self, pg: &ProcessGroup, rank: &Rank) -> Result<()> {
        let mut random = Xoshiro256PlusPlus::seed_from_u64(self.seed);
        for call in 0.. {
            let bits = random.random_range(1..15);
            let count = random.random_range(0..1usize << bits);
            let check = Check::new(pg, count).root(random.random_range(0..rank.size)).salt(call);
            check.try_run::<f32>(
                Form::ALL[random.random_range(0..Form::ALL.len())],
                ReduceOp::Sum,
            )?;
            let mut is_over = [u8::from(rank.directory().join("struck").exists())];
            pg.all_reduce(&mut is_over, ReduceOp::Max)?;
            if is_over == [1] {
                break;
            }
        }
        exchange(pg, 1000)?;
        pg.barrier()
    }

    fn run_rank(&self, rank: &Rank) {
        let pg = start(rank);
        let is_partition = self.fault == Fault::Partition;
        let outcome = thread::scope(|threads| {
            if rank.rank == self.ranks_on(&self.sides[0][..1])[0] {
                threads.spawn(|| {
                    thread::sleep(self.delay);
                    self.strike(rank);
                    rank.post("struck", true);
                });
            }
            self.work(&pg.with_timeout(if is_partition { DEADLINE } else { PROMPTLY }), rank)
        });
        match (self.fault, &outcome) {
            (Fault::Partition, Err(Error::Timeout { .. })) => {}
            (Fault::DataReset, Err(error @ Error::PeerLost { .. })) => {
                assert_says(error, "between rank ");
            }
            _ => assert!(outcome.is_ok() && !is_partition, "{outcome:?}"),
        }

        rank.meet("worked", 0..rank.size);
        if self.victim == Some(rank.rank) {
            die();
        }
        if let (Some(victim), Ok(())) = (self.victim, outcome) {
            assert_lost(&failure(|| pg.barrier()), victim);
        }
        let living: Vec<_> = (0..rank.size).filter(|&rank| self.victim != Some(rank)).collect();
        let started = Instant::now();
        let members = regroup(&pg.with_timeout(SHRINK_DEADLINE), rank, &living);
        rank.post("regrouping", started.elapsed().as_micros());

        let excluded: Vec<_> = living.into_iter().filter(|it| !members.contains(it)).collect();
        if is_partition {
            let sides = self.sides.each_ref().map(|side| self.ranks_on(side));
            let is_fewest = sides.iter().all(|side| excluded.len() <= side.len());
            assert!(sides.contains(&excluded) && is_fewest, "{excluded:?} were excluded");
        } else {
            assert!(excluded.is_empty(), "{excluded:?} were excluded");
        }
    }

    /// The time that regrouping took, up to the end of the new group's first calls.
    pub(super) fn run(&self) -> Duration {
        let job =
            job_with_store_apart(&self.hosts).link(Link::default().round_trip(self.round_trip));
        let job = self
            .victim
            .into_iter()
            .fold(self.wiring.apply(job), |job, victim| job.expendable(victim));
        let mut micros = 0;
        job.run_and_check(
            |rank| self.run_rank(&rank),
            |outcome| micros = outcome.posted("regrouping").unwrap(),
        );
        Duration::from_micros(micros)
    }
}
