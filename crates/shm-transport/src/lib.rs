//! Byte streams between processes of one Linux host, over shared memory.
//!
//! ```
//! use std::io::{Read, Write};
//!
//! use shm_transport::{Listener, Stream};
//!
//! let listener = Listener::bind()?;
//! let address = listener.local_addr().to_string(); // as in shm://00a3f; pass it to the other process
//!
//! let mut client = Stream::connect(&address.parse()?)?;
//! client.write_all(b"hello")?;
//! drop(client);
//!
//! let mut greeting = String::new();
//! listener.accept()?.read_to_string(&mut greeting)?;
//! assert_eq!(greeting, "hello");
//! # Ok::<(), std::io::Error>(())
//! ```
//!
//! Processes meet on an abstract UNIX socket whose name the kernel picks, and only if they run as
//! the same user; a [`Domain`] tells beforehand whether they can. They then share a sealed `memfd`
//! segment, which has no name and vanishes with the last process that maps it. Nothing read from it
//! is used as a length or index unchecked.
//!
//! While both sides are busy, bytes cross with no system call. A side that has waited for 100 µs
//! sleeps in the kernel, and at once if its last wait was long, so an idle stream uses no CPU. A
//! stream takes up to 512 KiB, and two descriptors on each side.
//!
//! # Features
//!
//! | Feature | Default | Adds |
//! |---|---|---|
//! | `shm` | yes | Everything here. Without it the crate is empty |
//! | `tokio` | no | The module `tokio` |
//! | `named-segments` | no | Segments in `/dev/shm` where `memfd_create` is denied. Both sides need it. Those cannot be sealed, so a peer could crash this process by shrinking one |

#![cfg(feature = "shm")]

mod address;
#[allow(clippy::missing_errors_doc, reason = "plumbing for our own crates")]
mod board;
#[allow(clippy::missing_errors_doc, reason = "plumbing for our own crates")]
mod connection;
mod domain;
mod doorbell;
#[allow(clippy::missing_errors_doc, reason = "plumbing for our own crates")]
mod handshake;
mod lifeline;
#[cfg(feature = "named-segments")]
mod named;
mod prefetch;
mod ring;
#[allow(clippy::missing_errors_doc, reason = "plumbing for our own crates")]
mod segment;
#[allow(clippy::missing_errors_doc, reason = "plumbing for our own crates")]
mod socket;
mod stream;
mod sync;

pub use address::Address;
pub use domain::Domain;
#[cfg(feature = "tokio")]
pub use stream::tokio;
pub use stream::{Listener, ReadHalf, Stream, WriteHalf};

/// Non-blocking building blocks, for event loops of our own. They may change in any release.
#[doc(hidden)]
pub mod raw {
    pub use c10d_sys::wait::{Backoff, WaitPolicy};

    pub use crate::board::{Arrival, Board, Note, Ringer};
    pub use crate::connection::{Connection, Rings};
    pub use crate::lifeline::Lifeline;
    pub use crate::segment::{Handle, Segment};
    pub use crate::socket::{check_user, connect};
}
