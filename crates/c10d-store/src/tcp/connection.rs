//! A client's connection: the greeting, and reads and writes under a deadline.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use c10d_sys::process::CloseOnFork;

use super::TcpStoreOptions;
use super::protocol::{CANCELLED, CHALLENGE, MAGIC, PROOF_LABEL, REFUSAL, op};

pub(super) const PING: [u8; 5] = [op::PING, b'p', b'i', b'n', b'g'];

#[derive(Debug)]
pub(super) struct Connection {
    stream: CloseOnFork<TcpStream>,
    deadline: Option<Instant>,
}

impl Connection {
    pub(super) fn open(
        address: SocketAddr,
        options: &TcpStoreOptions,
        limit: Duration,
    ) -> io::Result<Self> {
        let mut connection = Self {
            stream: CloseOnFork::new(TcpStream::connect_timeout(&address, limit)?),
            deadline: None,
        };
        connection.stream.set_nodelay(true)?;
        connection.set_timeout(limit);
        // In one write: PyTorch's server drops a client whose `VALIDATE` arrives in pieces.
        let greeting = [&[op::VALIDATE][..], &MAGIC.to_ne_bytes(), &PING].concat();
        let mut reply = connection.send(&greeting)?.array()?;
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
            let proof = options.secret.prove(&[PROOF_LABEL, &nonce]);
            reply = connection.send(&proof)?.array()?;
        }
        match reply {
            REFUSAL => refused(&String::from_utf8_lossy(&connection.value()?)),
            echo if echo == PING[1..] => Ok(connection),
            _ => Err(io::Error::other("what listens there is not a store")),
        }
    }

    /// Sets the deadline of all further reads and writes to `time` from now.
    pub(super) fn set_timeout(&mut self, time: Duration) {
        self.deadline = Instant::now().checked_add(time);
    }

    /// Repeats `step` across signals until it succeeds or the deadline passes.
    fn retry_until_deadline(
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

    pub(super) fn send(&mut self, mut request: &[u8]) -> io::Result<&mut Self> {
        while !request.is_empty() {
            let sent = self.retry_until_deadline(&mut |mut stream, left| {
                stream.set_write_timeout(left).and_then(|()| stream.write(request))
            })?;
            request = &request[sent..];
        }
        Ok(self)
    }

    pub(super) fn array<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        let mut array = [0; N];
        self.read_exact(&mut array)?;
        Ok(array)
    }

    pub(super) fn integer(&mut self) -> io::Result<i64> {
        self.array().map(i64::from_ne_bytes)
    }

    /// Sends a request whose reply may never come, and cancels it after `timeout`. Tells whether
    /// the reply came. Whatever follows on the connection must end within `reply_timeout`.
    pub(super) fn await_reply(
        &mut self,
        request: &[u8],
        timeout: Duration,
        reply_timeout: Duration,
    ) -> io::Result<bool> {
        self.send(request)?.set_timeout(timeout);
        let reply = self.array::<1>();
        self.set_timeout(reply_timeout);
        match reply {
            Err(error) if error.kind() == ErrorKind::TimedOut => {
                // A reply that was on its way comes before the confirmation.
                let came = self.send(&[op::CANCEL_WAIT])?.array()? != [CANCELLED];
                if came {
                    self.array::<1>()?;
                }
                Ok(came)
            }
            reply => reply.map(|_| true),
        }
    }

    pub(super) fn local_addr(&self) -> io::Result<SocketAddr> {
        self.stream.local_addr()
    }

    /// Reads a value. Memory grows with the bytes that arrive, not with the length that is claimed.
    pub(super) fn value(&mut self) -> io::Result<Vec<u8>> {
        let len = u64::from_ne_bytes(self.array()?);
        let mut bytes = Vec::new();
        if self.take(len).read_to_end(&mut bytes)? as u64 == len {
            Ok(bytes)
        } else {
            Err(ErrorKind::UnexpectedEof.into())
        }
    }
}

impl Read for Connection {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.retry_until_deadline(&mut |mut stream, left| {
            stream.set_read_timeout(left).and_then(|()| stream.read(buffer))
        })
    }
}
