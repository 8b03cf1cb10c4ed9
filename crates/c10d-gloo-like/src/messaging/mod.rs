//! Tagged messages between pairs of ranks, shared by all groups of a job.
//!
//! The `engine` multiplexes messages over the links and never blocks. Whichever thread waits in the
//! `endpoint` drives it, and its progress thread does so when nobody else is there.
//!
//! # A message
//!
//! It is sent at once (eagerly) while the receiver has room to hold it. Past that credit, only its
//! envelope goes, and the payload follows the matching receive. So a link can always be drained,
//! and no tag or group blocks another.
//!
//! ```text
//!   within the credit               past the credit
//!
//!   sender        receiver          sender        receiver
//!     | -- Eager --> |                | -- Offer --> |
//!     | -- More ---> |                |              |  a receive matches
//!     |              |  a receive     | <- Accept -- |
//!     | <- Credit -- |  takes it      | -- Body ---> |
//!                                     | -- More ---> |
//! ```
//!
//! # A link
//!
//! ```text
//!             a request needs it             our dial, or the peer's, is taken
//!   Absent -----------------------> Dialing -----------------------------------> Up
//!     |  ^                           |   |                                      ^ |
//!     |  +-- a failure of our own ---+   +-- the peer is gone --> Ended <-------|-+
//!     |                                                      closed or broken   |
//!     +--------------------------- the peer's dial is taken --------------------+
//! ```
//!
//! # The lock
//!
//! The endpoint has one mutex. It protects:
//!
//! - the engine: every link, request and early message, and so every use of a caller's buffer;
//! - the posted transfers, and the completions that are due;
//! - which threads are driving the engine, and which of them sleeps in the poller.
//!
//! No thread holds it while it sleeps or runs a completion. The control thread takes it only to
//! install a link, or to end what a failed group has posted.

mod endpoint;
mod engine;
pub(crate) mod frame;
mod fuzz;
mod inbound;
mod outbound;
mod request;

pub(crate) use self::endpoint::Endpoint;
pub(crate) use self::frame::MatchKey;
pub(crate) use self::fuzz::feed;
pub(crate) use self::request::{ON_HOST, Transfer};
