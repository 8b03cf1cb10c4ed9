//! One stream of bytes over several connections, for networks that cap each flow.
//!
//! The stream is dealt out in stripes of a fixed length, so both ends know from a byte's offset
//! which connection carries it. The kernel's buffers keep all connections busy while this end reads
//! and writes only one at a time. If any breaks, the link does.

use std::io::{self, IoSlice};
use std::net::Shutdown;
use std::sync::Arc;

use c10d_control::node::DataSocket;
use c10d_sys::stream::AsyncStream;
use c10d_sys::tcp;

use crate::links::Link;

/// Long enough to be worth a system call, and far shorter than a socket's buffer.
const STRIPE: u64 = 128 << 10;

pub(super) struct Striped {
    sockets: Vec<Arc<DataSocket>>,
    read: u64,
    written: u64,
    /// A connection has failed, which need not be the one whose turn it is to be read.
    is_broken: bool,
    /// This end is shut, so a write fails although the peer may still send.
    is_finished: bool,
}

/// The connection that carries the byte at `offset`, and how many bytes of its stripe are left.
fn locate(offset: u64, sockets: usize) -> (usize, usize) {
    if sockets == 1 {
        return (0, usize::MAX);
    }
    ((offset / STRIPE % sockets as u64) as usize, (STRIPE - offset % STRIPE) as usize)
}

/// The offset of the first of the last `count` bytes that went on connection `index`.
fn first_of_last(count: u64, index: u64, sockets: u64, written: u64) -> u64 {
    let round = STRIPE * sockets;
    let carried =
        written / round * STRIPE + (written % round).saturating_sub(index * STRIPE).min(STRIPE);
    let before = carried.saturating_sub(count);
    (before / STRIPE * round + index * STRIPE + before % STRIPE).min(written)
}

impl Striped {
    pub(super) fn boxed(streams: Vec<AsyncStream>) -> io::Result<Box<dyn Link>> {
        for stream in &streams {
            // A link works without these, only less well.
            let _ = tcp::deepen(stream);
            let _ = tcp::unpace_if_local(stream);
        }
        let sockets = streams.into_iter().map(|stream| stream.into_std().map(Arc::new));
        let sockets = sockets.collect::<io::Result<_>>()?;
        Ok(Box::new(Self { sockets, read: 0, written: 0, is_broken: false, is_finished: false }))
    }
}

impl Link for Striped {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let (index, left) = locate(self.read, self.sockets.len());
        let len = buffer.len().min(left);
        match self.sockets[index].recv(&mut buffer[..len]) {
            Err(_) if self.is_broken => Err(io::ErrorKind::ConnectionReset.into()),
            outcome => outcome.inspect(|&len| self.read += len as u64),
        }
    }

    fn write(&mut self, [header, payload]: [&[u8]; 2]) -> io::Result<usize> {
        let (index, left) = locate(self.written, self.sockets.len());
        let header = &header[..header.len().min(left)];
        let payload = &payload[..payload.len().min(left - header.len())];
        let outcome = self.sockets[index].send(&[header, payload].map(IoSlice::new));
        match &outcome {
            Ok(len) => self.written += *len as u64,
            Err(error) => {
                self.is_broken |= !self.is_finished && error.kind() != io::ErrorKind::WouldBlock
            }
        }
        outcome
    }

    fn sockets(&self) -> &[Arc<DataSocket>] {
        &self.sockets
    }

    fn writing_socket(&self) -> usize {
        locate(self.written, self.sockets.len()).0
    }

    fn hides_input(&self) -> bool {
        self.sockets.len() > 1 || self.sockets[0].is_encrypted()
    }

    /// Everything from the first byte that is not acknowledged. TLS only makes a socket's own count
    /// longer, so the answer is never too small.
    fn unacknowledged(&self) -> usize {
        let first = |(index, socket)| {
            let count =
                tcp::unacknowledged(socket).expect("the socket is open, and does not listen");
            first_of_last(count as u64, index, self.sockets.len() as u64, self.written)
        };
        let first = (0..).zip(&self.sockets).map(first).min().unwrap_or(self.written);
        (self.written - first) as usize
    }

    fn acknowledge(&mut self) {
        let has_failed =
            |stream: &Arc<DataSocket>| !matches!(stream.socket().take_error(), Ok(None));
        self.is_broken |= self.sockets.len() > 1 && self.sockets.iter().any(has_failed);
    }

    fn finish(&mut self) {
        self.is_finished = true;
        for stream in &self.sockets {
            // It fails only if the connection is gone already.
            let _ = stream.socket().shutdown(Shutdown::Write);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counting_back_on_one_connection_finds_the_bytes_that_it_carried() {
        let step = STRIPE / 2;
        for (sockets, written) in
            (1..5).flat_map(|sockets| (0..20).map(move |it| (sockets, it * step)))
        {
            for index in 0..sockets {
                let offsets = (0..written).step_by(step as usize);
                let own: Vec<u64> = offsets.filter(|&it| locate(it, sockets).0 == index).collect();
                let first = |count| first_of_last(count, index as u64, sockets as u64, written);
                assert_eq!(first(0), written);
                for (back, &offset) in (1..).zip(own.iter().rev()) {
                    assert_eq!(first(back * step), offset);
                }
                assert_eq!(first(u64::MAX), own.first().copied().unwrap_or(written));
            }
        }
    }
}
