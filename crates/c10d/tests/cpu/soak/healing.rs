//! An elastic job on three hosts, through rounds of faults that strike at any moment: in a step, while
//! the ranks regroup, and while a newcomer takes the state.
//!
//! The test's first process directs. It starts the workers, which are this test again, and follows
//! the log in which they note each step that they apply.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{self, Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use c10d::Error;
use c10d::store::{Store, TcpStore, TcpStoreOptions, TcpStoreServer};
use c10d_testkit::{Job, Rank};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use rand::rngs::Xoshiro256PlusPlus;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use crate::healing::Tally;
use crate::support::*;

const HOSTS: usize = 3;
const SIZE: usize = 5;
const PORT: u16 = 29500;
const DEADLINE_MS: u64 = 2000;
/// Tells a worker its `min_world_size` and the job's directory.
const WORKER: &str = "SOAK_WORKER";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Setup {
    /// The store has a host of its own that no fault touches, and one worker is spared too.
    OutsideStore,
    /// Rank 0 serves the store, and any majority may go on.
    Majority,
}

/// What a worker notes when it applies a step.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
struct Line {
    pid: u32,
    epoch: u64,
    step: u64,
    rank: usize,
    job_ranks: Vec<usize>,
    /// Descriptors, threads, shared segments and resident bytes. Only every few steps.
    usage: Option<[usize; 4]>,
}

fn work(assignment: &str) -> c10d::Result<()> {
    let (least, directory) = assignment.split_once(' ').unwrap();
    let directory = Path::new(directory);
    let mut log = File::options().append(true).open(directory.join("log")).unwrap();
    let builder = c10d::builder().min_world_size(least.parse().unwrap());
    let mut job = builder.elastic(Tally::new(50_000))?;
    while !job.state().is_done {
        let compute = |pg: &c10d::ProcessGroup, tally: &Tally| {
            sleep_ms(2);
            let usage =
                || [entries("/proc/self/fd"), thread_names().len(), segments(), memory("VmRSS")];
            let (rank, job_ranks, step) = (pg.rank(), pg.job_ranks().to_vec(), tally.steps);
            let usage = step.is_multiple_of(4).then(usage);
            let line = Line {
                pid: process::id(),
                epoch: pg.epoch().unwrap(),
                step,
                rank,
                job_ranks,
                usage,
            };
            Ok((tally.compute(pg, directory.join("stop").exists())?, line))
        };
        let apply = |tally: &mut Tally, (sum, line)| {
            tally.apply(sum);
            log.write_all((serde_json::to_string(&line).unwrap() + "\n").as_bytes()).unwrap();
        };
        match job.step(compute, apply) {
            Err(error) if error.to_string().contains("min_world_size asks for") => {
                let pg = job.group();
                eprintln!("{}: waits in {:?} with {:?}", process::id(), pg.epoch(), pg.job_ranks());
            }
            outcome => outcome?,
        }
    }
    let (tally, pg) = job.finish()?;
    tally.assert_exact();
    fs::write(directory.join(format!("final-{}", pg.rank())), tally.steps.to_string()).unwrap();
    Ok(())
}

struct Worker {
    process: Child,
    host: usize,
    latest: Option<Line>,
    usage: [usize; 4],
}

/// What has happened in the groups of one epoch.
struct Epoch {
    job_ranks: Vec<usize>,
    first_step: u64,
    last_step: u64,
}

struct Director {
    rank: Rank,
    setup: Setup,
    test: String,
    random: Xoshiro256PlusPlus,
    workers: BTreeMap<u32, Worker>,
    spared: Option<u32>,
    log: BufReader<File>,
    partial: String,
    epochs: BTreeMap<u64, Epoch>,
    started: usize,
}

impl Director {
    fn path(&self, name: &str) -> PathBuf {
        self.rank.directory().join(name)
    }

    /// A command on a host.
    fn on_host(&self, host: usize) -> Command {
        let mut command = Command::new("nsenter");
        command
            .args(["-n", &format!("--target={}", self.rank.fetch::<u32>(&format!("pid-{host}")))]);
        command
    }

