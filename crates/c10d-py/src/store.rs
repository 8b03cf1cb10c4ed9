//! PyTorch's store, as far as ranks need it to meet.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs, UdpSocket};
use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use c10d::store::{Route, Store};
use c10d::{Error, Result};
use c10d_bootstrap::interface;
use c10d_sys::countdown::Countdown;
use pyo3::call::PyCallArgs;
use pyo3::conversion::FromPyObjectOwned;
use pyo3::prelude::*;

use crate::signals;

/// A value that no key holds.
const ABSENT: &[u8] = b"c10d_rs: there is no such key";
const SLOWEST_POLL: Duration = Duration::from_millis(100);

/// It holds the store weakly, so that the group never needs Python once it has formed.
#[derive(Debug)]
pub(crate) struct TorchStore {
    store: Weak<Py<PyAny>>,
    route: Option<Route>,
}

/// Asks the kernel which of our addresses leads to a server. Nothing is sent.
fn route_to(host: &str, port: u16) -> Option<Route> {
    let ask = |remote: SocketAddr| {
        let any: IpAddr = if remote.is_ipv4() {
            Ipv4Addr::UNSPECIFIED.into()
        } else {
            Ipv6Addr::UNSPECIFIED.into()
        };
        let socket = UdpSocket::bind((any, 0)).ok()?;
        socket.connect(remote).ok()?;
        Some((socket.local_addr().ok()?.ip(), socket.peer_addr().ok()?.ip()))
    };
    let (local, remote) = (host, port).to_socket_addrs().ok()?.find_map(ask)?;
    Some(Route::new(interface::reachable(local, host), remote))
}

impl TorchStore {
    pub(crate) fn new(store: &Arc<Py<PyAny>>, server: Option<(String, u16)>) -> Self {
        let route = server.and_then(|(host, port)| route_to(&host, port));
        Self { store: Arc::downgrade(store), route }
    }

    fn call<T: for<'py> FromPyObjectOwned<'py>>(
        &self,
        method: &str,
        arguments: impl for<'py> PyCallArgs<'py>,
    ) -> Result<T> {
        let store = (self.store.upgrade()).ok_or_else(|| {
            Error::unavailable("PyTorch's store serves only for the ranks to meet")
        })?;
        let outcome = Python::attach(|py| {
            store.call_method1(py, method, arguments)?.extract(py).map_err(Into::<PyErr>::into)
        });
        outcome
            .map_err(|error| Error::unavailable(format!("init: PyTorch's store failed: {error}")))
    }
}

impl Store for TorchStore {
    fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        self.call::<Py<PyAny>>("set", (key, value)).map(drop)
    }

    /// PyTorch's `get` waits, also for a key that was deleted just after a `check`.
    fn get(&self, key: &str) -> Result<Option<Vec<u8>>> {
        Ok(Some(self.compare_set(key, ABSENT, ABSENT)?).filter(|value| value != ABSENT))
    }

    fn add(&self, key: &str, amount: i64) -> Result<i64> {
        self.call("add", (key, amount))
    }

    fn compare_set(&self, key: &str, expected: &[u8], desired: &[u8]) -> Result<Vec<u8>> {
        self.call("compare_set", (key, expected, desired))
    }

    fn append(&self, key: &str, value: &[u8]) -> Result<()> {
        self.call::<Py<PyAny>>("append", (key, value)).map(drop)
    }

    fn delete(&self, key: &str) -> Result<bool> {
        self.call("delete_key", (key,))
    }

    /// PyTorch's `wait` prints a warning whenever it runs out, and ignores signals.
    fn wait(&self, keys: &[&str], timeout: Duration) -> Result<bool> {
        let started = Instant::now();
        let countdown = Countdown::start(timeout);
        while !self.call::<bool>("check", (keys,))? {
            signals::check();
            if signals::has_raised() {
                return Err(Error::unavailable("init was interrupted"));
            }
            let left = countdown.left();
            if left.is_zero() {
                return Ok(false);
            }
            thread::sleep(
                (started.elapsed() / 4).clamp(SLOWEST_POLL / 100, SLOWEST_POLL).min(left),
            );
        }
        Ok(true)
    }

    fn route(&self) -> Option<Route> {
        self.route
    }
}
