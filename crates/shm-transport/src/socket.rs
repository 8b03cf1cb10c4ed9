//! Abstract UNIX sockets between processes of one user.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::net::{UnixListener, UnixStream};

use nix::sys::socket::{self, AddressFamily, Backlog, SockFlag, SockType, UnixAddr, sockopt};
use nix::unistd::geteuid;

use crate::Address;

/// A socket on which processes of the same user can connect.
#[derive(Debug)]
pub struct Listener {
    socket: UnixListener,
    address: Address,
}

impl Listener {
    /// Listens on an address of the kernel's choice, which no other listener can have.
    ///
    /// # Errors
    ///
    /// If the process is out of descriptors, or may not use UNIX sockets.
    pub fn bind() -> io::Result<Self> {
        let socket = new_socket()?;
        socket::bind(socket.as_raw_fd(), &UnixAddr::new_unnamed())?;
        socket::listen(&socket, Backlog::MAXALLOWABLE)?;
        let bound: UnixAddr = socket::getsockname(socket.as_raw_fd())?;
        Ok(Self {
            address: Address::from_name(bound.as_abstract().unwrap_or_default())?,
            socket: socket.into(),
        })
    }

    /// The address that the kernel chose.
    pub fn local_addr(&self) -> &Address {
        &self.address
    }
}

/// The listening socket, non-blocking. Whoever accepts on it must check the peer's user.
#[doc(hidden)]
impl From<Listener> for UnixListener {
    fn from(listener: Listener) -> Self {
        listener.socket
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl AsRawFd for Listener {
    fn as_raw_fd(&self) -> RawFd {
        self.socket.as_raw_fd()
    }
}

/// Connects a non-blocking socket. It fails with `WouldBlock` if the listener's backlog is full.
pub fn connect(address: &Address) -> io::Result<UnixStream> {
    let socket = new_socket()?;
    socket::connect(socket.as_raw_fd(), &UnixAddr::new_abstract(address.name())?)?;
    check_user(&socket)?;
    Ok(socket.into())
}

fn new_socket() -> io::Result<OwnedFd> {
    Ok(socket::socket(
        AddressFamily::Unix,
        SockType::Stream,
        SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK,
        None,
    )?)
}

/// Abstract sockets have no permissions, so both ends look at who is there.
pub fn check_user(socket: &impl AsFd) -> io::Result<()> {
    let (theirs, ours) =
        (socket::getsockopt(socket, sockopt::PeerCredentials)?.uid(), geteuid().as_raw());
    if theirs != ours {
        let message = format!(
            "the peer runs as uid {theirs} and this process as uid {ours}; shared memory needs one user"
        );
        return Err(io::Error::new(io::ErrorKind::PermissionDenied, message));
    }
    Ok(())
}
