//! `cargo xtask bench`: this library and its peers, by one method and in alternating rounds.
//!
//! On a virtual machine the same binary flips between speeds up to three times apart as its CPUs
//! move, so a single pair of runs proves nothing.

mod collectives;
mod mpi;
mod placement;
mod plot;
mod pytorch;
mod report;
mod startup;
mod store;

use std::process::Command;

use anyhow::{Result, ensure};
use clap::ValueEnum;

use self::collectives::{ON_OTHER_TRANSPORTS, ON_SHARED_MEMORY};
use self::report::Table;
use crate::shell::{cargo, output, run, target_directory};
use crate::{python, software};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Each suite rewrites its table in docs/performance.md [default: all]
    #[arg(value_enum)]
    suites: Vec<Suite>,
    /// Only print the collectives whose name has one of these in it, as in `all_reduce/2/shm`
    #[arg(long, value_delimiter = ',', conflicts_with = "suites")]
    only: Vec<String>,
    #[arg(long, default_value = "7", value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// First install the peers
    #[arg(long)]
    install: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Suite {
    /// The collectives on shared memory, beside Open MPI, MPICH, Intel MPI and Gloo
    Collectives,
    /// All-reduce over TCP and through the MPI backend, beside Open MPI
    Transports,
    /// Host-aware beside flat, and `enqueue` beside a blocking call
    Scenes,
    /// Bulk data in an object beside a buffer
    Objects,
    /// The share of a delayed link that each collective fills, beside Gloo and Open MPI
    Links,
    /// The default algorithms on 16 hosts beside the forced ones
    Hosts,
    /// Several sockets, TLS, and small calls behind a long message
    Sockets,
    /// 50,000 transfers at once, and the start of 10,000 ranks
    Scale,
    /// The PyTorch backend beside Gloo, from Python
    Pytorch,
    /// A Hugging Face model under tensor parallelism, on the PyTorch backend and on Gloo
    Generation,
    /// The streams of `shm-transport` beside `UnixStream`
    Streams,
    /// Launch, init and exit beside `mpirun`
    Startup,
    /// A job that heals beside one that `torchrun` restarts, and what healing costs
    Healing,
    /// The store with 10,000 clients beside PyTorch's
    Store,
}

pub(crate) fn main(args: &Args) -> Result<()> {
    let mut unmet = software::provide(mpi::NEEDS, args.install)?;
    unmet.extend(python::provide(args.install)?);
    ensure!(unmet.is_empty(), "cannot run {}", unmet.join("\n"));
    run(&mut cargo("build --release --package c10d-cli"))?;
    let ours = format!("{}/release/c10d", target_directory()?);
    if !args.only.is_empty() {
        let all = [ON_SHARED_MEMORY, ON_OTHER_TRANSPORTS].concat();
        return collectives::main(&all, &ours, args).map(drop);
    }
    let suites = if args.suites.is_empty() { Suite::value_variants() } else { &args.suites };
    for suite in suites {
        let table = match suite {
            Suite::Collectives => collectives::main(ON_SHARED_MEMORY, &ours, args)?,
            Suite::Transports => collectives::main(ON_OTHER_TRANSPORTS, &ours, args)?,
            Suite::Scenes => {
                let rows = output(&mut in_tests("scenes", "--skip object"))?;
                Table::printed(&rows, &["Scene", "First, ms", "Second, ms", "Ratio"])
            }
            Suite::Objects => {
                let rows = output(&mut in_tests("scenes", "object"))?;
                Table::printed(&rows, &["8 MiB as", "Milliseconds", "As a buffer", "Ratio"])
            }
            Suite::Links => {
                let home = std::env::current_dir()?.display().to_string();
                let gloo =
                    format!("{home}/{}/bin/python {home}/xtask/peers/distributed.py", python::HOME);
                let mpi = mpi::Mpi::OPEN.build("collectives")?;
                let programs = [("BENCH_C10D", &ours), ("BENCH_GLOO", &gloo), ("BENCH_MPI", &mpi)];
                let rows = output(in_tests("links", "rate::").envs(programs))?;
                let layout = ["Hosts x ranks", "Delay", "Bare socket, Mbit/s"];
                let collectives =
                    ["All-reduce", "Broadcast", "All-gather", "Reduce-scatter", "All-to-all"];
                Table::printed(&rows, &[&layout[..], &collectives].concat())
            }
            Suite::Hosts => {
                let rows = output(&mut in_tests("links", "choice::"))?;
                let sizes = plot::SIZES_BETWEEN_HOSTS.map(|(name, _)| name);
                let mut table =
                    Table::printed(&rows, &[&["Collective", "Delay"][..], &sizes].concat());
                table.plot = Some(("between-hosts.svg", plot::between_hosts(&rows)?));
                table
            }
            Suite::Sockets => Table::printed(&output(&mut in_tests("links", "sockets::"))?, PAIRS),
            Suite::Scale => Table::printed(&output(&mut in_tests("scale", ""))?, PAIRS),
            Suite::Pytorch => pytorch::main(&ours, args)?,
            Suite::Generation => pytorch::generation(&ours, args)?,
            Suite::Streams => {
                let streams = "bench --package shm-transport --features tokio --bench stream";
                let rows = output(&mut cargo(streams))?;
                Table::printed(&rows, &["Work", "`shm-transport`", "`UnixStream`", "Ratio"])
            }
            Suite::Startup => startup::main(&ours, args)?,
            Suite::Healing => {
                let python =
                    format!("{}/{}/bin/python", std::env::current_dir()?.display(), python::HOME);
                let rows = output(
                    in_tests("healing", "")
                        .envs([("BENCH_C10D", &ours), ("BENCH_PYTHON", &python)]),
                )?;
                Table::printed(&rows, &["Scene", "Median", "Worst"])
            }
            Suite::Store => store::main(&ours, args)?,
        };
        table.publish(suite.to_possible_value().unwrap_or_default().get_name())?;
    }
    Ok(())
}

/// The headings of a table that compares two figures in each row.
const PAIRS: &[&str] = &["Scene", "First", "Second", "Ratio"];

/// Runs the benchmarks of the facade's `target` that match a `filter`. They are written as tests.
fn in_tests(target: &str, filter: &str) -> Command {
    cargo(&format!(
        "test --release --package c10d --features tls --bench {target} -- --nocapture --test-threads=1 {filter}"
    ))
}

fn median(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}
