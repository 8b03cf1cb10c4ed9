//! The `c10d` program.

mod bench;
mod run;
mod trace;

use std::io;
use std::process::ExitCode;

use clap::Parser;

/// Launch, benchmark and diagnose multi-process jobs.
#[derive(Parser)]
#[command(name = "c10d", version)]
enum Command {
    /// Start a program as several ranks on this host
    Run(run::Args),
    /// Time a collective over a range of sizes, and check its results
    Bench(bench::Args),
    /// Line up the ranks' flight records, and say where they diverged
    Trace(trace::Args),
}

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Run(args) => run::main(&args),
        Command::Bench(args) => bench::main(&args),
        Command::Trace(args) => trace::main(&args),
    };
    outcome.unwrap_or_else(|error| {
        // A reader such as `head` has seen enough.
        if error
            .downcast_ref::<io::Error>()
            .is_none_or(|error| error.kind() != io::ErrorKind::BrokenPipe)
        {
            match error.downcast_ref::<c10d::Error>() {
                // Its message includes its source.
                Some(error) => eprintln!("c10d: {error}"),
                None => eprintln!("c10d: {error:#}"),
            }
        }
        ExitCode::FAILURE
    })
}
