//! The options of the store's sockets, at both ends.

use std::io;
use std::os::fd::AsFd;
use std::time::Duration;

use socket2::{SockRef, TcpKeepalive};

/// How long a host may be silent before its connections end. Those between ranks have the same.
pub(super) const SILENCE_LIMIT: Duration = Duration::from_secs(11 * 60);

/// Turns on `TCP_NODELAY` and [`SILENCE_LIMIT`], since a host that vanishes closes no connection.
pub(super) fn tune(socket: &impl AsFd) -> io::Result<()> {
    let socket = SockRef::from(socket);
    let keepalive = TcpKeepalive::new()
        .with_time(Duration::from_secs(60))
        .with_interval(Duration::from_secs(30))
        .with_retries(20);
    socket.set_tcp_keepalive(&keepalive)?;
    // Keepalive probes only a connection with nothing in flight. This covers the others.
    socket.set_tcp_user_timeout(Some(SILENCE_LIMIT))?;
    socket.set_tcp_nodelay(true)
}
