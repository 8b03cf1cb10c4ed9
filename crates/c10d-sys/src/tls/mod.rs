//! Mutual TLS 1.3 under one authority.
//!
//! Ranks have no fixed addresses, so any certificate of that authority is accepted, whatever its
//! names. `absent.rs` stands in when the `tls` feature is off.

#[cfg(not(feature = "tls"))]
mod absent;
#[cfg(feature = "tls")]
mod config;
#[cfg(feature = "tls")]
mod session;

use std::path::PathBuf;

#[cfg(not(feature = "tls"))]
pub(crate) use self::absent::Session;
#[cfg(not(feature = "tls"))]
pub use self::absent::Tls;
#[cfg(feature = "tls")]
pub use self::config::Tls;
#[cfg(feature = "tls")]
pub(crate) use self::session::Session;

/// The first byte of a TLS connection.
pub const HANDSHAKE_RECORD: u8 = 0x16;

/// The PEM files that [`Tls::load`] reads.
#[derive(Clone, Debug)]
pub struct Files {
    pub authority: PathBuf,
    /// This process's certificate, and then any between it and the authority.
    pub certificate: PathBuf,
    pub key: PathBuf,
}

/// Which end of a connection this is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Caller,
    Callee,
}
