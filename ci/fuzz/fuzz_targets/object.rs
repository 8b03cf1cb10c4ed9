//! What is in CBOR: objects, and the roll of a `shrink`.

#![no_main]

use c10d_core::{decode_object, encode_object};
use ciborium::Value;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    // What a sender lets through, a receiver takes.
    if let Ok(value) = decode_object::<Value>(bytes, 0, String::new)
        && let Ok(sent) = encode_object(&value, usize::MAX)
    {
        decode_object::<Value>(&*sent, 0, String::new).unwrap();
    }
    assert!(c10d_core::agreement::parse_roll(bytes, 8).keys().all(|&rank| rank < 8));
});
