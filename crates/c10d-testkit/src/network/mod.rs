//! Several hosts on one machine: network namespaces, joined by a router in the test's own process.
//!
//! Each host's `eth0` is a TUN device whose other end the router holds, so the machine's network is
//! never touched. The router gives every host a [`Link`], and ranks call for faults through their
//! [`Network`].

mod connections;
mod faults;
mod handle;
mod hosts;
mod link;
mod packet;
mod router;
mod shell;
mod tun;

use std::net::{IpAddr, Ipv4Addr};

pub use self::connections::Connection;
pub use self::handle::Network;
pub(crate) use self::hosts::Hosts;
pub use self::link::Link;

/// Where ranks send their orders. The router itself answers there, as if it were a last host.
const ROUTER: usize = 253;

/// The address of a host's `eth0`.
pub(crate) fn address(host: usize) -> Ipv4Addr {
    Ipv4Addr::new(10, 77, 0, u8::try_from(host + 1).expect("the hosts share one /24"))
}

/// The host at an address, which only its last byte decides. So a test may add further addresses
/// to a host, such as `fd00::1` to host 0.
fn host_at(address: IpAddr) -> Option<usize> {
    let last = match address {
        _ if address.is_multicast() => return None,
        IpAddr::V4(address) => address.octets()[3],
        IpAddr::V6(address) => address.octets()[15],
    };
    usize::from(last).checked_sub(1)
}
