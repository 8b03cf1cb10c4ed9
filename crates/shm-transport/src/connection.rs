//! A two-way byte stream: two rings, and a socket for waking and for noticing the peer's end.

use std::io::{self, IoSlice};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use nix::errno::Errno;
use nix::sys::socket::{self, MsgFlags};

use crate::ring::{End, Moved};
use crate::segment::Segment;

/// Bytes in each direction: enough to keep both sides copying, and small enough to stay in cache.
const CAPACITY: usize = 256 << 10;
const RING: usize = End::footprint(CAPACITY);

/// A non-blocking stream to another process.
///
/// Reads and writes make no system call unless the peer is asleep. To wait, call
/// [`doze`](Self::doze), poll the descriptor for reading in any event loop, then call
/// [`rise`](Self::rise) and, if the descriptor was ready, [`acknowledge`](Self::acknowledge).
#[derive(Debug)]
pub struct Connection {
    socket: UnixStream,
    writer: End,
    reader: End,
    peer_closed: bool,
}

impl Connection {
    /// Makes the rings and sends them to the peer, which must [`accept`](Self::accept) them.
    ///
    /// Until the first `doze` or write on either side, the socket can still carry other bytes.
    pub fn offer(socket: impl AsFd) -> io::Result<Segment> {
        let (segment, descriptor) = Segment::create(2 * RING)?;
        segment.reserve(0..2 * RING)?;
        Segment::send(socket, descriptor)?;
        Ok(segment)
    }

    /// Receives the rings. It fails with `WouldBlock` until the socket is readable.
    pub fn accept(socket: impl AsFd) -> io::Result<Segment> {
        Segment::receive(socket, 2 * RING)
    }

    /// Joins a non-blocking socket to the rings that this side `offered`, or else accepted.
    pub fn new(socket: UnixStream, rings: Segment, offered: bool) -> Self {
        let (rings, (outward, inward)) =
            (Arc::new(rings), if offered { (0, RING) } else { (RING, 0) });
        let (writer, reader) =
            (End::writer(rings.clone(), outward, CAPACITY), End::reader(rings, inward, CAPACITY));
        Self { socket, writer, reader, peer_closed: false }
    }

    /// Writes what fits. It fails with `WouldBlock` if nothing does.
    pub fn write(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        if self.peer_closed {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        let moved = self.writer.write(slices)?;
        self.finish(moved)
    }

    /// Whether a write of `len` bytes is certain to be taken whole.
    #[inline]
    pub fn has_room(&mut self, len: usize) -> bool {
        !self.peer_closed && self.writer.has(len)
    }

    /// Reads what is there into a buffer that is not empty. It fails with `WouldBlock` if nothing
    /// is, and returns 0 once a closed peer's bytes have all been read.
    pub fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.reader.read(buffer)? {
            (0, _) if self.peer_closed => Ok(0),
            moved => self.finish(moved),
        }
    }

    fn finish(&self, (len, wake): Moved) -> io::Result<usize> {
        if wake {
            // A full socket wakes the peer anyway, and a closed one shows in `acknowledge`.
            let _ = socket::send(
                self.as_raw_fd(),
                &[0],
                MsgFlags::MSG_NOSIGNAL | MsgFlags::MSG_DONTWAIT,
            );
        }
        if len == 0 { Err(io::ErrorKind::WouldBlock.into()) } else { Ok(len) }
    }

    /// Asks the peer to make the descriptor readable when there is something to read or, if
    /// `for_room`, room to write. Returns `false` if that is so already.
    pub fn doze(&mut self, for_room: bool) -> bool {
        !self.peer_closed && self.reader.doze() && (!for_room || self.writer.doze())
    }

    /// Withdraws [`doze`](Self::doze).
    pub fn rise(&mut self) {
        self.reader.rise();
        self.writer.rise();
    }

    /// Consumes wake-ups from the descriptor, and notices if the peer has closed.
    pub fn acknowledge(&mut self) {
        match socket::recv(self.as_raw_fd(), &mut [0; 64], MsgFlags::MSG_DONTWAIT) {
            Ok(1..) | Err(Errno::EAGAIN | Errno::EINTR) => {}
            Ok(0) | Err(_) => self.peer_closed = true,
        }
    }
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl AsRawFd for Connection {
    fn as_raw_fd(&self) -> RawFd {
        self.socket.as_raw_fd()
    }
}
