//! The blocking stream and its halves.

use std::io::{self, IoSlice, Read, Write};
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::sync::LazyLock;
use std::thread;
use std::time::{Duration, Instant};

use c10d_sys::wait::WaitPolicy;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::side::{BUSY_WAIT_LIMIT, Offer, REDIAL_DELAY, SHORT_WAIT, Side, Sides};
use crate::Address;

static WAIT_POLICY: LazyLock<WaitPolicy> = LazyLock::new(|| {
    let has_one_cpu = thread::available_parallelism().is_ok_and(|cpus| cpus.get() == 1);
    WaitPolicy::new(has_one_cpu).at_most(BUSY_WAIT_LIMIT)
});

/// A two-way byte stream to another process of this host, like a `UnixStream`.
///
/// Once the peer has closed or died, reading gives the bytes that it wrote and then the end of the
/// stream. Writing fails with `BrokenPipe`, at the latest a millisecond later. Either fails with
/// `InvalidData` if the peer has corrupted the ring. Nothing is buffered, so `flush` does nothing.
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
    side: Side,
    timeout: Duration,
    last_wait_was_short: bool,
}

/// Waits up to `limit` for the descriptor to be readable, and tells whether it is. The wait may end
/// early.
pub(super) fn await_readable(descriptor: impl AsFd, limit: Duration) -> io::Result<bool> {
    let limit = PollTimeout::try_from(limit.as_micros().div_ceil(1000)).unwrap_or(PollTimeout::MAX);
    match poll(&mut [PollFd::new(descriptor.as_fd(), PollFlags::POLLIN)], limit) {
        Err(Errno::EINTR) => Ok(false),
        outcome => Ok(outcome? > 0),
    }
}

impl Waiter {
    fn new(side: Side) -> Self {
        Self { side, timeout: Duration::MAX, last_wait_was_short: true }
    }

    fn set_timeout(&mut self, timeout: Option<Duration>) -> io::Result<()> {
        if timeout == Some(Duration::ZERO) {
            return Err(io::Error::new(io::ErrorKind::InvalidInput, "a timeout must not be zero"));
        }
        self.timeout = timeout.unwrap_or(Duration::MAX);
        Ok(())
    }

    #[inline]
    fn repeat(
        &mut self,
        mut attempt: impl FnMut(&mut Side) -> io::Result<Option<usize>>,
    ) -> io::Result<usize> {
        let mut backoff = WAIT_POLICY.backoff();
        loop {
            if let Some(len) = attempt(&mut self.side)? {
                return Ok(len);
            }
            if !(self.last_wait_was_short && backoff.snooze()) {
                break;
            }
        }
        let started = Instant::now();
        let mut left = self.timeout;
        loop {
            if self.side.arm_wakeup() && await_readable(&self.side, left)? {
                self.side.acknowledge();
            }
            self.side.disarm_wakeup();
            let outcome = attempt(&mut self.side)?;
            let waited = started.elapsed();
            self.last_wait_was_short = outcome.is_some() && waited < SHORT_WAIT;
            if let Some(len) = outcome {
                return Ok(len);
            }
            left = self.timeout.checked_sub(waited).ok_or(io::ErrorKind::TimedOut)?;
        }
    }
}

impl Stream {
    /// Connects to a listener of either kind. Like a socket, it does not wait to be accepted; if
    /// the listener then refuses, the first read tells why, as `ConnectionRefused`.
    ///
    /// ```
    /// # use std::io::Write;
    /// # use shm_transport::{Listener, Stream};
    /// let listener = Listener::bind()?;
    /// let address = listener.local_addr().to_string();
    /// let mut stream = Stream::connect(&address.parse()?)?;
    /// stream.write_all(b"hello")?;
    /// # Ok::<(), std::io::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// `ConnectionRefused` if nobody listens there, and `PermissionDenied` if another user does or
    /// this process may not make shared memory.
    pub fn connect(address: &Address) -> io::Result<Self> {
        Self::connect_timeout(address, Duration::MAX)
    }

    /// [`connect`](Self::connect) that waits for at most `timeout` while the backlog is full.
    ///
    /// ```
    /// # use shm_transport::{Listener, Stream};
    /// let listener = Listener::bind()?;
    /// Stream::connect_timeout(listener.local_addr(), std::time::Duration::from_secs(1))?;
    /// # Ok::<(), std::io::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// Those of [`connect`](Self::connect), and `TimedOut` if the backlog stays full.
    pub fn connect_timeout(address: &Address, timeout: Duration) -> io::Result<Self> {
        let started = Instant::now();
        let offer = Offer::new(address)?;
        loop {
            if let Some(socket) = offer.dial(address)? {
                return Ok(Self::new(offer.sent_on(socket)));
            }
            let left = timeout.checked_sub(started.elapsed()).ok_or(io::ErrorKind::TimedOut)?;
            thread::sleep(left.min(REDIAL_DELAY));
        }
    }

    pub(super) fn new(Sides { reader, writer }: Sides) -> Self {
        Self { reader: ReadHalf(Waiter::new(reader)), writer: WriteHalf(Waiter::new(writer)) }
    }

