//! Byte streams to peers.

use std::collections::VecDeque;
use std::io::{self, IoSlice, Read};
use std::net::{Shutdown, TcpStream};
use std::os::fd::{AsFd, BorrowedFd};

use c10d_sys::process::CloseOnFork;
use socket2::SockRef;

/// A stream that never blocks: reads and writes fail with `WouldBlock` instead.
pub(crate) trait Link: Send {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize>;
    fn write(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize>;

    /// Whether a write of `len` bytes is certain to be taken whole.
    fn has_room(&mut self, _len: usize) -> bool {
        false
    }

    /// What to poll while asleep.
    fn descriptor(&self) -> Option<BorrowedFd<'_>>;

    /// Whether the bytes pass through the descriptor, so that polling it tells all. Other links
    /// are read on every sweep, and are told about sleep.
    fn is_socket(&self) -> bool {
        false
    }

    /// Prepares for sleep until there is input or, if `for_room`, room for output. Returns `false`
    /// if that is so already.
    fn arm_wakeup(&mut self, _for_room: bool) -> bool {
        true
    }

    fn disarm_wakeup(&mut self) {}

    /// The descriptor was ready.
    fn acknowledge(&mut self) {}

    /// Tells the peer that nothing more will come.
    fn finish(&mut self) {}
}

impl Link for CloseOnFork<TcpStream> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        Read::read(&mut **self, buffer)
    }

    fn write(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        // The program that hosts us may not ignore `SIGPIPE`.
        SockRef::from(&**self).send_vectored_with_flags(slices, nix::libc::MSG_NOSIGNAL)
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.as_fd())
    }

    fn is_socket(&self) -> bool {
        true
    }

    fn finish(&mut self) {
        // It fails only if the connection is gone already.
        let _ = self.shutdown(Shutdown::Write);
    }
}

/// A rank's link to itself.
#[derive(Default)]
pub(crate) struct Loopback(pub(crate) VecDeque<u8>);

impl Loopback {
    const CAPACITY: usize = 256 << 10;
}

impl Link for Loopback {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.0.is_empty() { Err(io::ErrorKind::WouldBlock.into()) } else { self.0.read(buffer) }
    }

    fn write(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        let before = self.0.len();
        for slice in slices {
            self.0.extend(&slice[..slice.len().min(Self::CAPACITY - self.0.len())]);
        }
        if self.0.len() == before {
            Err(io::ErrorKind::WouldBlock.into())
        } else {
            Ok(self.0.len() - before)
        }
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    fn arm_wakeup(&mut self, for_room: bool) -> bool {
        self.0.is_empty() && !for_room
    }
}

/// `None` for "not now".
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
