//! Streams and listeners for tokio. They connect to each other and to the blocking ones alike.
//!
//! They start no thread or task, and need only a runtime with I/O enabled; outside one, making them
//! panics, as for tokio's own sockets. Every call is cancel-safe.
//!
//! ```
//! use shm_transport::tokio::{Listener, Stream};
//! use tokio::io::{AsyncReadExt, AsyncWriteExt};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> std::io::Result<()> {
//! let listener = Listener::bind()?;
//! let mut client = Stream::connect(listener.local_addr()).await?;
//! client.write_u32(7).await?;
//! let (mut reader, mut writer) = listener.accept().await?.into_split();
//! tokio::spawn(async move { tokio::io::copy(&mut reader, &mut writer).await });
//! let (reader, _writer) = client.split();
//! assert_eq!(reader.read_u32().await?, 7);
//! # Ok(())
//! # }
//! ```

use std::io::{self, IoSlice};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixListener;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, ready};
use std::time::Instant;

use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};
use tokio::task::{coop, yield_now};

use super::lobby::{Lobby, new_timer, set_timer};
use super::side::{BUSY_WAIT_LIMIT, Offer, REDIAL_DELAY, SHORT_WAIT, Side, Sides};
use crate::{Address, socket};

/// Where processes of the same user can connect a stream.
#[derive(Debug)]
pub struct Listener {
    lobby: AsyncFd<Lobby>,
    socket: UnixListener,
    address: Address,
}

/// A two-way byte stream to another process of this host. It ends and fails as the
/// [blocking one](crate::Stream) does, and `shutdown` ends only the writing direction.
#[derive(Debug)]
pub struct Stream {
    reader: ReadHalf,
    writer: WriteHalf,
}

/// The reading half of a [`Stream`]. Dropping it makes the peer's writes fail.
#[derive(Debug)]
pub struct ReadHalf(Waiter);

/// The writing half of a [`Stream`]. Dropping it ends the stream that the peer reads.
#[derive(Debug)]
pub struct WriteHalf(Waiter);

#[derive(Debug)]
struct Waiter {
    side: AsyncFd<Side>,
    waiting_since: Option<Instant>,
    last_wait_was_short: bool,
}

#[allow(unsafe_code)]
fn register<T: AsFd + AsRawFd>(inner: T) -> io::Result<AsyncFd<T>> {
    // SAFETY: the types registered here (`Side`, `Lobby` and `BorrowedFd`) each keep one open
    // descriptor for life, and this module never replaces a registered value.
    Ok(unsafe { AsyncFd::register_with_interest(inner, Interest::READABLE) }?)
}

impl Waiter {
    fn new(side: Side) -> io::Result<Self> {
        Ok(Self { side: register(side)?, waiting_since: None, last_wait_was_short: true })
    }

    /// Repeats `attempt` until it gives a count. Bytes move only in the attempt whose count is
    /// returned, so a cancelled call loses nothing.
    fn poll(
        &mut self,
        context: &mut Context<'_>,
        mut attempt: impl FnMut(&mut Side) -> io::Result<Option<usize>>,
    ) -> Poll<io::Result<usize>> {
        // A peer that keeps up must not let this task starve the others.
        let budget = ready!(coop::poll_proceed(context));
        loop {
            if let Some(len) = attempt(self.side.get_mut())? {
                if let Some(since) = self.waiting_since.take() {
                    self.last_wait_was_short = since.elapsed() < SHORT_WAIT;
                    self.side.get_mut().disarm_wakeup();
                }
                budget.made_progress();
                return Poll::Ready(Ok(len));
            }
            let since = self.waiting_since.get_or_insert_with(Instant::now);
            if self.last_wait_was_short && since.elapsed() < BUSY_WAIT_LIMIT {
                // The task is polled again once the runtime has run its other tasks and its I/O.
                ready!(pin!(yield_now()).poll(context));
            }
            if self.side.get_mut().arm_wakeup() {
                let mut readiness = ready!(self.side.poll_read_ready_mut(context))?;
                if !readiness.get_inner_mut().acknowledge() {
                    readiness.clear_ready();
                }
            }
        }
    }
}

