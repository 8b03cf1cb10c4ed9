//! `cargo xtask bench`: this library and its peers, by one method and in alternating rounds.
//!
//! On a virtual machine the same binary flips between speeds up to three times apart as its CPUs
//! move, so a single pair of runs proves nothing.

mod collectives;
mod mpi;
mod startup;
mod store;

use anyhow::{Result, ensure};

use crate::shell::{cargo, run, target_directory};
use crate::{python, software};

#[derive(clap::Args)]
pub(crate) struct Args {
    #[arg(value_enum, default_value = "collectives")]
    suite: Suite,
    /// Of the collectives, those whose name has one of these in it, as in `all_reduce/2/shm`
    #[arg(long, value_delimiter = ',')]
    only: Vec<String>,
    #[arg(long, default_value = "9", value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// First install the peers
    #[arg(long)]
    install: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Suite {
    /// The collectives beside Open MPI and MPICH
    Collectives,
    /// Launch, init and exit beside `mpirun`
    Startup,
    /// The store with 10,000 clients beside PyTorch's
    Store,
}

pub(crate) fn main(args: &Args) -> Result<()> {
    let unmet = match args.suite {
        Suite::Store => Vec::from_iter(python::provide(args.install)?),
        _ => software::provide(mpi::NEEDS, args.install)?,
    };
    ensure!(unmet.is_empty(), "cannot run {}", unmet.join("\n"));
    run(&mut cargo("build --release --package c10d-cli"))?;
    let ours = format!("{}/release/c10d", target_directory()?);
    match args.suite {
        Suite::Collectives => collectives::main(&ours, args),
        Suite::Startup => startup::main(&ours, args),
        Suite::Store => store::main(&ours, args),
    }
}

fn median(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}
