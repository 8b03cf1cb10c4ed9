//! Tagged messages between pairs of ranks, shared by all groups of a job.
//!
//! A link is a byte stream, opened when first needed. The `engine` multiplexes messages over the
//! links and never blocks. Whichever thread waits in the `endpoint` drives it, and the `progress`
//! thread does so when nobody else is there.
//!
//! A message is sent at once while the receiver has room to hold it. Past that credit, only its
//! envelope goes, and the payload follows the matching receive. So a link can always be drained,
//! and no tag or group blocks another.

mod dial;
mod endpoint;
mod engine;
mod express;
pub(crate) mod frame;
mod fuzz;
mod inbound;
mod outbound;
mod posted;
mod progress;
mod request;

#[cfg(feature = "shm")]
pub(crate) use self::dial::Admission;
pub(crate) use self::dial::answer_tcp;
pub(crate) use self::endpoint::Endpoint;
pub(crate) use self::frame::MatchKey;
pub(crate) use self::fuzz::feed;
pub(crate) use self::request::{Buffer, Transfer};
