//! This host's addresses, listening on them, connecting and sending.

use std::io::IoSlice;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener};
use std::os::fd::AsFd;
use std::{fs, io};

use nix::ifaddrs::{InterfaceAddress, getifaddrs};
use nix::net::if_::InterfaceFlags;
use socket2::{Domain, SockRef, Socket, Type};

use crate::process::CloseOnFork;

/// A non-blocking listener. `[::]` stands for every address, also on a host without IPv6.
pub fn listen(address: SocketAddr) -> io::Result<CloseOnFork<TcpListener>> {
    let bind = |address: SocketAddr| {
        let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
        // A port that was asked for must be usable again straight after a job.
        socket.set_reuse_address(address.port() != 0)?;
        if address.is_ipv6() {
            socket.set_only_v6(false)?;
        }
        socket.bind(&address.into())?;
        socket.listen(i32::MAX)?;
        io::Result::Ok(CloseOnFork::new(socket.into()))
    };
    match bind(address) {
        Err(error) if address.ip().is_unspecified() && error.kind() != io::ErrorKind::AddrInUse => {
            bind((Ipv4Addr::UNSPECIFIED, address.port()).into())
        }
        outcome => outcome,
    }
}

/// Connects. The socket is hidden from forked children from the start, since one that kept it open
/// would make this process look alive after its death.
pub async fn connect(address: SocketAddr) -> io::Result<CloseOnFork<tokio::net::TcpStream>> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
    let socket = CloseOnFork::new(socket);
    match socket.connect(&address.into()) {
        Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => return Err(error),
        _ => {}
    }
    let stream = socket.try_map(|socket| tokio::net::TcpStream::from_std(socket.into()))?;
    stream.writable().await?;
    stream.take_error()?.map_or(Ok(stream), Err)
}

/// Writes to a socket. A closed socket gives an error and raises no signal, since the program that
/// hosts us may not ignore `SIGPIPE`.
pub fn send(socket: &impl AsFd, slices: &[IoSlice<'_>]) -> io::Result<usize> {
    SockRef::from(socket).send_vectored_with_flags(slices, libc::MSG_NOSIGNAL)
}

/// One address of a network interface.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Interface {
    pub name: String,
    pub address: IpAddr,
    pub is_up: bool,
}

fn routable(interface: InterfaceAddress) -> Option<Interface> {
    let address = interface.address?;
    let ip = match address.as_sockaddr_in() {
        Some(v4) => IpAddr::V4(v4.ip()),
        None => IpAddr::V6(address.as_sockaddr_in6()?.ip()),
    };
    if matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local()) {
        return None;
    }
    Some(Interface {
        name: interface.interface_name,
        address: ip,
        is_up: interface.flags.contains(InterfaceFlags::IFF_UP),
    })
}

/// All addresses but the link-local ones, by interface and with IPv4 first.
pub fn interfaces() -> io::Result<Vec<Interface>> {
    let all = getifaddrs()?;
    let mut interfaces: Vec<_> = all.filter_map(routable).collect();
    interfaces.sort();
    Ok(interfaces)
}

/// Where other hosts are likeliest to reach this one, when no connection shows it: the interface
/// of the default route, or else any that is up, or else loopback.
pub fn outward_address() -> IpAddr {
    let routes = fs::read_to_string("/proc/thread-self/net/route").unwrap_or_default();
    let default = routes.lines().find_map(|line| {
        let mut fields = line.split_whitespace();
        let interface = fields.next()?;
        let destination = fields.next()?;
        (destination == "00000000").then_some(interface)
    });
    let all = interfaces().unwrap_or_default();
    let usable = all.iter().filter(|interface| interface.is_up && !interface.address.is_loopback());
    let best = usable.min_by_key(|interface| Some(&*interface.name) != default);
    best.map_or(Ipv4Addr::LOCALHOST.into(), |interface| interface.address)
}

/// Whether a host's name or address means "this host" wherever it is used. A host name does not,
/// even where it resolves to a loopback address.
pub fn names_loopback(host: &str) -> bool {
    host.eq_ignore_ascii_case("localhost")
        || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
}
