//! What people type: sizes, times, addresses, and the choice of algorithms.

#![no_main]

use c10d_bootstrap::launch::{Master, parse_time};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let _ = (c10d_core::size::parse_size(text), parse_time(text));
    c10d_gloo_like::testing::parse_algorithms(text);
    if let Some(master) = Master::parse(text, Some(1)) {
        assert_eq!(Master::parse(&master.to_string(), None), Some(master));
    }
});
