//! The project's own commands, run as `cargo xtask <command>`.

mod aarch64;
mod bench;
mod ci;
mod downstream;
mod examples;
mod gpu_bundle;
mod layout;
mod manual;
mod python;
mod shell;
mod snippet;
mod software;
mod tutorial;
mod wheel;

use std::process::ExitCode;
use std::time::SystemTime;

use clap::Parser;

use crate::shell::{cargo, run};

#[derive(Parser)]
enum Task {
    /// Formatting, lints, docs, the feature matrix, all tests, the examples and the manual
    Ci(ci::Args),
    /// The quick part of `ci`, for everyday work
    Check,
    /// Check the rules on dependencies, imports and `unsafe`
    Layout,
    /// Run the examples, and check their results
    Examples {
        /// Also download GPT-2, and check it in candle against transformers
        #[arg(long)]
        gpt2: bool,
    },
    /// Run the manual's snippets, from a project outside the workspace
    Manual,
    /// Check the API against the last release
    Semver {
        /// First install `cargo-semver-checks`
        #[arg(long)]
        install: bool,
    },
    /// Build the wheel of the PyTorch backend, and test it
    Python(wheel::Args),
    /// Build the manylinux wheel, which installs with no Rust, into target/wheel/manylinux
    Wheel {
        /// First install the tools
        #[arg(long)]
        install: bool,
    },
    /// The slow tests and simulations, then real faults at random moments, with a report of how they were detected
    Soak {
        /// How many faults to inject
        #[arg(long, default_value = "1000")]
        faults: usize,
        /// Repeat the faults of an earlier run
        #[arg(long)]
        seed: Option<u64>,
    },
    /// Time this library beside its peers
    Bench(bench::Args),
    /// Pack the GPU tests and the benchmark for a machine that has a GPU and no Rust
    GpuBundle,
    /// Build for aarch64, and run the tests of the kernels and rings under an emulator
    Aarch64 {
        /// First install the compiler, the linker and the emulator
        #[arg(long)]
        install: bool,
    },
}

/// Whether the checks include their slow repetitions.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Depth {
    Usual,
    Full,
}

fn main() -> ExitCode {
    perform().map_or_else(
        |error| {
            eprintln!("xtask: {error:#}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn perform() -> anyhow::Result<()> {
    std::env::set_current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/.."))?;
    match Task::parse() {
        Task::Ci(args) => ci::main(&args),
        Task::Check => ci::everyday(),
        Task::Bench(args) => bench::main(&args),
        Task::Python(args) => wheel::main(&args),
        Task::Wheel { install } => wheel::install_portable(install).map(drop),
        Task::Semver { install } => ci::semver::check(install, software::is_installed("mpicc")),
        Task::Layout => layout::check(),
        Task::Examples { gpt2 } => {
            let programs = examples::check("--features c10d/ndarray,shm-transport/tokio")?;
            if gpt2 { examples::gpt2(&programs, true) } else { Ok(()) }
        }
        Task::Manual => {
            let site = wheel::install_if_possible()?;
            manual::check(site.as_deref(), &examples::build("")?, Depth::Full)
        }
        Task::Aarch64 { install } => aarch64::main(install),
        Task::GpuBundle => gpu_bundle::main(),
        Task::Soak { faults, seed } => {
            let seed = seed.unwrap_or(SystemTime::UNIX_EPOCH.elapsed()?.as_secs());
            let mut simulation = cargo(
                "test --release --package c10d-control --test simulation -- --ignored --nocapture --test-threads=1",
            );
            run(simulation.env("SOAK_SEED", seed.to_string()))?;
            let mut tests = cargo(
                "test --release --package c10d --features tls --test cpu -- --ignored --nocapture --test-threads=1",
            );
            run(tests.env("SOAK_SEED", seed.to_string()).env("SOAK_FAULTS", faults.to_string()))?;
            if !software::is_installed("mpicc") {
                println!("SKIPPING the slow test of the MPI backend: `mpicc` is missing");
                return Ok(());
            }
            run(&mut cargo("test --release --package c10d --features mpi --test mpi -- --ignored"))
        }
    }
}
