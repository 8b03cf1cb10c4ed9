//! A client's connections, and carrying a request on when the one that it is using breaks.

use std::time::Duration;
use std::{io, thread};

use c10d_core::{Error, Result};
use parking_lot::Mutex;

use super::TcpStoreOptions;
use super::connection::{Connection, Idle, is_late};
use super::dial::{MIN_REPLY_TIMEOUT, PAUSES, Server, is_final, is_silence};
use super::protocol::{Ticket, is_answered, op, outcome};
use c10d_sys::countdown::Countdown;
use c10d_sys::host::SILENCE_LIMIT;

/// How often a read is tried on a server without a ledger. Such a server hangs up on a request
/// that it does not know, and that looks like any other broken connection.
const BLIND_TRIES: usize = 5;

#[derive(Debug)]
pub(super) struct Pool {
    pub(super) server: Server,
    pub(super) options: TcpStoreOptions,
    idle: Mutex<Vec<Idle>>,
}

/// What is known of a request across the connections that it is tried on.
#[derive(Default)]
struct Progress {
    /// Names the latest try, if the server keeps a ledger.
    ticket: Option<Ticket>,
    /// Whether the latest try may have changed the store.
    is_in_doubt: bool,
}

/// Why a try gave no result.
enum Setback {
    Broken(io::Error),
    Refused(String),
    Forgotten,
}

impl From<io::Error> for Setback {
    fn from(error: io::Error) -> Self {
        Self::Broken(error)
    }
}

impl Progress {
    /// Finds out what became of the latest try. If it has run, its reply comes on `connection`.
    fn has_run(&mut self, connection: &mut Connection) -> Result<bool, Setback> {
        let Some(ticket) = self.ticket else { return Ok(false) };
        match connection.settle(ticket)? {
            outcome::RAN => return Ok(true),
            outcome::REFUSED => {
                return Err(Setback::Refused(String::from_utf8_lossy(&connection.value()?).into()));
            }
            outcome::NOT_RUN => {}
            _ if self.is_in_doubt => return Err(Setback::Forgotten),
            _ => {}
        }
        *self = Self::default();
        Ok(false)
    }
}

impl Pool {
    pub(super) fn new(server: Server, first: Connection, options: TcpStoreOptions) -> Self {
        Self { server, options, idle: Mutex::new(vec![first.release()]) }
    }

    /// Runs an exchange that changes nothing, from the start again if its connection breaks.
    pub(super) fn read<T>(&self, exchange: impl Fn(&mut Connection) -> io::Result<T>) -> Result<T> {
        self.persist(Duration::ZERO, |connection, progress| {
            progress.has_run(connection)?;
            progress.ticket =
                connection.ticket().map(|ticket| Ticket { changes_before: u64::MAX, ..ticket });
            Ok(exchange(connection)?)
        })
    }

    /// Runs a request at most once, and reads its `reply`, which the server may hold back for as
    /// long as `wait`.
    pub(super) fn change<T>(
        &self,
        request: &[u8],
        wait: Duration,
        reply: impl Fn(&mut Connection) -> io::Result<T>,
    ) -> Result<T> {
        let opcode = request[0];
        self.persist(wait, |connection, progress| {
            if !progress.has_run(connection)? {
                *progress = Progress { ticket: connection.ticket(), is_in_doubt: true };
                if opcode == op::BARRIER && wait.is_zero() {
                    connection.send_cancelled(request)?;
                } else {
                    connection.send(request)?;
                }
            } else if !is_answered(opcode) {
                connection.ping()?;
            }
            Ok(reply(connection)?)
        })
    }

