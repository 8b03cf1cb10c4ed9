//! Which of this host's addresses a rank listens on.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};

use c10d_core::{Error, Result, Route};
use c10d_sys::net;
use c10d_sys::process::CloseOnFork;

use crate::launch::{Launch, Method};

/// The address of the first of a comma-separated list of interfaces that has one.
pub fn interface_address(names: &str) -> Result<IpAddr> {
    let known = net::interfaces()
        .map_err(|error| Error::io("cannot list the network interfaces", error))?;
    let found =
        names.split(',').find_map(|name| known.iter().find(|known| known.name == name.trim()));
    found.map(|interface| interface.address).ok_or_else(|| {
        let known: Vec<_> = known.iter().map(|known| format!("{} ({})", known.name, known.address)).collect();
        Error::config(format!(
            "C10D_SOCKET_IFNAME or GLOO_SOCKET_IFNAME is {names:?}, but the interfaces with an address are {}",
            known.join(", ")
        ))
    })
}
/// Listens on a port of the kernel's choice.
pub fn listen(ip: IpAddr) -> Result<(SocketAddr, CloseOnFork<TcpListener>)> {
    let listener =
        net::listen((ip, 0).into()).and_then(|listener| Ok((listener.local_addr()?, listener)));
    listener.map_err(|error| Error::io(format!("init: cannot listen on {ip}"), error))
}

/// Where a rank should listen, given its `route` to the store and the `interface` that the user named.
pub fn listening_address(
    launch: &Launch,
    method: &Method,
    route: Option<Route>,
    interface: Option<IpAddr>,
) -> IpAddr {
    let store_has_a_name = matches!(method, Method::Tcp(master) if !master.is_loopback());
    match (interface, route.map(|route| route.local)) {
        (_, Some(local)) if launch.one_host && local.is_loopback() => local,
        _ if launch.one_host => Ipv4Addr::LOCALHOST.into(),
        (Some(interface), _) => interface,
        // The store's host resolves its own name to loopback, as Debian's do. Others know better.
        (None, Some(local)) if local.is_loopback() && store_has_a_name => {
            Ipv6Addr::UNSPECIFIED.into()
        }
        (None, local) => local.unwrap_or(Ipv4Addr::LOCALHOST.into()),
    }
}
