//! The building blocks that the CPU backend uses.

#![cfg(feature = "shm")]

use std::io::{ErrorKind, IoSlice};
use std::os::unix::net::{UnixListener, UnixStream};

use shm_transport::Listener;
use shm_transport::raw::{Board, Connection, Segment, connect};

fn sockets() -> (UnixStream, UnixStream) {
    let listener = Listener::bind().unwrap();
    (connect(listener.local_addr()).unwrap(), UnixListener::from(listener).accept().unwrap().0)
}

#[test]
fn bytes_outlive_their_writer() {
    let (a, b) = sockets();
    let (offered, accepted) =
        (Connection::offer(&a, 4096).unwrap(), Connection::accept(&b, 4096).unwrap());
    let join = |socket, rings| Connection::new(socket, rings, <[u8]>::copy_from_slice);
    let (mut a, mut b) = (join(a, offered), join(b, accepted));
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
fn a_lifeline_that_was_let_go_is_not_broken() {
    let (segment, _) = Segment::create(Board::segment_len(1, 128)).unwrap();
    let board = Board::new(segment, 0, 1, 128).unwrap();
    let lifeline = board.lifeline(0);
    std::thread::scope(|scope| {
        scope.spawn(|| lifeline.hold_during(|| assert!(!lifeline.is_broken()))).join().unwrap()
    });
    assert!(!lifeline.is_broken());
}
