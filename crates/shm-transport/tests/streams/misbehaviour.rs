//! Peers that break the protocol. They copy a real offer, and then change it.

#![allow(unsafe_code)]

use std::fs::File;
use std::io::{ErrorKind, IoSlice, IoSliceMut, Read, Write};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::fs::FileExt;
use std::os::unix::net::{UnixDatagram, UnixListener, UnixStream};
use std::thread;

use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg};
use shm_transport::{Listener, Stream, raw};

use crate::{MOMENT, kind, noise, rest};

/// What a real caller sent.
struct Offer {
    greeting: Vec<u8>,
    segment: File,
    second: File,
    _first: UnixStream,
}

fn capture_offer() -> (Stream, Offer) {
    let listener = Listener::bind().unwrap();
    let caller = Stream::connect(listener.local_addr()).unwrap();
    let (first, _) = UnixListener::from(listener).accept().unwrap();
    let mut bytes = [0; 64];
    let mut control = nix::cmsg_space!([RawFd; 2]);
    let mut data = [IoSliceMut::new(&mut bytes)];
    let flags = MsgFlags::MSG_CMSG_CLOEXEC;
    let message = recvmsg::<()>(first.as_raw_fd(), &mut data, Some(&mut control), flags).unwrap();
    let Some(ControlMessageOwned::ScmRights(numbers)) = message.cmsgs().unwrap().next() else {
        panic!("the offer has no descriptors")
    };
    // SAFETY: `recvmsg` has just opened these descriptors, and nothing else owns them.
    let [segment, second] = [0, 1].map(|index| unsafe { File::from_raw_fd(numbers[index]) });
    let len = message.bytes;
    (caller, Offer { greeting: bytes[..len].into(), segment, second, _first: first })
}

fn call(listener: &Listener) -> UnixStream {
    let socket = raw::connect(listener.local_addr()).unwrap();
    socket.set_nonblocking(false).unwrap();
    socket
}

fn offer(listener: &Listener, greeting: &[u8], files: &[&File]) -> UnixStream {
    let socket = call(listener);
    let numbers: Vec<_> = files.iter().map(|file| file.as_raw_fd()).collect();
    let data = [IoSlice::new(greeting)];
    let control = [ControlMessage::ScmRights(&numbers)];
    sendmsg::<()>(socket.as_raw_fd(), &data, &control, MsgFlags::empty(), None).unwrap();
    socket
}

fn segment(len: u64, seals: SealFlag) -> File {
    let flags = MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING;
    let file = File::from(memfd_create(c"test", flags).unwrap());
    file.set_len(len).unwrap();
    fcntl(file.as_fd(), FcntlArg::F_ADD_SEALS(seals)).unwrap();
    file
}

fn assert_serves(listener: &Listener) {
    Stream::connect(listener.local_addr()).unwrap().write_all(b"proper").unwrap();
    assert_eq!(rest(listener.accept().unwrap()), b"proper");
}

fn assert_told(mut socket: UnixStream, reason: &str) {
    let mut bytes = [0; 256];
    let len = socket.read(&mut bytes).unwrap();
    let told = String::from_utf8_lossy(&bytes[..len]);
    assert!(told.contains(reason), "expected {reason:?} in {told:?}");
}

#[test]
fn bad_offers_are_refused_with_the_reason() {
    let listener = Listener::bind().unwrap();
    let (_caller, real) = capture_offer();
    let Offer { greeting, segment: good, second, .. } = &real;
    let len = good.metadata().unwrap().len();
    let unsealed = segment(len, SealFlag::empty());
    let short = segment(4096, SealFlag::F_SEAL_SHRINK);
    let read_only = segment(len, SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_WRITE);
    let datagram = File::from(OwnedFd::from(UnixDatagram::pair().unwrap().0));
    let later = [&greeting[..greeting.len() - 1], &[200]].concat();
    for (greeting, files, reason) in [
        (&greeting[..], &[&unsealed, second][..], "not sealed"),
        (greeting, &[&short, second], "has 4096 bytes instead of"),
        (greeting, &[&read_only, second], "not permitted"),
        (greeting, &[second, second], "not sealed"),
        (greeting, &[good, good], "non-socket"),
        (greeting, &[good, &datagram], "not a stream"),
        (greeting, &[good], "did not offer"),
        (greeting, &[good; 100], "did not offer"),
        (&greeting[..3], &[good, second], "did not offer"),
        (&later, &[good, second], "version"),
        (b"GET / HTTP/1.1\r\n", &[], "did not offer"),
    ] {
        let socket = offer(&listener, greeting, files);
        assert_serves(&listener);
        assert_told(socket, reason);
    }
}

#[test]
fn callers_that_stall_hold_up_nobody_and_are_sent_away() {
    let listener = Listener::bind().unwrap();
    let mut stalled = Vec::new();
    for _ in 0..2 {
        stalled.extend((0..100).map(|_| call(&listener)));
        assert_serves(&listener);
    }
    assert_told(stalled.remove(0), "took too long");

    // The newest caller may go on waiting until its deadline.
    let newest = stalled.pop().unwrap();
    newest.set_read_timeout(Some(MOMENT)).unwrap();
    assert_eq!(kind((&newest).read(&mut [0])), ErrorKind::WouldBlock);
    newest.set_read_timeout(None).unwrap();
    let address = listener.local_addr().clone();
    let accepting = thread::spawn(move || listener.accept().is_ok());
    assert_told(newest, "took too long");
    let _proper = Stream::connect(&address).unwrap();
    assert!(accepting.join().unwrap());
}

#[test]
fn a_corrupt_ring_is_an_error_on_either_side() {
    let listener = Listener::bind().unwrap();
    for seed in 0..8 {
        let (caller, real) = capture_offer();
        let _socket = offer(&listener, &real.greeting, &[&real.segment, &real.second]);
        let accepted = listener.accept().unwrap();
        let len = real.segment.metadata().unwrap().len() as usize;
        real.segment.write_all_at(&noise(seed, len), 0).unwrap();
        let mut victim = if seed % 2 == 0 { caller } else { accepted };
        assert_eq!(kind(victim.read(&mut [0; 64])), ErrorKind::InvalidData);
        assert_eq!(kind(victim.write_all(&vec![0; len])), ErrorKind::InvalidData);
        assert_eq!(kind(real.segment.set_len(0)), ErrorKind::PermissionDenied);
    }
}
