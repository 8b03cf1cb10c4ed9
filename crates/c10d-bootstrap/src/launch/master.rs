//! A job's TCP store: where it is, serving it, and making sure that it is this job's.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs, UdpSocket};
use std::sync::{Arc, Weak};
use std::time::Duration;
use std::{fmt, io, thread};

use c10d_core::{Error, Result, Store};
use c10d_store::{TcpStore, TcpStoreOptions, TcpStoreServer};
use c10d_sys::countdown::Countdown;
use c10d_sys::wait_notice::WaitNotice;
use c10d_sys::{host, net};
use parking_lot::Mutex;

/// Where a job's TCP store is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Master {
    pub host: String,
    pub port: u16,
}

pub(super) fn parse_port(text: &str) -> Option<u16> {
    text.trim().parse().ok().filter(|&port| port != 0)
}

impl fmt::Display for Master {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}

impl Master {
    /// PyTorch's default.
    pub const USUAL_PORT: u16 = 29_500;
    /// A store that was started for one job has that job's id under this key.
    pub const OWNER: &str = "c10d/owner";
    /// The id of a job that has none.
    pub const NO_ID: &str = "none";
    /// A store that was started for one job has this key once it will take no more ranks.
    pub const ENDING: &str = "c10d/ending";

    /// A name or an address. An IPv6 address may be in brackets.
    pub fn parse_host(text: &str) -> Option<String> {
        let text = text.trim();
        let host = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(text);
        let is_name =
            !host.is_empty() && host.chars().all(|c| c.is_alphanumeric() || "-_.".contains(c));
        let without_zone = host.split('%').next().unwrap_or(host);
        (is_name || without_zone.parse::<Ipv6Addr>().is_ok()).then(|| host.to_owned())
    }

    /// `host:port`, or with a default port also `host`.
    pub fn parse(text: &str, default_port: Option<u16>) -> Option<Self> {
        if let Some(host) = Self::parse_host(text) {
            return Some(Self { host, port: default_port? });
        }
        let (host, port) = text.trim().rsplit_once(':')?;
        Some(Self { host: Self::parse_host(host)?, port: port.parse().ok()? })
    }

    /// Whether the name means "this host" to every rank.
    pub fn is_loopback(&self) -> bool {
        net::names_loopback(&self.host)
    }

    /// The same port on loopback, for a job on one host, whose store other hosts need not reach.
    pub fn on_loopback(&self) -> Self {
        let host =
            if self.is_loopback() { self.host.clone() } else { Ipv4Addr::LOCALHOST.to_string() };
        Self { host, port: self.port }
    }

    /// Whether the name leads to an address of this host, or leads nowhere and is this host's own.
    pub fn is_here(&self) -> bool {
        match &self.addresses()[..] {
            [] => self.host.eq_ignore_ascii_case(&host::name()),
            addresses => addresses.iter().any(|address| UdpSocket::bind((address.ip(), 0)).is_ok()),
        }
    }

    /// `localhost` needs no resolver, which a bare container may lack.
    fn name(&self) -> (&str, u16) {
        let is_localhost = self.host.eq_ignore_ascii_case("localhost");
        let host = if is_localhost { "127.0.0.1" } else { &self.host };
        (host, self.port)
    }

    fn addresses(&self) -> Vec<SocketAddr> {
        self.name().to_socket_addrs().map(Iterator::collect).unwrap_or_default()
    }

    /// Starts the server, and tells where this host reaches it. Groups of one process that name
    /// the same port share it.
    pub fn serve(
        &self,
        job: &str,
        options: &TcpStoreOptions,
    ) -> Result<(Arc<TcpStoreServer>, Self)> {
        static SERVERS: Mutex<Vec<(Master, Weak<TcpStoreServer>)>> = Mutex::new(Vec::new());

        let addresses = self.addresses();
        let mut servers = SERVERS.lock();
        servers.retain(|(_, server)| server.strong_count() > 0);
        let ours = servers.iter().filter(|(master, _)| master == self && self.port != 0);
        let running =
            ours.filter_map(|(_, server)| server.upgrade()).find(|server| !server.is_inherited());
        let server = match running {
            Some(server) => server,
            None => {
                let loopback = addresses.first().copied().filter(|_| self.is_loopback());
                let address = loopback.unwrap_or((Ipv6Addr::UNSPECIFIED, self.port).into());
                let owner = Some((Self::OWNER, job));
                let server =
                    Arc::new(TcpStoreServer::start(address, self.port != 0, owner, options)?);
                servers.push((self.clone(), Arc::downgrade(&server)));
                server
            }
        };
        // Other hosts may know this one by a name that it does not know itself.
        let host = if addresses.is_empty() {
            net::outward_address().to_string()
        } else {
            self.host.clone()
        };
        let port = server.local_addr().port();
        Ok((server, Self { host, port }))
    }

