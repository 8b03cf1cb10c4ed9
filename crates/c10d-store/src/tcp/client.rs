//! The client. It blocks the calling thread, and needs no runtime.

use std::net::ToSocketAddrs;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io, thread};

use c10d_core::{Error, Result, Route, Store};
use c10d_sys::countdown::{Countdown, count_in_full};
use c10d_sys::wait::Pauses;
use c10d_sys::wait_notice;

use super::connection::Connection;
use super::dial::{ATTEMPT_LIMIT, MIN_REPLY_TIMEOUT, Server, is_final};
use super::pool::Pool;
use super::protocol::{PROBE, READY, op, put_bytes};
use super::{Access, TcpStoreOptions, TcpStoreServer};
use crate::table::{check_pairs, check_request, user_keys};

/// The pauses between attempts.
const PAUSES: Pauses = Pauses::new(Duration::from_millis(2), Duration::from_millis(500));

/// A client of a [`TcpStoreServer`], or of PyTorch's `TCPStore`.
///
/// Threads may share it: each concurrent request gets a connection of its own. It counts as one of
/// the workers that a PyTorch server waits for.
///
/// When a connection breaks, the client dials again and the request goes on. A [`TcpStoreServer`]
/// runs each request exactly once. PyTorch's server cannot tell whether it has run one, so a
/// request that changes its store then fails, and says that it may or may not have run. Requests
/// also fail once the server has refused connections for 2 seconds, or another has taken its place.
#[derive(Debug)]
pub struct TcpStore {
    pool: Pool,
    route: Route,
    /// The server, if it should run for as long as this client exists.
    server: Option<Arc<TcpStoreServer>>,
}

impl TcpStore {
    /// Connects, and keeps trying until the timeout if the server is not up yet.
    ///
    /// ```
    /// # use c10d_store::{Store, TcpStore, TcpStoreOptions, TcpStoreServer};
    /// let options = TcpStoreOptions::default()
    ///     .timeout(std::time::Duration::from_secs(30))
    ///     .secret("a long random value")
    ///     .capacity(1 << 20)
    ///     .stack_size(1 << 20);
    /// let server = TcpStoreServer::bind("127.0.0.1:0".parse()?, &options)?;
    /// let store = TcpStore::connect(server.local_addr(), &options)?;
    /// assert_eq!(store.add("visits", 1)?, 1);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::Unavailable`] if the timeout passes, and [`Error::Io`] if the server refuses this
    /// client or no descriptor is left. [`Error::Config`] names a TLS file that will not do.
    pub fn connect(
        address: impl ToSocketAddrs + fmt::Debug,
        options: &TcpStoreOptions,
    ) -> Result<Self> {
        Self::connect_noting(address, options, |_| true).inspect(Self::warn_if_exposed)
    }

    /// Like [`connect`](Self::connect), and shows `note` each attempt that failed. It gives up when
    /// `note` returns `false`.
    #[doc(hidden)]
    pub fn connect_noting(
        address: impl ToSocketAddrs + fmt::Debug,
        options: &TcpStoreOptions,
        mut note: impl FnMut(&io::Error) -> bool,
    ) -> Result<Self> {
        let countdown = Countdown::start(options.timeout);
        let access = options.access()?;
        let mut pauses = PAUSES;
        loop {
            let left = countdown.left();
            let error = match Self::try_connect(
                &address,
                options,
                &access,
                left.clamp(MIN_REPLY_TIMEOUT, ATTEMPT_LIMIT),
            ) {
                Ok(store) => return Ok(store),
                Err(error) => error,
            };
            if is_final(&error) {
                return Err(Error::io(format!("cannot use the store at {address:?}"), error));
            }
            if left.is_zero() || !note(&error) {
                return Err(Error::unavailable(format!(
                    "cannot reach a store at {address:?} within {:?}: {error}",
                    options.timeout
                )));
            }
            thread::sleep(pauses.advance().min(left));
        }
    }

    /// Whether TLS was asked for, but the server is PyTorch's.
    #[doc(hidden)]
    pub fn is_exposed(&self) -> bool {
        self.pool.server.declines_tls()
    }

