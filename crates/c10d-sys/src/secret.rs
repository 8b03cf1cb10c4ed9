//! The job's shared secret, and the random numbers that handshakes need.

use std::sync::Arc;
use std::{fmt, io};

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

/// An HMAC-SHA-256 tag.
pub type Proof = [u8; 32];

/// A key that peers prove they know without sending it. The default is the empty key.
#[derive(Clone, Default)]
pub struct Secret(Arc<[u8]>);

impl Secret {
    pub fn new(key: &[u8]) -> Self {
        Self(key.into())
    }

    pub fn is_set(&self) -> bool {
        !self.0.is_empty()
    }

    /// Signs a transcript, whose parts must have lengths fixed by the protocol.
    pub fn prove(&self, transcript: &[&[u8]]) -> Proof {
        self.mac(transcript).finalize().into_bytes().into()
    }

    /// Checks a proof in constant time.
    pub fn verify(&self, transcript: &[&[u8]], proof: &[u8]) -> bool {
        self.mac(transcript).verify_slice(proof).is_ok()
    }

    fn mac(&self, transcript: &[&[u8]]) -> Hmac<Sha256> {
        let mut mac =
            Hmac::<Sha256>::new_from_slice(&self.0).expect("HMAC takes keys of any length");
        for part in transcript {
            mac.update(part);
        }
        mac
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.is_set() { "Secret(set)" } else { "Secret(unset)" })
    }
}

/// A number that will not come up again.
pub fn nonce() -> io::Result<u128> {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).map_err(|error| io::Error::other(error.to_string()))?;
    Ok(u128::from_le_bytes(bytes))
}
