//! `cargo xtask ci`.

use std::collections::BTreeSet;
use std::time::Instant;
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};

use crate::shell::{cargo, metadata, output, run};
use crate::software::{self, Need};
use crate::{examples, layout, manual, python, wheel};

const MATRIX: &str = "ci/matrix.txt";
const FUZZ: &str = "--manifest-path ci/fuzz/Cargo.toml";
const BESIDE_CANDLE: &str = "--manifest-path ci/beside-candle/Cargo.toml";

const NEEDS: &[Need] = &[
    Need("ip", "iproute2", "the tests across hosts"),
    Need("unshare", "util-linux", "the tests in namespaces"),
    Need("nsenter", "util-linux", "the tests across hosts"),
    Need("mount", "mount", "the tests in namespaces"),
    Need("prlimit", "util-linux", "the test of a killed writer"),
    Need("mpirun.openmpi", "openmpi-bin", "the tests under Open MPI"),
    Need("mpicc.openmpi", "libopenmpi-dev", "the MPI backend"),
    Need("libclang", "libclang-dev", "the MPI backend"),
    Need("mpirun.mpich", "mpich libmpich-dev", "the tests under MPICH"),
    Need("git", "git", "the downstream check"),
    Need("strace", "strace", "the test of system calls"),
];

struct Leg<'a> {
    action: &'a str,
    package: &'a str,
    features: &'a str,
    /// Tests to leave out, because another leg runs the same code through them.
    skipped: Vec<&'a str>,
}

impl Leg<'_> {
    fn flags(&self, all: &str) -> String {
        let package = if self.package == "workspace" {
            "--workspace".into()
        } else {
            format!("--package {}", self.package)
        };
        match self.features {
            "default" => format!("--locked {package}"),
            "all" => format!("--locked {package} {all}"),
            "none" => format!("--locked {package} --no-default-features"),
            list => format!("--locked {package} --no-default-features --features {list}"),
        }
    }
}

pub(crate) fn main(install: bool) -> Result<()> {
    let started = Instant::now();
    let no_python = python::provide(install)?;
    let unmet = software::provide(NEEDS, install)?;
    let has_mpi = !unmet.iter().any(|line| line.starts_with("the MPI backend"));
    for unmet in unmet.iter().chain(&no_python) {
        ensure!(env::var("CI").as_deref() != Ok("true"), "cannot run {unmet}");
        println!("SKIPPING {unmet}");
    }
    let matrix = fs::read_to_string(MATRIX)?;
    let legs = parse(&matrix)?;
    check_coverage(&legs)?;
    layout::check()?;
    let all = if has_mpi { "--all-features" } else { "--features c10d-cli/nccl" };

    if no_python.is_none() {
        run(&mut python::tool("ruff", "check"))?;
        run(&mut python::tool("ruff", "format --check"))?;
        run(&mut python::tool("mypy", ""))?;
    }
    run(&mut cargo("fmt --all --check"))?;
    for manifest in [FUZZ, BESIDE_CANDLE, examples::CANDLE] {
        run(&mut cargo(&format!("fmt {manifest} --check")))?;
    }
    run(&mut cargo(&format!(
        "clippy --locked --workspace --all-targets {all} -- --deny warnings"
    )))?;
    run(&mut cargo(&format!(
        "clippy {FUZZ} --no-default-features --target-dir target -- --deny warnings"
    )))?;
    run(cargo(&format!("doc --locked --workspace {all} --no-deps --document-private-items"))
        .env("RUSTDOCFLAGS", "--deny warnings"))?;
    for leg in legs.iter().filter(|leg| has_mpi || !leg.features.contains("mpi")) {
        let flags = leg.flags(all);
        match leg.action {
            "test" => run(cargo(&format!("test {flags} --"))
                .args(leg.skipped.iter().flat_map(|name| ["--skip", name])))?,
            "lint" | "empty" => {
                run(&mut cargo(&format!("clippy {flags} --all-targets -- --deny warnings")))?
            }
            other => bail!("{MATRIX} has the unknown action `{other}`"),
        }
        if leg.action == "empty" {
            let tree =
                output(&mut cargo(&format!("tree {flags} --edges normal,build --prefix none")))?;
            ensure!(
                tree.lines().count() == 1,
                "{} is switched off, but pulls in:\n{tree}",
                leg.package
            );
        }
    }
    check_facade_switches_off()?;
    check_default_needs_nothing()?;
    // A library is not linked, so this needs no CUDA either.
    run(&mut cargo(&format!("clippy {BESIDE_CANDLE} --target-dir target -- --deny warnings")))?;
    examples::check()?;
    let site = wheel::install_if_possible()?;
    site.iter().try_for_each(|site| wheel::test(site, None, &[]))?;
    manual::check(site.as_deref())?;
    println!("all checks passed in {} s", started.elapsed().as_secs());
    Ok(())
}

