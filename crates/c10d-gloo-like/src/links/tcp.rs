//! Links over TCP.

use std::io::{self, IoSlice, Read};
use std::net::{Shutdown, TcpStream};
use std::os::fd::{AsFd, BorrowedFd};

use c10d_control::handshake::{Failure, Purpose};
use c10d_control::node::Node;
use c10d_sys::net;
use c10d_sys::process::CloseOnFork;

use super::{Acceptor, Admission, Link};

/// Opens a link. Returns `None` if the peer is dialling this rank too, and its connection is the
/// one to keep.
pub(crate) async fn dial(node: &Node, rank: usize) -> Result<Option<Box<dyn Link>>, Failure> {
    let mut stream = node.dial(rank, Purpose::Data).await?;
    Ok(match Admission::read(&mut *stream).await? {
        Admission::Taken => Some(Box::new(stream.try_map(tokio::net::TcpStream::into_std)?)),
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
        acceptor.admit(rank, Box::new(stream));
    }
}

impl Link for CloseOnFork<TcpStream> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        Read::read(&mut **self, buffer)
    }

    fn write(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        net::send(&**self, slices)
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
