//! The blocking listener.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::os::unix::net::UnixListener;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use super::Stream;
use super::blocking::await_readable;
use super::lobby::Lobby;
use crate::{Address, socket};

/// Where processes of the same user can connect a [`Stream`].
#[derive(Debug)]
pub struct Listener {
    socket: UnixListener,
    address: Address,
    /// Made by the first `accept`.
    lobby: OnceLock<Lobby>,
}

impl Listener {
    /// Listens on an address of the kernel's choice, which no other listener can have.
    ///
    /// ```
    /// # use shm_transport::Listener;
    /// let listener = Listener::bind()?;
    /// assert!(listener.local_addr().to_string().starts_with("shm://"));
    /// # Ok::<(), std::io::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If the process is out of descriptors, or may not use UNIX sockets.
    pub fn bind() -> io::Result<Self> {
        let (socket, address) = socket::bind()?;
        Ok(Self { socket, address, lobby: OnceLock::new() })
    }

    /// The address that the kernel chose.
    pub fn local_addr(&self) -> &Address {
        &self.address
    }

    /// Waits for the next stream. Several threads may do so at once.
    ///
    /// A caller that is another user's, makes a bad offer or makes none within 5 s is sent away
    /// with an error of its own. It neither fails nor delays this call.
    ///
    /// ```
    /// # use std::io::Write;
    /// # use shm_transport::{Listener, Stream};
    /// let listener = Listener::bind()?;
    /// Stream::connect(listener.local_addr())?.write_all(b"hello")?;
    /// assert_eq!(std::io::read_to_string(listener.accept()?)?, "hello");
    /// # Ok::<(), std::io::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If the process is out of descriptors or memory. The listener stays usable.
    pub fn accept(&self) -> io::Result<Stream> {
        self.accept_timeout(Duration::MAX)
    }

    /// [`accept`](Self::accept) that waits for at most `timeout`.
    ///
    /// ```
    /// # use shm_transport::Listener;
    /// let nobody = Listener::bind()?.accept_timeout(std::time::Duration::from_millis(1));
    /// assert_eq!(nobody.unwrap_err().kind(), std::io::ErrorKind::TimedOut);
    /// # Ok::<(), std::io::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// Those of [`accept`](Self::accept), and `TimedOut` if no stream comes in time.
    pub fn accept_timeout(&self, timeout: Duration) -> io::Result<Stream> {
        let lobby = match self.lobby.get() {
            Some(lobby) => lobby,
            None => {
                let lobby = Lobby::new(&self.socket)?;
                self.lobby.get_or_init(|| lobby)
            }
        };
        let started = Instant::now();
        loop {
            match lobby.admit(&self.socket) {
                Ok(Some(sides)) => return Ok(Stream::new(sides)),
                Err(error) if error.kind() != io::ErrorKind::WouldBlock => return Err(error),
                _ => {}
            }
            let left = timeout.checked_sub(started.elapsed()).ok_or(io::ErrorKind::TimedOut)?;
            await_readable(lobby, left)?;
        }
    }
}

/// The listening socket, non-blocking. Whoever accepts on it must check the peer's user.
#[doc(hidden)]
impl From<Listener> for UnixListener {
    fn from(listener: Listener) -> Self {
        socket::widen_backlog(&listener.socket);
        listener.socket
    }
}

#[doc(hidden)]
impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

#[doc(hidden)]
impl AsRawFd for Listener {
    fn as_raw_fd(&self) -> RawFd {
        self.socket.as_raw_fd()
    }
}