    /// Says so on standard error.
    #[doc(hidden)]
    pub fn warn_if_exposed(&self) {
        if self.is_exposed() {
            let address = self.pool.server.address;
            wait_notice::warn(&format!(
                "the store at {address} is PyTorch's, so TLS does not protect it"
            ));
        }
    }

    #[doc(hidden)]
    pub fn with_options(mut self, options: &TcpStoreOptions) -> Self {
        self.pool.options = options.clone();
        self
    }

    /// Keeps `server` running until this client is dropped.
    #[doc(hidden)]
    pub fn hosting(mut self, server: Arc<TcpStoreServer>) -> Self {
        self.server = Some(server);
        self
    }

    fn try_connect(
        address: &impl ToSocketAddrs,
        options: &TcpStoreOptions,
        access: &Access,
        limit: Duration,
    ) -> io::Result<Self> {
        let mut failure = None;
        for address in count_in_full(|| address.to_socket_addrs())? {
            match Server::meet(address, access, limit) {
                Ok((server, connection)) => {
                    let route = Route::new(
                        connection.local_addr()?.ip().to_canonical(),
                        address.ip().to_canonical(),
                    );
                    let pool = Pool::new(server, connection, options.clone());
                    return Ok(Self { pool, route, server: None });
                }
                Err(error) if is_final(&error) => return Err(error),
                // Keep the first failure: a later one may only say that this host has no IPv6.
                Err(error) => {
                    failure.get_or_insert(error);
                }
            }
        }
        Err(failure.unwrap_or_else(|| io::Error::other("the name has no address")))
    }

    /// Runs a request that has no reply of its own.
    fn write(&self, request: &[u8]) -> Result<()> {
        self.pool.change(request, Duration::ZERO, Connection::acknowledgement)
    }

    /// Repeats `attempt` each time `keys` seem to exist, until it finds something or time is up.
    fn retry_when_present<T>(
        &self,
        keys: &[&str],
        timeout: Duration,
        attempt: impl Fn() -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        let (wait, countdown) = (list_request(op::WAIT, keys)?, Countdown::start(timeout));
        let mut pause = Duration::ZERO;
        let mut pauses = Pauses::new(Duration::from_micros(200), Duration::from_millis(20));
        loop {
            let (found, left) = (attempt()?, countdown.left());
            if found.is_some() || left.is_zero() {
                return Ok(found);
            }
            // A wake-up proves nothing: PyTorch's server sends one after a compare-and-set that
            // stored nothing, and a value under a queue's key causes them without end.
            thread::sleep(pause.min(left));
            pause = pauses.advance();
            self.pool.doze(&wait, countdown)?;
        }
    }
}

/// PyTorch's client puts a slash before every key.
fn put_key(request: &mut Vec<u8>, key: &str) {
    put_bytes(request, format!("/{key}").as_bytes());
}

fn request(opcode: u8, key: &str, values: &[&[u8]]) -> Result<Vec<u8>> {
    check_request(&[key], values)?;
    let mut request = vec![opcode];
    put_key(&mut request, key);
    for value in values {
        put_bytes(&mut request, value);
    }
    Ok(request)
}

fn list_request(opcode: u8, keys: &[&str]) -> Result<Vec<u8>> {
    check_request(keys, &[])?;
    let mut request = [&[opcode][..], &(keys.len() as u64).to_ne_bytes()].concat();
    for key in keys {
        put_key(&mut request, key);
    }
    Ok(request)
}

