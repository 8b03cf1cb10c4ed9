//! The `c10d` program.

mod bench;
mod doctor;
mod limits;
mod run;
mod status;
mod store;
mod tally;
mod trace;

use std::process::ExitCode;
use std::{env, io};

use clap::error::{ContextKind, ErrorKind};
use clap::{CommandFactory, Parser};

/// Launch, benchmark and diagnose multi-process jobs.
#[derive(Parser)]
#[command(name = "c10d", version)]
enum Command {
    /// Start a program as the ranks of a job, as torchrun does
    Run(Box<run::Args>),
    /// Time a collective over a range of sizes, and check its results
    Bench(bench::Args),
    /// Time the threads and algorithms on this machine, and print the settings that won
    #[cfg(feature = "gloo")]
    Tune(bench::tune::Args),
    /// Check this host, and under a launcher the whole job
    Doctor,
    /// List the jobs on this host, or show who is stuck and who is slow in one
    Status(status::Args),
    /// Serve a store until SIGINT or SIGTERM, and print its address
    Store(store::Args),
    /// Line up the ranks' flight records, and say where they diverged
    Trace(trace::Args),
    /// Print the completion script for a shell
    Completions { shell: clap_complete::Shell },
}

fn parse() -> Command {
    Command::try_parse().unwrap_or_else(|error| {
        let flag = error.get(ContextKind::InvalidArg).map(ToString::to_string).unwrap_or_default();
        let is_run = env::args_os().nth(1).is_some_and(|command| command == "run");
        if is_run
            && error.kind() == ErrorKind::UnknownArgument
            && let Some(advice) = run::instead_of(&flag)
        {
            let message = format!("torchrun's {flag} is not supported; {advice}\n");
            clap::Error::raw(error.kind(), message).exit();
        }
        error.exit()
    })
}

fn completions(shell: clap_complete::Shell) -> anyhow::Result<ExitCode> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Command::command(), "c10d", &mut script);
    io::Write::write_all(&mut io::stdout(), &script)?;
    Ok(ExitCode::SUCCESS)
}

fn describe(error: &anyhow::Error) -> String {
    match error.downcast_ref::<c10d::Error>() {
        // The message of a `c10d::Error` already includes its source.
        Some(error) => error.to_string(),
        None => format!("{error:#}"),
    }
}

fn main() -> ExitCode {
    let outcome = match parse() {
        Command::Run(args) => {
            run::warn_of_ignored_variables();
            run::main(*args)
        }
        Command::Bench(args) => bench::main(&args),
        #[cfg(feature = "gloo")]
        Command::Tune(args) => bench::tune::main(&args),
        Command::Doctor => doctor::main(),
        Command::Status(args) => status::main(&args),
        Command::Store(args) => store::main(&args),
        Command::Trace(args) => trace::main(&args),
        Command::Completions { shell } => completions(shell),
    };
    outcome.unwrap_or_else(|error| {
        // A broken pipe only means that a reader such as `head` has seen enough.
        let is_broken_pipe = error
            .downcast_ref::<io::Error>()
            .is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe);
        if !is_broken_pipe {
            eprintln!("c10d: {}", describe(&error));
        }
        ExitCode::FAILURE
    })
}
