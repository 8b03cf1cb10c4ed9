//! One attempt on one node: from starting its ranks until nothing of them is left.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use c10d_sys::host;
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;

use super::args::OnFailure;
use super::children::{self, ExitStatus};
use super::cluster::{Reporter, Round};
use super::outcome::{Failure, Verdict, VoteEvent};
use super::output;
use super::supervisor::{Event, Events};
use super::worker::{Worker, WorkerSpec};

/// How long ranks get to report a failure themselves, and their children to end, before `SIGTERM`.
const REPORTING_TIME: Duration = Duration::from_secs(2);
/// A signal that comes again this soon is the same one, sent to a process and then to its group.
const DUPLICATE_SIGNAL_WINDOW: Duration = Duration::from_secs(1);
/// How often to look for orphans while stopping. No signal says that this process has adopted one.
const ORPHAN_POLL_INTERVAL: Duration = Duration::from_millis(100);

pub(super) struct Outcome {
    pub(super) verdict: Verdict,
    /// The ranks of this node that failed by themselves, in order.
    pub(super) failed: Vec<(Worker, ExitStatus)>,
}

enum Phase {
    Running,
    /// The ranks may still end by themselves, until `SIGTERM` is `due`.
    Ending {
        due: Instant,
    },
    /// The process groups in `signalled` have been sent `signal`, the first of them at `since`.
    Stopping {
        signal: Signal,
        since: Instant,
        signalled: BTreeSet<Pid>,
    },
    Killed,
}

impl Phase {
    fn stopping(signal: Signal, since: Instant) -> Self {
        Self::Stopping { signal, since, signalled: BTreeSet::new() }
    }

    fn is_before_stopping(&self) -> bool {
        matches!(self, Self::Running | Self::Ending { .. })
    }
}

/// When this node left the job, and why.
struct Departure {
    time: Instant,
    cause: Failure,
}

struct Attempt<'a> {
    spec: &'a WorkerSpec<'a>,
    round: &'a Round,
    reporter: Reporter,
    phase: Phase,
    running: BTreeMap<Pid, Worker>,
    failed: Vec<(Worker, ExitStatus)>,
    first_failure: Option<Failure>,
    /// Whether the rank that ended most recently exited with code 0.
    last_succeeded: bool,
    verdict: Option<Verdict>,
    is_cut_off: bool,
    departure: Option<Departure>,
}

pub(super) fn run(
    spec: &WorkerSpec<'_>,
    round: &Round,
    events: &Events,
) -> anyhow::Result<Outcome> {
    let mut attempt = Attempt {
        spec,
        round,
        reporter: Reporter::open(round, spec.args, events.sender())?,
        phase: Phase::Running,
        running: BTreeMap::new(),
        failed: Vec::new(),
        first_failure: None,
        last_succeeded: true,
        verdict: None,
        is_cut_off: false,
        departure: None,
    };
    // Each output thread holds a clone of `busy`, so `drained` disconnects when all have finished.
    let (busy, drained) = mpsc::channel();
    for local_rank in 0..spec.args.nproc_per_node {
        match spec.start(round, local_rank, &busy) {
            Ok(worker) => {
                attempt.running.insert(worker.pid, worker);
            }
            Err(error) => {
                attempt.leave(&crate::describe(&error), 1, Signal::SIGTERM);
                break;
            }
        }
    }
    drop(busy);
    let verdict = loop {
        attempt.reap();
        let due = attempt.advance();
        match attempt.conclusion() {
            Some(verdict) => break verdict,
            None => attempt.handle(events.next(due)),
        }
    };
    // A slow reader of the output may take its time, unless the job was told to stop.
    while drained.recv_timeout(REPORTING_TIME) == Err(RecvTimeoutError::Timeout)
        && attempt.may_wait_for_output()
    {
        attempt.handle(events.next(Some(Instant::now())));
    }
    if attempt.departure.is_some() {
        output::stop_blocking();
        let _ = drained.recv_timeout(REPORTING_TIME);
    }
    let verdict = attempt.conclusion().unwrap_or(verdict);
    attempt.reporter.close();
    Ok(Outcome { verdict, failed: attempt.failed })
}