    /// The store's successor: one on the same port of this host, which this process serves unless
    /// another of the job does already.
    pub fn succeed(&self, job: &str, options: &TcpStoreOptions) -> Result<TcpStore> {
        let everywhere = Self { host: Ipv6Addr::UNSPECIFIED.to_string(), port: self.port };
        let server = match if self.is_loopback() { self } else { &everywhere }.serve(job, options) {
            Ok((server, _)) => Some(server),
            Err(error) if Self::is_taken(&error) => None,
            Err(error) => return Err(error),
        };
        let at_once = options.clone().timeout(Duration::ZERO);
        let store =
            self.on_loopback().connect(Some(job), "this host", &at_once)?.with_options(options);
        Ok(server.into_iter().fold(store, TcpStore::hosting))
    }

    /// Whether [`serve`](Self::serve) failed because something else listens on the port.
    pub fn is_taken(error: &Error) -> bool {
        matches!(error, Error::Io { cause, .. } if cause.kind() == io::ErrorKind::AddrInUse)
    }

    /// Adds `advice` to an error that says the port [is taken](Self::is_taken).
    pub fn explain_taken(error: Error, advice: &str) -> Error {
        if Self::is_taken(&error) { Error::config(format!("{error}; {advice}")) } else { error }
    }

    /// Connects to the store that `server` should start, and refuses one whose owner is not `job`.
    /// If the port still has the store of a job that is ending, it waits for a new store there.
    pub fn connect(
        &self,
        job: Option<&str>,
        server: &str,
        options: &TcpStoreOptions,
    ) -> Result<TcpStore> {
        self.connect_while(job, server, options, || true)
    }

    /// Like [`connect`](Self::connect), but after each attempt that has failed it asks whether to `go_on`.
    pub fn connect_while(
        &self,
        job: Option<&str>,
        server: &str,
        options: &TcpStoreOptions,
        mut go_on: impl FnMut() -> bool,
    ) -> Result<TcpStore> {
        let countdown = Countdown::start(options.time_limit());
        let mut notice = WaitNotice::start();
        let mut report_wait = |why: &dyn fmt::Display| {
            notice.tick(|| format!("{server} to serve the store at {self}: {why}"));
            go_on()
        };
        loop {
            let left = countdown.left();
            let attempt = options.clone().timeout(left);
            let store = TcpStore::connect_noting(Name(self), &attempt, |error| report_wait(error))?;
            let problem = match store.multi_get(&[Self::OWNER, Self::ENDING]).as_deref() {
                Ok([_, Some(_)]) => Error::unavailable(format!(
                    "the store at {self} is that of a job which is ending"
                )),
                Ok([Some(owner), _]) if job.is_some_and(|job| job.as_bytes() != owner) => {
                    return Err(Error::config(format!(
                        "the store at {self} belongs to the job {:?}, and this is the job {:?}; give each job a port of its own",
                        String::from_utf8_lossy(owner),
                        job.unwrap_or_default()
                    )));
                }
                Ok(_) => return Ok(store.with_options(options)),
                Err(error) => error.clone(),
            };
            if left.is_zero()
                || !matches!(problem, Error::Unavailable { .. })
                || !report_wait(&problem)
            {
                return Err(problem);
            }
            thread::sleep(Duration::from_millis(50));
        }
    }
}

/// Resolves anew at each attempt, and prints as people write it.
struct Name<'a>(&'a Master);

impl fmt::Debug for Name<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self.0, f)
    }
}

impl ToSocketAddrs for Name<'_> {
    type Iter = std::vec::IntoIter<SocketAddr>;

    fn to_socket_addrs(&self) -> io::Result<Self::Iter> {
        let mut addresses: Vec<_> = self.0.name().to_socket_addrs()?.collect();
        if self.0.host.eq_ignore_ascii_case("localhost") {
            addresses.push((Ipv6Addr::LOCALHOST, self.0.port).into());
        }
        Ok(addresses.into_iter())
    }
}
