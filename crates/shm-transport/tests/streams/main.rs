//! The public streams, between real processes where that matters.

#![cfg(feature = "shm")]

mod addresses;
mod blocking;
mod misbehaviour;
mod sandbox;
#[cfg(feature = "tokio")]
mod with_tokio;

use std::io::{ErrorKind, Read};
use std::time::Duration;

use c10d_testkit::Rank;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use shm_transport::{Address, Listener, Stream};

/// Enough bytes to wrap around a ring several times.
const LONG: usize = 3_000_017;
const MOMENT: Duration = Duration::from_millis(20);

fn pair() -> (Stream, Stream) {
    let listener = Listener::bind().unwrap();
    (Stream::connect(listener.local_addr()).unwrap(), listener.accept().unwrap())
}

/// A stream between two ranks: rank 0 accepts, and rank 1 connects.
fn across(rank: &Rank) -> Stream {
    if rank.rank == 1 {
        return Stream::connect(&rank.fetch::<Address>("address")).unwrap();
    }
    let listener = Listener::bind().unwrap();
    rank.post("address", listener.local_addr());
    listener.accept().unwrap()
}

fn noise(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    SmallRng::seed_from_u64(seed).fill_bytes(&mut bytes);
    bytes
}

fn rest(mut reader: impl Read) -> Vec<u8> {
    let mut bytes = Vec::new();
    reader.read_to_end(&mut bytes).unwrap();
    bytes
}

fn kind<T: std::fmt::Debug>(outcome: std::io::Result<T>) -> ErrorKind {
    outcome.unwrap_err().kind()
}
