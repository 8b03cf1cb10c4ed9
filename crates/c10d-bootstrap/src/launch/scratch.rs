//! The file in which the ranks of one host meet when their launcher offers no store.
//!
//! All they have in common is the process that started them, so the file is named after that. It
//! lies in a directory that only this user can enter, and the last rank to leave removes it.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::os::unix::process::parent_id;
use std::path::{Path, PathBuf};
use std::{env, io};

use c10d_core::{Error, Result};
use c10d_sys::host::{self, stat_field};

use super::Launcher;

/// The field of a process's `stat` that has its parent's id.
const PARENT: usize = 4;
/// The field of a process's `stat` that has its start time, which tells it from a later process
/// with the same id.
const STARTED: usize = 22;

/// The nearest ancestor that does not have this rank's variables, which skips any wrapper script.
fn launching_process(launcher: &Launcher) -> u32 {
    let setting = |name: &str| env::var(name).ok().map(|value| format!("{name}={value}"));
    let own: Vec<String> =
        [launcher.rank, "SLURM_STEP_ID"].into_iter().filter_map(setting).collect();
    let is_this_rank = |pid: u32| {
        let theirs = host::environment(pid);
        own.iter().all(|own| theirs.iter().any(|entry| entry == own.as_bytes()))
    };
    let mut ancestors = std::iter::successors(Some(parent_id()), |&pid| stat_field(pid, PARENT));
    ancestors.find(|&pid| !is_this_rank(pid)).unwrap_or(0)
}

fn private_directory(directory: &Path) -> io::Result<()> {
    if let Err(error) = DirBuilder::new().mode(0o700).create(directory)
        && error.kind() != io::ErrorKind::AlreadyExists
    {
        return Err(error);
    }
    let metadata = fs::symlink_metadata(directory)?;
    if metadata.is_dir() && metadata.uid() == host::user() && metadata.mode() & 0o077 == 0 {
        Ok(())
    } else {
        Err(io::Error::other("it is not a directory of this user alone"))
    }
}

/// Removes what killed jobs have left: the files whose launcher no longer runs.
fn remove_stale_files(directory: &Path, prefix: &str) {
    let Ok(entries) = fs::read_dir(directory) else { return };
    for entry in entries.flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        let pid = name.strip_prefix(prefix).and_then(|rest| rest.split('-').next()?.parse().ok());
        if pid.is_some_and(host::has_ended) {
            let _ = fs::remove_file(entry.path());
        }
    }
}

pub(super) fn path(launcher: &Launcher) -> Result<PathBuf> {
    let directory = env::temp_dir().join(format!("c10d-{}", host::user()));
    private_directory(&directory).map_err(|error| {
        let context = format!(
            "init: without MASTER_ADDR and MASTER_PORT the ranks meet in {}, and cannot",
            directory.display()
        );
        Error::io(context, error)
    })?;
    // Other hosts and containers may share the directory, and their process ids mean nothing here.
    let boot = host::boot_id().unwrap_or_default();
    let namespace = host::pid_namespace().unwrap_or(0);
    let prefix = format!("{boot}-{namespace}-");
    remove_stale_files(&directory, &prefix);
    let pid = launching_process(launcher);
    let started: u64 = stat_field(pid, STARTED).unwrap_or_default();
    Ok(directory.join(format!("{prefix}{pid}-{started}")))
}
