//! The feature matrix, which `ci/matrix.txt` lists and explains.

use std::collections::BTreeSet;
use std::fs;

use anyhow::{Context, Result, bail, ensure};

use crate::Depth;
use crate::shell::{cargo, metadata, output, run};

const MATRIX: &str = "ci/matrix.txt";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Action {
    Lint,
    Empty,
    Test,
    Sample,
    Repeat,
    Daily,
}

struct Leg {
    action: Action,
    package: String,
    features: String,
    /// Further arguments for `cargo test`.
    rest: String,
}

impl Leg {
    fn parse(line: &str) -> Result<Self> {
        let words: Vec<&str> = line.split_whitespace().collect();
        let [action, package, features, ref rest @ ..] = words[..] else {
            bail!("{MATRIX}: expected an action, a package and features in `{line}`");
        };
        let action = match action {
            "lint" => Action::Lint,
            "empty" => Action::Empty,
            "test" => Action::Test,
            "sample" => Action::Sample,
            "repeat" => Action::Repeat,
            "daily" => Action::Daily,
            other => bail!("{MATRIX} has the unknown action `{other}`"),
        };
        Ok(Self {
            action,
            package: package.into(),
            features: features.into(),
            rest: rest.join(" "),
        })
    }
}

pub(super) struct Matrix<'a> {
    legs: Vec<Leg>,
    /// The flags for all features that this machine can build.
    all_features: &'a str,
    has_mpi: bool,
}

impl<'a> Matrix<'a> {
    pub(super) fn read(all_features: &'a str, has_mpi: bool) -> Result<Self> {
        let text = fs::read_to_string(MATRIX)?.replace("\\\n", " ");
        let lines =
            text.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#'));
        let legs = lines.map(Leg::parse).collect::<Result<Vec<_>>>()?;
        check_coverage(&legs)?;
        Ok(Self { legs, all_features, has_mpi })
    }

    /// The legs with this action that this machine can build, each with its flags for cargo.
    fn legs(&self, action: Action) -> impl Iterator<Item = (&Leg, String)> {
        let can_build = |leg: &Leg| self.has_mpi || !leg.features.contains("mpi");
        self.legs.iter().filter(move |leg| leg.action == action && can_build(leg)).map(|leg| {
            let package = match &*leg.package {
                "workspace" => "--workspace".into(),
                name => format!("--package {name}"),
            };
            let features = match &*leg.features {
                "default" => String::new(),
                "all" => self.all_features.into(),
                "none" => "--no-default-features".into(),
                list => format!("--no-default-features --features {list}"),
            };
            (leg, format!("--locked {package} {features}"))
        })
    }

    pub(super) fn lint(&self, depth: Depth) -> Result<()> {
        let targets = if depth == Depth::Full { "--all-targets" } else { "" };
        for (_, flags) in self.legs(Action::Lint).chain(self.legs(Action::Empty)) {
            run(&mut cargo(&format!("clippy {flags} {targets} -- --deny warnings")))?;
        }
        for (Leg { package, .. }, flags) in self.legs(Action::Empty) {
            let tree =
                output(&mut cargo(&format!("tree {flags} --edges normal,build --prefix none")))?;
            ensure!(tree.lines().count() == 1, "{package} is switched off, but pulls in:\n{tree}");
        }
        check_facade_switches_off()?;
        check_default_needs_nothing()
    }

    pub(super) fn test(&self, action: Action) -> Result<()> {
        for (leg, flags) in self.legs(action) {
            // A sample moves few bytes, so it is not worth optimising.
            let profile = if action == Action::Sample { "dev" } else { "test" };
            let words = format!("test --profile {profile} {flags} {}", leg.rest);
            if action == Action::Sample {
                check_filters(&words)?;
            }
            run(&mut cargo(&words))?;
        }
        Ok(())
    }
}

/// Fails if a filter in this `cargo test` matches no test, as it would after a renaming.
fn check_filters(words: &str) -> Result<()> {
    let Some((_, filters)) = words.split_once(" -- ") else { return Ok(()) };
    let tests = output(cargo(words).arg("--list"))?;
    for filter in filters.split_whitespace() {
        ensure!(tests.contains(filter), "{MATRIX} has the filter {filter}, which matches no test");
    }
    Ok(())
}

/// Fails if the facade has a combination of features that the matrix does not compile.
fn check_coverage(legs: &[Leg]) -> Result<()> {
    let metadata = metadata()?;
    let facade = metadata["packages"]
        .as_array()
        .into_iter()
        .flatten()
        .find(|package| package["name"] == "c10d");
    let features = facade
        .and_then(|facade| facade["features"].as_object())
        .context("the facade has no features")?;
    // No code of the facade depends on `named-segments`, `ndarray` or `tls`, which it only passes on.
    let is_free = |name: &&str| !["default", "named-segments", "ndarray", "tls"].contains(name);
    let features: Vec<&str> = features.keys().map(String::as_str).filter(is_free).collect();
    let of_facade = legs.iter().filter(|leg| leg.action == Action::Lint && leg.package == "c10d");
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