    /// The host with the store, or with a successor.
    fn store_host(&self) -> usize {
        let lines =
            self.workers.values().filter_map(|worker| Some((worker.latest.as_ref()?, worker.host)));
        let lowest = lines.min_by_key(|(line, _)| (u64::MAX - line.epoch, line.rank));
        if self.setup == Setup::OutsideStore { HOSTS } else { lowest.map_or(0, |(_, host)| host) }
    }

    fn start(&mut self, founder: Option<usize>) -> u32 {
        let load =
            |host: &usize| self.workers.values().filter(|worker| worker.host == *host).count();
        let host = (0..HOSTS).min_by_key(load).unwrap();
        let output = File::options().append(true).create(true).open(self.path("workers")).unwrap();
        let least = if self.setup == Setup::Majority { SIZE / 2 + 1 } else { 1 };
        let mut command = self.on_host(host);
        command
            .args(["setpriv", "--pdeathsig", "KILL"])
            .arg(env::current_exe().unwrap())
            .args([&self.test, "--exact", "--include-ignored", "--nocapture", "--quiet"])
            .env(WORKER, format!("{least} {}", self.rank.directory().display()))
            .env("C10D_TIMEOUT", format!("{DEADLINE_MS}ms"))
            .env("C10D_JOIN", founder.is_none().to_string())
            .envs(
                [
                    ("RANK", founder.unwrap_or(0)),
                    ("WORLD_SIZE", SIZE),
                    ("MASTER_PORT", PORT.into()),
                ]
                .map(|(name, value)| (name, value.to_string())),
            )
            .env("MASTER_ADDR", Job::address(self.store_host()))
            .env("TORCHELASTIC_USE_AGENT_STORE", (self.setup == Setup::OutsideStore).to_string());
        let process =
            command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(output).spawn().unwrap();
        let pid = process.id();
        self.workers.insert(pid, Worker { process, host, latest: None, usage: [0; 4] });
        self.started += 1;
        pid
    }

    /// Reads the log, and checks that it tells of one group after another.
    fn follow(&mut self) {
        while self.log.read_line(&mut self.partial).unwrap() > 0 && self.partial.ends_with('\n') {
            let line: Line = serde_json::from_str(&std::mem::take(&mut self.partial)).unwrap();
            let new = || Epoch {
                job_ranks: line.job_ranks.clone(),
                first_step: line.step,
                last_step: line.step,
            };
            let epoch = self.epochs.entry(line.epoch).or_insert_with(new);
            assert_eq!(epoch.job_ranks, line.job_ranks, "two groups went on: {line:?}");
            epoch.first_step = epoch.first_step.min(line.step);
            epoch.last_step = epoch.last_step.max(line.step);
            // A step is taken again only if all that had applied it were lost.
            let before =
                self.epochs.range(..line.epoch).next_back().map_or(0, |(_, it)| it.last_step);
            let after = self
                .epochs
                .range(line.epoch + 1..)
                .next()
                .map_or(u64::MAX, |(_, it)| it.first_step);
            assert!((before..=after).contains(&line.step), "two groups went on: {line:?}");
            if let Some(worker) = self.workers.get_mut(&line.pid) {
                assert!(
                    worker.latest.as_ref().is_none_or(|it| it.step < line.step),
                    "applied twice: {line:?}"
                );
                worker.usage = line.usage.unwrap_or(worker.usage);
                worker.latest = Some(line);
            }
        }
        self.workers.retain(|_, worker| {
            let status = worker.process.try_wait().unwrap();
            assert!(
                status.is_none_or(|status| status.code() != Some(101)),
                "a worker has panicked"
            );
            status.is_none()
        });
    }

    /// Lets time pass, and keeps the job at its size.
    fn pass(&mut self, millis: u64) {
        let end = Instant::now() + Duration::from_millis(millis);
        loop {
            self.follow();
            while self.workers.len() < SIZE {
                self.start(None);
            }
            if Instant::now() >= end {
                return;
            }
            sleep_ms(1);
        }
    }

    fn step(&self) -> u64 {
        self.epochs.last_key_value().map_or(0, |(_, epoch)| epoch.last_step)
    }

