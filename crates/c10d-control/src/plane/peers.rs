//! What a rank knows of each other rank, and the links that it has to them.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use c10d_core::ranks::distances;
use tokio::sync::{Notify, mpsc};
use tokio::time::Instant;

use super::Break;
use crate::wire::Message;

/// The ranks that `rank` calls. Its neighbours are at distance ±2^k, and each pair has one caller.
pub(super) fn callees(rank: usize, size: usize) -> impl Iterator<Item = usize> {
    distances(size)
        .map(move |distance| (rank + distance) % size)
        .filter(move |&other| calls(rank, other, size))
}

fn calls(caller: usize, callee: usize, size: usize) -> bool {
    let distance = (callee + size - caller) % size;
    distance.is_power_of_two() && (caller < callee || !(size - distance).is_power_of_two())
}

/// The ranks that `rank` calls, and those that call it.
pub(super) fn neighbours(rank: usize, size: usize) -> impl Iterator<Item = usize> {
    let callers = distances(size)
        .map(move |distance| (rank + size - distance) % size)
        .filter(move |&other| calls(other, rank, size));
    callees(rank, size).chain(callers)
}

/// Why a rank is no longer in the job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fate {
    /// It said goodbye, to this rank or to a witness.
    Left,
    Died,
    /// It refuses calls, and nobody saw how it ended.
    Vanished,
    /// It refuses calls as all its witnesses do, and the fault may be in this rank's own network.
    Barred,
}

impl Fate {
    /// Any other fate stays on this rank, and is withdrawn if a link comes up.
    pub(super) fn is_final(self) -> bool {
        matches!(self, Self::Left | Self::Died)
    }
}

#[derive(Clone)]
pub(super) struct Link {
    pub(super) id: u64,
    pub(super) outbox: mpsc::UnboundedSender<Message>,
    pub(super) is_dialled: bool,
    /// Whether the peer's first message has come.
    pub(super) is_greeted: bool,
    /// Whether this rank has said `Hangup`, and is waiting for the peer to close the link.
    pub(super) is_closing: bool,
}

impl Link {
    /// If the link has ended, its task finds that out.
    pub(super) fn send(&self, message: Message) {
        let _ = self.outbox.send(message);
    }
}

/// What came of the latest call to a rank.
#[derive(Clone, Debug)]
pub(super) enum Dialled {
    Connected,
    Refused,
    Unreached,
    /// This rank cannot make calls.
    Failed(Arc<io::Error>),
}

#[derive(Default)]
pub(super) struct Peer {
    pub(super) fate: Option<Fate>,
    /// Oldest first.
    pub(super) links: Vec<Link>,
    /// How the last link ended, if it broke and no new one has been made.
    pub(super) broke: Option<Break>,
    /// Whether the rank had greeted us on any link that broke. If not, it may have left before it
    /// knew of the link, and so with no goodbye on it.
    pub(super) owed_goodbye: bool,
    /// Whether the rank is to be dialled until it answers or is found to be gone.
    pub(super) is_suspect: bool,
    /// How many tasks need a link.
    pub(super) users: usize,
    /// Whether a task is dialling the rank.
    pub(super) has_keeper: bool,
    pub(super) dialled: Option<Dialled>,
    /// For how long calls have not reached the rank's host.
    pub(super) outage: Duration,
    /// When the oldest question that the rank has not reacted to was asked.
    pub(super) unheard_since: Option<Instant>,
    /// Signals a change to any of the above.
    pub(super) changed: Arc<Notify>,
}

impl Peer {
    /// The newest link that takes questions.
    pub(super) fn link(&self) -> Option<&Link> {
        self.links.iter().rev().find(|link| !link.is_closing)
    }

    pub(super) fn is_linked(&self) -> bool {
        self.links.iter().any(|link| link.is_greeted && !link.is_closing)
    }
}

pub(super) struct Peers {
    rank: usize,
    size: usize,
    /// Only the ranks that this one has dealt with.
    pub(super) known: BTreeMap<usize, Peer>,
    pub(super) stage: Stage,
    serial: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stage {
    /// The first links are being made.
    Starting,
    Running,
    Leaving,
}

impl Peers {
    pub(super) fn new(rank: usize, size: usize) -> Self {
        Self { rank, size, known: BTreeMap::new(), stage: Stage::Starting, serial: 0 }
    }

