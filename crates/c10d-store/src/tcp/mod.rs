//! The TCP store.

mod client;
mod connection;
mod contents;
mod dial;
mod ledger;
mod pool;
mod protocol;
mod server;
mod session;

use std::path::PathBuf;
use std::time::Duration;

use c10d_core::{Error, Result};
use c10d_sys::process::DEFAULT_STACK_SIZE;
use c10d_sys::secret::Secret;
use c10d_sys::tls::{self, Tls};

pub use self::client::TcpStore;
pub use self::server::TcpStoreServer;
use crate::table::DEFAULT_CAPACITY;

/// Settings for [`TcpStore::connect`] and [`TcpStoreServer::bind`].
#[derive(Clone, Debug)]
#[must_use]
pub struct TcpStoreOptions {
    timeout: Duration,
    secret: Secret,
    tls: Option<tls::Files>,
    capacity: usize,
    stack_size: usize,
}

impl Default for TcpStoreOptions {
    fn default() -> Self {
        Self {
            timeout: Duration::from_secs(300),
            secret: Secret::default(),
            tls: None,
            capacity: DEFAULT_CAPACITY,
            stack_size: DEFAULT_STACK_SIZE,
        }
    }
}

impl TcpStoreOptions {
    /// How long a client tries to connect, and waits for each answer, also across broken
    /// connections. The default is 5 minutes.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// A key that a server demands proof of, and a client proves when asked. PyTorch's clients
    /// cannot give that proof. It encrypts nothing; [`tls`](Self::tls) does.
    pub fn secret(self, secret: impl AsRef<[u8]>) -> Self {
        Self { secret: Secret::new(secret.as_ref()), ..self }
    }

    /// Mutual TLS, with the PEM files of the authority, and of this process's certificate and key.
    /// It needs the cargo feature `tls` of `c10d`. A server then refuses PyTorch's clients. A client
    /// refuses a server of ours that has no TLS, but talks to PyTorch's in the clear, and warns.
    pub fn tls(
        self,
        authority: impl Into<PathBuf>,
        certificate: impl Into<PathBuf>,
        key: impl Into<PathBuf>,
    ) -> Self {
        self.tls_files(Some(tls::Files {
            authority: authority.into(),
            certificate: certificate.into(),
            key: key.into(),
        }))
    }

    #[doc(hidden)]
    pub fn tls_files(self, tls: Option<tls::Files>) -> Self {
        Self { tls, ..self }
    }

    /// How many bytes a server holds at most. The default is 4 GiB.
    pub fn capacity(self, bytes: usize) -> Self {
        Self { capacity: bytes, ..self }
    }

    /// The stack size of a server's thread: 2 MiB by default, and at least 256 KiB.
    pub fn stack_size(self, bytes: usize) -> Self {
        Self { stack_size: bytes, ..self }
    }

    #[doc(hidden)]
    pub fn time_limit(&self) -> Duration {
        self.timeout
    }

    fn access(&self) -> Result<Access> {
        Ok(Access {
            secret: self.secret.clone(),
            tls: self.tls.as_ref().map(load_tls).transpose()?,
        })
    }
}

/// What a server demands of its clients, and a client shows.
#[derive(Clone, Debug)]
struct Access {
    secret: Secret,
    tls: Option<Tls>,
}

/// Reads and checks the certificates.
#[doc(hidden)]
pub fn load_tls(files: &tls::Files) -> Result<Tls> {
    Tls::load(files).map_err(|error| {
        let message = format!("cannot use TLS: {error}");
        match error.kind() {
            std::io::ErrorKind::Unsupported => Error::unavailable(message),
            _ => Error::config(message),
        }
    })
}

/// The server's request parser, for fuzzing. Returns the number of requests in `bytes`.
#[doc(hidden)]
pub fn parse_requests(bytes: &[u8]) -> usize {
    protocol::parse_all(bytes)
}
