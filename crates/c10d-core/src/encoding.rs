//! Objects as bytes.
//!
//! The encoding is CBOR, because it describes itself. Untagged enums, skipped fields and JSON
//! values need that, and receiving the wrong type becomes an error instead of a wrong value.

use std::io::Read;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Error, Result};

/// How deep sequences, maps and structs may be nested.
const DEPTH_LIMIT: usize = 256;
/// The decoder counts some of those levels more than once, as it does an enum's.
const RECURSION_LIMIT: usize = 3 * DEPTH_LIMIT + 3;

/// A value's bytes, or why there are none. A reason completes a sentence that starts with "the value".
pub(crate) type Encoded = Result<Vec<u8>, String>;

/// Refuses what a receiver with the same `limit` would.
#[doc(hidden)]
pub fn encode_object<T: Serialize + ?Sized>(value: &T, limit: usize) -> Encoded {
    let mut bytes = Vec::new();
    ciborium::into_writer(value, &mut bytes)
        .map_err(|error| format!("cannot be serialised: {error}"))?;
    if bytes.len() > limit {
        return Err(over_limit(bytes.len() as u64, limit));
    }
    if is_too_deep(&bytes) {
        return Err(format!("is nested deeper than the limit of {DEPTH_LIMIT} levels"));
    }
    Ok(bytes)
}

pub(crate) fn over_limit(len: u64, limit: usize) -> String {
    format!(
        "takes {len} bytes, over the limit of {limit}; raise the builder's `object_limit` on every rank"
    )
}

/// `site` names the call, for an error.
#[doc(hidden)]
pub fn decode_object<T: DeserializeOwned>(
    bytes: impl Read,
    rank: usize,
    site: impl FnOnce() -> String,
) -> Result<T> {
    ciborium::de::from_reader_with_recursion_limit(bytes, RECURSION_LIMIT).map_err(|error| {
        let expected = std::any::type_name::<T>();
        Error::InvalidData {
            message: format!("{}: the value from rank {rank} is not a {expected}: {error}", site()),
        }
    })
}

/// Walks the headers of what the encoder has written. Decoding it would take ten times as long.
fn is_too_deep(bytes: &[u8]) -> bool {
    const UNTIL_BREAK: u64 = u64::MAX;
    // How many items are still to come at this level, and at those around it.
    let (mut left, mut outer) = (1, Vec::new());
    let mut at = 0;
    while let Some(&first) = bytes.get(at) {
        let (major, minor) = (first >> 5, first & 31);
        let width = if (24..28).contains(&minor) { 1 << (minor - 24) } else { 0 };
        at += 1 + width;
        let argument = || match minor {
            0..24 => minor.into(),
            31 => UNTIL_BREAK,
            _ => bytes[at - width..at].iter().fold(0, |value, &byte| value << 8 | u64::from(byte)),
        };
        left -= 1;
        match major {
            2 | 3 => at += argument() as usize,
            4..=6 if outer.len() == DEPTH_LIMIT => return true,
            4 => outer.push(std::mem::replace(&mut left, argument())),
            5 => outer.push(std::mem::replace(&mut left, argument().saturating_mul(2))),
            6 => outer.push(std::mem::replace(&mut left, 1)),
            7 if minor == 31 => left = 0,
            _ => {}
        }
        while left == 0 {
            let Some(around) = outer.pop() else { return false };
            left = around;
        }
    }
    false
}
