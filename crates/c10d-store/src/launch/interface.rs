//! Which of this host's addresses a rank listens on.

use std::net::IpAddr;

use c10d_core::{Error, Result};
use c10d_sys::net;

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
