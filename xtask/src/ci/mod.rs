//! `cargo xtask ci`, and the part of it for everyday work, `cargo xtask check`.

mod matrix;
pub(crate) mod semver;

use std::path::Path;
use std::time::{Duration, Instant};
use std::{env, panic, thread};

use anyhow::{Result, ensure};

use self::matrix::{Action, Matrix};
use crate::shell::{self, cargo, run};
use crate::software::{self, Need};
use crate::{Depth, examples, layout, manual, python, wheel};

const FUZZ: &str = "--manifest-path ci/fuzz/Cargo.toml";
const BESIDE_CANDLE: &str = "--manifest-path ci/beside-candle/Cargo.toml";

const NEEDS: &[Need] = &[
    Need("ip", "iproute2", "the tests across hosts"),
    Need("unshare", "util-linux", "the tests in namespaces"),
    Need("nsenter", "util-linux", "the tests across hosts"),
    Need("mount", "mount", "the tests in namespaces"),
    Need("prlimit", "util-linux", "the test of a killed writer"),
    Need("setpriv", "util-linux", "the soak of elastic jobs"),
    Need("mpirun.openmpi", "openmpi-bin", "the tests under Open MPI"),
    Need("mpicc.openmpi", "libopenmpi-dev", "the MPI backend"),
    Need("libclang", "libclang-dev", "the MPI backend"),
    Need("mpirun.mpich", "mpich libmpich-dev", "the tests under MPICH"),
    Need("openssl", "openssl", "the tests of TLS"),
    Need("git", "git", "the downstream check"),
    Need("strace", "strace", "the test of system calls"),
];

const CLUSTER_NEEDS: &[Need] = &[
    Need("slurmd", "slurmd slurmctld slurm-client", "the test under Slurm"),
    Need("hostname", "hostname", "the tests of launchers across hosts"),
];

#[derive(clap::Args)]
pub(crate) struct Args {
    /// First install the system packages and the Python environment that some tests need
    #[arg(long)]
    install: bool,
    /// Also run the slow repetitions and the other versions of PyTorch, and check the API against the last release
    #[arg(long)]
    full: bool,
}