impl Attempt<'_> {
    fn node_name(&self) -> String {
        format!("node {} ({})", self.round.node, host::name())
    }

    fn stops_on_failure(&self) -> bool {
        self.spec.args.on_failure == OnFailure::Stop
    }

    fn may_wait_for_output(&self) -> bool {
        self.departure.is_none() && !children::has_children()
    }

    fn reap(&mut self) {
        while let Some((pid, status)) = children::reap() {
            let Some(worker) = self.running.remove(&pid) else { continue };
            self.last_succeeded = status.code() == 0;
            if !self.last_succeeded && self.phase.is_before_stopping() {
                self.note_failure(&worker, status);
                self.failed.push((worker, status));
            }
            if self.running.is_empty() {
                self.reporter.ended(self.last_succeeded);
                self.wind_down();
            }
        }
    }

    fn note_failure(&mut self, worker: &Worker, status: ExitStatus) {
        if !self.stops_on_failure() && !self.running.is_empty() {
            super::messages::say_with_timeout(format!(
                "rank {} {status}; the others go on",
                worker.rank
            ));
        }
        if self.first_failure.is_some() {
            return;
        }
        // A large process that has crashed is slow to go, so its peers may notice and exit first.
        let earlier_crash = if status.is_crash() { None } else { self.crashing_worker() };
        let (worker, status) = earlier_crash.unwrap_or((worker, status));
        let place = if self.spec.args.nnodes > 1 {
            format!(" on {}", self.node_name())
        } else {
            String::new()
        };
        let failure = Failure {
            rank: Some(worker.rank),
            text: format!("rank {}{place} {status}", worker.rank),
            code: status.code(),
        };
        self.reporter.rank_failed(failure.clone());
        self.first_failure = Some(failure);
        if self.stops_on_failure() {
            self.wind_down();
        }
    }

    /// A rank that has crashed and cannot be reaped yet.
    fn crashing_worker(&self) -> Option<(&Worker, ExitStatus)> {
        self.running.values().find_map(|worker| {
            let status = ExitStatus::of_exiting(worker.pid)?;
            status.is_crash().then_some((worker, status))
        })
    }

    fn wind_down(&mut self) {
        if matches!(self.phase, Phase::Running) {
            self.phase = Phase::Ending { due: Instant::now() + REPORTING_TIME };
        }
    }

    fn leave(&mut self, why: &str, code: u8, signal: Signal) {
        let text = if self.spec.args.nnodes > 1 {
            format!("{}: {why}", self.node_name())
        } else {
            why.into()
        };
        let failure = Failure { rank: None, text, code };
        self.reporter.leaving(failure.clone());
        self.departure = Some(Departure { time: Instant::now(), cause: failure });
        if self.phase.is_before_stopping() {
            self.phase = Phase::stopping(signal, Instant::now());
        }
    }

    fn signal_ranks(&self, signal: Signal) {
        for &group in self.running.keys() {
            let _ = killpg(group, signal);
        }
    }

    fn kill(&mut self) {
        // The ranks first and all at once, so that none has time to complain of another.
        self.signal_ranks(Signal::SIGKILL);
        children::kill_all(&[]);
        self.running.clear();
        self.phase = Phase::Killed;
    }

    fn handle(&mut self, event: Event) {
        match event {
            Event::Wake => {}
            Event::Forward(signal) => {
                // A group in a session of its own ignores `SIGTSTP`.
                let signal = if signal == Signal::SIGTSTP { Signal::SIGSTOP } else { signal };
                self.signal_ranks(signal);
            }
            Event::Stop(signal) => {
                let is_repeated = self
                    .departure
                    .as_ref()
                    .is_some_and(|departure| departure.time.elapsed() > DUPLICATE_SIGNAL_WINDOW);
                if self.departure.is_none() {
                    self.leave(&format!("the launcher got {signal}"), 128 + signal as u8, signal);
                }
                if signal == Signal::SIGKILL || (signal == Signal::SIGINT && is_repeated) {
                    self.kill();
                }
            }
            Event::Vote(VoteEvent::Verdict(verdict)) => {
                self.verdict.get_or_insert(verdict);
                self.wind_down();
            }
            Event::Vote(VoteEvent::CutOff(reason)) if self.stops_on_failure() => {
                let lost = Failure {
                    rank: None,
                    text: format!("{} lost the others: {reason}", self.node_name()),
                    code: 1,
                };
                let cause = self.first_failure.clone().unwrap_or(lost);
                self.verdict.get_or_insert(Verdict::Broken(cause));
                self.wind_down();
            }
            Event::Vote(VoteEvent::CutOff(_)) => self.is_cut_off = true,
        }
    }

    /// Sends the signals that are due, and tells when to look again.
    fn advance(&mut self) -> Option<Instant> {
        let now = Instant::now();
        if matches!(self.phase, Phase::Ending { due } if due <= now) {
            self.phase = Phase::stopping(Signal::SIGTERM, now);
        }
        match &mut self.phase {
            Phase::Running | Phase::Killed => None,
            Phase::Ending { due } => Some(*due),
            Phase::Stopping { .. } if !children::has_children() => None,
            Phase::Stopping { signal, since, signalled } => {
                let groups = children::groups().into_iter().chain(self.running.keys().copied());
                for group in groups {
                    if signalled.insert(group) {
                        // A stopped process acts on no signal until it is continued.
                        let _ =
                            killpg(group, *signal).and_then(|()| killpg(group, Signal::SIGCONT));
                    }
                }
                if since.elapsed() >= self.spec.args.shutdown_timeout {
                    if !self.running.is_empty() {
                        self.reporter.ended(false);
                    }
                    self.kill();
                }
                Some(now + ORPHAN_POLL_INTERVAL)
            }
        }
    }

    /// The verdict, once it is known and no process is left.
    fn conclusion(&self) -> Option<Verdict> {
        if !matches!(self.phase, Phase::Killed) && children::has_children() {
            return None;
        }
        if let Some(departure) = &self.departure {
            // A failure that had already decided the attempt stays its cause.
            let cause = match (&self.verdict, &self.first_failure) {
                (Some(Verdict::Failed(first)), _) => first,
                (_, Some(first)) if self.stops_on_failure() => first,
                _ => &departure.cause,
            };
            return Some(Verdict::Broken(cause.clone()));
        }
        if self.verdict.is_some() || !self.is_cut_off {
            return self.verdict.clone();
        }
        // No verdict can reach a node that is cut off, so its own last rank decides.
        match &self.first_failure {
            Some(first) if !self.last_succeeded => Some(Verdict::Broken(first.clone())),
            _ => Some(Verdict::Succeeded),
        }
    }
}
