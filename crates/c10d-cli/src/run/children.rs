//! This process's children: those that it started, and the orphans that it adopted.
//!
//! Only they and their process groups are ever signalled. One thread both signals and reaps, so a
//! process id cannot be reused by another process in between.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};
use std::{fmt, fs, thread};

use nix::errno::Errno;
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{Id, WaitPidFlag, waitid, waitpid};
use nix::unistd::{Pid, getpgid, getpgrp};

/// How long killed processes get to exit. One that is stuck in a driver may never do so.
const KILL_TIMEOUT: Duration = Duration::from_secs(10);

/// How a process ended: a status as `wait` gives it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct ExitStatus(i32);

impl ExitStatus {
    fn signal(self) -> Option<i32> {
        libc::WIFSIGNALED(self.0).then(|| libc::WTERMSIG(self.0))
    }

    /// The exit code, as a shell would report it.
    pub(super) fn code(self) -> u8 {
        self.signal().map_or(libc::WEXITSTATUS(self.0), |signal| 128 + signal) as u8
    }

    /// Whether the process died of a signal that no other process's failure brings about.
    pub(super) fn is_crash(self) -> bool {
        let crashes = [libc::SIGKILL, libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE];
        self.signal().is_some_and(|signal| crashes.contains(&signal))
    }

    /// The status of a process that is still exiting, which takes seconds if it has much memory.
    pub(super) fn of_exiting(pid: Pid) -> Option<Self> {
        const EXIT_CODE: usize = 52;
        c10d_sys::host::stat_field(pid.as_raw() as u32, EXIT_CODE).map(Self)
    }
}

impl fmt::Display for ExitStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.signal().map(|number| (number, Signal::try_from(number))) {
            Some((_, Ok(signal))) => write!(f, "was killed by {signal}"),
            Some((number, _)) => write!(f, "was killed by signal {number}"),
            None => write!(f, "exited with code {}", self.code()),
        }
    }
}

fn is_child(id: Id<'_>) -> bool {
    waitid(id, WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT)
        != Err(Errno::ECHILD)
}

pub(super) fn has_children() -> bool {
    is_child(Id::All)
}

pub(super) fn children() -> Vec<Pid> {
    if !has_children() {
        return Vec::new();
    }
    let Ok(entries) = fs::read_dir("/proc") else { return Vec::new() };
    let pids = entries.flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    pids.map(Pid::from_raw).filter(|&pid| is_child(Id::Pid(pid))).collect()
}

pub(super) fn is_stopped(pid: Pid) -> bool {
    c10d_sys::host::is_stopped(pid.as_raw() as u32)
}

/// The process groups of the children.
pub(super) fn groups() -> BTreeSet<Pid> {
    children()
        .into_iter()
        .filter_map(|child| getpgid(Some(child)).ok())
        .filter(|&group| group != getpgrp())
        .collect()
}

/// Collects one child that has ended.
#[allow(unsafe_code)]
pub(super) fn reap() -> Option<(Pid, ExitStatus)> {
    let mut status = 0;
    // SAFETY: the pointer is valid for the write. `nix` would lose a death by a real-time signal.
    let pid = unsafe { libc::waitpid(-1, &mut status, libc::WNOHANG) };
    (pid > 0).then(|| (Pid::from_raw(pid), ExitStatus(status)))
}

/// Kills all descendants but the `spared`, a generation at a time as they are adopted.
pub(super) fn kill_all(spared: &[Pid]) {
    let started = Instant::now();
    loop {
        let targets: Vec<Pid> =
            children().into_iter().filter(|child| !spared.contains(child)).collect();
        if targets.is_empty() || started.elapsed() > KILL_TIMEOUT {
            return;
        }
        // Neither `kill` nor `waitpid` fails for a child of ours, unless it has changed its user.
        for &child in &targets {
            let _ = kill(child, Signal::SIGKILL);
        }
        thread::sleep(Duration::from_millis(2));
        for &child in &targets {
            let _ = waitpid(child, Some(WaitPidFlag::WNOHANG));
        }
    }
}
