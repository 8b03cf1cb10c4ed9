//! `cargo xtask bench`: all-reduce here and in Open MPI, by one method and in alternating rounds.
//!
//! On a virtual machine the same binary flips between speeds up to three times apart as its CPUs
//! move, so a single pair of runs proves nothing.

use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::shell::{cargo, command, output, run, target_directory};
use crate::software::{self, Need};

const SIZES: [(&str, usize); 6] = [
    ("8 B", 8),
    ("1 KiB", 1 << 10),
    ("64 KiB", 64 << 10),
    ("1 MiB", 1 << 20),
    ("16 MiB", 16 << 20),
    ("128 MiB", 128 << 20),
];

const NEEDS: &[Need] = &[
    Need("mpirun", "openmpi-bin", "the benchmark"),
    Need("mpicc", "libopenmpi-dev", "the benchmark"),
];

#[derive(clap::Args)]
pub(crate) struct Args {
    #[arg(short = 'n', long, default_value = "2")]
    ranks: usize,
    #[arg(long, default_value = "9", value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// Compare over TCP on loopback instead of shared memory
    #[arg(long)]
    tcp: bool,
    /// First install Open MPI
    #[arg(long)]
    install: bool,
}

pub(crate) fn main(args: &Args) -> Result<()> {
    let unmet = software::provide(NEEDS, args.install)?;
    ensure!(unmet.is_empty(), "cannot run {}", unmet.join("\n"));
    let release = format!("{}/release", target_directory()?);
    let (ours, peer) = (format!("{release}/c10d"), format!("{release}/mpi-all-reduce"));
    run(&mut cargo("build --release --package c10d-cli"))?;
    run(command("mpicc", "-O2 xtask/peers/all_reduce.c -o").arg(&peer))?;
    let version =
        output(&mut command("mpirun", "--version"))?.lines().next().unwrap_or_default().to_owned();

    let mut times: [[Vec<f64>; 2]; SIZES.len()] = Default::default();
    for round in 1..=args.rounds {
        eprintln!("round {round} of {}", args.rounds);
        for ((_, size), [own, theirs]) in SIZES.into_iter().zip(&mut times) {
            own.push(time_ours(&ours, args, size)?);
            theirs.push(
                output(mpirun(args, &version)?.arg(&peer).arg(size.to_string()))?.trim().parse()?,
            );
        }
    }

    println!(
        "\nAll-reduce of f32 on {} ranks, microseconds; medians of {} rounds against {version}\n",
        args.ranks, args.rounds
    );
    println!("| Size | c10d | Open MPI | Ratio |\n|---|---|---|---|");
    for ((name, _), samples) in SIZES.into_iter().zip(times) {
        let [own, theirs] = samples.map(|mut samples| {
            samples.sort_by(f64::total_cmp);
            samples[samples.len() / 2]
        });
        let digits = if own < 100.0 { 2 } else { 0 };
        println!("| {name} | {own:.digits$} | {theirs:.digits$} | {:.2} |", theirs / own);
    }
    Ok(())
}

fn time_ours(program: &str, args: &Args, size: usize) -> Result<f64> {
    let mut bench =
        command(program, &format!("bench all_reduce --json -n {} -b {size} -e {size}", args.ranks));
    let report: serde_json::Value = serde_json::from_str(&output(
        bench.env("C10D_TRANSPORT", if args.tcp { "tcp" } else { "shm" }),
    )?)?;
    report["results"][0]["in_place"]["time_us"].as_f64().context("the report has no time")
}

/// Keeps Open MPI on this host.
fn mpirun(args: &Args, version: &str) -> Result<Command> {
    let transport = match args.tcp {
        true => "tcp --mca btl_tcp_if_include lo",
        false if version.contains(") 4.") => "vader",
        false => "sm",
    };
    let crowded = if args.ranks > std::thread::available_parallelism()?.get() {
        "--oversubscribe"
    } else {
        ""
    };
    let mut mpirun = command(
        "mpirun",
        &format!(
            "-n {} {crowded} --mca oob_tcp_if_include lo --mca pml ob1 --mca btl self,{transport}",
            args.ranks
        ),
    );
    mpirun
        .envs(["OMPI_ALLOW_RUN_AS_ROOT", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM"].map(|name| (name, "1")));
    Ok(mpirun)
}
