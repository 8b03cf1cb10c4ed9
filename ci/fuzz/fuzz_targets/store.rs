//! A store client's requests, and the lists of the rendezvous and the lobby in the store.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    assert!(c10d_store::parse_requests(bytes) <= bytes.len());
    assert!(c10d_bootstrap::rendezvous::parse_entries(bytes) <= bytes.len());
    assert!(c10d_bootstrap::lobby::parse_knocks(bytes).len() <= bytes.len());
});
