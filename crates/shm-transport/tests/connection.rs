//! Listeners, segments and connections over real sockets.

#![cfg(feature = "shm")]

use std::collections::HashSet;
use std::fs::File;
use std::io::{ErrorKind, IoSlice, Write};
use std::os::unix::net::{UnixListener, UnixStream};

use nix::sys::memfd::{MFdFlags, memfd_create};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use shm_transport::raw::{Board, Connection, Segment, connect};
use shm_transport::{Address, Listener};

fn sockets() -> (UnixStream, UnixStream) {
    let listener = Listener::bind().unwrap();
    (connect(listener.local_addr()).unwrap(), UnixListener::from(listener).accept().unwrap().0)
}

#[test]
fn the_kernel_gives_each_listener_its_own_address() {
    let listeners: Vec<_> = (0..200).map(|_| Listener::bind().unwrap()).collect();
    let addresses: HashSet<Address> = listeners
        .iter()
        .map(|listener| listener.local_addr().to_string().parse().unwrap())
        .collect();
    assert_eq!(addresses.len(), 200);
    assert!(listeners.iter().all(|listener| addresses.contains(listener.local_addr())));
}

#[test]
fn bytes_outlive_their_writer() {
    let (a, b) = sockets();
    let (offered, accepted) = (Connection::offer(&a).unwrap(), Connection::accept(&b).unwrap());
    let (mut a, mut b) = (Connection::new(a, offered, true), Connection::new(b, accepted, false));
    let mut buffer = [0; 16];
    assert_eq!(b.read(&mut buffer).unwrap_err().kind(), ErrorKind::WouldBlock);
    assert_eq!(a.write(&[IoSlice::new(b"last words")]).unwrap(), 10);
    drop(a);
    b.acknowledge();
    assert_eq!(b.read(&mut buffer).unwrap(), 10);
    assert_eq!(&buffer[..10], b"last words");
    assert_eq!(b.read(&mut buffer).unwrap(), 0);
    assert_eq!(b.write(&[IoSlice::new(b"?")]).unwrap_err().kind(), ErrorKind::BrokenPipe);
}

#[test]
fn bad_segments_are_refused() {
    let (mut a, b) = sockets();
    let refusal = || Segment::receive(&b, 8192).unwrap_err().to_string();

    let unsealed = File::from(memfd_create(c"test", MFdFlags::MFD_CLOEXEC).unwrap());
    unsealed.set_len(8192).unwrap();
    Segment::send(&a, &unsealed).unwrap();
    assert!(refusal().contains("not sealed"));

    Segment::send(&a, Segment::create(4096).unwrap().1).unwrap();
    assert!(refusal().contains("4096 bytes instead of 8192"));

    a.write_all(b"no thing").unwrap();
    assert!(refusal().contains("did not offer"));
}

#[test]
fn a_lifeline_that_was_let_go_is_not_broken() {
    let board =
        Board::new(Segment::create(Board::segment_len(1, 128)).unwrap().0, 0, 1, 128).unwrap();
    let lifeline = board.lifeline(0);
    std::thread::scope(|scope| {
        scope.spawn(|| lifeline.hold_during(|| assert!(!lifeline.is_broken()))).join().unwrap()
    });
    assert!(!lifeline.is_broken());
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn an_address_parses_to_itself_or_not_at_all(scheme: bool, name in prop::collection::vec(prop::char::range('\0', 'é'), 0..4)) {
        let text = format!("{}{}", if scheme { "shm://" } else { "" }, String::from_iter(name));
        prop_assert!(text.parse::<Address>().ok().is_none_or(|address| scheme && address.to_string() == text.trim()));
    }
}
