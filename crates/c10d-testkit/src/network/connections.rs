//! Listing and resetting a process's own TCP connections, through `ss`.

use std::collections::HashSet;
use std::fs;
use std::net::SocketAddr;

use super::{host_at, shell};

/// An established TCP connection of this process, as it was when it was listed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Connection {
    /// This end.
    pub local: SocketAddr,
    /// The other end.
    pub peer: SocketAddr,
    /// The bytes that it has carried, in both directions together.
    pub bytes: u64,
    /// How many segments with data this end has sent.
    pub segments_sent: u64,
}

impl Connection {
    /// The host at the other end, or `None` on loopback.
    pub fn peer_host(&self) -> Option<usize> {
        host_at(self.peer.ip()).filter(|_| !self.peer.ip().to_canonical().is_loopback())
    }

    /// Breaks the connection: this end gets an error, and the other a reset. Returns `false` if it
    /// had ended already, or if the kernel lacks `CONFIG_INET_DIAG_DESTROY`.
    #[must_use]
    pub fn reset(&self) -> bool {
        !ss(&format!("--kill src '{}' dst '{}'", self.local, self.peer)).trim().is_empty()
    }

    /// Reads a line of `ss`, and returns the socket's inode too.
    fn parse(line: &str) -> Option<(u64, Self)> {
        let words: Vec<_> = line.split_whitespace().collect();
        let [_unread, _unsent, local, peer, ref details @ ..] = words[..] else { return None };
        let number = |name| details.iter().find_map(|word| word.strip_prefix(name)?.parse().ok());
        // A count of zero is left out.
        let bytes = ["bytes_acked:", "bytes_received:"].into_iter().filter_map(number).sum();
        let segments_sent = number("data_segs_out:").unwrap_or(0);
        let connection =
            Self { local: local.parse().ok()?, peer: peer.parse().ok()?, bytes, segments_sent };
        Some((number("ino:")?, connection))
    }
}

fn ss(arguments: &str) -> String {
    shell::run(&[], &format!("ss --tcp --numeric --no-header --oneline {arguments}")).unwrap()
}

pub(super) fn of_this_process() -> Vec<Connection> {
    let inode = |entry: fs::DirEntry| {
        let target = fs::read_link(entry.path()).ok()?;
        target.to_str()?.strip_prefix("socket:[")?.strip_suffix(']')?.parse().ok()
    };
    let own: HashSet<u64> =
        fs::read_dir("/proc/self/fd").unwrap().flatten().filter_map(inode).collect();
    let listing = ss("--info --extended state established");
    let all = listing.lines().filter_map(Connection::parse);
    all.filter(|(inode, _)| own.contains(inode)).map(|(_, connection)| connection).collect()
}
