//! The launcher's two processes.
//!
//! The process that the user started only passes signals down a pipe. Its child, the supervisor,
//! does the work and adopts every orphan of the ranks. Whichever of the two is killed, the other
//! ends all that is left; a parent-death signal alone would miss the ranks' children.

#![allow(unsafe_code)]

use std::io::{self, BufReader, PipeReader, PipeWriter, Read, Write};
use std::panic::{self, AssertUnwindSafe};
use std::process::ExitCode;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::bail;
use nix::sys::prctl;
use nix::sys::signal::{self, SigHandler, SigSet, Signal};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::{ForkResult, Pid, fork, setsid};

use super::children;
use super::outcome::News;

/// The signals that end the job.
const STOPPING: [Signal; 4] = [Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP, Signal::SIGQUIT];
/// The signals that are forwarded to the ranks while the job goes on.
const FORWARDED: [Signal; 4] = [Signal::SIGUSR1, Signal::SIGUSR2, Signal::SIGTSTP, Signal::SIGCONT];

pub(super) enum Event {
    /// A signal that ends the job. `SIGKILL` says that the user's process is gone.
    Stop(Signal),
    Forward(Signal),
    News(News),
    /// A child has exited, work on another thread has finished, or the wait has timed out.
    Wake,
}

/// All that the supervisor waits for.
pub(super) struct Events {
    sender: Sender<Event>,
    receiver: Receiver<Event>,
}

/// Runs `work` in the supervisor, and returns its outcome in both processes. The process must have
/// no other thread yet.
pub(super) fn run(
    work: impl FnOnce(&Events) -> anyhow::Result<ExitCode>,
) -> anyhow::Result<ExitCode> {
    let mut awaited: SigSet =
        STOPPING.into_iter().chain(FORWARDED).chain([Signal::SIGCHLD]).collect();
    awaited.thread_block()?;
    // SAFETY: no handler is installed, only the default and the ignoring disposition.
    unsafe {
        // A script's background jobs start with `SIGINT` and `SIGQUIT` ignored, and the ranks would
        // inherit that.
        for signal in [Signal::SIGCHLD, Signal::SIGINT, Signal::SIGQUIT] {
            signal::signal(signal, SigHandler::SigDfl)?;
        }
        // If `SIGHUP` was ignored, as under `nohup`, it stays ignored.
        if matches!(signal::signal(Signal::SIGHUP, SigHandler::SigDfl)?, SigHandler::SigIgn) {
            signal::signal(Signal::SIGHUP, SigHandler::SigIgn)?;
            awaited.remove(Signal::SIGHUP);
        }
    }
    // A shell that ends in `exec` hands down its own children, such as a `tee`.
    let inherited = children::children();
    let (reader, writer) = io::pipe()?;
    prctl::set_child_subreaper(true)?;
    // SAFETY: the process has one thread, so the child may do anything.
    match unsafe { fork() }? {
        ForkResult::Parent { child } => {
            drop(reader);
            relay(&awaited, writer, child, &inherited)
        }
        ForkResult::Child => {
            drop(writer);
            // A signal to the terminal's process group must arrive once, and through the pipe.
            setsid()?;
            prctl::set_child_subreaper(true)?;
            let outcome = panic::catch_unwind(AssertUnwindSafe(|| work(&Events::start(reader)?)));
            children::kill_all(&[]);
            outcome.unwrap_or_else(|payload| panic::resume_unwind(payload))
        }
    }
}

fn relay(
    awaited: &SigSet,
    mut pipe: PipeWriter,
    supervisor: Pid,
    inherited: &[Pid],
) -> anyhow::Result<ExitCode> {
    loop {
        match awaited.wait()? {
            Signal::SIGCHLD => match waitpid(supervisor, Some(WaitPidFlag::WNOHANG))? {
                WaitStatus::Exited(_, code) => return Ok(ExitCode::from(code as u8)),
                WaitStatus::Signaled(_, signal, _) => {
                    children::kill_all(inherited);
                    bail!(
                        "the launcher's second process was killed by {signal}, so the ranks were too"
                    );
                }
                _ => {}
            },
            signal => {
                // The write fails only if the supervisor has just ended.
                let _ = pipe.write_all(&[signal as u8]);
                if signal == Signal::SIGTSTP {
                    signal::raise(Signal::SIGSTOP)?;
                }
            }
        }
    }
}

impl Events {
    fn start(pipe: PipeReader) -> io::Result<Self> {
        let (sender, receiver) = mpsc::channel();
        let signals = sender.clone();
        let exits = sender.clone();
        spawn("signals", move || {
            let numbers = BufReader::new(pipe).bytes().map_while(Result::ok);
            let received = numbers.filter_map(|number| Signal::try_from(i32::from(number)).ok());
            for signal in received.chain([Signal::SIGKILL]) {
                let event = if FORWARDED.contains(&signal) {
                    Event::Forward(signal)
                } else {
                    Event::Stop(signal)
                };
                let _ = signals.send(event);
            }
        })?;
        spawn("exits", move || {
            while SigSet::from(Signal::SIGCHLD).wait().is_ok() && exits.send(Event::Wake).is_ok() {}
        })?;
        Ok(Self { sender, receiver })
    }

    pub(super) fn sender(&self) -> Sender<Event> {
        self.sender.clone()
    }

    pub(super) fn next(&self, until: Option<Instant>) -> Event {
        let limit =
            until.map_or(Duration::MAX, |until| until.saturating_duration_since(Instant::now()));
        self.receiver.recv_timeout(limit).unwrap_or(Event::Wake)
    }

    /// Runs `work`, which may block for long, and returns early with a signal that ends the job.
    /// It is for when no rank runs, since it discards all other events.
    pub(super) fn unless_stopped<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> anyhow::Result<T> + Send + 'static,
    ) -> anyhow::Result<Result<T, Signal>> {
        let (report, outcome) = mpsc::channel();
        let waker = self.sender();
        spawn("rendezvous", move || {
            let _ = report.send(work());
            let _ = waker.send(Event::Wake);
        })?;
        loop {
            if let Event::Stop(signal) = self.next(None) {
                return Ok(Err(signal));
            }
            if let Ok(outcome) = outcome.try_recv() {
                return outcome.map(Ok);
            }
        }
    }
}

pub(super) fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> io::Result<()> {
    thread::Builder::new().name(format!("c10d-{name}")).spawn(body).map(drop)
}
