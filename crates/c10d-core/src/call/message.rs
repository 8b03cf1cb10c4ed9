//! Point-to-point messages.

use crate::buffer::{View, ViewMut};

/// One send or receive.
#[derive(Debug)]
pub struct Message<'a> {
    /// `None` receives from any rank.
    pub peer: Option<usize>,
    pub channel: Channel,
    pub tag: u32,
    pub payload: Payload<View<'a>, ViewMut<'a>>,
    /// Set by the backend when a blocking receive completes.
    pub status: Option<Status>,
}

/// Messages match only within a channel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Channel {
    /// A backend's own messages within a collective.
    Collective,
    /// The messages that form a new group. They may arrive before the group exists here.
    Setup,
    /// The sends and receives that a program makes.
    User,
    /// The bytes of a serialised object, announced by a message on the user's channel.
    Object,
}

/// A message's direction, with a buffer to read or one to write.
#[derive(Debug)]
pub enum Payload<R, W> {
    Send(R),
    /// The message must be exactly as long as the buffer.
    Recv(W),
    /// The message may be shorter than the buffer.
    RecvUpTo(W),
}

/// A payload in host memory.
pub type HostPayload<'a> = Payload<&'a [u8], &'a mut [u8]>;

impl<R, W> Payload<R, W> {
    pub fn is_send(&self) -> bool {
        matches!(self, Self::Send(_))
    }
}

impl<'a> Payload<View<'a>, ViewMut<'a>> {
    /// The bytes, unless they are on a device.
    #[inline]
    pub fn host(self) -> Option<HostPayload<'a>> {
        Some(match self {
            Self::Send(view) => Payload::Send(view.host()?),
            Self::Recv(view) => Payload::Recv(view.host()?),
            Self::RecvUpTo(view) => Payload::RecvUpTo(view.host()?),
        })
    }
}

impl HostPayload<'_> {
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        match self {
            Self::Send(bytes) => bytes,
            Self::Recv(bytes) | Self::RecvUpTo(bytes) => bytes,
        }
    }

    /// Where received bytes go. It is empty for a send.
    #[inline]
    pub fn landing(&mut self) -> &mut [u8] {
        match self {
            Self::Send(_) => &mut [],
            Self::Recv(bytes) | Self::RecvUpTo(bytes) => bytes,
        }
    }
}

impl<'a> Message<'a> {
    #[inline]
    pub(crate) fn new(
        peer: Option<usize>,
        tag: u32,
        payload: Payload<View<'a>, ViewMut<'a>>,
    ) -> Self {
        Self { peer, channel: Channel::User, tag, payload, status: None }
    }

    /// This message, with its buffer borrowed for a shorter time.
    #[inline]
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

    /// The size of what was sent or received, once that has succeeded.
    #[inline]
    pub(crate) fn bytes_moved(&self) -> usize {
        let view = self.view();
        self.status.map_or(view.count(), |status| status.len) * view.unit()
    }

    #[inline]
    pub fn view(&self) -> View<'_> {
        match &self.payload {
            Payload::Send(view) => *view,
            Payload::Recv(view) | Payload::RecvUpTo(view) => view.view(),
        }
    }
}

/// The rank that a message must come from. A `usize` converts to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Source {
    /// Whichever rank's message came first.
    Any,
    /// This rank of the group.
    Rank(usize),
}

impl Source {
    pub(crate) fn rank(self) -> Option<usize> {
        if let Self::Rank(rank) = self { Some(rank) } else { None }
    }
}

impl From<usize> for Source {
    fn from(rank: usize) -> Self {
        Self::Rank(rank)
    }
}

/// The tag that a message must have. A `u32` converts to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Tag {
    /// That of whichever message came first.
    Any,
    /// This one.
    Number(u32),
}

impl Tag {
    pub(crate) fn number(self) -> Option<u32> {
        if let Self::Number(tag) = self { Some(tag) } else { None }
    }
}

impl From<u32> for Tag {
    fn from(tag: u32) -> Self {
        Self::Number(tag)
    }
}

/// What a receive got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Status {
    /// The rank that sent the message.
    pub source: usize,
    /// The message's tag.
    pub tag: u32,
    /// The message's length in elements.
    pub len: usize,
}

impl Status {
    #[doc(hidden)]
    pub fn new(source: usize, tag: u32, len: usize) -> Self {
        Self { source, tag, len }
    }
}
