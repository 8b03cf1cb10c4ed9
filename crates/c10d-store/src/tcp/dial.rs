//! Connecting to a server, and connecting to the very same one again.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::thread;
use std::time::Duration;

use c10d_sys::countdown::Countdown;
use c10d_sys::process;
use c10d_sys::secret;
use c10d_sys::wait::Pauses;

use super::Access;
use super::connection::{Connection, Idle};
use super::protocol::{PROBE, op, put_bytes};

/// How long one attempt to connect may take, so that a dead address does not hide the next.
pub(super) const ATTEMPT_LIMIT: Duration = Duration::from_secs(10);
/// The least time that a server gets to answer, however short the timeout.
pub(super) const MIN_REPLY_TIMEOUT: Duration = Duration::from_secs(2);
/// How long a server may turn connections away before it counts as stopped.
const REFUSAL_LIMIT: Duration = Duration::from_secs(2);
/// The pauses between attempts to connect again.
pub(super) const PAUSES: Pauses = Pauses::new(Duration::from_millis(2), Duration::from_millis(200));

/// Each client adds 1 here. A PyTorch server that was given a world size waits for that count.
const WORKER_COUNT: &[u8] = b"init/";
/// Where the first client leaves a random value in a server that has no id. It is no user's key,
/// since those begin with a slash.
const MARK: &[u8] = b"c10d/mark";

/// The server that a client first connected to.
#[derive(Debug)]
pub(super) struct Server {
    pub(super) address: SocketAddr,
    identity: Identity,
    access: Access,
}

#[derive(Debug, PartialEq, Eq)]
enum Identity {
    /// What one of our servers says in its welcome.
    Id(u128),
    /// What any other has under [`MARK`].
    Mark(Vec<u8>),
}

/// Whether trying again cannot help.
pub(super) fn is_final(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::PermissionDenied | ErrorKind::InvalidInput)
        || process::is_out_of_descriptors(error)
}

/// Whether nothing was heard from the server's host, so that the server may well be running.
pub(super) fn is_silence(error: &io::Error) -> bool {
    use ErrorKind::*;
    matches!(error.kind(), TimedOut | HostUnreachable | NetworkUnreachable | NetworkDown)
}

fn compare_set_mark(expected: &[u8], desired: &[u8]) -> Vec<u8> {
    let mut request = vec![op::COMPARE_SET];
    for field in [MARK, expected, desired] {
        put_bytes(&mut request, field);
    }
    request
}

impl Server {
    /// One attempt at a client's first connection.
    pub(super) fn meet(
        address: SocketAddr,
        access: &Access,
        limit: Duration,
    ) -> io::Result<(Self, Connection)> {
        let mut count_worker = vec![op::ADD];
        put_bytes(&mut count_worker, WORKER_COUNT);
        count_worker.extend(1i64.to_ne_bytes());

        let mut connection = Connection::open_unknown(address, access, limit)?;
        let identity = match connection.welcome() {
            Some(welcome) => {
                connection.send(&count_worker)?;
                Identity::Id(welcome.server)
            }
            None => {
                let mark = compare_set_mark(b"", format!("{:032x}", secret::nonce()?).as_bytes());
                Identity::Mark(connection.send(&mark)?.send(&count_worker)?.value()?)
            }
        };
        connection.integer()?;
        Ok((Self { address, identity, access: access.clone() }, connection))
    }

    /// Whether it can tell what became of a request whose connection broke.
    pub(super) fn keeps_ledger(&self) -> bool {
        matches!(self.identity, Identity::Id(_))
    }

    /// Whether TLS was asked for, but the server is PyTorch's.
    pub(super) fn declines_tls(&self) -> bool {
        self.access.tls.is_some() && !self.keeps_ledger()
    }

    /// Connects again. It keeps trying for `patience` while the host is silent, and for
    /// [`REFUSAL_LIMIT`] while connections are turned away.
    pub(super) fn redial(&self, patience: Duration) -> io::Result<Idle> {
        let silence = Countdown::start(patience);
        let mut refusals = None;
        let mut pauses = PAUSES;
        loop {
            let limit = silence.left().clamp(MIN_REPLY_TIMEOUT, ATTEMPT_LIMIT);
            match self.identify(limit) {
                Ok((identity, idle)) if identity == self.identity => return Ok(idle),
                Ok(_) => {
                    return Err(io::Error::other(
                        "another server has taken its place, and has none of its keys",
                    ));
                }
                Err(error) if is_final(&error) => return Err(error),
                Err(error) if is_silence(&error) => {
                    if silence.is_over() {
                        return Err(error);
                    }
                }
                Err(error) => {
                    if refusals.get_or_insert(Countdown::start(REFUSAL_LIMIT)).is_over() {
                        return Err(io::Error::other(format!(
                            "it has taken no connection for {REFUSAL_LIMIT:?}: {error}"
                        )));
                    }
                }
            }
            thread::sleep(pauses.advance());
        }
    }

    /// Connects to whatever server is at the address now, and changes nothing in it.
    fn identify(&self, limit: Duration) -> io::Result<(Identity, Idle)> {
        let tls = self.access.tls.as_ref().filter(|_| self.keeps_ledger());
        let mut connection = Connection::open(self.address, &self.access, tls, limit)?;
        let identity = match connection.welcome() {
            Some(welcome) => Identity::Id(welcome.server),
            None => Identity::Mark(connection.send(&compare_set_mark(PROBE, PROBE))?.value()?),
        };
        Ok((identity, connection.release()))
    }
}
