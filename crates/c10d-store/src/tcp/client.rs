//! The client. It blocks the calling thread, and needs no runtime.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fmt, thread};

use c10d_core::process::{self, Private};
use c10d_core::{Error, Result, Route, Store};
use parking_lot::Mutex;

use super::protocol::{CANCELLED, CHALLENGE, MAGIC, PROOF_LABEL, READY, REFUSAL, op, put_bytes};
use super::{TcpStoreOptions, TcpStoreServer};
use crate::table::check_request;

const PING: [u8; 5] = [op::PING, b'p', b'i', b'n', b'g'];
/// How long one attempt to connect may take, so that a dead address does not hide the next.
const ATTEMPT_LIMIT: Duration = Duration::from_secs(10);
/// The least time that a server gets to answer, however short the timeout.
const LEAST_PATIENCE: Duration = Duration::from_secs(2);
/// The first and the longest pause between attempts.
const PAUSES: (Duration, Duration) = (Duration::from_millis(2), Duration::from_millis(500));

/// A client of a [`TcpStoreServer`], or of PyTorch's `TCPStore`.
///
/// Threads may share it: each concurrent request gets a connection of its own.
#[derive(Debug)]
pub struct TcpStore {
    address: SocketAddr,
    route: Route,
    options: TcpStoreOptions,
    idle: Mutex<Vec<Connection>>,
    /// The server, if it should run for as long as this client exists.
    server: Option<Arc<TcpStoreServer>>,
}

impl TcpStore {
    /// Connects, and keeps trying until the timeout if the server is not up yet.
    ///
    /// # Errors
    ///
    /// [`Error::Unavailable`] if the timeout passes, and [`Error::Io`] if the server refuses this
    /// client or no descriptor is left.
    pub fn connect(
        address: impl ToSocketAddrs + fmt::Debug,
        options: &TcpStoreOptions,
    ) -> Result<Self> {
        let (started, mut pause) = (Instant::now(), PAUSES.0);
        loop {
            let left = options.timeout.saturating_sub(started.elapsed());
            let error = match Self::try_connect(
                &address,
                options,
                left.clamp(LEAST_PATIENCE, ATTEMPT_LIMIT),
            ) {
                Ok(store) => return Ok(store),
                Err(error) => error,
            };
            if is_final(&error) {
                return Err(Error::io(format!("cannot use the store at {address:?}"), error));
            }
            if left.is_zero() {
                return Err(Error::unavailable(format!(
                    "cannot reach a store at {address:?} within {:?}: {error}",
                    options.timeout
                )));
            }
            thread::sleep(pause.min(left));
            pause = pause.mul_f32(1.5).min(PAUSES.1);
        }
    }

    /// Keeps `server` running until this client is dropped.
    #[doc(hidden)]
    pub fn hosting(mut self, server: Option<Arc<TcpStoreServer>>) -> Self {
        self.server = server;
        self
    }

