//! One attempt on one node: from starting its ranks until nothing of them is left.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use c10d_sys::host;
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;

use super::args::OnFailure;
use super::children::{self, ExitStatus};
use super::cluster::Round;
use super::outcome::{Failure, News, Placement, Verdict};
use super::referee::Referee;
use super::supervisor::{Event, Events};
use super::timed::say_with_timeout;
use super::worker::{Worker, WorkerSpec};
use super::{evidence, output};

/// How long ranks get to report a failure themselves, and their children to end, before `SIGTERM`.
const REPORTING_TIME: Duration = Duration::from_secs(2);
/// A signal that comes again this soon is the same one, sent to a process and then to its group.
const DUPLICATE_SIGNAL_WINDOW: Duration = Duration::from_secs(1);
/// How often to look for orphans while stopping. No signal says that this process has adopted one.
const ORPHAN_POLL_INTERVAL: Duration = Duration::from_millis(100);

pub(super) struct Outcome {
    pub(super) verdict: Verdict,
    /// Whether this node was told to stop, or could not start a rank.
    pub(super) has_left: bool,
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
    referee: Referee,
    phase: Phase,
    running: BTreeMap<Pid, Worker>,
    /// The processes that the job has gone on without, each with the time at which to kill it.
    left_behind: BTreeMap<Pid, Instant>,
    /// Each output thread holds a clone. `None` once no more ranks will start.
    busy: Option<Sender<()>>,
    /// This node's number, which a node that joins a running job learns late.
    node: usize,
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
    let (busy, drained) = mpsc::channel();
    let mut attempt = Attempt {
        spec,
        round,
        referee: Referee::open(round, spec.args, events.sender())?,
        phase: Phase::Running,
        running: BTreeMap::new(),
        left_behind: BTreeMap::new(),
        busy: Some(busy),
        node: round.node,
        failed: Vec::new(),
        first_failure: None,
        last_succeeded: true,
        verdict: None,
        is_cut_off: false,
        departure: None,
    };
    round.placements.iter().for_each(|&placement| attempt.start(placement));
    let verdict = loop {
        attempt.reap();
        let due = [attempt.end_left_behind(), attempt.advance()].into_iter().flatten().min();
        match attempt.conclusion() {
            Some(verdict) => break verdict,
            None => attempt.handle(events.next(due)),
        }
    };
    attempt.busy = None;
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
    attempt.referee.close();
    Ok(Outcome { verdict, has_left: attempt.departure.is_some(), failed: attempt.failed })
}

