//! Anonymous shared memory, and passing it over a socket.

#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut};
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};

use memmap2::{Advice, MmapOptions, MmapRaw};
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg};

/// The bytes that travel with a segment's descriptor. The last is the version of all layouts.
const GREETING: [u8; 8] = *b"shmseg\0\x01";
/// The most descriptors that Linux lets one message carry.
const MOST_DESCRIPTORS: usize = 253;

/// A mapping of a `memfd` whose size is sealed, so that no peer can make it fault.
#[derive(Debug)]
pub struct Segment(MmapRaw);

pub(crate) fn invalid(message: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, message.into())
}

impl Segment {
    /// Makes `len` zeroed bytes. The descriptor is needed only to [`send`](Self::send) them.
    pub fn create(len: usize) -> io::Result<(Self, OwnedFd)> {
        let file = File::from(memfd_create(
            c"shm-transport",
            MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING,
        )?);
        file.set_len(len as u64)?;
        fcntl(
            &file,
            FcntlArg::F_ADD_SEALS(
                SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_GROW | SealFlag::F_SEAL_SEAL,
            ),
        )?;
        Ok((Self(MmapOptions::new().len(len).map_raw(&file)?), file.into()))
    }

    /// Passes a segment's descriptor to the peer.
    pub fn send(socket: impl AsFd, segment: impl AsFd) -> io::Result<()> {
        let rights = [segment.as_fd().as_raw_fd()];
        let (data, control) = ([IoSlice::new(&GREETING)], [ControlMessage::ScmRights(&rights)]);
        sendmsg::<()>(socket.as_fd().as_raw_fd(), &data, &control, MsgFlags::MSG_NOSIGNAL, None)?;
        Ok(())
    }

    /// Maps the segment that the peer sent, which must be sealed and `len` bytes long.
    pub fn receive(socket: impl AsFd, len: usize) -> io::Result<Self> {
        let mut greeting = [0; GREETING.len()];
        let mut data = [IoSliceMut::new(&mut greeting)];
        // With room for every descriptor that may come, none is left open unseen.
        let mut control = nix::cmsg_space!([i32; MOST_DESCRIPTORS]);
        let message = recvmsg::<()>(
            socket.as_fd().as_raw_fd(),
            &mut data,
            Some(&mut control),
            MsgFlags::MSG_CMSG_CLOEXEC,
        )?;
        // So the list is cut short only if this process could not take a descriptor.
        let controls = message.cmsgs().map_err(|_| io::Error::from_raw_os_error(libc::EMFILE))?;
        let mut files = Vec::new();
        for control in controls {
            if let ControlMessageOwned::ScmRights(descriptors) = control {
                // SAFETY: the kernel has just opened these for us.
                files.extend(
                    descriptors
                        .into_iter()
                        .map(|descriptor| unsafe { File::from_raw_fd(descriptor) }),
                );
            }
        }
        if message.bytes == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let ([file], GREETING) = (&files[..], greeting) else {
            return Err(invalid(
                "the peer did not offer one segment in this version of the protocol",
            ));
        };
        let seals = fcntl(file, FcntlArg::F_GET_SEALS)
            .map_or(SealFlag::empty(), SealFlag::from_bits_truncate);
        if !seals.contains(SealFlag::F_SEAL_SHRINK) {
            return Err(invalid("the peer's segment is not sealed against shrinking"));
        }
        match file.metadata()?.len() {
            actual if actual == len as u64 => Ok(Self(MmapOptions::new().len(len).map_raw(file)?)),
            actual => {
                Err(invalid(format!("the peer's segment has {actual} bytes instead of {len}")))
            }
        }
    }

    /// Allocates the pages of a range now, so that a shortage is an error and not a `SIGBUS`.
    pub(crate) fn reserve(&self, range: Range<usize>) -> io::Result<()> {
        loop {
            return match self.0.advise_range(Advice::PopulateWrite, range.start, range.len()) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                Err(error) if matches!(error.raw_os_error(), Some(libc::ENOMEM | libc::EFAULT)) => {
                    Err(io::ErrorKind::OutOfMemory.into())
                }
                // Before Linux 5.14, and in sandboxes that refuse, pages come when first touched.
                _ => Ok(()),
            };
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    /// The address of `len` bytes at `offset`.
    #[inline]
    pub(crate) fn at(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(offset <= self.0.len() && len <= self.0.len() - offset);
        self.0.as_mut_ptr().wrapping_add(offset)
    }

    /// # Safety
    ///
    /// `T` must consist of atomics, and all processes must use these bytes only as a `T`.
    #[inline]
    pub(crate) unsafe fn shared<T>(&self, offset: usize) -> &T {
        let start = self.at(offset, size_of::<T>()).cast::<T>();
        assert!(start.is_aligned());
        // SAFETY: it is in bounds and aligned, and every bit pattern is a valid atomic.
        unsafe { &*start }
    }
}
