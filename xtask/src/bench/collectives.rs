//! The collectives here and in native MPI.

use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::mpi::Mpi;
use super::{Args, median};
use crate::shell::{cargo, command, output, run};

const SIZES: [(&str, usize); 6] = [
    ("8 B", 8),
    ("1 KiB", 1 << 10),
    ("64 KiB", 64 << 10),
    ("1 MiB", 1 << 20),
    ("16 MiB", 16 << 20),
    ("128 MiB", 128 << 20),
];

#[derive(Clone, Copy, PartialEq, Eq)]
enum Via {
    Shm,
    Tcp,
    /// Our MPI backend, on Open MPI.
    Mpi,
}

struct Work {
    collective: &'static str,
    ranks: usize,
    via: Via,
    peers: &'static [Mpi],
}

const fn work(collective: &'static str, ranks: usize, via: Via, peers: &'static [Mpi]) -> Work {
    Work { collective, ranks, via, peers }
}

const BOTH: &[Mpi] = &[Mpi::Open, Mpi::Mpich];
/// MPICH spins, which with more ranks than cores takes a time slice a step.
const OPEN: &[Mpi] = &[Mpi::Open];

const WORKS: &[Work] = &[
    work("all_reduce", 2, Via::Shm, BOTH),
    work("all_reduce", 4, Via::Shm, OPEN),
    work("all_reduce", 8, Via::Shm, OPEN),
    work("reduce_scatter", 2, Via::Shm, BOTH),
    // MPICH 4.0 crashes in a reduction in place for any root but 0.
    work("reduce", 2, Via::Shm, OPEN),
    work("broadcast", 2, Via::Shm, BOTH),
    work("all_gather", 2, Via::Shm, BOTH),
    work("all_to_all", 2, Via::Shm, BOTH),
    work("ping_pong", 2, Via::Shm, BOTH),
    work("barrier", 2, Via::Shm, BOTH),
    work("barrier", 4, Via::Shm, BOTH),
    work("all_reduce", 2, Via::Tcp, OPEN),
    work("all_reduce", 4, Via::Tcp, OPEN),
    work("all_reduce", 2, Via::Mpi, OPEN),
];

impl Work {
    fn name(&self) -> String {
        let via = match self.via {
            Via::Shm => "shm",
            Via::Tcp => "tcp",
            Via::Mpi => "mpi",
        };
        format!("{}/{}/{via}", self.collective, self.ranks)
    }

    fn ours(&self, program: &str, size: usize) -> Result<Command> {
        let is_apart = ["reduce_scatter", "all_to_all", "ping_pong"].contains(&self.collective);
        let words = format!(
            "bench {} --json -b {size} -e {size} --only {}",
            self.collective,
            if is_apart { "out-of-place" } else { "in-place" }
        );
        let mut ours = command(program, &format!("{words} -n {}", self.ranks));
        match self.via {
            Via::Shm => ours.env("C10D_TRANSPORT", "shm"),
            Via::Tcp => ours.env("C10D_TRANSPORT", "tcp"),
            Via::Mpi => {
                ours = Mpi::Open.launcher(self.ranks, false)?;
                ours.arg(program).args(words.split(' ')).env("C10D_BACKEND", "mpi")
            }
        };
        Ok(ours)
    }

    /// Our median time and each peer's, in microseconds.
    fn measure(&self, program: &str, size: usize, rounds: u32) -> Result<Vec<f64>> {
        let mut times = vec![Vec::new(); 1 + self.peers.len()];
        for _ in 0..rounds {
            let report: serde_json::Value =
                serde_json::from_str(&output(&mut self.ours(program, size)?)?)?;
            let time = |form: &str| report["results"][0][form]["time_us"].as_f64();
            times[0]
                .push(time("in_place").or(time("out_of_place")).context("the report has no time")?);
            for (peer, times) in self.peers.iter().zip(&mut times[1..]) {
                let mut launcher = peer.launcher(self.ranks, self.via == Via::Tcp)?;
                times.push(
                    output(launcher.args([
                        &peer.path("collectives")?,
                        self.collective,
                        &size.to_string(),
                    ]))?
                    .trim()
                    .parse()?,
                );
            }
        }
        Ok(times.into_iter().map(median).collect())
    }
}

fn microseconds(time: f64) -> String {
    format!("{time:.0$}", if time < 10.0 { 2 } else { usize::from(time < 100.0) })
}

pub(super) fn main(ours: &str, args: &Args) -> Result<()> {
    let works: Vec<_> = WORKS
        .iter()
        .filter(|work| {
            args.only.is_empty() || args.only.iter().any(|part| work.name().contains(part))
        })
        .collect();
    ensure!(
        !works.is_empty(),
        "--only matches none of {}",
        WORKS.iter().map(Work::name).collect::<Vec<_>>().join(", ")
    );
    if works.iter().any(|work| work.via == Via::Mpi) {
        run(cargo("build --release --package c10d-cli --features mpi")
            .env("MPICC", "mpicc.openmpi"))?;
    }
    BOTH.iter().try_for_each(|peer| peer.build("collectives").map(drop))?;

    println!(
        "\nMicroseconds; medians of {} rounds. The ratio is the fastest peer's time over ours.\n",
        args.rounds
    );
    println!(
        "| Work | | {} | Geometric mean |\n{}|",
        SIZES.map(|(name, _)| name).join(" | "),
        "|---".repeat(SIZES.len() + 3)
    );
    for work in works {
        let sizes = if work.collective == "barrier" { &SIZES[..1] } else { &SIZES };
        let times = sizes
            .iter()
            .map(|&(_, size)| work.measure(ours, size, args.rounds))
            .collect::<Result<Vec<_>>>()?;
        let row = |first: &str, label: &str, mut cells: Vec<String>, last: &str| {
            cells.resize(SIZES.len(), String::new());
            println!("| {first} | {label} | {} | {last} |", cells.join(" | "));
        };
        let column = |index: usize| times.iter().map(|times| microseconds(times[index])).collect();
        row(&format!("`{}`", work.name()), "c10d", column(0), "");
        for (index, peer) in work.peers.iter().enumerate() {
            row("", &peer.version()?, column(1 + index), "");
        }
        let ratios: Vec<f64> = times
            .iter()
            .map(|times| times[1..].iter().copied().fold(f64::MAX, f64::min) / times[0])
            .collect();
        let mean = ratios.iter().product::<f64>().powf(1.0 / ratios.len() as f64);
        row(
            "",
            "Ratio",
            ratios.iter().map(|ratio| format!("{ratio:.2}")).collect(),
            &format!("{mean:.2}"),
        );
    }
    Ok(())
}
