//! The router's end of a host's network device.

#![allow(unsafe_code)]

use std::ffi::CStr;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use nix::errno::Errno;

/// A TUN device that leaves checksums and segmentation to its hardware, which does neither: up to
/// 64 KiB of a TCP stream pass as one frame, and that is what makes the router fast.
pub(super) struct Tun(File);

impl Tun {
    /// The length of the `virtio_net_hdr` that comes before the IP packet in each frame.
    pub(super) const HEADER: usize = 10;
    pub(super) const LARGEST_FRAME: usize = Self::HEADER + (64 << 10);

    /// Makes a device from a newly opened `/dev/net/tun`.
    pub(super) fn new(file: OwnedFd, name: &CStr) -> io::Result<Self> {
        let flags = (libc::IFF_TUN | libc::IFF_NO_PI | libc::IFF_VNET_HDR) as libc::c_short;
        // SAFETY: an `ifreq` holds only numbers and raw pointers, for which zero is valid.
        let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
        request.ifr_ifru.ifru_flags = flags;
        for (slot, &byte) in request.ifr_name.iter_mut().zip(name.to_bytes()) {
            *slot = byte as libc::c_char;
        }
        // SAFETY: `TUNSETIFF` reads and writes one `ifreq`, which outlives the call.
        Errno::result(unsafe { libc::ioctl(file.as_raw_fd(), libc::TUNSETIFF, &raw mut request) })?;
        let offloads = libc::c_ulong::from(libc::TUN_F_CSUM | libc::TUN_F_TSO4 | libc::TUN_F_TSO6);
        // SAFETY: `TUNSETOFFLOAD` takes a number, and no pointer.
        Errno::result(unsafe { libc::ioctl(file.as_raw_fd(), libc::TUNSETOFFLOAD, offloads) })?;
        rustix::io::ioctl_fionbio(&file, true)?;
        Ok(Self(file.into()))
    }

    /// The next frame that the host has sent, if there is one.
    pub(super) fn take<'a>(&self, buffer: &'a mut [u8]) -> Option<&'a [u8]> {
        let len = (&self.0).read(buffer).ok()?;
        Some(&buffer[..len])
    }

    /// Hands the host a frame. It is lost if the host has taken its device down.
    pub(super) fn give(&self, frame: &[u8]) {
        let _ = (&self.0).write(frame);
    }
}

impl AsFd for Tun {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
