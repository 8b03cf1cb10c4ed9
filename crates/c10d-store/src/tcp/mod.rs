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

use std::time::Duration;

use c10d_sys::process::DEFAULT_STACK_SIZE;
use c10d_sys::secret::Secret;

pub use self::client::TcpStore;
pub use self::server::TcpStoreServer;
use crate::table::DEFAULT_CAPACITY;

/// Settings for [`TcpStore::connect`] and [`TcpStoreServer::bind`].
#[derive(Clone, Debug)]
#[must_use]
pub struct TcpStoreOptions {
    timeout: Duration,
    secret: Secret,
    capacity: usize,
    stack_size: usize,
}

impl Default for TcpStoreOptions {
    fn default() -> Self {
        Self {
            timeout: Duration::from_secs(300),
            secret: Secret::default(),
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
    /// cannot give that proof. The traffic is not encrypted.
    pub fn secret(self, secret: impl AsRef<[u8]>) -> Self {
        Self { secret: Secret::new(secret.as_ref()), ..self }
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
}

/// The server's request parser, for fuzzing. Returns the number of requests in `bytes`.
#[doc(hidden)]
pub fn parse_requests(bytes: &[u8]) -> usize {
    protocol::parse_all(bytes)
}
