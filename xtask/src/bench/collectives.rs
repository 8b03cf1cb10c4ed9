//! The collectives here, in native MPI and in PyTorch's Gloo.

use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::mpi::{Family, Mpi};
use super::placement::Placement;
use super::report::{self, SIZES, Series, Size, Table};
use super::{Args, median, pytorch};
use crate::shell::{cargo, command, output, run};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Via {
    Shm,
    Tcp,
    /// Our MPI backend, on the system's Open MPI.
    Mpi,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Work {
    collective: &'static str,
    ranks: usize,
    via: Via,
}

const fn work(collective: &'static str, ranks: usize, via: Via) -> Work {
    Work { collective, ranks, via }
}

/// The work that is plotted. It is also measured on Gloo, and on the 16-bit floats.
const HEADLINE: Work = work("all_reduce", 2, Via::Shm);

pub(super) const ON_SHARED_MEMORY: &[Work] = &[
    HEADLINE,
    work("all_reduce", 4, Via::Shm),
    work("all_reduce", 8, Via::Shm),
    work("reduce_scatter", 2, Via::Shm),
    work("reduce", 2, Via::Shm),
    work("broadcast", 2, Via::Shm),
    work("all_gather", 2, Via::Shm),
    work("all_to_all", 2, Via::Shm),
    work("ping_pong", 2, Via::Shm),
    work("barrier", 2, Via::Shm),
    work("barrier", 4, Via::Shm),
];

pub(super) const ON_OTHER_TRANSPORTS: &[Work] = &[
    work("all_reduce", 2, Via::Tcp),
    work("all_reduce", 4, Via::Tcp),
    work("all_reduce", 2, Via::Mpi),
];

#[derive(Clone, Copy)]
enum Contestant {
    /// This library, on the named element type.
    Ours(&'static str),
    /// This library, on `SharedBuffer`s.
    Shared,
    Native(Mpi),
    /// Intel MPI, on buffers from its shared heap.
    SharedHeap,
}

impl Work {
    fn name(&self) -> String {
        let via = match self.via {
            Via::Shm => "shm",
            Via::Tcp => "tcp",
            Via::Mpi => "mpi",
        };
        format!("{}/{}/{via}", self.collective, self.ranks)
    }

    /// Only Open MPI yields. With more ranks than cores, each step of the others takes a whole time
    /// slice.
    fn is_run_by(&self, mpi: Mpi) -> bool {
        match self.via {
            Via::Shm => mpi.family == Family::OpenMpi || self.ranks == 2,
            Via::Tcp => mpi.family == Family::OpenMpi,
            Via::Mpi => mpi == Mpi::OPEN,
        }
    }

    fn sizes(&self) -> &'static [Size] {
        match self.collective {
            "barrier" => &SIZES[..1],
            "ping_pong" => &SIZES[..4],
            _ => &SIZES,
        }
    }

    fn ours(&self, program: &str, datatype: &str, size: usize) -> Result<Command> {
        let is_out_of_place =
            ["reduce_scatter", "all_to_all", "ping_pong"].contains(&self.collective);
        let words = format!(
            "bench {} --json -d {datatype} -b {size} -e {size} --only {}",
            self.collective,
            if is_out_of_place { "out-of-place" } else { "in-place" }
        );
        let mut ours = command(program, &format!("{words} -n {}", self.ranks));
        match self.via {
            Via::Shm => ours.env("C10D_TRANSPORT", "shm"),
            Via::Tcp => ours.env("C10D_TRANSPORT", "tcp"),
            Via::Mpi => {
                ours = Mpi::OPEN.launcher(self.ranks, false)?;
                ours.arg(program).args(words.split(' ')).env("C10D_BACKEND", "mpi")
            }
        };
        Ok(ours)
    }

    /// One run's figure, in microseconds.
    fn time(&self, contestant: Contestant, program: &str, size: usize) -> Result<f64> {
        let ours = |command: &mut Command| {
            let report: serde_json::Value = serde_json::from_str(&output(command)?)?;
            let time = |form: &str| report["results"][0][form]["time_us"].as_f64();
            time("in_place").or(time("out_of_place")).context("the report has no time")
        };
        let native = |mpi: Mpi, variables: &[(&str, &str)]| {
            let mut launcher = mpi.launcher(self.ranks, self.via == Via::Tcp)?;
            launcher.args([&mpi.path("collectives")?, self.collective, &size.to_string()]);
            Ok(output(launcher.envs(variables.iter().copied()))?.trim().parse()?)
        };
        match contestant {
            Contestant::Ours(datatype) => ours(&mut self.ours(program, datatype, size)?),
            Contestant::Shared => ours(self.ours(program, "f32", size)?.arg("--shared")),
            Contestant::Native(mpi) => native(mpi, &[]),
            Contestant::SharedHeap => native(Mpi::INTEL, &[("I_MPI_SHM_HEAP", "1")]),
        }
    }

    /// Adds the work's rows to the table.
    fn measure(
        &self,
        program: &str,
        peers: &[Mpi],
        placement: &Placement,
        rounds: usize,
        table: &mut Table,
    ) -> Result<()> {
        let sizes = self.sizes();
        let shares = self.via == Via::Shm && self.ranks == 2 && sizes.len() == SIZES.len();
        let narrow: &[_] = if *self == HEADLINE { &["bf16", "f16"] } else { &[] };
        let peers: Vec<Mpi> = peers.iter().copied().filter(|&mpi| self.is_run_by(mpi)).collect();
        let mut contestants = vec![("c10d".to_owned(), Contestant::Ours("f32"))];
        if shares {
            contestants.push(("c10d, `SharedBuffer`".into(), Contestant::Shared));
        }
        for name in narrow {
            contestants.push((format!("c10d, `{name}`"), Contestant::Ours(name)));
        }
        let first_peer = contestants.len();
        for &mpi in &peers {
            contestants.push((mpi.version()?, Contestant::Native(mpi)));
        }
        if shares && peers.contains(&Mpi::INTEL) {
            contestants.push(("Intel MPI, shared heap".into(), Contestant::SharedHeap));
        }

        let mut samples = vec![vec![Vec::new(); sizes.len()]; contestants.len()];
        let mut gloo = Vec::new();
        for round in 0..rounds {
            for (column, &(_, size)) in sizes.iter().enumerate() {
                // A run can be slowed by the one before it, so each round starts with another.
                for index in (0..contestants.len()).map(|turn| (round + turn) % contestants.len()) {
                    let time =
                        placement.keep_near(|| self.time(contestants[index].1, program, size))?;
                    samples[index][column].push(time);
                }
            }
            // PyTorch takes seconds to start, so it does all sizes in one run.
            if *self == HEADLINE {
                gloo.push(pytorch::gloo(program)?);
            }
        }
        let mut series: Vec<Series> = (contestants.into_iter().zip(samples))
            .map(|((name, _), samples)| Series {
                name,
                times: samples.into_iter().map(median).collect(),
            })
            .collect();
        let ordinary_peers = first_peer..first_peer + peers.len();
        let mut ratios = vec![("Ratio", series[0].lead_over(&series[ordinary_peers.clone()]))];
        if shares {
            ratios.push(("Ratio, shared", series[1].lead_over(&series[first_peer..])));
        }
        if *self == HEADLINE {
            series.push(Series::of_rounds(format!("Gloo, {}", pytorch::version()?), &gloo));
            let plotted = series[..2].iter().chain(&series[ordinary_peers]).chain(series.last());
            let title = "All-reduce of f32 on 2 ranks";
            let svg = super::plot::draw(title, report::SIZES, "Microseconds", 0.1..1e6, plotted)?;
            table.plot = Some(("all-reduce.svg", svg));
        }
        table.add(&format!("`{}`", self.name()), &series, &ratios);
        Ok(())
    }
}

pub(super) fn main(all: &[Work], ours: &str, args: &Args) -> Result<Table> {
    let is_wanted = |work: &&Work| {
        args.only.is_empty() || args.only.iter().any(|part| work.name().contains(part))
    };
    let works: Vec<_> = all.iter().filter(is_wanted).collect();
    ensure!(
        !works.is_empty(),
        "--only matches none of {}",
        all.iter().map(Work::name).collect::<Vec<_>>().join(", ")
    );
    if works.iter().any(|work| work.via == Via::Mpi) {
        run(cargo("build --release --package c10d-cli --features mpi")
            .env("MPICC", "mpicc.openmpi"))?;
    }
    let peers = Mpi::all(args.install)?;
    for peer in &peers {
        peer.build("collectives")?;
    }

    let placement = Placement::survey()?;
    let mut table = Table::of_sizes(&SIZES);
    for work in works {
        work.measure(ours, &peers, &placement, args.rounds as usize, &mut table)?;
    }
    Ok(table)
}