    fn try_connect(
        address: &impl ToSocketAddrs,
        options: &TcpStoreOptions,
        limit: Duration,
    ) -> io::Result<Self> {
        let mut failure = io::Error::other("the name has no address");
        for address in address.to_socket_addrs()? {
            match Connection::open(address, options, limit) {
                Ok(connection) => {
                    let route = Route::new(
                        connection.stream.local_addr()?.ip().to_canonical(),
                        address.ip().to_canonical(),
                    );
                    return Ok(Self {
                        address,
                        route,
                        options: options.clone(),
                        idle: Mutex::new(vec![connection]),
                        server: None,
                    });
                }
                Err(error) if is_final(&error) => return Err(error),
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }

    /// Runs one exchange. A connection that fails is out of step, and is not used again.
    fn exchange<T>(&self, exchange: impl FnOnce(&mut Connection) -> io::Result<T>) -> Result<T> {
        let idle = self.idle.lock().pop();
        let outcome = idle
            .map_or_else(|| Connection::open(self.address, &self.options, ATTEMPT_LIMIT), Ok)
            .and_then(|mut connection| {
                connection.allow(self.options.timeout.max(LEAST_PATIENCE));
                let value = exchange(&mut connection)?;
                self.idle.lock().push(connection);
                Ok(value)
            });
        outcome.map_err(|error| match error.kind() {
            _ if is_final(&error) => Error::io(format!("cannot use the store at {}", self.address), error),
            ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset | ErrorKind::BrokenPipe => Error::unavailable(format!(
                "the store at {} closed the connection: it has stopped, is full, or was asked to add to something that is not a number",
                self.address
            )),
            _ => Error::unavailable(format!("lost the store at {}: {error}", self.address)),
        })
    }

    /// Sends a request that has no reply, and a ping whose echo proves that it was applied.
    fn write(&self, opcode: u8, key: &str, value: &[u8]) -> Result<()> {
        let request = [&request(opcode, key, &[value])?[..], &PING].concat();
        self.exchange(|connection| connection.send(&request)?.array::<4>().map(drop))
    }
}

fn is_final(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::PermissionDenied | ErrorKind::InvalidInput)
        || process::is_out_of_descriptors(error)
}

/// PyTorch's client puts a slash before every key.
fn put_key(request: &mut Vec<u8>, key: &str) {
    put_bytes(request, format!("/{key}").as_bytes());
}

fn request(opcode: u8, key: &str, values: &[&[u8]]) -> Result<Vec<u8>> {
    check_request(&[key], values)?;
    let mut request = vec![opcode];
    put_key(&mut request, key);
    values.iter().for_each(|value| put_bytes(&mut request, value));
    Ok(request)
}

fn list_request(opcode: u8, keys: &[&str]) -> Result<Vec<u8>> {
    check_request(keys, &[])?;
    let mut request = [&[opcode][..], &(keys.len() as u64).to_ne_bytes()].concat();
    keys.iter().for_each(|key| put_key(&mut request, key));
    Ok(request)
}

impl Store for TcpStore {
    fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        self.write(op::SET, key, value)
    }

    fn append(&self, key: &str, value: &[u8]) -> Result<()> {
        self.write(op::APPEND, key, value)
    }

    fn get(&self, key: &str) -> Result<Option<Vec<u8>>> {
        let (check, get) = (list_request(op::CHECK, &[key])?, request(op::GET, key, &[])?);
        // `GET` cannot say that a key is absent: servers answer with an empty value, or hang up.
        self.exchange(|connection| {
            if connection.send(&check)?.array()? != [READY] {
                return Ok(None);
            }
            let value = connection.send(&get)?.value()?;
            let deleted_meanwhile =
                value.is_empty() && connection.send(&check)?.array()? != [READY];
            Ok((!deleted_meanwhile).then_some(value))
        })
    }

    fn add(&self, key: &str, amount: i64) -> Result<i64> {
        let request = [&request(op::ADD, key, &[])?[..], &amount.to_ne_bytes()].concat();
        self.exchange(|connection| connection.send(&request)?.array().map(i64::from_ne_bytes))
    }

    fn compare_set(&self, key: &str, expected: &[u8], desired: &[u8]) -> Result<Vec<u8>> {
        let request = request(op::COMPARE_SET, key, &[expected, desired])?;
        self.exchange(|connection| connection.send(&request)?.value())
    }

    fn delete(&self, key: &str) -> Result<bool> {
        let request = request(op::DELETE, key, &[])?;
        self.exchange(|connection| Ok(i64::from_ne_bytes(connection.send(&request)?.array()?) == 1))
    }

