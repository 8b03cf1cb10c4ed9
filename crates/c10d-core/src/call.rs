//! Calls as data: what a `ProcessGroup` has validated and a backend executes.

use std::ops::Range;

use c10d_kernels::Reducer;

use crate::Status;
use crate::signature::Stamp;
use crate::view::{View, ViewMut};

/// One collective call.
#[derive(Debug)]
pub struct Call<'a> {
    pub collective: Collective<'a>,
    pub buffers: Buffers<'a>,
    /// Equal on all ranks exactly if they agree on this call and all before it.
    pub stamp: Stamp,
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

    /// Where the block of each of `ranks` lies, in bytes if an element has `unit` of them.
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

/// A call's input and output. One that only the root uses may have any length elsewhere.
#[derive(Debug)]
pub enum Buffers<'a> {
    /// One buffer is both. An all-gather's input, and a reduce-scatter's output, is then this
    /// rank's block of it.
    InPlace(ViewMut<'a>),
    Apart(View<'a>, ViewMut<'a>),
}

impl Buffers<'_> {
    #[inline]
    pub fn input(&self) -> View<'_> {
        match self {
            Self::InPlace(buffer) => buffer.view(),
            Self::Apart(input, _) => *input,
        }
    }
}

/// One send or receive.
#[derive(Debug)]
pub struct Message<'a> {
    /// `None` receives from any rank.
    pub peer: Option<usize>,
    pub channel: Channel,
    pub tag: u32,
    pub payload: Payload<'a>,
    /// Set by the backend when a blocking receive completes.
    pub status: Option<Status>,
}

/// Messages match only within a channel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Channel {
    User,
    /// The bytes of a serialised object, announced by a message on the user's channel.
    Object,
}

#[derive(Debug)]
pub enum Payload<'a> {
    Send(View<'a>),
    /// The message must be exactly as long as the buffer.
    Recv(ViewMut<'a>),
    /// The message may be shorter than the buffer.
    RecvUpTo(ViewMut<'a>),
}

impl<'a> Message<'a> {
    pub(crate) fn new(peer: Option<usize>, tag: u32, payload: Payload<'a>) -> Self {
        Self { peer, channel: Channel::User, tag, payload, status: None }
    }

    /// The same message, with its buffer borrowed for a shorter time.
    pub fn reborrow(&mut self) -> Message<'_> {
        let payload = match &mut self.payload {
            Payload::Send(view) => Payload::Send(*view),
            Payload::Recv(view) => Payload::Recv(view.reborrow()),
            Payload::RecvUpTo(view) => Payload::RecvUpTo(view.reborrow()),
        };
        Message {
            peer: self.peer,
            channel: self.channel,
            tag: self.tag,
            payload,
            status: self.status,
        }
    }

    pub fn view(&self) -> View<'_> {
        match &self.payload {
            Payload::Send(view) => *view,
            Payload::Recv(view) | Payload::RecvUpTo(view) => view.view(),
        }
    }
}
