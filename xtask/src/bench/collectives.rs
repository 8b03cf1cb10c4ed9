//! All-reduce here and in Open MPI.

use anyhow::{Context, Result};

use super::mpi::Mpi;
use super::{Args, median};
use crate::shell::{command, output};

const SIZES: [(&str, usize); 6] = [
    ("8 B", 8),
    ("1 KiB", 1 << 10),
    ("64 KiB", 64 << 10),
    ("1 MiB", 1 << 20),
    ("16 MiB", 16 << 20),
    ("128 MiB", 128 << 20),
];

pub(super) fn main(ours: &str, args: &Args) -> Result<()> {
    let (peer, version) = (Mpi::Open.build("all_reduce")?, Mpi::Open.version()?);

    let mut times: [[Vec<f64>; 2]; SIZES.len()] = Default::default();
    for round in 1..=args.rounds {
        eprintln!("round {round} of {}", args.rounds);
        for ((_, size), [own, theirs]) in SIZES.into_iter().zip(&mut times) {
            own.push(time_ours(ours, args, size)?);
            theirs.push(
                output(Mpi::Open.launcher(args.ranks, args.tcp)?.arg(&peer).arg(size.to_string()))?
                    .trim()
                    .parse()?,
            );
        }
    }

    println!(
        "\nAll-reduce of f32 on {} ranks, microseconds; medians of {} rounds against {version}\n",
        args.ranks, args.rounds
    );
    println!("| Size | c10d | Open MPI | Ratio |\n|---|---|---|---|");
    for ((name, _), samples) in SIZES.into_iter().zip(times) {
        let [own, theirs] = samples.map(median);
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
