//! Byte streams to peers, and how they are opened.
//!
//! A link is one or more TCP connections, a pair of shared-memory rings, or a rank's loop back to itself.
//! Links are dialled and accepted on the control thread. After the handshake the accepting rank
//! answers with an [`Admission`], so that two ranks that dial each other at once keep the same
//! link.

#[cfg_attr(not(feature = "shm"), path = "local/absent.rs")]
pub(crate) mod local;
mod loopback;
pub(crate) mod tcp;

use std::io::{self, IoSlice};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::Arc;

use c10d_control::node::DataSocket;
use c10d_sys::net;
use tokio::io::{AsyncRead, AsyncReadExt};

pub(crate) use self::loopback::Loopback;

/// A stream that never blocks: reads and writes fail with `WouldBlock` instead.
pub(crate) trait Link: Send {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize>;

    /// Writes the start of a frame's header and payload. If it writes nothing, the next write must
    /// be of the same bytes.
    fn write(&mut self, frame: [&[u8]; 2]) -> io::Result<usize>;

    /// Whether a write of `len` bytes is certain to be taken whole.
    fn has_room(&mut self, _len: usize) -> bool {
        false
    }

    /// What the peer wakes this rank through, if the bytes pass through no socket.
    fn doorbell(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    fn sockets(&self) -> &[Arc<DataSocket>] {
        &[]
    }

    /// Whether the bytes pass through sockets, so that the poller reports their arrival. Other
    /// links are read after every sleep, and must be armed before it.
    fn is_socket(&self) -> bool {
        !self.sockets().is_empty()
    }

    /// Which of the sockets the next write goes to.
    fn writing_socket(&self) -> usize {
        0
    }

    /// Whether a read that stops early may leave input that the poller will not report.
    fn hides_input(&self) -> bool {
        false
    }

    /// How many of the bytes written have yet to reach the peer's host.
    fn unacknowledged(&self) -> usize {
        0
    }

    /// Prepares for sleep until there is input or, if `for_room`, room for output. Returns `false`
    /// if there is already, so that the thread must not sleep.
    fn arm_wakeup(&mut self, _for_room: bool) -> bool {
        true
    }

    /// Undoes [`arm_wakeup`](Self::arm_wakeup) after the sleep.
    fn disarm_wakeup(&mut self) {}

    /// Consumes what made a descriptor ready, unless that is the bytes themselves.
    fn acknowledge(&mut self) {}

    /// Tells the peer that nothing more will come.
    fn finish(&mut self) {}
}

impl dyn Link + '_ {
    /// What to poll while asleep.
    pub(crate) fn descriptors(&self) -> impl Iterator<Item = RawFd> {
        let sockets = self.sockets().iter().map(|socket| socket.as_fd());
        sockets.chain(self.doorbell()).map(|descriptor| descriptor.as_raw_fd())
    }
}

/// The accepting rank's one-byte answer to a rank that dials it for a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Admission {
    Taken,
    /// Both ranks dialled at once, and the connection that the accepting rank dialled is the one to
    /// keep.
    Crossed,
}

impl Admission {
    async fn read(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<Self> {
        let is_taken = stream.read_u8().await? == Self::Taken as u8;
        Ok(if is_taken { Self::Taken } else { Self::Crossed })
    }

    /// Sends the answer on each connection of the dialled link.
    pub(crate) fn write(self, link: &dyn Link) -> io::Result<()> {
        let answer = [self as u8];
        let answer = [IoSlice::new(&answer)];
        if let Some(doorbell) = link.doorbell() {
            net::send(&doorbell, &answer)?;
        }
        link.sockets().iter().try_for_each(|socket| socket.send(&answer).map(drop))
    }
}

/// Decides whether to keep the links that other ranks dial.
pub(crate) trait Acceptor: Clone + Send + Sync + 'static {
    /// Runs on the control thread. It must see to it that the answer is
    /// [written](Admission::write), or the link dropped so that `rank` dials again.
    fn admit(&self, rank: usize, link: Box<dyn Link>);
}

/// The length that a read or write moved, or `None` for "not now". The end of the stream is an
/// error.
pub(crate) fn ready(outcome: io::Result<usize>) -> io::Result<Option<usize>> {
    match outcome {
        Ok(0) => Err(io::ErrorKind::UnexpectedEof.into()),
        Ok(len) => Ok(Some(len)),
        Err(error)
            if matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) =>
        {
            Ok(None)
        }
        Err(error) => Err(error),
    }
}
