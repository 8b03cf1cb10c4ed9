//! Facts about this host: which one it is, and its addresses.

use std::collections::BTreeSet;
use std::fs;
use std::net::IpAddr;
use std::os::unix::fs::MetadataExt;

use c10d_core::topology::Place;
use c10d_core::{Error, Result};
use nix::ifaddrs::{InterfaceAddress, getifaddrs};

/// What cannot be read is left out, and the rank then shares memory with no other.
pub(crate) fn place(host_id: Option<String>) -> Place {
    let boot_id =
        fs::read_to_string("/proc/sys/kernel/random/boot_id").ok().map(|id| id.trim().to_owned());
    Place {
        host_name: nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned(),
        boot_id: boot_id.filter(|id| !id.is_empty()),
        network: fs::metadata("/proc/thread-self/ns/net")
            .ok()
            .map(|namespace| (namespace.dev(), namespace.ino())),
        host_id,
        devices: Vec::new(),
    }
}

fn routable_address(interface: &InterfaceAddress) -> Option<IpAddr> {
    let address = interface.address.as_ref()?;
    let v6 = || {
        address
            .as_sockaddr_in6()
            .map(|v6| v6.ip())
            .filter(|ip| !ip.is_unicast_link_local())
            .map(IpAddr::V6)
    };
    address.as_sockaddr_in().map(|v4| IpAddr::V4(v4.ip())).or_else(v6)
}

/// The address of the first of a comma-separated list of interfaces that has one; IPv4 if it can.
pub(crate) fn interface_address(names: &str) -> Result<IpAddr> {
    let interfaces = getifaddrs()
        .map_err(|errno| Error::io("cannot list the network interfaces", errno.into()))?;
    let known: BTreeSet<(String, IpAddr)> = interfaces
        .filter_map(|interface| {
            Some((interface.interface_name.clone(), routable_address(&interface)?))
        })
        .collect();
    let address =
        names.split(',').find_map(|name| known.iter().find(|(known, _)| known == name.trim()));
    address.map(|&(_, address)| address).ok_or_else(|| {
        let known: Vec<String> = known.iter().map(|(name, address)| format!("{name} ({address})")).collect();
        Error::config(format!("C10D_SOCKET_IFNAME or GLOO_SOCKET_IFNAME is {names:?}, but the interfaces with an address are {}", known.join(", ")))
    })
}
