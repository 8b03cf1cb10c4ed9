//! How fast a job heals, and what that costs it. `cargo xtask bench healing` runs these.
//!
//! They are written as tests because ranks are started by a test's name.

#![cfg(all(feature = "gloo", feature = "shm"))]

#[path = "../tests/support/mod.rs"]
#[allow(dead_code)]
mod support;

use std::cell::Cell;
use std::process::{self, Command};
use std::time::{Duration, Instant};
use std::{env, fmt, fs, thread};

use c10d::{ProcessGroup, ReduceOp};
use c10d_testkit::{Job, Rank};
use serde::de::{DeserializeOwned, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::support::*;

const ROUNDS: usize = 21;
/// Set for the ranks of a launcher.
const IS_RANK: &str = "BENCH_IS_RANK";
const VICTIM: usize = 2;

fn report(scene: &str, unit: &str, mut samples: Vec<f64>) {
    samples.sort_by(f64::total_cmp);
    let show = |value: f64| format!("{value:.*} {unit}", if value < 10.0 { 2 } else { 0 });
    println!(
        "\n| {scene} | {} | {} |",
        show(samples[samples.len() / 2]),
        show(samples[samples.len() - 1])
    );
}

fn small_step(pg: &ProcessGroup) -> c10d::Result<()> {
    let mut sum = [1u64];
    pg.all_reduce(&mut sum, ReduceOp::Sum)?;
    assert_eq!(sum, [pg.world_size() as u64]);
    Ok(())
}

/// Four ranks, of which one is killed. Each notes when it first completes a step after that, and when
/// it first does so with four ranks again.
fn be_a_rank() -> c10d::Result<()> {
    let note = |name: String| fs::write(name, now_us().to_string()).unwrap();
    let is_restarted = env::var("TORCHELASTIC_RESTART_COUNT").unwrap() != "0";
    let mut job = c10d::builder().elastic((0u64, false))?;
    let own = job.group().job_ranks()[job.group().rank()];
    let mut has_shrunk = false;
    while !job.state().1 {
        if own == VICTIM && job.state().0 == 100 && !is_restarted {
            note("killed".into());
            die();
        }
        let compute = |pg: &ProcessGroup, _: &_| {
            sleep_ms(1);
            let is_whole = pg.world_size() == 4 && (is_restarted || pg.job_ranks().contains(&4));
            small_step(pg).map(|()| (pg.world_size() == 3, is_whole))
        };
        job.step(compute, |state, (is_short, is_whole)| {
            *state = (state.0 + 1, is_whole);
            if is_whole {
                note(format!("whole-{own}"));
            } else if is_short && !std::mem::replace(&mut has_shrunk, true) {
                note(format!("shrunk-{own}"));
            }
        })?;
    }
    job.finish()?.1.close()
}

/// The milliseconds from the kill to the last rank's note of each kind.
fn launch(program: &str, flags: &str) -> [f64; 2] {
    let directory = tempfile::tempdir().unwrap();
    let mut launcher = Command::new(env::var(program).unwrap());
    launcher
        .args(flags.split(' '))
        .arg(env::current_exe().unwrap())
        .args(["--exact", "after_a_kill"]);
    let output = launcher.env(IS_RANK, "1").current_dir(&directory).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let time =
        |name: String| fs::read_to_string(directory.path().join(name)).ok()?.parse::<f64>().ok();
    let killed = time("killed".into()).unwrap();
    ["shrunk", "whole"].map(|kind| {
        let times = (0..5).filter_map(|number| time(format!("{kind}-{number}")));
        (times.fold(f64::NAN, f64::max) - killed) / 1e3
    })
}

#[test]
fn after_a_kill() {
    if env::var_os(IS_RANK).is_some() {
        process::exit(be_a_rank().is_err().into());
    }
    let body = |_| {
        let torchrun = "-m torch.distributed.run --no-python --standalone --local-addr 127.0.0.1 --nproc-per-node 4 --max-restarts 1";
        let round = |_| {
            let [shrunk, replaced] =
                launch("BENCH_C10D", "run -n 4 --on-failure replace --max-restarts 1");
            [shrunk, replaced, launch("BENCH_PYTHON", torchrun)[1]]
        };
        let rounds = Vec::from_iter((0..ROUNDS).map(round));
        let scenes = [
            "From a `SIGKILL` to the survivors' next step",
            "To a step with the replacement",
            "To a step after `torchrun` has restarted all four, with the state lost",
        ];
        for (index, scene) in scenes.into_iter().enumerate() {
            report(scene, "ms", rounds.iter().map(|round| round[index]).collect());
        }
    };
    // `torchrun` listens on every address, so it gets a network of its own.
    let job = Job::new(1).on_hosts(&[0]).deadline(Duration::from_secs(600));
    job.run_and_check(body, |outcome| println!("{}", outcome.output(0)));
}

#[test]
fn healthy_step() {
    const STEPS: u32 = 20_000;
    let body = |rank: Rank| {
        let mut job = c10d::builder().elastic(0u64).unwrap();
        let pg = job.group().clone();
        let time = |step: &mut dyn FnMut()| {
            pg.barrier().unwrap();
            let started = Instant::now();
            (0..STEPS).for_each(|_| step());
            (started.elapsed() / STEPS).as_secs_f64() * 1e6
        };
        let round = |_| {
            let bare = time(&mut || small_step(&pg).unwrap());
            time(&mut || job.step(|pg, _| small_step(pg), |steps, ()| *steps += 1).unwrap()) - bare
        };
        let costs = Vec::from_iter((0..ROUNDS).map(round));
        if rank.rank == 0 {
            report(
                &format!("What `step` adds to an all-reduce of 8 B, on {} ranks", rank.size),
                "µs",
                costs,
            );
        }
    };
    for size in [2, 4] {
        plain_job(size).run_and_check(body, |outcome| println!("{}", outcome.output(0)));
    }
}

thread_local! {
    /// The time that this thread has spent in serde.
    static IN_SERDE: Cell<Duration> = const { Cell::new(Duration::ZERO) };
}

fn timed<T>(work: impl FnOnce() -> T) -> T {
    let started = Instant::now();
    let value = work();
    IN_SERDE.set(IN_SERDE.get() + started.elapsed());
    value
}

struct Timed<T>(T);

impl<T: Serialize> Serialize for Timed<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        timed(|| self.0.serialize(serializer))
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Timed<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        timed(|| T::deserialize(deserializer).map(Self))
    }
}

