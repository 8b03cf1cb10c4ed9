//! The one message that passes shared memory to a peer: a greeting, with descriptors.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

// `nix` hides the descriptors of a message that was cut short, which would leak them.
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};

use crate::segment::{Handle, Segment, invalid};

/// The start of the greeting. Two bytes follow: whether the segment had a name, and [`VERSION`].
const MAGIC: [u8; 6] = *b"shmseg";
/// The version of every layout in shared memory.
const VERSION: u8 = 1;
/// Room for the most descriptors that Linux lets one message carry.
const CONTROL_LEN: usize = rustix::cmsg_space!(ScmRights(253));

impl Segment {
    /// Passes a segment to the peer.
    pub fn send(socket: impl AsFd, segment: &Handle) -> io::Result<()> {
        send(socket.as_fd(), segment, [])
    }

    /// Passes a `memfd` that is sealed against shrinking, for the peer to map as a segment.
    pub fn send_file(socket: impl AsFd, file: BorrowedFd<'_>) -> io::Result<()> {
        greet(socket.as_fd(), false, &[file])
    }

    /// Maps the segment that the peer sent, which must be `len` bytes long. It fails with
    /// `WouldBlock` until the socket is readable.
    pub fn receive(socket: impl AsFd, len: usize) -> io::Result<Self> {
        receive(socket.as_fd(), len).map(|(segment, [])| segment)
    }
}

pub(crate) fn send<const N: usize>(
    socket: BorrowedFd<'_>,
    segment: &Handle,
    extras: [BorrowedFd<'_>; N],
) -> io::Result<()> {
    greet(socket, segment.was_named, &[&[segment.file.as_fd()][..], &extras].concat())
}

fn greet(socket: BorrowedFd<'_>, was_named: bool, rights: &[BorrowedFd<'_>]) -> io::Result<()> {
    let greeting = [&MAGIC[..], &[u8::from(was_named), VERSION]].concat();
    let mut room = [MaybeUninit::uninit(); CONTROL_LEN];
    let mut control = SendAncillaryBuffer::new(&mut room);
    control.push(SendAncillaryMessage::ScmRights(rights));
    sendmsg(socket, &[IoSlice::new(&greeting)], &mut control, SendFlags::NOSIGNAL)?;
    Ok(())
}

pub(crate) fn receive<const N: usize>(
    socket: BorrowedFd<'_>,
    len: usize,
) -> io::Result<(Segment, [OwnedFd; N])> {
    let mut greeting = [0; MAGIC.len() + 2];
    let mut room = [MaybeUninit::uninit(); CONTROL_LEN];
    let mut control = RecvAncillaryBuffer::new(&mut room);
    let flags = RecvFlags::CMSG_CLOEXEC | RecvFlags::DONTWAIT;
    let message = recvmsg(socket, &mut [IoSliceMut::new(&mut greeting)], &mut control, flags)?;
    let mut descriptors = Vec::new();
    for control in control.drain() {
        if let RecvAncillaryMessage::ScmRights(rights) = control {
            descriptors.extend(rights);
        }
    }
    // The buffer has room for any message's descriptors, so truncation means that this process
    // could not open another.
    if message.flags.contains(ReturnFlags::CTRUNC) {
        return Err(io::Error::from_raw_os_error(libc::EMFILE));
    }
    if message.bytes == 0 {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    let extras = descriptors.split_off(descriptors.len().min(1));
    match (greeting.split_first_chunk(), descriptors.pop(), extras.try_into()) {
        (Some((&MAGIC, &[named @ (0 | 1), VERSION])), Some(file), Ok(extras)) => {
            let handle = Handle { file: file.into(), was_named: named == 1 };
            Ok((Segment::map(&handle, len)?, extras))
        }
        _ => Err(invalid("the peer did not offer one segment in this version of the protocol")),
    }
}
