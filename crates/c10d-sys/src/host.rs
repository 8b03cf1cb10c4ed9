//! Which host this is, and what it says of its processes.

use std::os::unix::fs::MetadataExt;
use std::str::FromStr;
use std::time::Duration;
use std::{fs, io, iter};

use nix::errno::Errno;
use nix::sys::signal::kill;
use nix::unistd::{Pid, geteuid, gethostname};

/// How long another host may be silent before it is given up, whatever the deadline. It is longer
/// than the default deadline, so that an outage which that allows does no harm.
pub const SILENCE_LIMIT: Duration = Duration::from_secs(11 * 60);

/// Empty if it cannot be read.
pub fn name() -> String {
    gethostname().unwrap_or_default().to_string_lossy().into_owned()
}

/// The id of this run of the kernel.
pub fn boot_id() -> io::Result<String> {
    match fs::read_to_string("/proc/sys/kernel/random/boot_id")?.trim() {
        "" => Err(io::Error::new(io::ErrorKind::InvalidData, "the boot id is empty")),
        id => Ok(id.to_owned()),
    }
}

/// The device and inode of the calling thread's network namespace.
pub fn network_namespace() -> io::Result<(u64, u64)> {
    let namespace = fs::metadata("/proc/thread-self/ns/net")?;
    Ok((namespace.dev(), namespace.ino()))
}

/// The inode of the namespace in which process ids have their meaning.
pub fn pid_namespace() -> io::Result<u64> {
    Ok(fs::metadata("/proc/self/ns/pid")?.ino())
}

/// The effective user id.
pub fn user() -> u32 {
    geteuid().as_raw()
}

/// Whether it is certain that no process has this id.
pub fn has_ended(pid: u32) -> bool {
    i32::try_from(pid)
        .is_ok_and(|pid| pid > 0 && kill(Pid::from_raw(pid), None) == Err(Errno::ESRCH))
}

/// The `NAME=value` entries that a process was started with. There are none if it cannot be read.
pub fn environment(pid: u32) -> Vec<Vec<u8>> {
    let all = fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
    all.split(|&byte| byte == 0).map(<[u8]>::to_vec).collect()
}

/// A field of `/proc/PID/stat`, by its number in proc(5), from 3 on.
pub fn stat_field<T: FromStr>(pid: u32, number: usize) -> Option<T> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    // The second field is the name, which may hold any byte.
    let after_name = str::from_utf8(stat.rsplit(|&byte| byte == b')').next()?).ok()?;
    after_name.split_whitespace().nth(number - 3)?.parse().ok()
}

/// Whether a signal has stopped a process.
pub fn is_stopped(pid: u32) -> bool {
    state(pid) == Some('T')
}

/// Whether a process is gone, or only waits for its parent to notice.
pub fn has_exited(pid: u32) -> bool {
    matches!(state(pid), None | Some('Z'))
}

fn state(pid: u32) -> Option<char> {
    stat_field(pid, 3)
}

/// A process, its parent, and so on.
pub fn lineage(pid: u32) -> impl Iterator<Item = u32> {
    const PARENT: usize = 4;
    iter::successors(Some(pid), |&pid| stat_field(pid, PARENT).filter(|&parent| parent != 0))
}

/// The processes of this user.
pub fn own_processes() -> impl Iterator<Item = u32> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let own = entries.filter(|entry| entry.metadata().is_ok_and(|it| it.uid() == user()));
    own.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

/// The words that a process was started with, or nothing.
pub fn command_line(pid: u32) -> String {
    let words = fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
    String::from_utf8_lossy(&words).trim_end_matches('\0').replace('\0', " ")
}