    /// Waits until all workers take steps together.
    fn await_health(&mut self, occasion: &str) {
        let (step, started) = (self.step(), Instant::now());
        let is_well = |worker: &Worker| {
            worker
                .latest
                .as_ref()
                .is_some_and(|line| line.step > step + 8 && line.job_ranks.len() == SIZE)
        };
        while self.workers.len() < SIZE || !self.workers.values().all(is_well) {
            if started.elapsed() > Duration::from_secs(60) {
                let output = fs::read_to_string(self.path("workers")).unwrap();
                let last = Vec::from_iter(output.lines().rev().take(200)).join("\n");
                let workers = Vec::from_iter(
                    self.workers.iter().map(|(pid, worker)| (pid, worker.host, &worker.latest)),
                );
                panic!(
                    "the job has not healed after {occasion}: {workers:?}; the latest first:\n{last}"
                );
            }
            self.pass(2);
        }
    }

    /// Any worker but the spared one. The lowest rank is the likeliest, since the others rely on it.
    fn victim(&mut self) -> u32 {
        let mut pids =
            Vec::from_iter(self.workers.keys().copied().filter(|&pid| Some(pid) != self.spared));
        let is_lowest =
            |pid: &u32| self.workers[pid].latest.as_ref().is_some_and(|line| line.rank == 0);
        pids.extend(pids.iter().copied().find(is_lowest));
        *pids.choose(&mut self.random).unwrap()
    }

    fn signal(&self, pid: u32, signal: Signal) {
        if self.workers.contains_key(&pid) {
            kill(Pid::from_raw(pid as i32), signal).unwrap();
        }
    }

    /// Mostly a hiccup, and now and then long enough for the others to go on.
    fn length(&mut self) -> u64 {
        let longest = if self.random.random_bool(0.25) { 4 * DEADLINE_MS } else { 400 };
        self.random.random_range(0..longest)
    }

    /// Brings about faults that leave a majority, and says which.
    fn strike(&mut self) -> String {
        let mut told = Vec::new();
        let is_double = self.random.random_bool(0.6);
        if is_double {
            let victim = self.victim();
            self.signal(victim, Signal::SIGKILL);
            // Regrouping takes some milliseconds, and a newcomer some tens more.
            let longest = *[10, 60, 250].choose(&mut self.random).unwrap();
            let delay = self.random.random_range(0..longest);
            self.pass(delay);
            told.push(format!("a kill, {delay} ms"));
        }
        let victim = self.victim();
        let host = self.workers[&victim].host;
        let neighbours = Vec::from_iter(
            self.workers.iter().filter(|(_, it)| it.host == host).map(|(&pid, _)| pid),
        );
        let may_lose_host = !neighbours.iter().any(|&pid| Some(pid) == self.spared)
            && (!is_double || neighbours.len() == 1);
        let (network, length) = (self.rank.network(), self.length());
        told.push(match self.random.random_range(0..10) {
            0..2 => {
                self.signal(victim, Signal::SIGSTOP);
                self.pass(length);
                self.signal(victim, Signal::SIGCONT);
                format!("a stop for {length} ms")
            }
            2..4 if may_lose_host => {
                network.isolate(host, &[]);
                self.pass(length);
                format!("a host cut off for {length} ms")
            }
            4 if may_lose_host => {
                neighbours.iter().for_each(|&pid| self.signal(pid, Signal::SIGKILL));
                "a host's ranks killed".into()
            }
            5 => {
                network.refuse_connections(host);
                self.pass(length % 400);
                "refused connections".into()
            }
            6 => {
                let reset = self.on_host(host).args(["ss", "--kill", "--tcp"]).output().unwrap();
                assert!(reset.status.success());
                "reset connections".into()
            }
            _ => {
                self.signal(victim, Signal::SIGKILL);
                "a kill".into()
            }
        });
        network.heal();
        told.join(", ")
    }

    /// The most that any worker uses, or the spared one; and the keys in the store.
    fn usage(&self) -> [usize; 5] {
        let watched =
            self.workers.iter().filter(|&(&pid, _)| self.spared.is_none_or(|it| it == pid));
        let most =
            |index: usize| watched.clone().map(|(_, worker)| worker.usage[index]).max().unwrap();
        [most(0), most(1), most(2), most(3), self.keys().len()]
    }

    /// None while the store is moving to a successor.
    fn keys(&self) -> Vec<String> {
        let options = TcpStoreOptions::default().timeout(PROMPTLY);
        let store = TcpStore::connect((Job::address(self.store_host()), PORT), &options);
        store.and_then(|it| it.keys()).unwrap_or_default()
    }

