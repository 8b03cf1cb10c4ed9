//! `c10d doctor`: what works here, what does not, and what to do about it.

mod host;
mod job;

use std::fmt::Display;
use std::io::{self, Write};
use std::process::ExitCode;

use c10d_bootstrap::launch::{Alone, Launch};

/// The report, as it grows.
#[derive(Default)]
struct Findings {
    text: String,
    problems: usize,
}

impl Findings {
    fn section(&mut self, title: impl Display) {
        self.text += &format!("\n{title}\n");
    }

    fn line(&mut self, mark: &str, text: impl Display) {
        self.text += &format!("  {mark:<8} {text}\n");
    }

    fn ok(&mut self, text: impl Display) {
        self.line("ok", text);
    }

    /// Something that matters only to some jobs.
    fn note(&mut self, text: impl Display) {
        self.line("note", text);
    }

    /// Something that will make a job fail.
    fn problem(&mut self, text: impl Display) {
        self.problems += 1;
        self.line("PROBLEM", text);
    }
}

pub(crate) fn main() -> anyhow::Result<ExitCode> {
    let mut findings = Findings::default();
    host::examine(&mut findings);
    let launch = Launch::detect(None, None, Alone::Always).ok();
    job::examine(&mut findings, launch.as_ref());

    // One report is enough for a job, unless another rank has trouble of its own.
    let rank = launch.map_or(0, |launch| launch.rank);
    if rank == 0 || findings.problems > 0 {
        let host = c10d_sys::host::name();
        let version = env!("CARGO_PKG_VERSION");
        let Findings { text, problems } = &findings;
        let report =
            format!("c10d {version} on {host}, rank {rank}\n{text}\nProblems: {problems}\n");
        io::stdout().write_all(report.as_bytes())?;
    }
    Ok(ExitCode::from(u8::from(findings.problems > 0)))
}