/// Bytes that serde takes in one piece, as with the crate `serde_bytes`.
#[derive(Clone, Default, PartialEq)]
struct Bytes(Vec<u8>);

impl Serialize for Bytes {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(&self.0)
    }
}

impl<'de> Deserialize<'de> for Bytes {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_byte_buf(Self::default())
    }
}

impl Visitor<'_> for Bytes {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("bytes")
    }

    fn visit_byte_buf<E>(self, bytes: Vec<u8>) -> Result<Self, E> {
        Ok(Self(bytes))
    }
}

/// One member hands its state to a newcomer, again and again.
fn hand_over<T: Serialize + DeserializeOwned + Default + PartialEq>(name: &str, make: fn() -> T) {
    const HANDOVERS: usize = 5;
    let body = |rank: Rank| {
        if rank.rank == 1 {
            for round in 0..HANDOVERS {
                rank.fetch::<bool>(&format!("ready-{round}"));
                let mut job = c10d::builder().elastic(Timed(T::default())).unwrap();
                let in_serde = IN_SERDE.take();
                job.step(|_, _| Ok(()), |_, ()| {}).unwrap();
                assert!(job.state().0 == make());
                drop(job);
                rank.post(&format!("taken-{round}"), in_serde.as_secs_f64());
            }
            return;
        }
        let mut job = c10d::builder().elastic(Timed(make())).unwrap();
        let mut rounds = Vec::new();
        for round in 0..HANDOVERS {
            IN_SERDE.take();
            rank.post(&format!("ready-{round}"), true);
            let mut pause = Duration::ZERO;
            for size in [1, 2] {
                while job.group().world_size() == size {
                    thread::sleep(Duration::from_millis(1));
                    let started = Instant::now();
                    job.step(|_, _| Ok(()), |_, ()| {}).unwrap();
                    pause = if size == 1 { started.elapsed() } else { pause };
                }
            }
            let (writing, reading) =
                (IN_SERDE.take().as_secs_f64(), rank.fetch::<f64>(&format!("taken-{round}")));
            rounds.push([writing, reading, pause.as_secs_f64() - writing - reading]);
        }
        for (index, part) in ["serialising", "deserialising", "all the rest of the job's pause"]
            .into_iter()
            .enumerate()
        {
            report(
                &format!("A newcomer takes 256 MiB {name}: {part}"),
                "ms",
                rounds.iter().map(|it| it[index] * 1e3).collect(),
            );
        }
    };
    let job = plain_job(2).env("WORLD_SIZE", 1).rank_env(1, "C10D_JOIN", 1);
    job.run_and_check(body, |outcome| println!("{}", outcome.output(0)));
}

#[test]
fn large_state() {
    hand_over("as one string of bytes", || Bytes(vec![7; 256 << 20]));
    hand_over("as a `Vec<f32>`", || Vec::from_iter((0..64 << 20).map(|index| index as f32 * 0.1)));
}
