//! The handshake, and the control plane's messages.

#![no_main]

use c10d_control::handshake::Credentials;
use c10d_control::wire::{self, Message};
use futures_executor::block_on;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let callee =
        Credentials { job: 0, rank: 0, world_size: 2, secret: Default::default(), tls: None };
    assert!(block_on(callee.answer(&mut tokio::io::join(bytes, tokio::io::sink()))).is_err());
    let _ = block_on(wire::read::<Message>(&mut &*bytes));
});
