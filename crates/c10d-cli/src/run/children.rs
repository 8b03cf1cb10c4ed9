//! This process's children, its own and the adopted.
//!
//! Only they and their process groups are ever signalled. One thread both signals and reaps, so an
//! id cannot pass to a stranger in between.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};
use std::{fmt, fs, thread};

use nix::errno::Errno;
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{Id, WaitPidFlag, waitid, waitpid};
use nix::unistd::{Pid, getpgid, getpgrp};

/// How long killed processes get to vanish. One that is stuck in a driver may never.
const DYING_LIMIT: Duration = Duration::from_secs(10);

/// How a process ended: a status as `wait` gives it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct End(i32);

impl End {
    fn signal(self) -> Option<i32> {
        libc::WIFSIGNALED(self.0).then(|| libc::WTERMSIG(self.0))
    }

    /// As a shell would report it.
    pub(super) fn code(self) -> u8 {
        self.signal().map_or(libc::WEXITSTATUS(self.0), |signal| 128 + signal) as u8
    }

    /// Whether it is an end that no other process's failure brings about.
    pub(super) fn is_crash(self) -> bool {
        let crashes = [libc::SIGKILL, libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE];
        self.signal().is_some_and(|signal| crashes.contains(&signal))
    }

    /// That of a process which is on its way out. Freeing much memory takes seconds.
    pub(super) fn coming(pid: Pid) -> Option<Self> {
        const EXIT_CODE: usize = 52;
        c10d_sys::host::stat_field(pid.as_raw() as u32, EXIT_CODE).map(Self)
    }
}

impl fmt::Display for End {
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
    let entries =
        has_children().then(|| fs::read_dir("/proc").ok()).flatten().into_iter().flatten();
    let pids = entries.flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    pids.map(Pid::from_raw).filter(|&pid| is_child(Id::Pid(pid))).collect()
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
pub(super) fn reap() -> Option<(Pid, End)> {
    let mut status = 0;
    // SAFETY: the pointer is valid for the write. `nix` would lose a death by a real-time signal.
    let pid = unsafe { libc::waitpid(-1, &mut status, libc::WNOHANG) };
    (pid > 0).then(|| (Pid::from_raw(pid), End(status)))
}

/// Kills all descendants but the `spared`, a generation at a time as they are adopted.
pub(super) fn kill_all(spared: &[Pid]) {
    let started = Instant::now();
    loop {
        let doomed: Vec<Pid> =
            children().into_iter().filter(|child| !spared.contains(child)).collect();
        if doomed.is_empty() || started.elapsed() > DYING_LIMIT {
            return;
        }
        // Neither fails for a child of ours, unless it has become another user.
        doomed.iter().for_each(|&child| _ = kill(child, Signal::SIGKILL));
        thread::sleep(Duration::from_millis(2));
        doomed.iter().for_each(|&child| _ = waitpid(child, Some(WaitPidFlag::WNOHANG)));
    }
}
