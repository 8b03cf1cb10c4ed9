//! Test support: [`Job`] runs a test body on real processes, and [`conformance`] checks any group
//! against a scalar model.
//!
//! This crate depends on `c10d-core` alone, so it switches no backend on. A test makes its own
//! group, and hands it in.

#![allow(clippy::missing_errors_doc, reason = "only tests call it")]

mod certificates;
pub mod conformance;
mod cuda;
mod job;
mod network;
pub mod process;
mod rank;

use std::io::Write;

pub use certificates::Authority;
pub use cuda::StandIn;
pub use job::{Job, Outcome};
pub use network::{Connection, Link, Network};
pub use rank::Rank;

/// Environment variables with their values.
pub type Variables = Vec<(String, String)>;

/// Says that the current test cannot run here, and why. With `CI=true` that is a failure.
pub fn skip(reason: &str) {
    let test = std::thread::current().name().unwrap_or_default().to_owned();
    assert!(std::env::var("CI").as_deref() != Ok("true"), "{test} cannot run: {reason}");
    // Written directly, since the test runner hides what a passing test prints.
    let _ = writeln!(std::io::stderr(), "SKIPPED {test}: {reason}");
}

/// Whether a command works here; if not, the test is [skipped](skip). A job's ranks do not ask
/// again, since they may be confined in ways that the test's own process is not.
pub fn can_run(command: &[&str]) -> bool {
    let run = || std::process::Command::new(command[0]).args(&command[1..]).output();
    let works = is_rank() || run().is_ok_and(|output| output.status.success());
    if !works {
        skip(&format!("`{}` does not work here", command.join(" ")));
    }
    works
}

/// Where `cargo xtask ci --install` puts PyTorch and NCCL.
pub const INSTALLED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../target/python");

/// A Python that has PyTorch: `TESTKIT_PYTHON`, or the one that `cargo xtask ci --install` made.
/// If there is none, the test is [skipped](skip).
pub fn python() -> Option<String> {
    let python = std::env::var("TESTKIT_PYTHON").unwrap_or(format!("{INSTALLED}/bin/python"));
    let find = "import importlib.util, sys; sys.exit(not importlib.util.find_spec('torch'))";
    can_run(&[&python, "-c", find]).then_some(python)
}

/// Whether this process is a rank of a [`Job`], and not the test's own.
pub fn is_rank() -> bool {
    std::env::var_os(job::ASSIGNMENT).is_some()
}