    /// See [`ReadHalf::set_timeout`].
    ///
    /// ```
    /// # use std::io::{Read, Write};
    /// # let listener = shm_transport::Listener::bind()?;
    /// # let mut client = shm_transport::Stream::connect(listener.local_addr())?;
    /// # let mut server = listener.accept()?;
    /// client.set_read_timeout(Some(std::time::Duration::from_millis(1)))?;
    /// assert_eq!(client.read(&mut [0]).unwrap_err().kind(), std::io::ErrorKind::TimedOut);
    /// # Ok::<(), std::io::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// `InvalidInput` for zero.
    pub fn set_read_timeout(&mut self, timeout: Option<Duration>) -> io::Result<()> {
        self.reader.set_timeout(timeout)
    }

    /// See [`WriteHalf::set_timeout`].
    ///
    /// ```
    /// # use std::io::{Read, Write};
    /// # let listener = shm_transport::Listener::bind()?;
    /// # let mut client = shm_transport::Stream::connect(listener.local_addr())?;
    /// # let mut server = listener.accept()?;
    /// client.set_write_timeout(Some(std::time::Duration::from_millis(1)))?;
    /// let unread = client.write_all(&vec![0; 1 << 20]);
    /// assert_eq!(unread.unwrap_err().kind(), std::io::ErrorKind::TimedOut);
    /// # Ok::<(), std::io::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// `InvalidInput` for zero.
    pub fn set_write_timeout(&mut self, timeout: Option<Duration>) -> io::Result<()> {
        self.writer.set_timeout(timeout)
    }

    /// Ends one direction or both. What was written before is still delivered.
    ///
    /// ```
    /// # use std::io::{Read, Write};
    /// # let listener = shm_transport::Listener::bind()?;
    /// # let mut client = shm_transport::Stream::connect(listener.local_addr())?;
    /// # let mut server = listener.accept()?;
    /// client.write_all(b"question")?;
    /// client.shutdown(std::net::Shutdown::Write)?;
    /// assert_eq!(std::io::read_to_string(&mut server)?, "question");
    /// server.write_all(b"answer")?;
    /// # Ok::<(), std::io::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If the kernel refuses to shut a socket down.
    pub fn shutdown(&mut self, how: Shutdown) -> io::Result<()> {
        if how != Shutdown::Write {
            self.reader.0.side.shut_down()?;
        }
        if how != Shutdown::Read {
            self.writer.shutdown()?;
        }
        Ok(())
    }

    /// Borrows the halves, as for scoped threads.
    ///
    /// ```
    /// # use std::io::{Read, Write};
    /// # let listener = shm_transport::Listener::bind()?;
    /// # let mut client = shm_transport::Stream::connect(listener.local_addr())?;
    /// # let mut server = listener.accept()?;
    /// client.write_all(b"echo")?;
    /// client.shutdown(std::net::Shutdown::Write)?;
    /// let (reader, writer) = server.split();
    /// assert_eq!(std::io::copy(reader, writer)?, 4);
    /// # Ok::<(), std::io::Error>(())
    /// ```
    pub fn split(&mut self) -> (&mut ReadHalf, &mut WriteHalf) {
        (&mut self.reader, &mut self.writer)
    }

    /// Separates the halves, which share no lock and can go to different threads.
    ///
    /// ```
    /// # use std::io::{Read, Write};
    /// # let listener = shm_transport::Listener::bind()?;
    /// # let mut client = shm_transport::Stream::connect(listener.local_addr())?;
    /// # let mut server = listener.accept()?;
    /// let (_reader, mut writer) = client.into_split();
    /// std::thread::spawn(move || writer.write_all(b"hello"));
    /// assert_eq!(std::io::read_to_string(server)?, "hello");
    /// # Ok::<(), std::io::Error>(())
    /// ```
    pub fn into_split(self) -> (ReadHalf, WriteHalf) {
        (self.reader, self.writer)
    }
}

impl ReadHalf {
    /// After how long with nothing to read a call fails with `TimedOut`. That loses no bytes.
    ///
    /// # Errors
    ///
    /// `InvalidInput` for zero.
    pub fn set_timeout(&mut self, timeout: Option<Duration>) -> io::Result<()> {
        self.0.set_timeout(timeout)
    }
}

impl WriteHalf {
    /// After how long with no room a call fails with `TimedOut`. It has then written nothing.
    ///
    /// # Errors
    ///
    /// `InvalidInput` for zero.
    pub fn set_timeout(&mut self, timeout: Option<Duration>) -> io::Result<()> {
        self.0.set_timeout(timeout)
    }

    /// Ends the stream that the peer reads, after what was written.
    ///
    /// # Errors
    ///
    /// If the kernel refuses to shut the socket down.
    pub fn shutdown(&mut self) -> io::Result<()> {
        self.0.side.shut_down()
    }
}

impl Read for ReadHalf {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if buffer.is_empty() {
            return Ok(0);
        }
        self.0.repeat(|side| side.try_read(|end| end.read(buffer)))
    }
}

impl Write for WriteHalf {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        self.0.repeat(|side| side.try_write(slices))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Read for Stream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.reader.read(buffer)
    }
}

impl Write for Stream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.writer.write(bytes)
    }

    fn write_vectored(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        self.writer.write_vectored(slices)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
