//! What the hierarchical algorithms share: a board inside each host, and one leader per host.
//!
//! Each costs a phase or two at the board plus a flat algorithm among H leaders, so a host's link
//! carries what one rank of a group of H would send. A reduction folds within each host in rank
//! order, and then across hosts.

use std::ops::Range;

use smallvec::SmallVec;

use super::blocks::{Blocks, Offsets};
use super::hosts::Hosts;
use super::{Board, Network, Outcome};
use crate::select::Choices;

/// One call's view of a group that spans several hosts.
pub(super) struct Hierarchy<'a> {
    network: &'a mut dyn Network,
    pub(super) hosts: &'a Hosts,
    pub(super) choices: &'a Choices,
    root: Option<usize>,
}

impl<'a> Hierarchy<'a> {
    pub(super) fn new(
        network: &'a mut dyn Network,
        hosts: &'a Hosts,
        choices: &'a Choices,
    ) -> Self {
        Self { network, hosts, choices, root: None }
    }

    /// Makes `root` the leader of its host.
    pub(super) fn rooted_at(self, root: usize) -> Self {
        Self { root: Some(root), ..self }
    }

    pub(super) fn rank(&self) -> usize {
        self.network.rank()
    }

    pub(super) fn host(&self) -> usize {
        self.hosts.host_of(self.rank())
    }

    /// Whether this rank shares memory with no other, and so has no board.
    pub(super) fn is_alone(&self) -> bool {
        self.hosts.ranks_on(self.host()).len() == 1
    }

    pub(super) fn board(&mut self) -> Option<&mut dyn Board> {
        self.network.board()
    }

    fn leader(&self) -> usize {
        self.hosts.leader(self.host(), self.root)
    }

    /// The seat of this host's leader.
    pub(super) fn leader_seat(&self) -> usize {
        let leader = self.leader();
        self.hosts.ranks_on(self.host()).partition_point(|&rank| rank < leader)
    }

    /// The network of the leaders, if this rank is one.
    pub(super) fn leaders(&mut self) -> Option<impl Network> {
        let is_leader = self.rank() == self.leader();
        is_leader.then_some(Leaders { inner: self.network, hosts: self.hosts, root: self.root })
    }

    /// Lays out the pieces of all ranks' `blocks` that fall into `window`.
    pub(super) fn pack(&self, blocks: Blocks<'_>, window: &Range<usize>) -> Packing {
        let by_rank = blocks.packed(self.hosts.ranks().iter().copied(), window);
        let by_host = self.hosts.starts().iter().map(|&index| by_rank[index]).collect();
        let by_seat = blocks.packed(self.hosts.ranks_on(self.host()).iter().copied(), window);
        Packing { by_rank, by_host, by_seat }
    }
}

/// One window's pieces of all ranks' blocks, packed host by host.
pub(super) struct Packing {
    by_rank: Offsets,
    by_host: Offsets,
    by_seat: Offsets,
}

impl Packing {
    /// A block for each rank, in the order of [`Hosts::ranks`].
    pub(super) fn by_rank(&self) -> Blocks<'_> {
        Blocks::Uneven(&self.by_rank)
    }

    pub(super) fn by_host(&self) -> Blocks<'_> {
        Blocks::Uneven(&self.by_host)
    }

    /// The pieces of this host, counted from its first.
    pub(super) fn by_seat(&self) -> Blocks<'_> {
        Blocks::Uneven(&self.by_seat)
    }
}

/// The leaders as a group of their own, with one rank per host.
struct Leaders<'a> {
    inner: &'a mut dyn Network,
    hosts: &'a Hosts,
    root: Option<usize>,
}

impl Network for Leaders<'_> {
    fn rank(&self) -> usize {
        self.hosts.host_of(self.inner.rank())
    }

    fn size(&self) -> usize {
        self.hosts.count()
    }

    fn exchange(&mut self, sends: &[(usize, &[u8])], recvs: &mut [(usize, &mut [u8])]) -> Outcome {
        let leader = |host: usize| self.hosts.leader(host, self.root);
        let sends: SmallVec<[_; 32]> =
            sends.iter().map(|&(host, bytes)| (leader(host), bytes)).collect();
        let mut recvs: SmallVec<[_; 32]> =
            recvs.iter_mut().map(|(host, bytes)| (leader(*host), &mut **bytes)).collect();
        self.inner.exchange(&sends, &mut recvs)
    }

    fn board(&mut self) -> Option<&mut dyn Board> {
        None
    }
}
