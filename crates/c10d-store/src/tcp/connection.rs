//! A client's connection: the greeting, and reads and writes under a time limit.

use std::io::{self, ErrorKind, IoSlice, Read};
use std::mem;
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use c10d_sys::countdown::Countdown;
use c10d_sys::host::SILENCE_LIMIT;
use c10d_sys::process::CloseOnFork;
use c10d_sys::stream::StdStream;
use c10d_sys::tcp;
use c10d_sys::tls::{Side, Tls};
use socket2::{Domain, SockRef, Socket, Type};

use super::Access;
use super::protocol::{
    CANCELLED, CHALLENGE, HELLO, MAGIC, PROOF_LABEL, REFUSAL, Ticket, WELCOME, is_answered,
    is_change, op,
};

/// Follows a request that has no reply. Its echo proves that the request was applied.
const PING: [u8; 5] = [op::PING, b'p', b'i', b'n', b'g'];
/// The longest that one system call blocks, so that a [`Countdown`] keeps running.
const SLICE: Duration = Duration::from_millis(500);

/// What one of our servers tells a new connection.
#[derive(Clone, Copy, Debug)]
pub(super) struct Welcome {
    pub(super) server: u128,
    connection: u64,
}

/// A connection between two requests.
#[derive(Debug)]
pub(super) struct Idle {
    stream: StdStream,
    welcome: Option<Welcome>,
    /// How many changes have been sent on it.
    changes: u64,
}

impl Idle {
    /// Whether nothing has come since the last reply: no reset, no end and no byte.
    pub(super) fn is_sound(&self) -> bool {
        let socket = self.stream.socket();
        let peek = || {
            socket.set_nonblocking(true)?;
            let peeked = socket.peek(&mut [0]);
            socket.set_nonblocking(false).and(peeked)
        };
        peek().is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
    }

    /// Takes it into use, for an exchange that must end within `limit`.
    pub(super) fn engage(self, limit: Duration) -> Connection {
        Connection { idle: self, limit, countdown: Countdown::start(limit), has_cancelled: false }
    }
}

/// A connection that a thread is using.
#[derive(Debug)]
pub(super) struct Connection {
    idle: Idle,
    limit: Duration,
    countdown: Countdown,
    /// Whether the request under way was sent together with its cancellation.
    has_cancelled: bool,
}

/// Whether a connection's time limit has passed, as opposed to the kernel having given it up.
pub(super) fn is_late(error: &io::Error) -> bool {
    error.kind() == ErrorKind::TimedOut && error.raw_os_error().is_none()
}

fn closed() -> io::Error {
    io::Error::new(ErrorKind::UnexpectedEof, "the connection was closed")
}

impl Connection {
    /// Connects to a server that may be anyone's. PyTorch's has no TLS, and meets a handshake with
    /// silence or hangs up. So in those cases this asks in the clear who is there.
    pub(super) fn open_unknown(
        address: SocketAddr,
        access: &Access,
        limit: Duration,
    ) -> io::Result<Self> {
        use ErrorKind::*;
        let mut connection = Self::dial(address, access.tls.as_ref(), limit)?;
        let countdown = mem::replace(&mut connection.countdown, Countdown::start(SLICE));
        let handshake = connection.handshake();
        connection.countdown = countdown;
        match handshake {
            Err(error) if matches!(error.kind(), TimedOut | UnexpectedEof | ConnectionReset) => {
                match Self::open(address, access, None, countdown.left()) {
                    Err(error) if error.kind() != PermissionDenied => connection.handshake()?,
                    plain => return plain,
                }
            }
            outcome => outcome?,
        }
        connection.idle.welcome = connection.greet(access)?;
        Ok(connection)
    }

    pub(super) fn open(
        address: SocketAddr,
        access: &Access,
        tls: Option<&Tls>,
        limit: Duration,
    ) -> io::Result<Self> {
        let mut connection = Self::dial(address, tls, limit)?;
        connection.handshake()?;
        connection.idle.welcome = connection.greet(access)?;
        Ok(connection)
    }

    fn handshake(&self) -> io::Result<()> {
        if self.idle.stream.is_encrypted() {
            self.retry_in_time(&mut |stream, left| {
                stream.socket().set_write_timeout(left)?;
                stream.socket().set_read_timeout(left)?;
                stream.try_handshake().map(|()| 0)
            })?;
        }
        Ok(())
    }

    fn dial(address: SocketAddr, tls: Option<&Tls>, limit: Duration) -> io::Result<Self> {
        let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
        let stream = StdStream::new(CloseOnFork::new(TcpStream::from(socket)), tls, Side::Caller)?;
        tcp::tune(&stream)?;
        tcp::set_outage_limit(&stream, Some(SILENCE_LIMIT))?;
        let connection = Idle { stream, welcome: None, changes: 0 }.engage(limit);
        match SockRef::from(&connection.idle.stream).connect_timeout(&address.into(), SLICE) {
            // The kernel goes on connecting, and the first write waits for that.
            Err(error) if is_late(&error) => {}
            outcome => outcome?,
        }
        Ok(connection)
    }

