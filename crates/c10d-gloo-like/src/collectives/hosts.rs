//! Which ranks of a group share memory.

/// A group's ranks by host. Here a rank that could not attach to its host's segment counts as a
/// host by itself.
#[derive(Debug)]
pub(crate) struct Hosts {
    /// All ranks, host by host, each host's in rank order.
    ranks: Vec<usize>,
    /// Where each host starts in `ranks`, and where the last ends.
    starts: Vec<usize>,
    host_of: Vec<usize>,
    smallest: usize,
    largest: usize,
}

impl Hosts {
    /// `leaders[r]` is the lowest rank on rank `r`'s host.
    pub(crate) fn new(leaders: &[usize]) -> Self {
        let mut ranks: Vec<usize> = (0..leaders.len()).collect();
        ranks.sort_by_key(|&rank| leaders[rank]);
        let mut starts = vec![0];
        let mut host_of = vec![0; leaders.len()];
        let mut smallest = leaders.len();
        let mut largest = 0;
        for (host, neighbours) in ranks.chunk_by(|&a, &b| leaders[a] == leaders[b]).enumerate() {
            for &rank in neighbours {
                host_of[rank] = host;
            }
            starts.push(starts[host] + neighbours.len());
            smallest = smallest.min(neighbours.len());
            largest = largest.max(neighbours.len());
        }
        Self { ranks, starts, host_of, smallest, largest }
    }

    pub(crate) fn count(&self) -> usize {
        self.starts.len() - 1
    }

    /// The ranks that share memory with `rank`, itself included, by seat.
    pub(crate) fn neighbours(&self, rank: usize) -> &[usize] {
        self.ranks_on(self.host_of[rank])
    }

    pub(super) fn ranks_on(&self, host: usize) -> &[usize] {
        &self.ranks[self.starts[host]..self.starts[host + 1]]
    }

    /// All ranks, host by host.
    pub(super) fn ranks(&self) -> &[usize] {
        &self.ranks
    }

    /// Where each host starts in [`ranks`](Self::ranks), and where the last ends.
    pub(super) fn starts(&self) -> &[usize] {
        &self.starts
    }

    pub(super) fn host_of(&self, rank: usize) -> usize {
        self.host_of[rank]
    }

    /// The most ranks on one host.
    pub(super) fn largest(&self) -> usize {
        self.largest
    }

    /// The fewest ranks on one host.
    pub(super) fn smallest(&self) -> usize {
        self.smallest
    }

    pub(super) fn seat_of(&self, rank: usize) -> usize {
        self.neighbours(rank).partition_point(|&other| other < rank)
    }
}
