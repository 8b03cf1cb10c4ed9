//! Streams for any program, built of the same rings and handshake as a `raw::Connection`.
//!
//! Each direction has a ring and a socket of its own, so that the two halves of a stream share
//! nothing: neither takes the other's wake-ups, and each ends by itself. `side` is one half without
//! a way to wait, which `blocking` and `tokio` add.

mod blocking;
mod listener;
mod lobby;
mod side;
#[cfg(feature = "tokio")]
pub mod tokio;

pub use self::blocking::{ReadHalf, Stream, WriteHalf};
pub use self::listener::Listener;
