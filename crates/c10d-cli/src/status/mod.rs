//! `c10d status`: what the jobs on this host are doing.

mod text;

use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use c10d_bootstrap::launch::{self, TLS_VARIABLES};
use c10d_control::inspection::visitor::Visitor;
use c10d_control::inspection::{Holdup, Reply, Resident};
use c10d_core::log::pace::Stragglers;
use c10d_core::ranks;
use c10d_sys::host;
use c10d_sys::secret::Secret;
use c10d_sys::tls::Tls;
use c10d_sys::wait_notice::printable;
use serde::Serialize;

use crate::limits::Descriptors;

/// A shorter wait holds nothing up.
const LEAST_WAIT: Duration = Duration::from_secs(1);
const WATCH_PAUSE: Duration = Duration::from_secs(1);
/// The descriptors that are not used for calling ranks.
const OWN_DESCRIPTORS: u64 = 32;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A rank of the job, or its launcher. Without it, this user's jobs on this host are listed
    pid: Option<u32>,

    /// Print JSON, with a line for each job
    #[arg(long)]
    json: bool,

    /// Look again every second, until the job has ended
    #[arg(long)]
    watch: bool,

    /// Also save every rank's flight record in this directory, for `c10d trace`
    #[arg(long, value_name = "DIR", requires = "pid", conflicts_with = "watch")]
    collect: Option<PathBuf>,
}

/// What shows of a job without asking it.
#[derive(Serialize)]
struct Listing {
    job: String,
    world_size: usize,
    /// The ranks on this host, and their processes.
    local_ranks: Vec<usize>,
    pids: Vec<u32>,
    command: String,
}

#[derive(Serialize)]
struct Status {
    #[serde(flatten)]
    listing: Listing,
    holdup: Option<Holdup>,
    stragglers: Option<Stragglers>,
    ranks: Vec<Reply>,
}

pub(crate) fn main(args: &Args) -> Result<ExitCode> {
    Descriptors::raise()?;
    let mut jobs = find_jobs(args.pid);
    if let Some(pid) = args.pid {
        ensure!(!host::has_exited(pid), "there is no process {pid}");
        ensure!(
            !jobs.is_empty(),
            "neither process {pid} nor any that it has started is a rank of this user's; `c10d status` lists those. A rank shows once all have called `init`"
        );
    }
    loop {
        let lines = if args.pid.is_some() { show(&jobs, args)? } else { list(&jobs, args)? };
        let mut out = io::stdout().lock();
        if args.watch && !args.json {
            out.write_all(if out.is_terminal() { b"\x1b[H\x1b[J" } else { b"\n" })?;
        }
        lines.iter().try_for_each(|line| writeln!(out, "{}", printable(line)))?;
        if !args.watch {
            return Ok(ExitCode::SUCCESS);
        }
        thread::sleep(WATCH_PAUSE);
        jobs = find_jobs(args.pid);
        // A launcher has no ranks between two attempts.
        if jobs.is_empty() && args.pid.is_some_and(host::has_exited) {
            return Ok(ExitCode::SUCCESS);
        }
    }
}

/// The ranks on this host of each job that `pid` or a descendant belongs to.
fn find_jobs(pid: Option<u32>) -> Vec<Vec<Resident>> {
    let all = Resident::find(|_| true);
    let is_meant =
        |rank: &Resident| pid.is_none_or(|pid| host::lineage(rank.pid).any(|it| it == pid));
    let jobs = all.chunk_by(|a, b| a.nameplate.job == b.nameplate.job);
    let network = host::network_namespace().ok();
    // If some ranks share this process's network, those in other containers count as on other hosts.
    let nearest = |job: &[Resident]| {
        let near = Vec::from_iter(job.iter().filter(|it| it.nameplate.network == network).cloned());
        if near.is_empty() { job.to_vec() } else { near }
    };
    jobs.filter(|job| job.iter().any(is_meant)).map(nearest).collect()
}

impl Listing {
    fn new(job: &[Resident]) -> Self {
        Self {
            job: format!("{:032x}", job[0].nameplate.job),
            world_size: job[0].nameplate.world_size,
            local_ranks: job.iter().map(|rank| rank.nameplate.rank).collect(),
            pids: job.iter().map(|rank| rank.pid).collect(),
            command: host::command_line(job[0].pid),
        }
    }
}

fn list(jobs: &[Vec<Resident>], args: &Args) -> Result<Vec<String>> {
    let listings = Vec::from_iter(jobs.iter().map(|job| Listing::new(job)));
    if args.json {
        return listings.iter().map(|it| Ok(serde_json::to_string(it)?)).collect();
    }
    Ok(text::table(&listings))
}

fn show(jobs: &[Vec<Resident>], args: &Args) -> Result<Vec<String>> {
    // All at once, so that silent ranks cost their time only once.
    let statuses = thread::scope(|scope| {
        let threads =
            Vec::from_iter(jobs.iter().map(|job| scope.spawn(|| visit(job, jobs.len(), args))));
        Vec::from_iter(threads.into_iter().map(|it| it.join().expect("a visit does not panic")))
    });
    let mut lines = Vec::new();
    for status in statuses {
        match args.json {
            true => lines.push(serde_json::to_string(&status?)?),
            false => lines.extend(text::status(&status?)),
        }
    }
    Ok(lines)
}

fn visit(job: &[Resident], visits: usize, args: &Args) -> Result<Status> {
    let context = || format!("cannot ask the job of process {}", job[0].pid);
    let secret = Secret::new(launch::text("C10D_SECRET")?.unwrap_or_default().as_bytes());
    let tls = || {
        launch::tls_files(TLS_VARIABLES)
            .map_err(io::Error::other)?
            .as_ref()
            .map(Tls::load)
            .transpose()
    };
    let visitor = Visitor::new(&job[0].nameplate, secret, tls).with_context(context)?;
    let at_once =
        (Descriptors::now()?.soft.saturating_sub(OWN_DESCRIPTORS) as usize / visits).max(1);
    let replies = visitor.survey(job, at_once).with_context(context)?;
    if let Some(directory) = &args.collect {
        collect(&visitor, &replies, directory)
            .with_context(|| format!("cannot collect the records in {}", directory.display()))?;
    }
    let pace = |(rank, reply): (usize, &Reply)| Some((rank, reply.report()?.pace?));
    Ok(Status {
        listing: Listing::new(job),
        holdup: Holdup::find(&replies, LEAST_WAIT),
        stragglers: Stragglers::among(replies.iter().enumerate().filter_map(pace)),
        ranks: replies,
    })
}

fn collect(visitor: &Visitor, replies: &[Reply], directory: &Path) -> io::Result<()> {
    let (running, mut missing): (Vec<_>, Vec<_>) =
        (0..replies.len()).partition(|&rank| replies[rank].report().is_some());
    missing.extend(visitor.collect(&running, |record| record.save(directory).map(drop))?);
    missing.sort_unstable();
    let (saved, all) = (replies.len() - missing.len(), replies.len());
    let rest = if missing.is_empty() {
        String::new()
    } else {
        format!("; none came from {}", ranks::brief(&missing))
    };
    writeln!(
        io::stderr(),
        "c10d: saved {saved} of {all} flight records in {}{rest}",
        directory.display()
    )
}
