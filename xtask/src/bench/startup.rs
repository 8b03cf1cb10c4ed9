//! The time from starting a launcher until it has exited.

use std::process::Command;
use std::time::Instant;

use anyhow::Result;

use super::mpi::Mpi;
use super::report::Table;
use super::{Args, median};
use crate::shell::{command, output};

struct Job {
    name: String,
    launcher: Command,
    milliseconds: Vec<f64>,
}

impl Job {
    fn new(name: impl Into<String>, launcher: Command) -> Self {
        Self { name: name.into(), launcher, milliseconds: Vec::new() }
    }
}

pub(super) fn main(ours: &str, args: &Args) -> Result<Table> {
    let own = |ranks: usize, work: &str| {
        let mut launcher = command(ours, &format!("run -n {ranks}"));
        launcher.arg(ours).args(format!("bench {work} --iters 1 -w 0").split(' '));
        launcher
    };
    let mut jobs = vec![Job::new("4 ranks, barrier: `c10d run`", own(4, "barrier"))];
    for mpi in [Mpi::OPEN, Mpi::MPICH] {
        let mut launcher = mpi.launcher(4, false)?;
        launcher.arg(mpi.build("barrier")?);
        let name = format!("4 ranks, barrier: `mpirun` of {}", mpi.version()?);
        jobs.push(Job::new(name, launcher));
    }
    jobs.push(Job::new("64 ranks, all-reduce: `c10d run`", own(64, "all_reduce -b 1K -e 1K")));

    for _ in 0..args.rounds {
        for job in &mut jobs {
            let started = Instant::now();
            output(&mut job.launcher)?;
            job.milliseconds.push(started.elapsed().as_secs_f64() * 1e3);
        }
    }
    let mut table = Table::new(&["Job", "Milliseconds"]);
    for job in jobs {
        table.row(&[job.name, format!("{:.0}", median(job.milliseconds))]);
    }
    Ok(table)
}
