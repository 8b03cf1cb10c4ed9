//! Faults of processes and of the network at random moments. `cargo xtask soak` runs it with a seed.

mod healing;
mod network;
mod process;

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::panic::{RefUnwindSafe, catch_unwind};
use std::time::Duration;

use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};

/// The time that each trial measured, by its fault.
type Times<F> = BTreeMap<F, Vec<Duration>>;

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().unwrap())
}

/// Runs a trial, and returns its time unless it failed.
fn attempt<T: Debug + RefUnwindSafe>(trial: &T, run: fn(&T) -> Duration) -> Option<Duration> {
    // A rank's own panic must still end its process.
    if c10d_testkit::is_rank() {
        return Some(run(trial));
    }
    catch_unwind(|| run(trial)).inspect_err(|_| eprintln!("FAILED {trial:?}")).ok()
}

/// `share` is the part of the faults that are the network's.
fn soak(seed: u64, faults: usize, share: f64) -> (Times<process::Fault>, Times<network::Fault>) {
    let mut random = Xoshiro256PlusPlus::seed_from_u64(seed);
    let (mut of_processes, mut of_network) = (Times::new(), Times::new());
    let mut failed = 0;
    for _ in 0..faults {
        let (time, times) = if random.random_bool(share) {
            let trial = network::Trial::draw(&mut random);
            (attempt(&trial, network::Trial::run), of_network.entry(trial.fault).or_default())
        } else {
            let trial = process::Trial::draw(&mut random);
            (attempt(&trial, |trial| trial.run()), of_processes.entry(trial.fault).or_default())
        };
        match time {
            Some(time) => times.push(time),
            None => failed += 1,
        }
    }
    assert!(failed == 0, "{failed} of {faults} trials failed with seed {seed}");
    (of_processes, of_network)
}

fn print_table(times: Times<impl Debug>) {
    println!("| Fault | Trials | Median | 99th percentile | Worst |\n|---|---|---|---|---|");
    for (fault, mut times) in times {
        times.sort();
        let [median, high, worst] = [50, 99, 100]
            .map(|percent| times[(times.len() - 1) * percent / 100].as_secs_f64() * 1e3);
        println!("| {fault:?} | {} | {median:.1} | {high:.1} | {worst:.1} |", times.len());
    }
}

#[test]
fn a_few_random_faults_each_name_their_culprit() {
    assert_eq!(soak(1, 20, 0.0).0.len(), 3);
}

#[test]
fn a_random_network_fault_of_each_kind_costs_no_reachable_rank() {
    let mut random = Xoshiro256PlusPlus::seed_from_u64(1);
    let trials = std::iter::repeat_with(|| network::Trial::draw(&mut random)).take(200);
    let by_fault: BTreeMap<_, _> = trials.map(|trial| (trial.fault, trial)).collect();
    assert_eq!(by_fault.len(), 7);
    let failed = by_fault.values().filter(|trial| attempt(*trial, network::Trial::run).is_none());
    assert_eq!(failed.count(), 0, "some trials failed");
}

#[test]
#[ignore = "slow: injects a thousand faults"]
fn many_random_faults_each_name_their_culprit() {
    let seed = setting("SOAK_SEED", 1);
    let faults = setting("SOAK_FAULTS", 1000);
    println!("\nseed {seed}");
    let (of_processes, of_network) = soak(seed, faults as usize, 1.0 / 3.0);
    println!(
        "{faults} faults: no hang, wrong result, crash or leak, and the culprit named every time"
    );
    println!(
        "Milliseconds from the fault to the last survivor's error; for a stop, the deadline was {:?}",
        process::DEADLINE
    );
    print_table(of_processes);
    println!("Milliseconds from `shrink` to a working group, after a fault of the network");
    print_table(of_network);
}
