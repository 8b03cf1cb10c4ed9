//! One end of one direction of a stream. Nothing here blocks.

use std::io::{self, IoSlice};
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use crate::connection::Rings;
use crate::doorbell::{self, Heard};
use crate::ring::{End, Moved};
use crate::segment::Handle;
use crate::{Address, handshake, socket};

/// Bytes in each direction: enough to keep both sides copying.
const CAPACITY: usize = 256 << 10;

/// After a wait shorter than this, the next wait retries for a while before it sleeps. The value is
/// above the cost of two wake-ups, so that two sleeping peers who answer each other at once return
/// to busy waiting.
pub(super) const SHORT_WAIT: Duration = Duration::from_micros(250);
/// How long a wait retries before it sleeps.
pub(super) const BUSY_WAIT_LIMIT: Duration = Duration::from_micros(100);
/// How long a caller waits before it tries a full backlog again.
pub(super) const REDIAL_DELAY: Duration = Duration::from_millis(2);
/// A writer that never has to wait still asks this often whether the reader is there.
const LIVENESS_INTERVAL: Duration = Duration::from_millis(1);

#[derive(Debug)]
pub(super) struct Side {
    socket: UnixStream,
    end: End,
    state: State,
    /// When a writer last asked whether the reader is there.
    checked: Option<Instant>,
}

#[derive(Debug)]
enum State {
    Open,
    Closed,
    Refused(String),
}

/// The two sides that a process has of one stream.
pub(super) struct Sides {
    pub(super) reader: Side,
    pub(super) writer: Side,
}

/// The rings and the second socket that a caller sends to a listener. They are made before
/// dialling, so that the listener need not wait for them.
pub(super) struct Offer {
    rings: Rings,
    handle: Handle,
    ours: UnixStream,
    theirs: UnixStream,
}

fn cannot_connect(address: &Address, error: io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("cannot connect to {address}: {error}"))
}

impl Offer {
    pub(super) fn new(address: &Address) -> io::Result<Self> {
        let prepare = || {
            let (rings, handle) = Rings::create(CAPACITY)?;
            let (ours, theirs) = UnixStream::pair()?;
            Ok(Self { rings, handle, ours, theirs })
        };
        prepare().map_err(|error| cannot_connect(address, error))
    }

    /// Connects and sends the offer, without waiting to be accepted. `None` means that the
    /// listener's backlog is full.
    pub(super) fn dial(&self, address: &Address) -> io::Result<Option<UnixStream>> {
        let sent = match socket::connect(address) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(None),
            outcome => outcome.and_then(|socket| {
                handshake::send(socket.as_fd(), &self.handle, [self.theirs.as_fd()])
                    .map(|()| socket)
            }),
        };
        sent.map(Some).map_err(|error| cannot_connect(address, error))
    }

    /// Makes the caller's sides. The dialled socket goes to the reader, because a refusal comes
    /// back on that socket and a read must find it.
    pub(super) fn sent_on(self, socket: UnixStream) -> Sides {
        Sides::new(self.rings, socket, self.ours)
    }
}

impl Sides {
    /// Takes a caller's offer. It fails with `WouldBlock` until the offer has come.
    pub(super) fn offer_on(
        socket: &UnixStream,
    ) -> io::Result<impl FnOnce(UnixStream) -> Self + use<>> {
        let (segment, [second]) = handshake::receive(socket.as_fd(), Rings::segment_len(CAPACITY))?;
        socket::check_stream(&second)?;
        Ok(move |socket| Self::new(Rings::accepted(segment, CAPACITY), second.into(), socket))
    }

    fn new(Rings { reader, writer }: Rings, inward: UnixStream, outward: UnixStream) -> Self {
        let side = |socket, end| Side { socket, end, state: State::Open, checked: None };
        Self { reader: side(inward, reader), writer: side(outward, writer) }
    }
}

impl Side {
    /// Reads from the ring through `read`, whose buffer must not be empty. `None` means that there
    /// is nothing to read yet.
    #[inline]
    pub(super) fn try_read(
        &mut self,
        read: impl FnOnce(&mut End) -> io::Result<Moved>,
    ) -> io::Result<Option<usize>> {
        match (read(&mut self.end)?, &self.state) {
            ((0, _), State::Closed) => Ok(Some(0)),
            ((0, _), State::Refused(reason)) => Err(io::Error::new(
                io::ErrorKind::ConnectionRefused,
                format!("the listener refused the connection: {reason}"),
            )),
            (moved, _) => Ok(self.finish(moved)),
        }
    }

    /// Writes what fits. `None` means that there is no room yet.
    #[inline]
    pub(super) fn try_write(&mut self, slices: &[IoSlice<'_>]) -> io::Result<Option<usize>> {
        let now = Instant::now();
        if self.checked.is_none_or(|checked| now - checked >= LIVENESS_INTERVAL) {
            self.checked = Some(now);
            // Stale wake-ups may be queued ahead of the end of the stream, so look past them.
            if self.acknowledge() {
                self.acknowledge();
            }
        }
        if !matches!(self.state, State::Open) {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        let moved = self.end.write(slices)?;
        Ok(self.finish(moved).or_else(|| slices.iter().all(|slice| slice.is_empty()).then_some(0)))
    }

    fn finish(&self, (len, wake): Moved) -> Option<usize> {
        if wake {
            doorbell::ring(&self.socket);
        }
        (len > 0).then_some(len)
    }

    /// Asks the peer to make the socket readable when bytes can move. Returns `false` if they can.
    pub(super) fn arm_wakeup(&mut self) -> bool {
        matches!(self.state, State::Open) && self.end.arm_wakeup()
    }

    pub(super) fn disarm_wakeup(&mut self) {
        self.end.disarm_wakeup();
    }

    /// Consumes wake-ups, a refusal or the peer's close from the socket, and tells whether there
    /// was anything to consume.
    pub(super) fn acknowledge(&mut self) -> bool {
        match doorbell::listen(&self.socket) {
            Heard::Nothing => return false,
            Heard::Refusal(reason) => self.state = State::Refused(reason),
            Heard::Closed if matches!(self.state, State::Open) => self.state = State::Closed,
            Heard::Ring | Heard::Closed => {}
        }
        true
    }

    /// Ends the direction, even if a forked child still has the socket.
    pub(super) fn shut_down(&mut self) -> io::Result<()> {
        self.state = State::Closed;
        self.socket.shutdown(Shutdown::Both)
    }
}

impl AsFd for Side {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl AsRawFd for Side {
    fn as_raw_fd(&self) -> RawFd {
        self.socket.as_raw_fd()
    }
}