    /// Sends a `wait`, and returns when it is answered, `countdown` is over or the connection
    /// breaks. In each case the caller has to look at the store again.
    pub(super) fn doze(&self, wait: &[u8], countdown: Countdown) -> Result<()> {
        let idle = self.take(self.reply_timeout()).map_err(|error| self.lost(error, false))?;
        let mut connection = idle.engage(self.reply_timeout());
        match connection.send(wait).and_then(|connection| connection.await_reply(countdown)) {
            Ok(_) => self.idle.lock().push(connection.release()),
            Err(error) if is_late(&error) => return Err(self.lost(error, false)),
            Err(error) if is_silence(&error) => {
                let idle =
                    self.redial(MIN_REPLY_TIMEOUT).map_err(|error| self.lost(error, false))?;
                self.idle.lock().push(idle);
            }
            Err(_) => {}
        }
        Ok(())
    }

    fn reply_timeout(&self) -> Duration {
        self.options.timeout.max(MIN_REPLY_TIMEOUT)
    }

    fn redial(&self, patience: Duration) -> io::Result<Idle> {
        self.server.redial(patience.min(SILENCE_LIMIT))
    }

    /// An idle connection that is still sound, or else a new one, for which it tries for `patience`.
    fn take(&self, patience: Duration) -> io::Result<Idle> {
        let sound = std::iter::from_fn(|| self.idle.lock().pop()).find(Idle::is_sound);
        sound.map_or_else(|| self.redial(patience), Ok)
    }

    /// Tries a request on one connection after another, for as long as that is safe and time is
    /// left. A connection on which a try fails is out of step, and is not used again.
    fn persist<T>(
        &self,
        wait: Duration,
        try_on: impl Fn(&mut Connection, &mut Progress) -> Result<T, Setback>,
    ) -> Result<T> {
        let countdown = Countdown::start(wait.saturating_add(self.reply_timeout()));
        let limit = || countdown.left().clamp(MIN_REPLY_TIMEOUT, self.reply_timeout());
        let mut progress = Progress::default();
        let mut pauses = PAUSES;
        let mut tries = 0;
        let mut next = self.take(limit());
        loop {
            let idle = next.map_err(|error| self.lost(error, progress.is_in_doubt))?;
            let mut connection = idle.engage(limit());
            let error = match try_on(&mut connection, &mut progress) {
                Ok(value) => {
                    self.idle.lock().push(connection.release());
                    return Ok(value);
                }
                Err(Setback::Broken(error)) => error,
                Err(Setback::Refused(reason)) => {
                    self.idle.lock().push(connection.release());
                    return Err(self.unavailable(&format!("refused a request: {reason}")));
                }
                Err(Setback::Forgotten) => {
                    return Err(self.unavailable(
                        "has forgotten a connection that broke, so the request may or may not have run",
                    ));
                }
            };
            drop(connection);
            tries += 1;
            let is_blind = !self.server.keeps_ledger();
            if is_late(&error) || countdown.is_over() {
                return Err(self.lost(error, progress.is_in_doubt));
            }
            if is_blind && progress.is_in_doubt {
                return Err(self.unavailable(&format!(
                    "gave no answer to a request, which may or may not have run: {error}"
                )));
            }
            if is_blind && tries == BLIND_TRIES {
                return Err(self.unavailable(&format!(
                    "gave no answer to a request that was sent {tries} times: {error}"
                )));
            }
            tracing::debug!("a connection to the store at {} broke: {error}", self.server.address);
            thread::sleep(pauses.advance());
            // If the kernel gave the connection up, the host has had its time already.
            next = self.redial(if is_silence(&error) { MIN_REPLY_TIMEOUT } else { limit() });
        }
    }

    fn unavailable(&self, what: &str) -> Error {
        Error::unavailable(format!("the store at {} {what}", self.server.address))
    }

    fn lost(&self, error: io::Error, is_in_doubt: bool) -> Error {
        let address = self.server.address;
        let during =
            if is_in_doubt { " during a request that may or may not have run" } else { "" };
        if is_final(&error) {
            Error::io(format!("cannot use the store at {address}{during}"), error)
        } else {
            Error::unavailable(format!("lost the store at {address}{during}: {error}"))
        }
    }
}
