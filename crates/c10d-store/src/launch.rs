//! What a launcher tells its workers, and the store that follows from it.

use std::env::{self, VarError};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::str::FromStr;
use std::sync::{Arc, Weak};

use c10d_core::{Error, Result};
use parking_lot::Mutex;

use crate::{TcpStoreOptions, TcpStoreServer};

/// Reads a variable without the blanks around it; an empty one is unset.
///
/// If `parse` gives `None`, the error says that the variable `accepts` something else.
pub fn variable<T>(
    name: &str,
    accepts: &str,
    parse: impl FnOnce(&str) -> Option<T>,
) -> Result<Option<T>> {
    match env::var(name) {
        Ok(value) if value.trim().is_empty() => Ok(None),
        Ok(value) => parse(value.trim())
            .map(Some)
            .ok_or_else(|| Error::config(format!("{name} is {value:?}, but must be {accepts}"))),
        Err(VarError::NotPresent) => Ok(None),
        Err(VarError::NotUnicode(_)) => {
            Err(Error::config(format!("{name} is not valid UTF-8, but must be {accepts}")))
        }
    }
}

pub fn text(name: &str) -> Result<Option<String>> {
    variable(name, "text", |value| Some(value.to_owned()))
}

pub fn number<T: FromStr>(name: &str, accepts: &str) -> Result<Option<T>> {
    variable(name, accepts, |value| value.parse().ok())
}

pub fn flag(name: &str) -> Result<Option<bool>> {
    variable(name, "1, true, on, yes, 0, false, off or no", |value| {
        match &*value.to_ascii_lowercase() {
            "1" | "true" | "on" | "yes" => Some(true),
            "0" | "false" | "off" | "no" => Some(false),
            _ => None,
        }
    })
}

/// Where a job's TCP store is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Master {
    pub host: String,
    pub port: u16,
}

impl Master {
    /// Reads `env://`, which stands for `MASTER_ADDR` and `MASTER_PORT`, or `tcp://host:port`.
    pub fn from_url(url: &str) -> Result<Self> {
        let wrong = || {
            Error::config(format!(
                "the init method is {url:?}, but must be env:// or tcp://host:port"
            ))
        };
        let (scheme, rest) = url.trim().split_once("://").ok_or_else(wrong)?;
        let (host, port) = match &*scheme.to_ascii_lowercase() {
            "env" if rest.is_empty() => {
                let unset = |name| {
                    Error::config(format!(
                        "{name} is not set; start the job with `c10d run` or `torchrun`, or set it"
                    ))
                };
                let host = text("MASTER_ADDR")?.ok_or_else(|| unset("MASTER_ADDR"))?;
                (
                    host,
                    variable("MASTER_PORT", "a port from 1 to 65535", parse_port)?
                        .ok_or_else(|| unset("MASTER_PORT"))?,
                )
            }
            "tcp" => {
                let (host, port) = rest
                    .trim_end_matches('/')
                    .rsplit_once(':')
                    .filter(|(host, _)| !host.is_empty())
                    .ok_or_else(wrong)?;
                (host.to_owned(), parse_port(port).ok_or_else(wrong)?)
            }
            _ => return Err(wrong()),
        };
        Ok(Self { host: host.trim_matches(['[', ']']).to_owned(), port })
    }

    /// Whether the name means "this host" to every rank. A host name does not, even where it
    /// resolves to a loopback address.
    pub fn is_loopback(&self) -> bool {
        self.host.eq_ignore_ascii_case("localhost")
            || self.host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
    }

    /// The address to connect to. For a job on `one_host` that hosts its own store, that is
    /// loopback whatever the name.
    pub fn address(&self, one_host: bool) -> (&str, u16) {
        (if one_host && !self.is_loopback() { "127.0.0.1" } else { &self.host }, self.port)
    }

    /// Starts the server for rank 0. Groups of one process that name the same port share it.
    pub fn serve(&self, one_host: bool, options: &TcpStoreOptions) -> Result<Arc<TcpStoreServer>> {
        static SERVERS: Mutex<Vec<(Master, Weak<TcpStoreServer>)>> = Mutex::new(Vec::new());

        let mut servers = SERVERS.lock();
        servers.retain(|(_, server)| server.strong_count() > 0);
        let mut ours = servers
            .iter()
            .filter(|(master, _)| master == self)
            .filter_map(|(_, server)| server.upgrade());
        if let Some(server) = ours.find(|server| !server.is_inherited()) {
            return Ok(server);
        }
        let address = if one_host || self.is_loopback() {
            let literal =
                self.address(one_host).to_socket_addrs().ok().and_then(|addresses| addresses.min());
            literal.unwrap_or((Ipv4Addr::LOCALHOST, self.port).into())
        } else {
            SocketAddr::from((Ipv6Addr::UNSPECIFIED, self.port))
        };
        let server = Arc::new(TcpStoreServer::bind(address, options)?);
        servers.push((self.clone(), Arc::downgrade(&server)));
        Ok(server)
    }
}

fn parse_port(text: &str) -> Option<u16> {
    text.parse().ok().filter(|&port| port != 0)
}

/// Whether the launcher serves the store, so that rank 0 is a client like the rest.
pub fn launcher_has_store() -> Result<bool> {
    Ok(flag("TORCHELASTIC_USE_AGENT_STORE")?.unwrap_or(false))
}

/// Whether the launcher says that all `world_size` ranks are on this host.
pub fn is_one_host(world_size: usize) -> Result<bool> {
    Ok(world_size == 1 || number("LOCAL_WORLD_SIZE", "a number of ranks")? == Some(world_size))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn urls() {
        let master = |host: &str, port| Some(Master { host: host.into(), port });
        assert_eq!(Master::from_url(" TCP://node-1:29500/ ").ok(), master("node-1", 29500));
        assert_eq!(Master::from_url("tcp://[::1]:7").ok(), master("::1", 7));
        for wrong in [
            "node:1",
            "tcp://node",
            "tcp://:1",
            "tcp://node:0",
            "tcp://node:65536",
            "http://node:1",
            "env://x",
        ] {
            assert!(matches!(Master::from_url(wrong), Err(Error::Config { .. })), "{wrong}");
        }
    }
}
