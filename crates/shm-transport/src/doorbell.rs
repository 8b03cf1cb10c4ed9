//! What a socket carries once its rings are up: a zero byte to wake a sleeper, or else a refusal.

use std::os::fd::AsRawFd;

use nix::errno::Errno;
use nix::sys::socket::{self, MsgFlags};

pub(crate) enum Heard {
    Nothing,
    Ring,
    Refusal(String),
    Closed,
}

/// Sends without blocking, and ignores errors: a full socket wakes the peer anyway, and [`listen`]
/// reports a closed one.
fn send(socket: &impl AsRawFd, bytes: &[u8]) {
    let _ =
        socket::send(socket.as_raw_fd(), bytes, MsgFlags::MSG_NOSIGNAL | MsgFlags::MSG_DONTWAIT);
}

pub(crate) fn ring(socket: &impl AsRawFd) {
    send(socket, &[0]);
}

/// Tells a peer why its connection is about to be closed.
pub(crate) fn refuse(socket: &impl AsRawFd, reason: &str) {
    send(socket, reason.as_bytes());
}

pub(crate) fn listen(socket: &impl AsRawFd) -> Heard {
    let mut bytes = [0; 256];
    match socket::recv(socket.as_raw_fd(), &mut bytes, MsgFlags::MSG_DONTWAIT) {
        Err(Errno::EAGAIN) => Heard::Nothing,
        Err(Errno::EINTR) => Heard::Ring,
        Ok(0) | Err(_) => Heard::Closed,
        Ok(_) if bytes[0] == 0 => Heard::Ring,
        Ok(len) => Heard::Refusal(String::from_utf8_lossy(&bytes[..len]).into_owned()),
    }
}
