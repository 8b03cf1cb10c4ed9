//! A two-way byte stream: two rings, and a socket for waking and for noticing the peer's end.

use std::io::{self, IoSlice};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use crate::doorbell::{self, Heard};
use crate::ring::{CopyBytes, End, HEADER, Moved};
use crate::segment::{Handle, Segment};

/// After this many reads of wake-ups in a row, the peer counts as broken.
const MOST_READS: usize = 1024;

/// One process's ends of the two rings in a segment. The side that makes them writes to the first.
#[derive(Debug)]
pub struct Rings {
    pub(crate) reader: End,
    pub(crate) writer: End,
}

impl Rings {
    /// The length of the segment for rings of `capacity` bytes.
    pub(crate) const fn segment_len(capacity: usize) -> usize {
        2 * End::footprint(capacity)
    }

    pub(crate) fn create(capacity: usize) -> io::Result<(Self, Handle)> {
        let (segment, handle) = Segment::create(Self::segment_len(capacity))?;
        let second = End::footprint(capacity);
        // Each writer allocates the rest as it goes.
        for ring in [0, second] {
            segment.reserve(ring..ring + HEADER)?;
        }
        Ok((Self::new(segment, second, 0, capacity), handle))
    }

    pub(crate) fn accepted(segment: Segment, capacity: usize) -> Self {
        Self::new(segment, 0, End::footprint(capacity), capacity)
    }

    fn new(segment: Segment, inward: usize, outward: usize, capacity: usize) -> Self {
        let segment = Arc::new(segment);
        Self {
            reader: End::reader(segment.clone(), inward, capacity),
            writer: End::writer(segment, outward, capacity),
        }
    }
}

/// A non-blocking stream to another process.
///
/// Reads and writes make no system call unless the peer is asleep. To wait, call
/// [`arm_wakeup`](Self::arm_wakeup), poll the descriptor for reading in any event loop, then call
/// [`disarm_wakeup`](Self::disarm_wakeup) and, if the descriptor was ready, [`acknowledge`](Self::acknowledge).
#[derive(Debug)]
pub struct Connection {
    socket: UnixStream,
    writer: End,
    reader: End,
    peer_closed: bool,
}

impl Connection {
    /// Makes rings of `capacity` bytes, a power of two, and sends them to the peer. That must
    /// [`accept`](Self::accept) them with the same capacity.
    ///
    /// Until the first `arm_wakeup` or write on either side, the socket can still carry other bytes.
    pub fn offer(socket: impl AsFd, capacity: usize) -> io::Result<Rings> {
        let (rings, handle) = Rings::create(capacity)?;
        Segment::send(socket, &handle).map(|()| rings)
    }

    /// Receives the rings. It fails with `WouldBlock` until the socket is readable.
    pub fn accept(socket: impl AsFd, capacity: usize) -> io::Result<Rings> {
        Ok(Rings::accepted(Segment::receive(socket, Rings::segment_len(capacity))?, capacity))
    }

    /// Joins a socket to the rings that went over it. Bytes go in and out of those by `copy`.
    pub fn new(
        socket: UnixStream,
        Rings { mut reader, mut writer }: Rings,
        copy: CopyBytes,
    ) -> Self {
        (reader.copy, writer.copy) = (Some(copy), Some(copy));
        Self { socket, writer, reader, peer_closed: false }
    }

    /// Writes what fits. It fails with `WouldBlock` if nothing does.
    #[inline]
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
    #[inline]
    pub fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.reader.read(buffer)? {
            (0, _) if self.peer_closed => Ok(0),
            moved => self.finish(moved),
        }
    }

    #[inline]
    fn finish(&self, (len, wake): Moved) -> io::Result<usize> {
        if wake {
            doorbell::ring(&self.socket);
        }
        if len == 0 { Err(io::ErrorKind::WouldBlock.into()) } else { Ok(len) }
    }

    /// Asks the peer to make the descriptor readable when there is something to read or, if
    /// `for_room`, room to write. Returns `false` if that is so already.
    pub fn arm_wakeup(&mut self, for_room: bool) -> bool {
        !self.peer_closed && self.reader.arm_wakeup() && (!for_room || self.writer.arm_wakeup())
    }

    /// Withdraws [`arm_wakeup`](Self::arm_wakeup).
    pub fn disarm_wakeup(&mut self) {
        self.reader.disarm_wakeup();
        self.writer.disarm_wakeup();
    }

    /// Consumes all wake-ups from the descriptor, so that it suits an edge-triggered poller, and
    /// notices if the peer has closed.
    pub fn acknowledge(&mut self) {
        // A peer rings once per sleep of ours. One that never stops must not keep us here.
        for _ in 0..MOST_READS {
            match doorbell::listen(&self.socket) {
                Heard::Nothing => return,
                Heard::Closed => break,
                Heard::Ring | Heard::Refusal(_) => {}
            }
        }
        self.peer_closed = true;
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
