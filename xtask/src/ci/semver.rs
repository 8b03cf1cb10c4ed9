//! The published crates' API against that of the last release.

use std::io::Write;
use std::path::absolute;
use std::{env, io};

use anyhow::{Context, Result, bail, ensure};

use crate::shell::{cargo, command, output, run};

const RELEASE: &str = "e7f0f43";
const TOOL: &str = "cargo-semver-checks --version ^0.51";
const TOOL_HOME: &str = "target/semver-tool";

/// The libraries that the release published. All that is in the others is hidden.
const CRATES: &str =
    "c10d c10d-control c10d-core c10d-gloo-like c10d-mpi c10d-nccl c10d-store shm-transport";

/// Items that are now defined in another crate, and re-exported at their old path. The tool does
/// not follow that, and calls them missing. The test `released` of `c10d` stands in for it.
const MOVED: &[&str] = &[
    "enum c10d::Transport",
    "enum c10d_core::ReduceOp",
    "trait c10d_core::Element",
    "trait c10d_core::Reducible",
];

pub(crate) fn check(install: bool, has_mpi: bool) -> Result<()> {
    output(&mut command("git", &format!("cat-file -e {RELEASE}")))
        .context("the API check needs the history back to the last release")?;
    let bin = absolute(TOOL_HOME)?.join("bin");
    let path = format!("{}:{}", bin.display(), env::var("PATH")?);
    let semver_checks = |words: &str| {
        let mut cargo = cargo(&format!("semver-checks {words}"));
        cargo.env("PATH", &path);
        cargo
    };
    if !semver_checks("--version").output()?.status.success() {
        ensure!(install, "cargo-semver-checks is missing; pass --install");
        let words = format!("install --locked --debug --root {TOOL_HOME} {TOOL}");
        run(cargo(&words).env("CARGO_PROFILE_DEV_DEBUG", "false"))?;
    }
    for name in CRATES.split(' ') {
        let features = match name {
            "c10d-mpi" if !has_mpi => continue,
            "c10d" if !has_mpi => "--default-features --features nccl,named-segments",
            _ => "--all-features",
        };
        let words = format!(
            "--baseline-rev {RELEASE} --release-type minor --color never {features} --package {name}"
        );
        println!("$ cargo semver-checks {words}");
        let outcome = semver_checks(&words).output()?;
        if !outcome.status.success() && !has_only_moved(&String::from_utf8_lossy(&outcome.stdout)) {
            io::stderr().write_all(&[outcome.stdout, outcome.stderr].concat())?;
            bail!("{name} does not keep the API of release {RELEASE}");
        }
    }
    Ok(())
}

/// Whether the tool has found something, and nothing but [`MOVED`] items.
fn has_only_moved(report: &str) -> bool {
    let sections = report.split("Failed in:\n").skip(1);
    let findings: Vec<&str> =
        sections.flat_map(|section| section.lines().take_while(|line| !line.is_empty())).collect();
    let is_moved = |finding: &&str| {
        finding.trim().split_once(", previously in").is_some_and(|(item, _)| MOVED.contains(&item))
    };
    !findings.is_empty() && findings.iter().all(is_moved)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_moved_items_are_excused() {
        let moved = "Failed in:\n  enum c10d::Transport, previously in file builder.rs:15\n";
        assert!(has_only_moved(moved));
        assert!(!has_only_moved(&format!(
            "{moved}  struct c10d::Builder, previously in file a.rs:1\n"
        )));
        assert!(!has_only_moved(&format!(
            "{moved}\nFailed in:\n  trait c10d_core::Buffer in file b.rs:1\n"
        )));
        assert!(!has_only_moved("error: the crate does not build"));
    }
}
