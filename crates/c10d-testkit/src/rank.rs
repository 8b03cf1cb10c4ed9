//! A test body's view of its job.

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;
use std::{fs, thread};

use crate::network::Network;

/// One process of a [`Job`](crate::Job), with a way to signal the others that bypasses the library.
#[derive(Clone, Debug)]
pub struct Rank {
    /// This process's rank.
    pub rank: usize,
    /// The number of processes.
    pub size: usize,
    pub(crate) directory: PathBuf,
    pub(crate) network: Option<Network>,
}

impl Rank {
    /// A directory that all ranks share, and that is removed with the job.
    pub fn directory(&self) -> &Path {
        &self.directory
    }

    /// The network of a job that is [on hosts](crate::Job::on_hosts).
    pub fn network(&self) -> Network {
        self.network.expect("only a job on hosts has a network")
    }

    /// Makes `hosts` all that this rank and its children can resolve. The job must be
    /// [`with_own_files`](crate::Job::with_own_files).
    pub fn resolve(&self, hosts: &str) {
        for (name, contents) in [("hosts", hosts), ("nsswitch.conf", "hosts: files\n")] {
            let path = self.directory.join(format!("{name}-{}", self.rank));
            fs::write(&path, contents).unwrap();
            let mut mount = std::process::Command::new("mount");
            assert!(
                mount
                    .arg("--bind")
                    .arg(path)
                    .arg(format!("/etc/{name}"))
                    .status()
                    .unwrap()
                    .success()
            );
        }
    }

    /// Leaves a value for the other ranks, and for [`Outcome::posted`](crate::Outcome::posted).
    pub fn post(&self, name: &str, value: impl Display) {
        let partial = self.directory.join(format!("{name}.{}", self.rank));
        fs::write(&partial, value.to_string()).unwrap();
        fs::rename(partial, self.directory.join(name)).unwrap();
    }

    /// Waits for a posted value.
    pub fn fetch<T: FromStr>(&self, name: &str) -> T {
        loop {
            if let Some(value) = read(&self.directory, name) {
                return value;
            }
            thread::sleep(Duration::from_millis(2));
        }
    }

    /// Waits until each of `ranks` has come to the point of this name.
    pub fn meet(&self, name: &str, ranks: impl IntoIterator<Item = usize>) {
        self.post(&format!("{name}-{}", self.rank), true);
        for rank in ranks {
            assert!(self.fetch::<bool>(&format!("{name}-{rank}")));
        }
    }
}

pub(crate) fn read<T: FromStr>(directory: &Path, name: &str) -> Option<T> {
    fs::read_to_string(directory.join(name)).ok()?.parse().ok()
}