    fn finish(mut self) {
        fs::write(self.path("stop"), "").unwrap();
        for worker in self.workers.values_mut() {
            assert!(
                worker.process.wait().unwrap().success(),
                "{}",
                fs::read_to_string(self.rank.directory().join("workers")).unwrap()
            );
        }
        self.follow();
        for rank in 0..SIZE {
            assert_eq!(self.rank.fetch::<u64>(&format!("final-{rank}")), self.step() + 1);
        }
    }
}

fn direct(rank: &Rank, setup: Setup, test: String, seed: u64, rounds: usize) {
    let _server = (setup == Setup::OutsideStore)
        .then(|| TcpStoreServer::bind(([0; 4], PORT).into(), &TcpStoreOptions::default()).unwrap());
    let log = rank.directory().join("log");
    fs::write(&log, "").unwrap();
    let mut director = Director {
        rank: rank.clone(),
        setup,
        test,
        random: Xoshiro256PlusPlus::seed_from_u64(seed),
        workers: BTreeMap::new(),
        spared: None,
        log: BufReader::new(File::open(log).unwrap()),
        partial: String::new(),
        epochs: BTreeMap::new(),
        started: 0,
    };
    let founders = Vec::from_iter((0..SIZE).map(|rank| director.start(Some(rank))));
    director.spared = (setup == Setup::OutsideStore).then_some(founders[SIZE - 1]);
    director.await_health("the start");
    let mut usages = Vec::new();
    for round in 0..rounds {
        let faults = director.strike();
        director.await_health(&format!("round {round} of seed {seed} with {setup:?}: {faults}"));
        usages.push(director.usage());
    }

    let median = |quarter: usize| {
        let usages = &usages[rounds * quarter / 4..rounds * (quarter + 1) / 4];
        std::array::from_fn::<_, 5, _>(|index| {
            let mut values = Vec::from_iter(usages.iter().map(|usage| usage[index]));
            values.sort_unstable();
            values[values.len() / 2]
        })
    };
    let (early, late) = (median(1), median(3));
    let summary = format!(
        "{setup:?}: {rounds} rounds, {} steps, {} groups, {} processes. Descriptors, threads, segments, \
         resident bytes and keys: {early:?} in the second quarter, {late:?} in the last",
        director.step(),
        director.epochs.len(),
        director.started
    );
    // A worker has a few more for a while as the lowest on its host, or as the store's successor.
    let slack = [20, 4, 4, 8 << 20, 4];
    let is_steady = (0..5).all(|index| late[index] <= early[index] + slack[index]);
    assert!(is_steady, "{summary}. The keys are {:#?}", director.keys());
    director.finish();
    rank.post("summary", summary);
}

fn soak(setup: Setup, seed: u64, rounds: usize) {
    if let Ok(assignment) = env::var(WORKER) {
        let outcome =
            work(&assignment).inspect_err(|error: &Error| eprintln!("{}: {error}", process::id()));
        process::exit(outcome.is_err().into());
    }
    let test = thread::current().name().unwrap().to_owned();
    let job = Job::new(HOSTS + 1).on_hosts(&Vec::from_iter(0..=HOSTS));
    job.deadline(Duration::from_secs(120 + 10 * rounds as u64)).run_and_check(
        |rank| {
            if rank.rank == HOSTS {
                direct(&rank, setup, test, seed, rounds);
            }
            rank.fetch::<String>("summary");
        },
        |outcome| println!("{}", outcome.posted::<String>("summary").unwrap()),
    );
}

fn soak_at_length(setup: Setup) {
    soak(setup, super::setting("SOAK_SEED", 1), super::setting("SOAK_FAULTS", 1000) as usize);
}

#[test]
fn a_few_rounds_of_faults_leave_one_group_and_the_exact_state() {
    soak(Setup::Majority, 1, 8);
}

#[test]
#[ignore = "slow: a thousand rounds of faults"]
fn many_rounds_of_faults_with_an_outside_store_leave_the_exact_state() {
    soak_at_length(Setup::OutsideStore);
}

#[test]
#[ignore = "slow: a thousand rounds of faults"]
fn many_rounds_of_faults_that_spare_no_host_leave_the_exact_state() {
    soak_at_length(Setup::Majority);
}
