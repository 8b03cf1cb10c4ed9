//! The stores through which the ranks of a job find each other.
//!
//! [`TcpStore`] and [`TcpStoreServer`] speak the protocol of PyTorch's `TCPStore`, and
//! [`FileStore`] shares its file with PyTorch's. [`MemoryStore`] serves ranks that are threads of
//! one process, and [`PrefixStore`] shares one store between jobs.

mod file;
mod memory;
mod prefix;
mod table;
mod tcp;

pub use c10d_core::{Route, Store};
pub use file::FileStore;
pub use memory::MemoryStore;
pub use prefix::PrefixStore;
pub use tcp::{TcpStore, TcpStoreOptions, TcpStoreServer};
#[doc(hidden)]
pub use tcp::{load_tls, parse_requests};