    pub(super) fn get(&mut self, rank: usize) -> &mut Peer {
        self.known.entry(rank).or_default()
    }

    /// A number for a link or a request.
    pub(super) fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    pub(super) fn fate(&self, rank: usize) -> Option<Fate> {
        self.known.get(&rank)?.fate
    }

    pub(super) fn send_all(&self, message: &Message) {
        for link in self.known.values().flat_map(|peer| &peer.links) {
            link.send(message.clone());
        }
    }

    /// The first rank after `rank`, or before it, that is not gone.
    pub(super) fn nearest(&self, rank: usize, is_forward: bool) -> Option<usize> {
        let size = self.size;
        (1..size)
            .map(|distance| (rank + if is_forward { distance } else { size - distance }) % size)
            .find(|&other| self.fate(other).is_none())
    }

    /// Whether this rank keeps a link to `rank` for good. Besides its callees that is the next
    /// living rank, which holds the job together however many are gone.
    pub(super) fn keeps(&self, rank: usize) -> bool {
        calls(self.rank, rank, self.size)
            || (!calls(rank, self.rank, self.size) && self.nearest(self.rank, true) == Some(rank))
    }

    /// Whether `rank` should keep a link to this one, and has none. Until it has, a link that this
    /// rank dialled stands in. If this host refuses calls, that may be its only sign of life.
    pub(super) fn awaits_call(&self, rank: usize) -> bool {
        let has_called = |peer: &Peer| peer.links.iter().any(|it| !it.is_dialled && it.is_greeted);
        !self.known.get(&rank).is_some_and(has_called)
            && (calls(rank, self.rank, self.size) || self.nearest(self.rank, false) == Some(rank))
    }

    /// Whether most links that broke were reset. Those of processes that end are mostly closed.
    pub(super) fn were_links_reset(&self) -> bool {
        let count = |how| self.known.values().filter(|peer| peer.broke == Some(how)).count();
        count(Break::Reset) > count(Break::Closed)
    }

    pub(super) fn is_watched(&self, rank: usize) -> bool {
        self.known.get(&rank).is_some_and(|peer| peer.is_suspect) || self.keeps(rank)
    }

    pub(super) fn should_dial(&self, rank: usize) -> bool {
        let Some(peer) = self.known.get(&rank) else { return false };
        if self.fate(self.rank).is_some() {
            false
        } else if let Some(fate) = peer.fate {
            fate == Fate::Barred && peer.broke.is_some() && peer.links.is_empty()
        } else if self.stage == Stage::Leaving {
            // The goodbye may have been lost with the link.
            peer.broke == Some(Break::Reset) && !matches!(peer.dialled, Some(Dialled::Refused))
        } else if peer.link().is_none() {
            peer.users > 0 || self.is_watched(rank)
        } else {
            // Once there is one of ours, the peer hangs up the link that it dialled.
            self.keeps(rank) && !peer.links.iter().any(|link| link.is_dialled && !link.is_closing)
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn each_pair_of_neighbours_has_exactly_one_link() {
        for size in 1..=70 {
            let pair = |a: usize, b: usize| (a.min(b), a.max(b));
            let mut links: Vec<_> = (0..size)
                .flat_map(|rank| callees(rank, size).map(move |callee| pair(rank, callee)))
                .collect();
            links.sort_unstable();
            let distances = || (0..7).map(|bit| 1 << bit).filter(|&distance| distance < size);
            let expected: BTreeSet<_> = (0..size)
                .flat_map(|rank| {
                    distances().map(move |distance| pair(rank, (rank + distance) % size))
                })
                .collect();
            assert_eq!(links, Vec::from_iter(expected), "{size} ranks");

            let mut ends: Vec<_> = (0..size)
                .flat_map(|rank| neighbours(rank, size).map(move |other| pair(rank, other)))
                .collect();
            ends.sort_unstable();
            let both_ends: Vec<_> = links.iter().flat_map(|&link| [link; 2]).collect();
            assert_eq!(ends, both_ends, "{size} ranks");
        }
    }
}