/// How long each stage of the run has taken.
#[derive(Default)]
struct Stages(Vec<(&'static str, Duration)>);

impl Stages {
    fn run<T>(&mut self, name: &'static str, stage: impl FnOnce() -> Result<T>) -> Result<T> {
        let started = Instant::now();
        let value = stage()?;
        self.0.push((name, started.elapsed()));
        Ok(value)
    }

    fn report(&self) {
        for (name, time) in &self.0 {
            println!("{:>5} s  {name}", time.as_secs());
        }
        let total: Duration = self.0.iter().map(|&(_, time)| time).sum();
        println!("all checks passed in {} s", total.as_secs());
    }
}

/// Which of the optional software this machine has.
struct Machine {
    has_python: bool,
    has_mpi: bool,
}

/// Runs two jobs at once.
fn both<A: Send, B>(
    first: impl FnOnce() -> Result<A> + Send,
    second: impl FnOnce() -> Result<B>,
) -> Result<(A, B)> {
    thread::scope(|scope| {
        let first = scope.spawn(first);
        let second = second();
        let first = first.join().unwrap_or_else(|payload| panic::resume_unwind(payload));
        Ok((first?, second?))
    })
}

fn prepare(install: bool) -> Result<Machine> {
    let (no_python, unmet) =
        both(|| python::provide(install), || software::provide(NEEDS, install))?;
    for unmet in unmet.iter().chain(&no_python) {
        ensure!(env::var("CI").as_deref() != Ok("true"), "cannot run {unmet}");
        println!("SKIPPING {unmet}");
    }
    let has_mpi = !unmet.iter().any(|line| line.starts_with("the MPI backend"));
    Ok(Machine { has_python: no_python.is_none(), has_mpi })
}

pub(crate) fn main(args: &Args) -> Result<()> {
    // Nothing is built twice here, so keeping the compiler's state would only cost time.
    shell::stop_incremental_builds();
    let depth = if args.full { Depth::Full } else { Depth::Usual };
    let mut stages = Stages::default();
    let machine = stages.run("installing", || prepare(args.install))?;
    let all_features = if machine.has_mpi {
        "--all-features"
    } else {
        "--features c10d/ndarray,c10d-cli/nccl,c10d-testkit/ndarray,shm-transport/tokio"
    };
    let matrix = Matrix::read(all_features, machine.has_mpi)?;

    stages.run("formatters and layout", || check_form(machine.has_python))?;
    stages.run("clippy and rustdoc", || lint(all_features))?;
    // Each leg is a chain of crates that wait for each other, which leaves a core free.
    stages
        .run("feature matrix, and candle", || both(examples::lint_candle, || matrix.lint(depth)))?;
    stages.run("tests", || matrix.test(Action::Test))?;
    stages.run("tests under other features", || match depth {
        Depth::Usual => matrix.test(Action::Sample),
        Depth::Full => matrix.test(Action::Repeat),
    })?;
    let programs = stages.run("examples", || examples::check(all_features))?;
    let site = stages.run("wheel", || {
        let site = wheel::install_if_possible()?;
        if let Some(site) = &site {
            wheel::test(site, &programs, None, &[])?;
        }
        Ok(site)
    })?;
    stages.run("manual", || manual::check(site.as_deref(), &programs, depth))?;
    if args.full {
        stages.run("launchers across hosts", || {
            test_clusters(all_features, site.as_deref(), args.install)
        })?;
        stages.run("GPT-2 in candle", || examples::gpt2(&programs, args.install))?;
        stages.run("manylinux wheel on three PyTorches", || {
            wheel::test_portable(&programs, args.install)
        })?;
        stages
            .run("API against the last release", || semver::check(args.install, machine.has_mpi))?;
    }
    stages.report();
    Ok(())
}

/// Runs the tests under Slurm, `mpirun` and `torchrun` on two hosts. One that lacks its software says so.
fn test_clusters(all_features: &str, wheel: Option<&Path>, install: bool) -> Result<()> {
    software::provide(CLUSTER_NEEDS, install)?;
    let words = format!(
        "test --locked --workspace {all_features} --test program -- --ignored --test-threads=1 clusters::"
    );
    run(cargo(&words).envs(wheel.map(|site| ("TESTKIT_WHEEL", site))))
}

/// The default features only, so that it needs nothing but Rust.
pub(crate) fn everyday() -> Result<()> {
    let mut stages = Stages::default();
    stages.run("formatters and layout", || check_form(false))?;
    stages.run("clippy", || {
        run(&mut cargo("clippy --locked --workspace --all-targets -- --deny warnings"))
    })?;
    stages.run("tests", || Matrix::read("", false)?.test(Action::Daily))?;
    stages.report();
    Ok(())
}

fn check_form(has_python: bool) -> Result<()> {
    if has_python {
        run(&mut python::tool("ruff", "check"))?;
        run(&mut python::tool("ruff", "format --check"))?;
        run(&mut python::tool("mypy", ""))?;
    }
    run(&mut cargo("fmt --all --check"))?;
    for manifest in [FUZZ, BESIDE_CANDLE, examples::CANDLE] {
        run(&mut cargo(&format!("fmt {manifest} --check")))?;
    }
    layout::check()
}

fn lint(all_features: &str) -> Result<()> {
    let clippy = |flags: &str| run(&mut cargo(&format!("clippy {flags} -- --deny warnings")));
    clippy(&format!("--locked --workspace --all-targets {all_features}"))?;
    let doc = format!("doc --locked --workspace {all_features} --no-deps --document-private-items");
    run(cargo(&doc).env("RUSTDOCFLAGS", "--deny warnings"))?;
    clippy(&format!("{FUZZ} --no-default-features --target-dir target"))?;
    // A library is not linked, so this needs no CUDA either. Nor may an unknown `nvcc` stop it.
    let path =
        format!("{}/ci/beside-candle/bin:{}", env::current_dir()?.display(), env::var("PATH")?);
    run(cargo(&format!("clippy {BESIDE_CANDLE} --target-dir target -- --deny warnings"))
        .env("PATH", path))
}
