//! A TCP connection that may be encrypted.

use std::fmt;
use std::future::poll_fn;
use std::io::{self, IoSlice, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::pin::Pin;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};

use crate::net;
use crate::process::CloseOnFork;
use crate::tls::{Session, Side, Tls};

/// A socket of the standard library's, which may block, or of tokio's.
pub trait Socket: AsFd {
    fn recv(&self, buffer: &mut [u8]) -> io::Result<usize>;
    fn send(&self, slices: &[IoSlice<'_>]) -> io::Result<usize>;
}

impl Socket for std::net::TcpStream {
    fn recv(mut self: &Self, buffer: &mut [u8]) -> io::Result<usize> {
        self.read(buffer)
    }

    fn send(&self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        net::send(self, slices)
    }
}

impl Socket for tokio::net::TcpStream {
    fn recv(&self, buffer: &mut [u8]) -> io::Result<usize> {
        self.try_read(buffer)
    }

    fn send(&self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        self.try_io(Interest::WRITABLE, || net::send(self, slices))
    }
}

/// A socket as rustls wants it.
struct Wire<'a, S>(&'a S);

impl<S: Socket> Read for Wire<'_, S> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.recv(buffer)
    }
}

impl<S: Socket> Write for Wire<'_, S> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.send(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        self.0.send(slices)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// With TLS or without, what a write counts is with the kernel, so there is nothing to flush. A
/// write that could not finish must be followed by one that begins with the same bytes.
pub struct Stream<S> {
    socket: CloseOnFork<S>,
    session: Option<Box<Mutex<Session>>>,
}

/// A connection on a tokio runtime. A shared reference reads and writes.
pub type AsyncStream = Stream<tokio::net::TcpStream>;
pub type StdStream = Stream<std::net::TcpStream>;

impl<S: Socket> Stream<S> {
    /// With `tls`, the handshake must follow.
    pub fn new(socket: CloseOnFork<S>, tls: Option<&Tls>, side: Side) -> io::Result<Self> {
        let session = tls.map(|tls| Session::new(tls, side)).transpose()?;
        Ok(Self { socket, session: session.map(|session| Box::new(Mutex::new(session))) })
    }

    pub fn socket(&self) -> &S {
        &self.socket
    }

    pub fn is_encrypted(&self) -> bool {
        self.session.is_some()
    }

    fn session(&self) -> Option<MutexGuard<'_, Session>> {
        Some(self.session.as_ref()?.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// Goes on with the handshake of TLS, if any, until it is done or the socket would block.
    pub fn try_handshake(&self) -> io::Result<()> {
        self.session().map_or(Ok(()), |mut session| session.handshake(&mut Wire(self.socket())))
    }

    #[inline]
    pub fn recv(&self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.session() {
            Some(mut session) => session.read(&mut Wire(self.socket()), buffer),
            None => self.socket.recv(buffer),
        }
    }

    #[inline]
    pub fn send(&self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        match self.session() {
            Some(mut session) => session.write(&mut Wire(self.socket()), slices),
            None => self.socket.send(slices),
        }
    }
}

impl AsyncStream {
    /// Like [`new`](Self::new), and runs the handshake.
    pub async fn open(
        socket: CloseOnFork<tokio::net::TcpStream>,
        tls: Option<&Tls>,
        side: Side,
    ) -> io::Result<Self> {
        let stream = Self::new(socket, tls, side)?;
        let is_writing = || stream.session().is_some_and(|session| session.wants_write());
        poll_fn(|context| stream.retry(context, is_writing, || stream.try_handshake())).await?;
        Ok(stream)
    }

    /// Takes the connection off the runtime. It still never blocks.
    pub fn into_std(self) -> io::Result<StdStream> {
        let socket = self.socket.try_map(tokio::net::TcpStream::into_std)?;
        Ok(Stream { socket, session: self.session })
    }

    /// Repeats an `attempt` for as long as the socket is ready for it. The attempt comes first,
    /// since TLS may have what it needs already.
    fn retry<T>(
        &self,
        context: &mut Context<'_>,
        is_writing: impl Fn() -> bool,
        mut attempt: impl FnMut() -> io::Result<T>,
    ) -> Poll<io::Result<T>> {
        // A peer that always has input must not keep other tasks from running.
        let turn = ready!(tokio::task::coop::poll_proceed(context));
        loop {
            match attempt() {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                outcome => {
                    turn.made_progress();
                    return Poll::Ready(outcome);
                }
            }
            match is_writing() {
                true => ready!(self.socket.poll_write_ready(context))?,
                false => ready!(self.socket.poll_read_ready(context))?,
            }
        }
    }
}

impl AsyncRead for &AsyncStream {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let len =
            ready!(self.retry(context, || false, || self.recv(buffer.initialize_unfilled())))?;
        buffer.advance(len);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for &AsyncStream {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.retry(context, || true, || self.send(&[IoSlice::new(bytes)]))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(socket2::SockRef::from(self.socket()).shutdown(std::net::Shutdown::Write))
    }
}

impl<S: AsFd> AsFd for Stream<S> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl<S: fmt::Debug> fmt::Debug for Stream<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stream").field("socket", &*self.socket).finish_non_exhaustive()
    }
}