impl Listener {
    /// Listens on an address of the kernel's choice, which no other listener can have.
    ///
    /// # Errors
    ///
    /// If the process is out of descriptors, or may not use UNIX sockets.
    pub fn bind() -> io::Result<Self> {
        let (socket, address) = socket::bind()?;
        Ok(Self { lobby: register(Lobby::new(&socket)?)?, socket, address })
    }

    /// The address that the kernel chose.
    pub fn local_addr(&self) -> &Address {
        &self.address
    }

    /// Waits for the next stream, as the [blocking listener](crate::Listener::accept) does.
    ///
    /// # Errors
    ///
    /// If the process is out of descriptors or memory. The listener stays usable.
    pub async fn accept(&self) -> io::Result<Stream> {
        loop {
            let admit = |lobby: &Lobby| lobby.admit(&self.socket);
            if let Some(sides) = self.lobby.async_io(Interest::READABLE, admit).await? {
                return Stream::new(sides);
            }
        }
    }
}

impl Stream {
    /// Connects to a listener, as the [blocking stream](crate::Stream::connect) does.
    ///
    /// # Errors
    ///
    /// `ConnectionRefused` if nobody listens there, and `PermissionDenied` if another user does or
    /// this process may not make shared memory.
    pub async fn connect(address: &Address) -> io::Result<Self> {
        let offer = Offer::new(address)?;
        loop {
            if let Some(socket) = offer.dial(address)? {
                return Self::new(offer.sent_on(socket));
            }
            // The runtime's timers may be disabled, so wait on a timer descriptor.
            let timer = new_timer()?;
            set_timer(&timer, REDIAL_DELAY)?;
            drop(register(timer.as_fd())?.readable().await?);
        }
    }

    fn new(Sides { reader, writer }: Sides) -> io::Result<Self> {
        Ok(Self { reader: ReadHalf(Waiter::new(reader)?), writer: WriteHalf(Waiter::new(writer)?) })
    }

    /// Borrows the halves, to read and write at once within a task.
    pub fn split(&mut self) -> (&mut ReadHalf, &mut WriteHalf) {
        (&mut self.reader, &mut self.writer)
    }

    /// Separates the halves, which share no lock and can go to different tasks.
    pub fn into_split(self) -> (ReadHalf, WriteHalf) {
        (self.reader, self.writer)
    }
}

impl AsyncRead for ReadHalf {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if buffer.remaining() == 0 {
            return Poll::Ready(Ok(()));
        }
        self.0.poll(context, |side| side.try_read(|end| end.fill(buffer))).map_ok(drop)
    }
}

impl AsyncRead for Stream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.reader).poll_read(context, buffer)
    }
}

macro_rules! async_write {
    ($type:ty, $($waiter:tt)*) => {
        impl AsyncWrite for $type {
            fn poll_write(
                self: Pin<&mut Self>,
                context: &mut Context<'_>,
                bytes: &[u8],
            ) -> Poll<io::Result<usize>> {
                self.poll_write_vectored(context, &[IoSlice::new(bytes)])
            }

            fn poll_write_vectored(
                mut self: Pin<&mut Self>,
                context: &mut Context<'_>,
                slices: &[IoSlice<'_>],
            ) -> Poll<io::Result<usize>> {
                self.$($waiter)*.poll(context, |side| side.try_write(slices))
            }

            fn is_write_vectored(&self) -> bool {
                true
            }

            fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
                Poll::Ready(Ok(()))
            }

            fn poll_shutdown(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
                Poll::Ready(self.$($waiter)*.side.get_mut().shut_down())
            }
        }
    };
}

async_write!(WriteHalf, 0);
async_write!(Stream, writer.0);