impl Store for TcpStore {
    fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        self.write(&request(op::SET, key, &[value])?)
    }

    fn append(&self, key: &str, value: &[u8]) -> Result<()> {
        self.write(&request(op::APPEND, key, &[value])?)
    }

    fn get(&self, key: &str) -> Result<Option<Vec<u8>>> {
        let check = list_request(op::CHECK, &[key])?;
        let get = request(op::GET, key, &[])?;
        let probe = request(op::COMPARE_SET, key, &[PROBE, PROBE])?;
        // `GET` cannot say that a key is absent: servers answer with an empty value, or hang up.
        self.pool.read(|connection| {
            if connection.send(&check)?.array()? != [READY] {
                return Ok(None);
            }
            let value = connection.send(&get)?.value()?;
            // The key may have been deleted meanwhile, or name a queue. The probe's compare-and-set
            // changes nothing, and answers with the probe only if the key has no value.
            if value.is_empty() {
                let value = connection.send(&probe)?.value()?;
                return Ok((value != PROBE).then_some(value));
            }
            Ok(Some(value))
        })
    }

    fn add(&self, key: &str, amount: i64) -> Result<i64> {
        let request = [&request(op::ADD, key, &[])?[..], &amount.to_ne_bytes()].concat();
        self.pool.change(&request, Duration::ZERO, Connection::integer)
    }

    fn compare_set(&self, key: &str, expected: &[u8], desired: &[u8]) -> Result<Vec<u8>> {
        let request = request(op::COMPARE_SET, key, &[expected, desired])?;
        self.pool.change(&request, Duration::ZERO, Connection::value)
    }

    fn delete(&self, key: &str) -> Result<bool> {
        let request = request(op::DELETE, key, &[])?;
        Ok(self.pool.change(&request, Duration::ZERO, Connection::integer)? == 1)
    }

    fn wait(&self, keys: &[&str], timeout: Duration) -> Result<bool> {
        let check = list_request(op::CHECK, keys)?;
        let present = |connection: &mut Connection| {
            Ok((connection.send(&check)?.array()? == [READY]).then_some(()))
        };
        Ok(self.retry_when_present(keys, timeout, || self.pool.read(present))?.is_some())
    }

    fn keys(&self) -> Result<Vec<String>> {
        let raw = self.pool.read(|connection| {
            let count = connection.send(&[op::LIST_KEYS])?.integer()?;
            (0..count).map(|_| connection.value()).collect::<io::Result<Vec<_>>>()
        })?;
        Ok(user_keys(raw.iter()))
    }

    fn queue_push(&self, key: &str, item: &[u8]) -> Result<()> {
        self.write(&request(op::QUEUE_PUSH, key, &[item])?)
    }

    fn queue_pop(&self, key: &str, timeout: Duration) -> Result<Option<Vec<u8>>> {
        let pop = request(op::QUEUE_POP, key, &[])?;
        let item = |connection: &mut Connection| {
            let queue_len = connection.integer()?;
            if queue_len > 0 { connection.value().map(Some) } else { Ok(None) }
        };
        self.retry_when_present(&[key], timeout, || self.pool.change(&pop, Duration::ZERO, item))
    }

    fn queue_len(&self, key: &str) -> Result<usize> {
        let request = request(op::QUEUE_LEN, key, &[])?;
        self.pool.read(|connection| Ok(connection.send(&request)?.integer()?.max(0) as usize))
    }

    fn multi_get(&self, keys: &[&str]) -> Result<Vec<Option<Vec<u8>>>> {
        if !self.check(keys)? {
            return keys.iter().map(|key| self.get(key)).collect();
        }
        let request = list_request(op::MULTI_GET, keys)?;
        let values = self.pool.read(|connection| {
            connection.send(&request)?;
            keys.iter().map(|_| connection.value()).collect::<io::Result<Vec<_>>>()
        })?;
        let confirm = |(key, value): (&&str, Vec<u8>)| {
            if value.is_empty() { self.get(key) } else { Ok(Some(value)) }
        };
        keys.iter().zip(values).map(confirm).collect()
    }

    fn multi_set(&self, pairs: &[(&str, &[u8])]) -> Result<()> {
        check_pairs(pairs)?;
        let mut request = [&[op::MULTI_SET][..], &(pairs.len() as u64).to_ne_bytes()].concat();
        for (key, value) in pairs {
            put_key(&mut request, key);
            put_bytes(&mut request, value);
        }
        self.write(&request)
    }

    fn barrier(&self, key: &str, parties: usize, timeout: Duration) -> Result<bool> {
        let mut request = request(op::BARRIER, key, &[])?;
        request.extend(i64::try_from(parties).unwrap_or(i64::MAX).to_ne_bytes());
        let countdown = Countdown::start(timeout);
        self.pool.change(&request, timeout, |connection| connection.await_reply(countdown))
    }

    fn route(&self) -> Option<Route> {
        Some(self.route)
    }
}