fn parse(matrix: &str) -> Result<Vec<Leg<'_>>> {
    let lines =
        matrix.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#'));
    lines
        .map(|line| match line.split_whitespace().collect::<Vec<_>>()[..] {
            [action, package, features, ref skipped @ ..] => {
                Ok(Leg { action, package, features, skipped: skipped.into() })
            }
            _ => bail!("{MATRIX}: expected an action, a package and features in `{line}`"),
        })
        .collect()
}

/// Fails if the facade has a combination of features that the matrix does not compile.
fn check_coverage(legs: &[Leg<'_>]) -> Result<()> {
    let metadata = metadata()?;
    let facade = metadata["packages"]
        .as_array()
        .into_iter()
        .flatten()
        .find(|package| package["name"] == "c10d");
    let features = facade
        .and_then(|facade| facade["features"].as_object())
        .context("the facade has no features")?;
    // No code of the facade depends on `named-segments`, which it only passes on.
    let is_free = |name: &&str| !["default", "named-segments"].contains(name);
    let features: Vec<&str> = features.keys().map(String::as_str).filter(is_free).collect();
    let of_facade = legs.iter().filter(|leg| leg.action == "lint" && leg.package == "c10d");
    let listed: Vec<BTreeSet<&str>> = of_facade
        .map(|leg| leg.features.split(',').filter(|&name| name != "none").collect())
        .collect();
    for bits in 0..1u32 << features.len() {
        let wanted: BTreeSet<&str> = (0..)
            .zip(&features)
            .filter(|(bit, _)| bits >> bit & 1 == 1)
            .map(|(_, &name)| name)
            .collect();
        ensure!(
            listed.contains(&wanted),
            "{MATRIX} does not lint c10d with the features {wanted:?}"
        );
    }
    Ok(())
}

/// With no features, the facade must still depend on each backend crate, and leave it empty.
fn check_facade_switches_off() -> Result<()> {
    let tree = output(&mut cargo(
        "tree --locked --package c10d --no-default-features --edges normal,build --prefix depth --no-dedupe",
    ))?;
    let lines: Vec<&str> = tree.lines().collect();
    for backend in ["c10d-gloo-like", "c10d-mpi", "c10d-nccl", "shm-transport"] {
        let index = lines
            .iter()
            .position(|line| line.starts_with(&format!("1{backend} ")))
            .with_context(|| format!("c10d does not depend on {backend}"))?;
        ensure!(
            lines.get(index + 1).is_none_or(|next| !next.starts_with('2')),
            "c10d without features switches {backend} on:\n{tree}"
        );
    }
    Ok(())
}

/// `cargo build --workspace` must work where there is no MPI, CUDA or Python.
fn check_default_needs_nothing() -> Result<()> {
    let tree = output(&mut cargo("tree --locked --workspace --edges normal,build --prefix none"))?;
    let probing = tree.lines().find(|line| {
        ["mpi-sys ", "cudarc ", "clang-sys ", "pyo3"].iter().any(|name| line.starts_with(name))
    });
    probing.map_or(Ok(()), |line| bail!("the default build needs {line}"))
}
