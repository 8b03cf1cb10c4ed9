//! The frames on a data link.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    c10d_gloo_like::testing::parse_frames(bytes);
});
