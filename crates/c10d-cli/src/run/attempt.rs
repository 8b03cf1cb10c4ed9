//! One attempt on one node: from starting its ranks until nothing of them is left.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, killpg};
use nix::unistd::{Pid, gethostname};

use super::args::OnFailure;
use super::children::{self, End};
use super::cluster::{Failure, Line, News, Roll, Verdict};
use super::output;
use super::supervisor::{Event, Events};
use super::worker::{Site, Worker};

/// How long ranks get to report a failure themselves, and their children to end, before `SIGTERM`.
const REPORTING_TIME: Duration = Duration::from_secs(2);
/// A signal that comes again this soon is the same one, sent to a process and then to its group.
const ECHO: Duration = Duration::from_secs(1);
/// How often to look for orphans while stopping. Nothing announces an adoption.
const ADOPTIONS: Duration = Duration::from_millis(100);

pub(super) struct Outcome {
    pub(super) verdict: Verdict,
    /// The ranks of this node that failed by themselves, in order.
    pub(super) failed: Vec<(Worker, End)>,
}

enum Phase {
    Running,
    /// `SIGTERM` is due at this time.
    Ending(Instant),
    /// These process groups have been sent the signal, the first at this time.
    Stopping(Signal, Instant, BTreeSet<Pid>),
    Killed,
}

struct Attempt<'a> {
    site: &'a Site<'a>,
    roll: &'a Roll,
    line: Line,
    phase: Phase,
    running: BTreeMap<Pid, Worker>,
    failed: Vec<(Worker, End)>,
    first: Option<Failure>,
    /// Whether the last rank to end did so well.
    ended_well: bool,
    verdict: Option<Verdict>,
    is_cut_off: bool,
    /// When this node gave up, and why.
    left: Option<(Instant, Failure)>,
}

