//! Collectives across hosts: shared memory inside each, and one leader per host between them.
//!
//! Each costs a shared-memory phase or two plus the flat algorithm among H leaders, so a host's
//! link carries what one rank of a group of H would send. A reduction folds within each host in
//! rank order, and then across hosts.

use std::ops::Range;

use c10d_kernels::{Reducer, copy};
use smallvec::SmallVec;

use super::blocks::{Blocks, Offsets, clip, offsets, windows};
use super::buffers::{InOut, Others, Scratch};
use super::select::Choices;
use super::{Board, Network, Outcome, barrier, phases, shared};

/// Which ranks share memory. An island is usually a host; a rank that could not attach to its
/// host's segment is one by itself.
#[derive(Debug)]
pub(crate) struct Hosts {
    /// All ranks, island by island, each island in rank order.
    order: Vec<usize>,
    /// Where each island starts in `order`, and where the last ends.
    starts: Vec<usize>,
    host_of: Vec<usize>,
    largest: usize,
}

impl Hosts {
    /// `leaders[r]` is the lowest rank of rank `r`'s island.
    pub(crate) fn new(leaders: &[usize]) -> Self {
        let mut order: Vec<usize> = (0..leaders.len()).collect();
        order.sort_by_key(|&rank| leaders[rank]);
        let (mut starts, mut host_of, mut largest) = (vec![0], vec![0; leaders.len()], 0);
        for (host, ranks) in order.chunk_by(|&a, &b| leaders[a] == leaders[b]).enumerate() {
            ranks.iter().for_each(|&rank| host_of[rank] = host);
            starts.push(starts[host] + ranks.len());
            largest = largest.max(ranks.len());
        }
        Self { order, starts, host_of, largest }
    }

    pub(crate) fn count(&self) -> usize {
        self.starts.len() - 1
    }

    /// The ranks that share memory with `rank`, itself included, by seat.
    pub(crate) fn neighbours(&self, rank: usize) -> &[usize] {
        &self.order[self.places(self.host_of[rank])]
    }

    fn places(&self, host: usize) -> Range<usize> {
        self.starts[host]..self.starts[host + 1]
    }

    /// An island's lowest rank leads it, unless the call's root is there.
    fn leader(&self, host: usize, root: Option<usize>) -> usize {
        root.filter(|&root| self.host_of[root] == host).unwrap_or(self.order[self.starts[host]])
    }
}

/// The leaders as a group of their own, with one rank per island.
struct Leaders<'a> {
    inner: &'a mut dyn Network,
    hosts: &'a Hosts,
    root: Option<usize>,
}

impl Network for Leaders<'_> {
    fn rank(&self) -> usize {
        self.hosts.host_of[self.inner.rank()]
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
}

/// One call's view of the islands.
pub(super) struct Hierarchy<'a, M> {
    context: &'a mut M,
    hosts: &'a Hosts,
    choices: &'a Choices,
    root: Option<usize>,
    host: usize,
    /// The seat of this island's leader.
    head: usize,
}

/// One window's pieces of all ranks' blocks, packed island by island.
struct Packing {
    by_rank: Offsets,
    by_host: Offsets,
    /// The pieces of this island, counted from its first.
    by_seat: Offsets,
}

impl<'a, M: Network + Board> Hierarchy<'a, M> {
    pub(super) fn new(
        context: &'a mut M,
        hosts: &'a Hosts,
        choices: &'a Choices,
        root: Option<usize>,
    ) -> Self {
        let host = hosts.host_of[context.rank()];
        let head = hosts
            .neighbours(context.rank())
            .partition_point(|&rank| rank < hosts.leader(host, root));
        Self { context, hosts, choices, root, host, head }
    }

    fn leads(&self) -> bool {
        self.context.seat() == self.head
    }

    /// Runs a phase among the leaders, if this rank is one.
    fn across(&mut self, phase: impl FnOnce(&mut dyn Network, &Choices) -> Outcome) -> Outcome {
        if self.leads() {
            phase(
                &mut Leaders { inner: self.context, hosts: self.hosts, root: self.root },
                self.choices,
            )
        } else {
            Ok(())
        }
    }

    fn spread(&mut self, buffer: &mut [u8]) -> Outcome {
        if self.context.seats() > 1 {
            shared::broadcast(self.context, buffer, self.head)
        } else {
            Ok(())
        }
    }

    /// Reduces the island's inputs into its leader's output.
    fn concentrate(&mut self, mut data: InOut<'_>, reducer: Reducer) -> Outcome {
        if self.context.seats() > 1 {
            return phases::shared_reduce(
                self.context,
                self.choices,
                data,
                reducer,
                Some(self.head),
            );
        }
        let (output, input) = data.parts();
        reducer.fold(output, [input]);
        Ok(())
    }

    fn pack(&self, blocks: Blocks<'_>, window: &Range<usize>) -> Packing {
        let by_rank = blocks.packed(self.hosts.order.iter().copied(), window);
        let by_host = self.hosts.starts.iter().map(|&place| by_rank[place]).collect();
        let by_seat =
            offsets(self.hosts.places(self.host).map(|place| by_rank[place + 1] - by_rank[place]));
        Packing { by_rank, by_host, by_seat }
    }