impl Attempt<'_> {
    fn node_name(&self) -> String {
        format!("node {} ({})", self.node, host::name())
    }

    fn stops_on_failure(&self) -> bool {
        self.spec.args.on_failure == OnFailure::Stop
    }

    fn may_wait_for_output(&self) -> bool {
        self.departure.is_none() && !children::has_children()
    }

    fn heals(&self) -> bool {
        self.spec.args.on_failure.heals()
    }

    fn start(&mut self, placement: Placement) {
        let Some(busy) = self.busy.as_ref().filter(|_| matches!(self.phase, Phase::Running)) else {
            return;
        };
        self.node = placement.node;
        match self.spec.start(self.round, placement, busy) {
            Ok(worker) => {
                self.referee.started(worker.pid, placement);
                self.running.insert(worker.pid, worker);
            }
            // The job need not lose this node's other ranks over one that it cannot replace.
            Err(error) if placement.is_newcomer && !self.running.is_empty() => {
                say_with_timeout(crate::describe(&error));
            }
            Err(error) => self.leave(&crate::describe(&error), 1, Signal::SIGTERM),
        }
    }

    fn reap(&mut self) {
        while let Some((pid, status)) = children::reap() {
            let Some(worker) = self.running.remove(&pid) else { continue };
            self.left_behind.remove(&pid);
            self.last_succeeded = status.code() == 0;
            if self.phase.is_before_stopping() {
                let failure = (!self.last_succeeded).then(|| self.describe(&worker, status));
                if failure.is_some() {
                    self.note_failure(&worker, status);
                }
                self.referee.rank_ended(worker.placement, failure);
                self.failed.extend((!self.last_succeeded).then_some((worker, status)));
            }
            if self.running.is_empty() && !self.heals() {
                self.referee.all_ended(self.last_succeeded);
                self.wind_down();
            }
        }
    }

    fn describe(&self, worker: &Worker, status: ExitStatus) -> Failure {
        let rank = worker.placement.rank;
        let is_alone = self.spec.args.nnodes.most == 1;
        let place = if is_alone { String::new() } else { format!(" on {}", self.node_name()) };
        Failure {
            rank: Some(rank),
            text: format!("rank {rank}{place} {status}"),
            code: status.code(),
        }
    }

    fn note_failure(&mut self, worker: &Worker, status: ExitStatus) {
        if self.heals() {
            // If it was only a script around the real rank, that must not stay in the job.
            let _ = killpg(worker.pid, Signal::SIGKILL);
            return;
        }
        if !self.stops_on_failure() && !self.running.is_empty() {
            say_with_timeout(format!("rank {} {status}; the others go on", worker.placement.rank));
        }
        if self.first_failure.is_some() {
            return;
        }
        // A large process that has crashed is slow to go, so its peers may notice and exit first.
        let earlier_crash = if status.is_crash() { None } else { self.crashing_worker() };
        let (worker, status) = earlier_crash.unwrap_or((worker, status));
        let failure = self.describe(worker, status);
        self.referee.first_failure(failure.clone());
        self.first_failure = Some(failure);
        if self.stops_on_failure() {
            self.wind_down();
        }
    }

    /// One that is running gets time to say what went wrong.
    fn leave_behind(&mut self, serial: u32) {
        if let Some(worker) = self.running.values().find(|worker| worker.placement.serial == serial)
        {
            let grace =
                if children::is_stopped(worker.pid) { Duration::ZERO } else { REPORTING_TIME };
            self.left_behind.insert(worker.pid, Instant::now() + grace);
        }
    }

    /// Kills the ranks that were left behind and whose time is up, and tells when the next one's is.
    fn end_left_behind(&mut self) -> Option<Instant> {
        for (pid, _) in self.left_behind.extract_if(.., |_, due| *due <= Instant::now()) {
            if let Some(worker) = self.running.get(&pid) {
                let _ = killpg(pid, Signal::SIGKILL);
                say_with_timeout(format!(
                    "the job has gone on without rank {}, so it is killed",
                    worker.placement.rank
                ));
            }
        }
        self.left_behind.values().copied().min()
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
        let text = if self.spec.args.nnodes.most > 1 {
            format!("{}: {why}", self.node_name())
        } else {
            why.into()
        };
        let failure = Failure { rank: None, text, code };
        // Before the other launchers hear of it.
        self.secure_evidence();
        self.referee.leaving(failure.clone());
        self.departure = Some(Departure { time: Instant::now(), cause: failure });
        if self.phase.is_before_stopping() {
            self.phase = Phase::stopping(signal, Instant::now());
        }
    }

    fn secure_evidence(&self) {
        if self.phase.is_before_stopping() && !self.running.is_empty() {
            evidence::secure(self.stops_on_failure(), || self.signal_ranks(Signal::SIGCONT));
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
                if matches!(signal, Signal::SIGSTOP | Signal::SIGCONT) {
                    self.referee.set_suspended(signal == Signal::SIGSTOP);
                }
                self.signal_ranks(signal);
            }
            Event::News(News::Start(placement)) => self.start(placement),
            Event::News(News::LeftBehind(serial)) => self.leave_behind(serial),
            Event::News(News::NodeWaiting) => self.referee.make_room(),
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
            Event::News(News::Verdict(verdict)) => {
                // No rank has anything to report if nothing has failed.
                if verdict == Verdict::Resized && self.phase.is_before_stopping() {
                    self.phase = Phase::stopping(Signal::SIGTERM, Instant::now());
                }
                self.verdict.get_or_insert(verdict);
                self.wind_down();
            }
            Event::News(News::CutOff(reason)) if self.stops_on_failure() => {
                let lost = Failure {
                    rank: None,
                    text: format!("{} lost the others: {reason}", self.node_name()),
                    code: 1,
                };
                let cause = self.first_failure.clone().unwrap_or(lost);
                self.verdict.get_or_insert(Verdict::Broken(cause));
                self.wind_down();
            }
            Event::News(News::CutOff(_)) => self.is_cut_off = true,
        }
    }

    /// Sends the signals that are due, and tells when to look again.
    fn advance(&mut self) -> Option<Instant> {
        let now = Instant::now();
        if matches!(self.phase, Phase::Ending { due } if due <= now) {
            self.secure_evidence();
            self.phase = Phase::stopping(Signal::SIGTERM, Instant::now());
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
                        self.referee.all_ended(false);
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
