//! How the ranks of a job find each other. It has no public API; use the `c10d` crate.
//!
//! A rank learns from its [`launch`]er who it is and where the store is, and listens on an
//! [`interface`]. In the [`rendezvous`] all ranks publish a record through that store, and each
//! comes away with the same [`roster`], which in a large job the ranks [`relay`] to each other.
//! A rank that comes once the job is running waits in the [`lobby`].

#![doc(hidden)]

pub mod interface;
pub mod launch;
pub mod lobby;
pub mod relay;
pub mod rendezvous;
pub mod roster;
