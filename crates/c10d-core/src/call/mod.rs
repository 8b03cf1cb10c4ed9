//! Calls as data: what a `ProcessGroup` has validated and a backend executes.

mod message;
mod op;
mod signature;

use std::ops::Range;

use c10d_kernels::Reducer;

pub use self::message::{Channel, HostPayload, Message, Payload, Source, Status, Tag};
pub use self::op::{CallId, Op};
pub use self::signature::{Difference, Signature, Stamp, digest};
use crate::buffer::{View, ViewMut};

/// One collective call. A buffer that only the root uses may have any length elsewhere.
#[derive(Debug)]
pub struct Call<'a> {
    pub collective: Collective<'a>,
    /// `None` if the call is in place. An all-gather's input, and a reduce-scatter's output, is
    /// then this rank's block of `output`.
    pub input: Option<View<'a>>,
    pub output: ViewMut<'a>,
    /// Equal on all ranks exactly if they agree on this call and all before it.
    pub stamp: Stamp,
}

impl Call<'_> {
    /// The size of an element in bytes.
    #[inline]
    pub fn unit(&self) -> usize {
        self.output.view().unit()
    }
}

/// What to do. Roots are in range, and counts agree with the buffers.
#[derive(Clone, Copy, Debug)]
pub enum Collective<'a> {
    Barrier,
    Broadcast { root: usize },
    AllReduce { reducer: Reducer },
    Reduce { reducer: Reducer, root: usize },
    AllGather { counts: Counts<'a> },
    Gather { counts: Counts<'a>, root: usize },
    Scatter { counts: Counts<'a>, root: usize },
    ReduceScatter { reducer: Reducer, counts: Counts<'a> },
    AllToAll { send: Counts<'a>, recv: Counts<'a> },
}

/// The length of each rank's block, in elements.
#[derive(Clone, Copy, Debug)]
pub enum Counts<'a> {
    Equal(usize),
    Each(&'a [usize]),
}

impl Counts<'_> {
    pub fn of(&self, rank: usize) -> usize {
        match *self {
            Self::Equal(count) => count,
            Self::Each(counts) => counts[rank],
        }
    }

    /// The byte range of each rank's block, for elements of `unit` bytes.
    pub fn blocks(&self, ranks: usize, unit: usize) -> Vec<Range<usize>> {
        let mut end = 0;
        let next = |rank| {
            let start = end;
            end += self.of(rank) * unit;
            start..end
        };
        (0..ranks).map(next).collect()
    }
}