    pub(super) fn barrier(mut self) -> Outcome {
        if self.context.seats() > 1 {
            self.context.step()?;
        }
        self.across(|leaders, _| barrier::dissemination(leaders))?;
        self.spread(&mut [])
    }

    pub(super) fn broadcast(
        mut self,
        buffer: &mut [u8],
        root: usize,
        scratch: Scratch<'_>,
    ) -> Outcome {
        let root = self.hosts.host_of[root];
        for window in windows(buffer.len(), scratch.sizes.window) {
            let chunk = &mut buffer[window];
            self.across(|leaders, choices| {
                phases::broadcast(leaders, choices, chunk, root, scratch.sizes)
            })?;
            self.spread(chunk)?;
        }
        Ok(())
    }

    pub(super) fn all_reduce(
        mut self,
        mut data: InOut<'_>,
        reducer: Reducer,
        mut scratch: Scratch<'_>,
    ) -> Outcome {
        let (within, between) = reducer.in_two_stages(self.hosts.largest);
        for window in windows(data.len(), scratch.sizes.window) {
            self.concentrate(data.slice(window.clone()), within)?;
            let chunk = &mut data.output()[window];
            self.across(|leaders, choices| {
                phases::all_reduce(leaders, choices, InOut::InPlace(chunk), between, scratch.rest())
            })?;
            self.spread(chunk)?;
        }
        Ok(())
    }

    pub(super) fn reduce(
        mut self,
        mut data: InOut<'_>,
        reducer: Reducer,
        root: usize,
        mut scratch: Scratch<'_>,
    ) -> Outcome {
        let (within, between) = reducer.in_two_stages(self.hosts.largest);
        let (root, staged) = (self.hosts.host_of[root], scratch.take(scratch.sizes.window));
        for window in windows(data.len(), staged.len()) {
            let (staged, mut data) = (&mut staged[..window.len()], data.slice(window));
            let partial = if data.has_output() {
                self.concentrate(data.slice(0..staged.len()), within)?;
                InOut::InPlace(data.output())
            } else {
                self.concentrate(InOut::Apart(data.input(), staged), within)?;
                InOut::Input(staged)
            };
            self.across(|leaders, choices| {
                phases::reduce(leaders, choices, partial, between, root, scratch.rest())
            })?;
        }
        Ok(())
    }

    /// This rank's block is in place at the start.
    pub(super) fn all_gather(
        mut self,
        buffer: &mut [u8],
        blocks: Blocks<'_>,
        mut scratch: Scratch<'_>,
    ) -> Outcome {
        let (rank, sizes) = (self.context.rank(), scratch.sizes);
        let staged = scratch.take(sizes.window);
        for window in blocks.windows(sizes.piece(blocks.ranks())) {
            let Packing { by_rank, by_host, by_seat } = self.pack(blocks, &window);
            let (by_rank, by_host) = (Blocks::Uneven(&by_rank), Blocks::Uneven(&by_host));
            let (own, staged) =
                (&buffer[blocks.piece(rank, &window)], &mut staged[..by_rank.total()]);
            let local = &mut staged[by_host.of(self.host)];
            if self.context.seats() > 1 {
                let data = InOut::Apart(own, local).keep_output_if(self.leads());
                shared::gather(self.context, data, Blocks::Uneven(&by_seat), Some(self.head))?;
            } else {
                copy(local, own);
            }
            self.across(|leaders, choices| {
                phases::all_gather(leaders, choices, staged, by_host, sizes)
            })?;
            self.spread(staged)?;
            by_rank.split(staged).for_each(|(place, piece)| {
                copy(&mut buffer[blocks.piece(self.hosts.order[place], &window)], piece)
            });
        }
        Ok(())
    }

    pub(super) fn reduce_scatter(
        mut self,
        others: Others<'_>,
        mut own: InOut<'_>,
        reducer: Reducer,
        mut scratch: Scratch<'_>,
    ) -> Outcome {
        let (within, between) = reducer.in_two_stages(self.hosts.largest);
        let (host, staged) = (self.host, scratch.take(scratch.sizes.window));
        for window in others.blocks.windows(scratch.sizes.piece(others.blocks.ranks())) {
            let Packing { by_rank, by_host, by_seat } = self.pack(others.blocks, &window);
            let (by_rank, by_host) = (Blocks::Uneven(&by_rank), Blocks::Uneven(&by_host));
            let (mut own, staged) =
                (own.slice(clip(&window, own.len())), &mut staged[..by_rank.total()]);
            by_rank.split(staged).for_each(|(place, slot)| {
                copy(slot, others.piece_or(&own, self.hosts.order[place], &window))
            });
            self.concentrate(InOut::InPlace(staged), within)?;
            self.across(|leaders, choices| {
                let (others, own) = InOut::InPlace(staged).split(by_host, host);
                phases::reduce_scatter(leaders, choices, others, own, between, scratch.rest())
            })?;
            let local = &staged[by_host.of(host)];
            if self.context.seats() > 1 {
                shared::scatter(
                    self.context,
                    local,
                    own.output(),
                    Blocks::Uneven(&by_seat),
                    self.head,
                )?;
            } else {
                copy(own.output(), local);
            }
        }
        Ok(())
    }
}
