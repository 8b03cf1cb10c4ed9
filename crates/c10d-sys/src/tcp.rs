//! What the kernel knows about a TCP connection, and how long it keeps trying.

#![allow(unsafe_code)]

use std::net::IpAddr;
use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;
use std::{fs, io, mem};

use nix::errno::Errno;
use socket2::{SockRef, TcpKeepalive};

use crate::host::SILENCE_LIMIT;

/// Linux 6.15 added this option, and `libc` does not name it yet.
const TCP_RTO_MAX_MS: libc::c_int = 44;
/// The kernel's own limit on the pause between two retransmissions.
const USUAL_PAUSE: Duration = Duration::from_secs(120);
/// The limit on that pause during an outage.
const SHORT_PAUSE: Duration = Duration::from_secs(2);

/// Turns on `TCP_NODELAY`, and keepalive, since a host that vanishes closes no connection. An idle
/// connection to such a host ends after [`SILENCE_LIMIT`].
pub fn tune(socket: &impl AsFd) -> io::Result<()> {
    let (idle, interval) = (Duration::from_secs(60), Duration::from_secs(30));
    let retries = (SILENCE_LIMIT - idle).div_duration_f32(interval) as u32;
    let keepalive =
        TcpKeepalive::new().with_time(idle).with_interval(interval).with_retries(retries);
    let socket = SockRef::from(socket);
    socket.set_tcp_keepalive(&keepalive)?;
    socket.set_tcp_nodelay(true)
}

/// Lets a connection have twice the usual 4 MiB in flight, where the system allows that, but only
/// 1 MiB waiting to be sent, which is what a later message must wait behind.
///
/// When both ends send, acknowledgements queue behind the other end's data. A connection that is
/// held back by its buffer then leaves a long link idle for a fifth of the time.
pub fn deepen(socket: &impl AsFd) -> io::Result<()> {
    const BUFFER: usize = 8 << 20;
    const UNSENT: u32 = 1 << 20;
    let setting = |name: &str| {
        let values = fs::read_to_string(format!("/proc/sys/net/{name}")).ok()?;
        values.split_whitespace().last()?.parse::<usize>().ok()
    };
    let socket = SockRef::from(socket);
    // The kernel doubles what is asked for, and from then on no longer grows the buffer by itself.
    let allowed = setting("core/wmem_max").is_some_and(|most| 2 * most >= BUFFER);
    if allowed && setting("ipv4/tcp_wmem").is_some_and(|grown| grown < BUFFER) {
        socket.set_send_buffer_size(BUFFER / 2)?;
    }
    socket.set_tcp_notsent_lowat(UNSENT)
}

/// Takes a connection that stays within this host off the system's congestion control.
///
/// BBR paces its packets by timers to spare a link's queue, and here there is no link. Reno does
/// not pace, and is the one that every kernel has and lets any user choose.
pub fn unpace_if_local(socket: &impl AsFd) -> io::Result<()> {
    let socket = SockRef::from(socket);
    let ends = socket.local_addr()?.as_socket().zip(socket.peer_addr()?.as_socket());
    if ends.is_some_and(|(own, peer)| is_local(own.ip(), peer.ip())) {
        socket.set_tcp_congestion(b"reno")?;
    }
    Ok(())
}

fn is_local(own: IpAddr, peer: IpAddr) -> bool {
    peer == own || peer.to_canonical().is_loopback()
}

/// A connection's state at one moment.
#[derive(Clone, Copy, Debug)]
pub struct Condition {
    /// The smoothed round-trip time.
    pub round_trip: Duration,
    /// Whether neither end has closed or reset the connection.
    pub is_established: bool,
    /// Whether the peer's host has stopped acknowledging. That is not so if the peer merely does
    /// not read.
    pub is_in_outage: bool,
}

pub fn condition(socket: &impl AsFd) -> io::Result<Condition> {
    const ESTABLISHED: u8 = 1;
    // SAFETY: the struct holds only integers.
    let mut info: libc::tcp_info = unsafe { mem::zeroed() };
    let mut len = size_of_val(&info) as libc::socklen_t;
    let socket = socket.as_fd().as_raw_fd();
    // SAFETY: the kernel writes at most `len` bytes to `info`.
    Errno::result(unsafe {
        libc::getsockopt(
            socket,
            libc::IPPROTO_TCP,
            libc::TCP_INFO,
            (&raw mut info).cast(),
            &mut len,
        )
    })?;
    Ok(Condition {
        round_trip: Duration::from_micros(info.tcpi_rtt.into()),
        is_established: info.tcpi_state == ESTABLISHED,
        // A host that is there answers each probe of its closed window, which resets the count.
        is_in_outage: info.tcpi_retransmits > 0 || info.tcpi_probes > 1,
    })
}

/// How many of the bytes written the peer's host has not acknowledged. After a reset, this stays
/// as it was.
pub fn unacknowledged(socket: &impl AsFd) -> io::Result<usize> {
    let mut bytes: libc::c_int = 0;
    // SAFETY: this request, which is also `SIOCOUTQ`, writes one `int`.
    Errno::result(unsafe { libc::ioctl(socket.as_fd().as_raw_fd(), libc::TIOCOUTQ, &mut bytes) })?;
    Ok(bytes as usize)
}

/// With a `limit`, retransmits at least every two seconds and gives up after that limit. With
/// `None`, goes back to the kernel's defaults.
///
/// By default the pauses double, so traffic may resume up to two minutes after an outage has ended.
/// They still do before Linux 6.15. The limit also ends a connection whose peer has stopped reading,
/// so set it only during an outage, or where that does no harm.
pub fn set_outage_limit(socket: &impl AsFd, limit: Option<Duration>) -> io::Result<()> {
    SockRef::from(socket).set_tcp_user_timeout(limit)?;
    let pause = limit.map_or(USUAL_PAUSE, |_| SHORT_PAUSE).as_millis() as libc::c_int;
    let len = size_of_val(&pause) as libc::socklen_t;
    let socket = socket.as_fd().as_raw_fd();
    // SAFETY: the kernel reads `len` bytes from `pause`.
    match Errno::result(unsafe {
        libc::setsockopt(socket, libc::IPPROTO_TCP, TCP_RTO_MAX_MS, (&raw const pause).cast(), len)
    }) {
        Ok(_) | Err(Errno::ENOPROTOOPT) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn only_a_connection_within_the_host_is_unpaced() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let stream = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        unpace_if_local(&stream).unwrap();
        assert!(SockRef::from(&stream).tcp_congestion().unwrap().starts_with(b"reno"));

        let is_local =
            |own: &str, peer: &str| is_local(own.parse().unwrap(), peer.parse().unwrap());
        assert!(is_local("10.0.0.1", "10.0.0.1"));
        assert!(is_local("::ffff:127.0.1.1", "::ffff:127.0.0.1"));
        assert!(!is_local("10.0.0.1", "10.0.0.2"));
    }

    #[test]
    fn bytes_that_a_peer_never_read_stay_unacknowledged_after_its_reset() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mut sender = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let (receiver, _) = listener.accept().unwrap();
        assert_eq!(unacknowledged(&sender).unwrap(), 0);

        sender.set_nonblocking(true).unwrap();
        while sender.write(&[0; 1 << 16]).is_ok() {}
        assert!(condition(&sender).unwrap().is_established);

        drop(receiver);
        sender.set_nonblocking(false).unwrap();
        assert_eq!(sender.read(&mut [0]).unwrap_err().kind(), io::ErrorKind::ConnectionReset);
        assert!(!condition(&sender).unwrap().is_established);
        assert!(unacknowledged(&sender).unwrap() > 0);
    }
}
