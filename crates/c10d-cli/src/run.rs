//! `c10d run`: the launcher.

#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::unix::process::ExitStatusExt;
use std::process::{ExitCode, ExitStatus, Stdio};
use std::time::Duration;

use anyhow::Context;
use c10d::store::{TcpStoreOptions, TcpStoreServer};
use nix::sys::prctl;
use nix::sys::signal::{Signal, killpg};
use nix::unistd::{Pid, setsid};
use tokio::process::{Child, Command};
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};

/// How long the other ranks get to report a failure themselves, before `SIGTERM`.
const REPORTING_TIME: Duration = Duration::from_secs(2);
/// How long ranks get to obey a signal, before `SIGKILL`.
const GRACE: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The number of ranks
    #[arg(short = 'n', long, alias = "nproc_per_node", value_name = "N", default_value = "1", value_parser = parse_ranks)]
    pub(crate) nproc_per_node: usize,

    /// What becomes of the other ranks when one fails
    #[arg(long, value_enum, default_value = "stop")]
    pub(crate) on_failure: OnFailure,

    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    pub(crate) command: Vec<OsString>,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum OnFailure {
    /// Stop them, and exit with the first failure's code
    Stop,
    /// Let them shrink the group; the job succeeds if the last rank to end does
    Continue,
}

pub(crate) fn parse_ranks(text: &str) -> Result<usize, String> {
    let most = c10d_core::MAX_WORLD_SIZE;
    text.trim()
        .parse()
        .ok()
        .filter(|ranks| (1..=most).contains(ranks))
        .ok_or_else(|| format!("expected a number from 1 to {most}"))
}

pub(crate) fn main(args: &Args) -> anyhow::Result<ExitCode> {
    // The launcher serves the store, so that it outlives any rank.
    let options = TcpStoreOptions::default()
        .secret(c10d_store::launch::text("C10D_SECRET")?.unwrap_or_default());
    let store = TcpStoreServer::bind((Ipv4Addr::LOCALHOST, 0).into(), &options)?;
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?
        .block_on(supervise(args, store.local_addr()))
}

fn start(args: &Args, rank: usize, store: SocketAddr) -> io::Result<Child> {
    let mut command = Command::new(&args.command[0]);
    command.args(&args.command[1..]).kill_on_drop(true).stdin(if rank == 0 {
        Stdio::inherit()
    } else {
        Stdio::null()
    });
    command.envs(["RANK", "LOCAL_RANK"].map(|name| (name, rank.to_string())));
    command.envs(
        ["WORLD_SIZE", "LOCAL_WORLD_SIZE"].map(|name| (name, args.nproc_per_node.to_string())),
    );
    command.env("MASTER_ADDR", store.ip().to_string()).env("MASTER_PORT", store.port().to_string());
    command.env("TORCHELASTIC_USE_AGENT_STORE", "True");
    // In a session of its own, a rank gets each signal once, from us, and so do its children.
    // SAFETY: both are plain system calls, which are safe between `fork` and `exec`.
    unsafe {
        command.pre_exec(|| Ok(setsid().and_then(|_| prctl::set_pdeathsig(Signal::SIGKILL))?))
    };
    command.spawn()
}

async fn supervise(args: &Args, store: SocketAddr) -> anyhow::Result<ExitCode> {
    let (mut interrupt, mut terminate) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let (mut hangup, mut quit) = (signal(SignalKind::hangup())?, signal(SignalKind::quit())?);
    let (mut running, mut exits) = (BTreeMap::new(), JoinSet::new());
    for rank in 0..args.nproc_per_node {
        let mut child = start(args, rank, store)
            .with_context(|| format!("cannot start {}", args.command[0].display()))?;
        running.extend(child.id().map(|pid| (rank, Pid::from_raw(pid as i32))));
        exits.spawn(async move { (rank, child.wait().await) });
    }

    let (mut code, mut is_stopping) = (0, false);
    let mut next_signal: Option<(Instant, Signal)> = None;
    loop {
        let (due, planned) = next_signal.unwrap_or((Instant::now(), Signal::SIGKILL));
        let signal = tokio::select! {
            biased;
            exit = exits.join_next() => {
                let Some((rank, status)) = exit.transpose()? else { return Ok(ExitCode::from(code)) };
                let status = status?;
                running.remove(&rank);
                if !is_stopping {
                    code = exit_code(status);
                    if code != 0 {
                        eprintln!("c10d: rank {rank} failed ({status})");
                        is_stopping = args.on_failure == OnFailure::Stop;
                        next_signal = is_stopping.then(|| (Instant::now() + REPORTING_TIME, Signal::SIGTERM));
                    }
                }
                continue;
            }
            _ = interrupt.recv() => Signal::SIGINT,
            _ = terminate.recv() => Signal::SIGTERM,
            _ = hangup.recv() => Signal::SIGHUP,
            _ = quit.recv() => Signal::SIGQUIT,
            () = sleep_until(due), if next_signal.is_some() => planned,
        };
        if !std::mem::replace(&mut is_stopping, true) {
            code = 128 + signal as u8;
        }
        for &group in running.values() {
            // It fails only for a rank that has just ended.
            let _ = killpg(group, signal);
        }
        next_signal = match next_signal {
            _ if signal == Signal::SIGKILL => None,
            Some((_, Signal::SIGKILL)) => next_signal,
            _ => Some((Instant::now() + GRACE, Signal::SIGKILL)),
        };
    }
}

/// As a shell would report it.
fn exit_code(status: ExitStatus) -> u8 {
    status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8
}