pub(super) fn run(site: &Site<'_>, roll: &Roll, events: &Events) -> anyhow::Result<Outcome> {
    let mut attempt = Attempt {
        site,
        roll,
        line: Line::open(roll, site.args, events.sender())?,
        phase: Phase::Running,
        running: BTreeMap::new(),
        failed: Vec::new(),
        first: None,
        ended_well: true,
        verdict: None,
        is_cut_off: false,
        left: None,
    };
    let (busy, drained) = mpsc::channel();
    for local_rank in 0..site.args.nproc_per_node {
        match site.start(roll, local_rank, &busy) {
            Ok(worker) => attempt.running.insert(worker.pid, worker),
            Err(error) => {
                attempt.leave(&crate::describe(&error), 1, Signal::SIGTERM);
                break;
            }
        };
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
        && attempt.is_patient()
    {
        attempt.handle(events.next(Some(Instant::now())));
    }
    if attempt.left.is_some() {
        output::hurry();
        let _ = drained.recv_timeout(REPORTING_TIME);
    }
    let verdict = attempt.conclusion().unwrap_or(verdict);
    attempt.line.close();
    Ok(Outcome { verdict, failed: attempt.failed })
}

impl Attempt<'_> {
    fn place(&self) -> String {
        format!("node {} ({})", self.roll.node, gethostname().unwrap_or_default().display())
    }

    fn stops_on_failure(&self) -> bool {
        self.site.args.on_failure == OnFailure::Stop
    }

    fn is_patient(&self) -> bool {
        self.left.is_none() && !children::has_children()
    }

    fn reap(&mut self) {
        while let Some((pid, end)) = children::reap() {
            let Some(worker) = self.running.remove(&pid) else { continue };
            self.ended_well = end.code() == 0;
            if !self.ended_well && matches!(self.phase, Phase::Running | Phase::Ending(_)) {
                self.note_failure(&worker, end);
                self.failed.push((worker, end));
            }
            if self.running.is_empty() {
                self.line.ended(self.ended_well);
                self.wind_down();
            }
        }
    }

    fn note_failure(&mut self, worker: &Worker, end: End) {
        if !self.stops_on_failure() && !self.running.is_empty() {
            super::messages::say_soon(format!("rank {} {end}; the others go on", worker.rank));
        }
        if self.first.is_some() {
            return;
        }
        // Its peers notice a crash, and exit, sooner than a large process is gone.
        let crash = |pid| End::coming(pid).filter(|end| end.is_crash());
        let earlier = (!end.is_crash())
            .then(|| self.running.values().find_map(|other| Some((other, crash(other.pid)?))))
            .flatten();
        let (worker, end) = earlier.unwrap_or((worker, end));
        let place =
            if self.site.args.nnodes > 1 { format!(" on {}", self.place()) } else { String::new() };
        let failure = Failure {
            rank: Some(worker.rank),
            text: format!("rank {}{place} {end}", worker.rank),
            code: end.code(),
        };
        self.line.rank_failed(failure.clone());
        self.first = Some(failure);
        if self.stops_on_failure() {
            self.wind_down();
        }
    }

    fn wind_down(&mut self) {
        if matches!(self.phase, Phase::Running) {
            self.phase = Phase::Ending(Instant::now() + REPORTING_TIME);
        }
    }

    fn leave(&mut self, why: &str, code: u8, signal: Signal) {
        let text =
            if self.site.args.nnodes > 1 { format!("{}: {why}", self.place()) } else { why.into() };
        let failure = Failure { rank: None, text, code };
        self.line.leaving(failure.clone());
        self.left = Some((Instant::now(), failure));
        if matches!(self.phase, Phase::Running | Phase::Ending(_)) {
            self.phase = Phase::Stopping(signal, Instant::now(), BTreeSet::new());
        }
    }

    fn kill(&mut self) {
        // The ranks first and all at once, so that none has time to complain of another.
        self.running.keys().for_each(|&group| _ = killpg(group, Signal::SIGKILL));
        children::kill_all(&[]);
        self.running.clear();
        self.phase = Phase::Killed;
    }

    fn handle(&mut self, event: Event) {
        match event {
            Event::Wake => {}
            Event::Pass(signal) => {
                // A group in a session of its own ignores `SIGTSTP`.
                let signal = if signal == Signal::SIGTSTP { Signal::SIGSTOP } else { signal };
                self.running.keys().for_each(|&group| _ = killpg(group, signal));
            }
            Event::Stop(signal) => {
                let is_insistent =
                    self.left.as_ref().is_some_and(|(when, _)| when.elapsed() > ECHO);
                if self.left.is_none() {
                    self.leave(&format!("the launcher got {signal}"), 128 + signal as u8, signal);
                }
                if signal == Signal::SIGKILL || (signal == Signal::SIGINT && is_insistent) {
                    self.kill();
                }
            }
            Event::News(News::Verdict(verdict)) => {
                self.verdict.get_or_insert(verdict);
                self.wind_down();
            }
            Event::News(News::CutOff(reason)) if self.stops_on_failure() => {
                let lost = Failure {
                    rank: None,
                    text: format!("{} lost the others: {reason}", self.place()),
                    code: 1,
                };
                self.verdict.get_or_insert(Verdict::Broken(self.first.clone().unwrap_or(lost)));
                self.wind_down();
            }
            Event::News(News::CutOff(_)) => self.is_cut_off = true,
        }
    }

    /// Sends the signals that are due, and tells when to look again.
    fn advance(&mut self) -> Option<Instant> {
        let now = Instant::now();
        if matches!(self.phase, Phase::Ending(due) if due <= now) {
            self.phase = Phase::Stopping(Signal::SIGTERM, now, BTreeSet::new());
        }
        match &mut self.phase {
            Phase::Running | Phase::Killed => None,
            Phase::Ending(due) => Some(*due),
            Phase::Stopping(..) if !children::has_children() => None,
            Phase::Stopping(signal, since, told) => {
                let groups = children::groups().into_iter().chain(self.running.keys().copied());
                for group in groups.filter(|&group| told.insert(group)) {
                    // A stopped process acts on no signal until it goes on.
                    let _ = killpg(group, *signal).and_then(|()| killpg(group, Signal::SIGCONT));
                }
                if since.elapsed() >= self.site.args.shutdown_timeout {
                    if !self.running.is_empty() {
                        self.line.ended(false);
                    }
                    self.kill();
                }
                Some(now + ADOPTIONS)
            }
        }
    }

    /// The outcome, once it is known and no process is left.
    fn conclusion(&self) -> Option<Verdict> {
        if !matches!(self.phase, Phase::Killed) && children::has_children() {
            return None;
        }
        match (&self.left, &self.verdict) {
            // A failure that had already doomed the attempt stays its cause.
            (Some((_, left)), verdict) => Some(Verdict::Broken(match verdict {
                Some(Verdict::Failed(first)) => first.clone(),
                _ => self.first.clone().filter(|_| self.stops_on_failure()).unwrap_or(left.clone()),
            })),
            (None, Some(verdict)) => Some(verdict.clone()),
            (None, None) => self.is_cut_off.then(|| {
                self.first
                    .clone()
                    .filter(|_| !self.ended_well)
                    .map_or(Verdict::Succeeded, Verdict::Broken)
            }),
        }
    }
}
