//! Streams for any program, built of the same rings and handshake as a `raw::Connection`.
//!
//! Each direction has a ring and a socket of its own, so that the two halves of a stream share
//! nothing: neither takes the other's wake-ups, and each ends by itself. The module `side` is a
//! half that never waits; `blocking` and `tokio` each add a way to wait.

mod blocking;
mod listener;
mod lobby;
mod side;
#[cfg(feature = "tokio")]
pub mod tokio;

pub use self::blocking::{ReadHalf, Stream, WriteHalf};
pub use self::listener::Listener;