    fn greet(&mut self, Access { secret, tls }: &Access) -> io::Result<Option<Welcome>> {
        // In one write: PyTorch's server drops a client whose `VALIDATE` arrives in pieces.
        let greeting = [&[op::VALIDATE][..], &MAGIC.to_ne_bytes(), &[op::PING], &HELLO].concat();
        let mut reply = self.write(&greeting)?.array()?;
        let refused = |reason: &str| {
            Err(io::Error::new(
                ErrorKind::PermissionDenied,
                format!("it refused this client: {reason}"),
            ))
        };
        if tls.is_some() && !self.idle.stream.is_encrypted() {
            match reply {
                // It does have TLS, and was only slow to show it.
                REFUSAL => return Err(closed()),
                CHALLENGE | WELCOME => {
                    let problem = "it has no TLS, which this process demands; give both C10D_TLS_CA, C10D_TLS_CERT and C10D_TLS_KEY";
                    return Err(io::Error::new(ErrorKind::PermissionDenied, problem));
                }
                _ => {}
            }
        }
        if reply == CHALLENGE {
            if !secret.is_set() {
                return refused("it has a C10D_SECRET and this process has none");
            }
            let nonce: [u8; 16] = self.array()?;
            reply = self.write(&secret.prove(&[PROOF_LABEL, &nonce]))?.array()?;
        }
        match reply {
            REFUSAL => refused(&String::from_utf8_lossy(&self.value()?)),
            WELCOME => Ok(Some(Welcome {
                server: u128::from_ne_bytes(self.array()?),
                connection: u64::from_ne_bytes(self.array()?),
            })),
            HELLO => Ok(None),
            _ => Err(io::Error::other("what listens there is not a store")),
        }
    }

    pub(super) fn release(self) -> Idle {
        self.idle
    }

    pub(super) fn welcome(&self) -> Option<Welcome> {
        self.idle.welcome
    }

    pub(super) fn local_addr(&self) -> io::Result<SocketAddr> {
        self.idle.stream.socket().local_addr()
    }

    /// The ticket for the next change, if the server keeps a ledger.
    pub(super) fn ticket(&self) -> Option<Ticket> {
        let connection = self.idle.welcome?.connection;
        Some(Ticket { connection, changes_before: self.idle.changes })
    }

    /// Repeats `step` across signals until it succeeds or time is up.
    fn retry_in_time(
        &self,
        step: &mut dyn FnMut(&StdStream, Option<Duration>) -> io::Result<usize>,
    ) -> io::Result<usize> {
        loop {
            let left = self.countdown.left();
            if left.is_zero() {
                return Err(io::Error::new(ErrorKind::TimedOut, "it did not answer in time"));
            }
            match step(&self.idle.stream, Some(left.min(SLICE))) {
                Err(error)
                    if matches!(error.kind(), ErrorKind::Interrupted | ErrorKind::WouldBlock) => {}
                outcome => return outcome,
            }
        }
    }

    fn write(&mut self, mut bytes: &[u8]) -> io::Result<&mut Self> {
        while !bytes.is_empty() {
            let sent = self.retry_in_time(&mut |stream, left| {
                stream.socket().set_write_timeout(left)?;
                stream.send(&[IoSlice::new(bytes)])
            })?;
            bytes = &bytes[sent..];
        }
        Ok(self)
    }

    /// Sends one request. If it has no reply of its own, an
    /// [acknowledgement](Self::acknowledgement) comes.
    pub(super) fn send(&mut self, request: &[u8]) -> io::Result<&mut Self> {
        self.idle.changes += u64::from(is_change(request[0]));
        if is_answered(request[0]) {
            self.write(request)
        } else {
            self.write(&[request, &PING].concat())
        }
    }

    /// Sends a barrier that must not wait, with its cancellation in the same write. The server then
    /// answers both before another party, which the barrier may release, can stop it.
    pub(super) fn send_cancelled(&mut self, barrier: &[u8]) -> io::Result<&mut Self> {
        self.has_cancelled = true;
        self.send(&[barrier, &[op::CANCEL_WAIT]].concat())
    }

    /// Asks what became of a request on a connection that broke, and returns the
    /// [`outcome`](super::protocol::outcome).
    pub(super) fn settle(&mut self, ticket: Ticket) -> io::Result<u8> {
        let fields = [ticket.connection, ticket.changes_before].map(u64::to_ne_bytes);
        let [outcome] = self.send(&[&[op::SETTLE], fields.as_flattened()].concat())?.array()?;
        Ok(outcome)
    }

    /// Has an [acknowledgement](Self::acknowledgement) come.
    pub(super) fn ping(&mut self) -> io::Result<&mut Self> {
        self.send(&PING)
    }

    pub(super) fn acknowledgement(&mut self) -> io::Result<()> {
        self.array::<4>().map(drop)
    }

    pub(super) fn array<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        let mut array = [0; N];
        self.read_exact(&mut array)?;
        Ok(array)
    }

    pub(super) fn integer(&mut self) -> io::Result<i64> {
        self.array().map(i64::from_ne_bytes)
    }

    /// Reads a value. Memory grows with the bytes that arrive, not with the length that is claimed.
    pub(super) fn value(&mut self) -> io::Result<Vec<u8>> {
        let len = u64::from_ne_bytes(self.array()?);
        let mut bytes = Vec::new();
        self.take(len).read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    /// Awaits a reply that may never come, and cancels its request when `countdown` is over. Tells
    /// whether the reply came.
    pub(super) fn await_reply(&mut self, countdown: Countdown) -> io::Result<bool> {
        if !mem::take(&mut self.has_cancelled) {
            self.countdown = countdown;
            let reply = self.array::<1>();
            self.countdown = Countdown::start(self.limit);
            match reply {
                Err(error) if is_late(&error) => self.send(&[op::CANCEL_WAIT])?,
                reply => return reply.map(|_| true),
            };
        }
        // A reply that was on its way comes before the confirmation.
        let came = self.array()? != [CANCELLED];
        if came {
            self.array::<1>()?;
        }
        Ok(came)
    }
}

impl Read for Connection {
    /// Only replies are read, so the end of the stream is an error.
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.retry_in_time(&mut |stream, left| {
            stream.socket().set_read_timeout(left)?;
            stream.recv(buffer)
        })?;
        if len == 0 && !buffer.is_empty() { Err(closed()) } else { Ok(len) }
    }
}
