//! Tagged messages between pairs of ranks, shared by all groups of a job.
//!
//! The `engine` multiplexes messages over the links and never blocks. Whichever thread waits in the
//! `endpoint` drives it, and its progress thread does so when nobody else is there.
//!
//! # A message
//!
//! It is sent at once (eagerly) while the receiver has room to hold it. Past that credit, only its
//! envelope goes, and the payload follows the matching receive. So a link can always be drained,
//! and no tag or group blocks another. The chunks of different messages take turns.
//!
//! ```text
//!   within the credit               past the credit
//!
//!   sender        receiver          sender        receiver
//!     | -- Eager --> |                | -- Offer --> |
//!     | -- Data ---> |                |              |  a receive matches
//!     |              |  a receive     | <- Accept -- |
//!     | <- Credit -- |  takes it      | -- Data ---> |
//!                                     | -- Data ---> |
//! ```
//!
//! # A link
//!
//! | From | When | To |
//! |---|---|---|
//! | Absent | a request needs the link | Dialing |
//! | Absent, Dialing | our dial, or the peer's, is taken | Up |
//! | Dialing | a failure of our own, or the control plane finds the peer gone | Absent |
//! | Up | the peer has finished, or its rings have closed or cannot grow | Ended |
//! | Up | the socket breaks | Dialing |
//!
//! A broken socket fails only the groups that had a message on its way. The next link begins with
//! a `Resume` frame, from which each side learns what the other has read.
//!
//! # The lock
//!
//! The endpoint has one mutex. It protects:
//!
//! - the engine: every link, request and early message, and so every use of a caller's buffer;
//! - the posted transfers, and the completions that are due;
//! - which threads are driving the engine, and which of them sleeps in the poller.
//!
//! No thread holds it while it sleeps or runs a completion. The control thread never takes it,
//! and leaves mail instead.

mod credit;
mod endpoint;
mod engine;
pub(crate) mod frame;
mod fuzz;
mod inbound;
mod ledger;
mod outbound;
mod receipts;
mod request;

pub(crate) use self::endpoint::{Endpoint, Flight};
pub(crate) use self::frame::MatchKey;
pub(crate) use self::fuzz::feed;
pub(crate) use self::request::{ON_HOST, Transfer};
