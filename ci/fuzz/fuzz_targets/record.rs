//! A flight record.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(record) = c10d_core::log::record::FlightRecord::parse(bytes) {
        assert!(record.rank < record.world_size);
        let _ = c10d_core::log::pace::Pace::of(&record.calls);
    }
});
