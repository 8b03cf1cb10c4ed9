//! Abstract UNIX sockets between processes of one user.

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};

use nix::sys::socket::{self, AddressFamily, Backlog, SockFlag, SockType, UnixAddr, sockopt};
use nix::unistd::geteuid;

use crate::Address;
use crate::segment::invalid;

/// A caller in the backlog has two descriptors in flight, and Linux lets a user have only as many in
/// flight as a process may have open, often 1024. Further callers wait and try again.
const BACKLOG: i32 = 128;

/// A non-blocking listener on an address of the kernel's choice.
pub(crate) fn bind() -> io::Result<(UnixListener, Address)> {
    let socket = new_socket()?;
    socket::bind(socket.as_raw_fd(), &UnixAddr::new_unnamed())?;
    socket::listen(&socket, Backlog::new(BACKLOG)?)?;
    let bound: UnixAddr = socket::getsockname(socket.as_raw_fd())?;
    let address = Address::from_name(bound.as_abstract().unwrap_or_default())?;
    Ok((socket.into(), address))
}

/// Connects a non-blocking socket. It fails with `WouldBlock` if the listener's backlog is full.
pub fn connect(address: &Address) -> io::Result<UnixStream> {
    let socket = new_socket()?;
    socket::connect(socket.as_raw_fd(), &UnixAddr::new_abstract(address.name())?)?;
    check_user(&socket)?;
    Ok(socket.into())
}

fn new_socket() -> io::Result<OwnedFd> {
    let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
    Ok(socket::socket(AddressFamily::Unix, SockType::Stream, flags, None)?)
}

/// Checks that a descriptor from a peer is a stream socket of the same user. Only a stream tells
/// when its other end has gone.
pub(crate) fn check_stream(socket: &impl AsFd) -> io::Result<()> {
    match socket::getsockopt(socket, sockopt::SockType)? {
        SockType::Stream => check_user(socket),
        _ => Err(invalid("the offer's socket is not a stream")),
    }
}

/// Raises the backlog to the most that the system allows. This suits listeners whose callers send
/// no descriptor before they are accepted.
pub(crate) fn widen_backlog(listener: &UnixListener) {
    // `listen` cannot fail on a socket that listens already.
    let _ = socket::listen(listener, Backlog::MAXALLOWABLE);
}

/// Checks that the peer runs as the same user. Abstract sockets have no permissions, so both ends
/// must check.
pub fn check_user(socket: &impl AsFd) -> io::Result<()> {
    let theirs = socket::getsockopt(socket, sockopt::PeerCredentials)?.uid();
    let ours = geteuid().as_raw();
    if theirs != ours {
        let message = format!(
            "the peer runs as uid {theirs} and this process as uid {ours}; shared memory needs one user"
        );
        return Err(io::Error::new(io::ErrorKind::PermissionDenied, message));
    }
    Ok(())
}