    fn wait(&self, keys: &[&str], timeout: Duration) -> Result<bool> {
        let (wait, check) = (list_request(op::WAIT, keys)?, list_request(op::CHECK, keys)?);
        let (started, patience) = (Instant::now(), self.options.timeout.max(LEAST_PATIENCE));
        self.exchange(|connection| {
            loop {
                connection.send(&wait)?.allow(timeout.saturating_sub(started.elapsed()));
                let woken = connection.array::<1>();
                connection.allow(patience);
                match woken {
                    Ok(_) => {}
                    // A wake-up that was on its way comes before the confirmation.
                    Err(error) if error.kind() == ErrorKind::TimedOut => {
                        if connection.send(&[op::CANCEL_WAIT])?.array()? != [CANCELLED] {
                            connection.array::<1>()?;
                        }
                    }
                    Err(error) => return Err(error),
                }
                // PyTorch's server also wakes waiters after a compare-and-set that stored nothing.
                let present = connection.send(&check)?.array()? == [READY];
                if present || started.elapsed() >= timeout {
                    return Ok(present);
                }
            }
        })
    }

    fn route(&self) -> Option<Route> {
        Some(self.route)
    }
}

#[derive(Debug)]
struct Connection {
    stream: Private<TcpStream>,
    deadline: Option<Instant>,
}

impl Connection {
    fn open(address: SocketAddr, options: &TcpStoreOptions, limit: Duration) -> io::Result<Self> {
        let mut connection = Self {
            stream: Private::new(TcpStream::connect_timeout(&address, limit)?),
            deadline: None,
        };
        connection.stream.set_nodelay(true)?;
        connection.allow(limit);
        // In one write: PyTorch's server drops a client whose `VALIDATE` arrives in pieces.
        let mut reply = connection
            .send(&[&[op::VALIDATE][..], &MAGIC.to_ne_bytes(), &PING].concat())?
            .array()?;
        let refused = |reason: &str| {
            Err(io::Error::new(
                ErrorKind::PermissionDenied,
                format!("it refused this client: {reason}"),
            ))
        };
        if reply == CHALLENGE {
            if !options.secret.is_set() {
                return refused("it has a C10D_SECRET and this process has none");
            }
            let nonce: [u8; 16] = connection.array()?;
            reply = connection.send(&options.secret.prove(&[PROOF_LABEL, &nonce]))?.array()?;
        }
        match reply {
            REFUSAL => refused(&String::from_utf8_lossy(&connection.value()?)),
            echo if echo == PING[1..] => Ok(connection),
            _ => Err(io::Error::other("what listens there is not a store")),
        }
    }

    fn allow(&mut self, time: Duration) {
        self.deadline = Instant::now().checked_add(time);
    }

    /// Repeats `step` across signals until it succeeds or the deadline passes.
    fn patiently(
        &self,
        step: &mut dyn FnMut(&TcpStream, Option<Duration>) -> io::Result<usize>,
    ) -> io::Result<usize> {
        loop {
            let left =
                self.deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            if left == Some(Duration::ZERO) {
                return Err(io::Error::new(ErrorKind::TimedOut, "it did not answer in time"));
            }
            match step(&self.stream, left) {
                Err(error)
                    if matches!(error.kind(), ErrorKind::Interrupted | ErrorKind::WouldBlock) => {}
                outcome => return outcome,
            }
        }
    }

    fn send(&mut self, mut request: &[u8]) -> io::Result<&mut Self> {
        while !request.is_empty() {
            let sent = self.patiently(&mut |mut stream, left| {
                stream.set_write_timeout(left).and_then(|()| stream.write(request))
            })?;
            request = &request[sent..];
        }
        Ok(self)
    }

    fn array<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        let mut array = [0; N];
        self.read_exact(&mut array)?;
        Ok(array)
    }

    /// Memory grows with the bytes that arrive, not with the length that is claimed.
    fn value(&mut self) -> io::Result<Vec<u8>> {
        let (len, mut bytes) = (u64::from_ne_bytes(self.array()?), Vec::new());
        if self.take(len).read_to_end(&mut bytes)? as u64 == len {
            Ok(bytes)
        } else {
            Err(ErrorKind::UnexpectedEof.into())
        }
    }
}

impl Read for Connection {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.patiently(&mut |mut stream, left| {
            stream.set_read_timeout(left).and_then(|()| stream.read(buffer))
        })
    }
}
