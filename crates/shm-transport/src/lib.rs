//! Connections between processes of one Linux host, over shared memory.
//!
//! Processes meet on an abstract UNIX socket whose name the kernel picks, and only if they run as
//! the same user. They then pass sealed `memfd` segments, which have no name and vanish with the
//! last process that maps them. Nothing read from a segment is used as a length or index unchecked.
//!
//! Without the `shm` feature this crate is empty.

#![cfg(feature = "shm")]

mod address;
mod board;
mod connection;
mod lifeline;
mod prefetch;
mod ring;
mod segment;
mod socket;
mod sync;
mod wait;

pub use address::Address;
pub use socket::Listener;

/// Non-blocking building blocks, for event loops of our own. They may change in any release.
#[doc(hidden)]
pub mod raw {
    pub use crate::board::{Arrival, Board, Inboxes, Note, Ringer};
    pub use crate::connection::Connection;
    pub use crate::lifeline::Lifeline;
    pub use crate::segment::Segment;
    pub use crate::socket::{check_user, connect};
    pub use crate::wait::{Backoff, Patience};
}
