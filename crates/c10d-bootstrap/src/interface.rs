//! Which of this host's addresses a rank listens on.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};

use c10d_core::{Error, Result, Route};
use c10d_sys::net;
use c10d_sys::process::CloseOnFork;

use crate::launch::{Launch, Method};

/// The address of each of a comma-separated list of interfaces that has one, of which there must
/// be one at least.
pub fn interface_addresses(names: &str) -> Result<Vec<IpAddr>> {
    let known = net::interfaces()
        .map_err(|error| Error::io("cannot list the network interfaces", error))?;
    let address = |name: &str| Some(known.iter().find(|known| known.name == name.trim())?.address);
    let found: Vec<IpAddr> = names.split(',').filter_map(address).collect();
    if !found.is_empty() {
        return Ok(found);
    }
    let known: Vec<_> =
        known.iter().map(|known| format!("{} ({})", known.name, known.address)).collect();
    Err(Error::config(format!(
        "C10D_SOCKET_IFNAME or GLOO_SOCKET_IFNAME is {names:?}, \
         but the interfaces with an address are {}",
        known.join(", ")
    )))
}

/// Listens on a port of the kernel's choice.
pub fn listen(ip: IpAddr) -> Result<(SocketAddr, CloseOnFork<TcpListener>)> {
    let listener =
        net::listen((ip, 0).into()).and_then(|listener| Ok((listener.local_addr()?, listener)));
    listener.map_err(|error| Error::io(format!("init: cannot listen on {ip}"), error))
}

/// Where a rank should listen, given its `route` to the store and the interfaces that the user
/// `named`.
pub fn listening_addresses(
    launch: &Launch,
    method: &Method,
    route: Option<Route>,
    named: Option<Vec<IpAddr>>,
) -> Vec<IpAddr> {
    let local = route.map(|route| route.local);
    if launch.one_host {
        return vec![local.filter(IpAddr::is_loopback).unwrap_or(Ipv4Addr::LOCALHOST.into())];
    }
    match (named, local, method) {
        (Some(named), ..) => named,
        (None, Some(local), Method::Tcp(master)) => vec![reachable(local, &master.host)],
        (None, local, _) => vec![local.unwrap_or(Ipv4Addr::LOCALHOST.into())],
    }
}

/// The address to publish for a rank that reaches the store at `store_host` from `local`.
///
/// The store's own host may resolve that name to loopback, as Debian hosts do. A rank there then
/// publishes an unspecified address, which tells other hosts to use the address at which they reach
/// the store.
pub fn reachable(local: IpAddr, store_host: &str) -> IpAddr {
    if local.is_loopback() && !net::names_loopback(store_host) {
        Ipv6Addr::UNSPECIFIED.into()
    } else {
        local
    }
}
