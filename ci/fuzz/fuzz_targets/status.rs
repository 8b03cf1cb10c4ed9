//! What `c10d status` reads: a nameplate, and the ranks' reports with what follows from them.

#![no_main]

use std::time::Duration;

use c10d_control::inspection::{Holdup, Nameplate, Reply};
use c10d_core::log::pace::Stragglers;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = serde_json::from_slice::<Nameplate>(bytes);
    let reply = |line| serde_json::from_slice(line).map_or(Reply::Silent, Reply::Running);
    let replies: Vec<_> = bytes.split(|&byte| byte == b'\n').map(reply).collect();
    if let Some(holdup) = Holdup::find(&replies, Duration::ZERO) {
        assert!(holdup.waited_for.iter().all(|&rank| rank < replies.len()));
    }
    let pace = |(rank, reply): (usize, &Reply)| Some((rank, reply.report()?.pace?));
    Stragglers::among(replies.iter().enumerate().filter_map(pace)).map(|it| it.to_string());
});
