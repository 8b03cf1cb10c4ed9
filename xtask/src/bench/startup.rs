//! The time from starting a launcher until it has exited.

use std::time::Instant;

use anyhow::Result;

use super::mpi::Mpi;
use super::report::Table;
use super::{Args, median};
use crate::shell::{command, output};

pub(super) fn main(ours: &str, args: &Args) -> Result<Table> {
    let own = |ranks: usize, work: &str| {
        let mut launcher = command(ours, &format!("run -n {ranks}"));
        launcher.arg(ours).args(format!("bench {work} --iters 1 -w 0").split(' '));
        launcher
    };
    let mut jobs = vec![("4 ranks, barrier: `c10d run`".to_owned(), own(4, "barrier"), Vec::new())];
    for mpi in [Mpi::OPEN, Mpi::MPICH] {
        let mut launcher = mpi.launcher(4, false)?;
        launcher.arg(mpi.build("barrier")?);
        jobs.push((
            format!("4 ranks, barrier: `mpirun` of {}", mpi.version()?),
            launcher,
            Vec::new(),
        ));
    }
    jobs.push((
        "64 ranks, all-reduce: `c10d run`".into(),
        own(64, "all_reduce -b 1K -e 1K"),
        Vec::new(),
    ));

    for _ in 0..args.rounds {
        for (_, launcher, times) in &mut jobs {
            let started = Instant::now();
            output(launcher)?;
            times.push(started.elapsed().as_secs_f64() * 1e3);
        }
    }
    let mut table = Table::new(&["Job", "Milliseconds"]);
    jobs.into_iter()
        .for_each(|(name, _, times)| table.row(&[name, format!("{:.0}", median(times))]));
    Ok(table)
}
