//! What c10d for Rust asks of the operating system. It has no public API; use the `c10d` crate.
//!
//! Apart from `shm-transport` and the launcher, this is the only crate that makes Linux's own calls
//! or reads `/proc` and `/sys`, so a port begins here. It knows nothing of groups or collectives.

#![doc(hidden)]

#[cfg(feature = "net")]
pub mod accept;
pub mod clock;
pub mod countdown;
pub mod cpus;
pub mod crew;
pub mod host;
pub mod lobby;
#[cfg(feature = "net")]
pub mod nameplate;
#[cfg(feature = "net")]
pub mod net;
pub mod pages;
pub mod process;
#[cfg(feature = "net")]
pub mod secret;
#[cfg(feature = "net")]
pub mod stream;
#[cfg(feature = "net")]
pub mod tcp;
#[cfg(feature = "net")]
pub mod tls;
pub mod wait;
pub mod wait_notice;
