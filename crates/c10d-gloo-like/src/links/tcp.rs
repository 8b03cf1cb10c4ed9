//! Links over TCP.

use std::io::{self, IoSlice, Read};
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use c10d_control::handshake::Failure;
use c10d_control::node::{DataSocket, Node};
use c10d_sys::process::CloseOnFork;
use c10d_sys::{net, tcp};

use super::{Acceptor, Admission, Link};

/// Opens a link. Returns `None` if the peer is dialling this rank too, and its connection is the
/// one to keep.
pub(crate) async fn dial(node: &Node, rank: usize) -> Result<Option<Box<dyn Link>>, Failure> {
    let mut stream = node.dial(rank).await?;
    Ok(match Admission::read(&mut *stream).await? {
        Admission::Taken => {
            Some(Box::new(Arc::new(stream.try_map(tokio::net::TcpStream::into_std)?)))
        }
        Admission::Crossed => None,
    })
}

/// Accepts a connection from `rank`, whose handshake is done.
pub(crate) fn accept(
    acceptor: &impl Acceptor,
    stream: CloseOnFork<tokio::net::TcpStream>,
    rank: usize,
) {
    if let Ok(stream) = stream.try_map(tokio::net::TcpStream::into_std) {
        acceptor.admit(rank, Box::new(Arc::new(stream)));
    }
}

impl Link for Arc<DataSocket> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        (&***self).read(buffer)
    }

    fn write(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        net::send(&***self, slices)
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some((***self).as_fd())
    }

    fn socket(&self) -> Option<&Arc<DataSocket>> {
        Some(self)
    }

    fn unacknowledged(&self) -> usize {
        tcp::unacknowledged(&***self).expect("the socket is open, and does not listen")
    }

    fn finish(&mut self) {
        // It fails only if the connection is gone already.
        let _ = self.shutdown(Shutdown::Write);
    }
}
