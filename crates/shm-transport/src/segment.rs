//! Anonymous shared memory.

#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::ops::Range;

use memmap2::{Advice, MmapOptions, MmapRaw};
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::statfs::{HUGETLBFS_MAGIC, fstatfs};

/// What it takes to [`send`](Segment::send) a segment.
#[derive(Debug)]
pub struct Handle {
    pub(crate) file: File,
    /// Whether the file is from `/dev/shm`, where files cannot be sealed.
    pub(crate) was_named: bool,
}

impl Handle {
    /// Whether the segment is a sealed `memfd`, and not the fallback in `/dev/shm`.
    pub fn is_sealed(&self) -> bool {
        !self.was_named
    }
}

/// A mapping of a `memfd` whose size is sealed, so that no peer can make it fault.
#[derive(Debug)]
pub struct Segment(MmapRaw);

pub(crate) fn invalid(message: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, message.into())
}

impl Segment {
    /// Makes `len` zeroed bytes.
    pub fn create(len: usize) -> io::Result<(Self, Handle)> {
        let flags = MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING;
        let handle = match memfd_create(c"shm-transport", flags).map(File::from) {
            Ok(file) => {
                file.set_len(len as u64)?;
                let seals = SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_GROW | SealFlag::F_SEAL_SEAL;
                fcntl(&file, FcntlArg::F_ADD_SEALS(seals))?;
                Handle { file, was_named: false }
            }
            Err(errno @ (Errno::EMFILE | Errno::ENFILE | Errno::ENOMEM)) => {
                return Err(errno.into());
            }
            #[cfg(feature = "named-segments")]
            Err(_) => Handle { file: crate::named::create(len)?, was_named: true },
            #[cfg(not(feature = "named-segments"))]
            Err(errno) => {
                let problem = format!(
                    "`memfd_create` is denied ({errno}); allow it, or use the `named-segments` feature"
                );
                return Err(io::Error::new(io::ErrorKind::PermissionDenied, problem));
            }
        };
        Ok((Self::map(&handle, len)?, handle))
    }

    /// Maps a file that may come from a peer, if it is safe to map and is `len` bytes long.
    pub(crate) fn map(Handle { file, was_named }: &Handle, len: usize) -> io::Result<Self> {
        let seals = fcntl(file, FcntlArg::F_GET_SEALS)
            .map_or(SealFlag::empty(), SealFlag::from_bits_truncate);
        if *was_named && !cfg!(feature = "named-segments") {
            return Err(invalid(
                "a segment from /dev/shm needs the `named-segments` feature on both sides",
            ));
        }
        if !was_named && !seals.contains(SealFlag::F_SEAL_SHRINK) {
            return Err(invalid("the segment is not sealed against shrinking"));
        }
        // A hole in a file of huge pages is a `SIGBUS` whenever no huge page is free.
        if fstatfs(file)?.filesystem_type() == HUGETLBFS_MAGIC {
            return Err(invalid("the segment is not of ordinary memory"));
        }
        let actual = file.metadata()?.len();
        if actual != len as u64 {
            return Err(invalid(format!("the segment has {actual} bytes instead of {len}")));
        }
        MmapOptions::new().len(len).map_raw(file).map(Self).map_err(|error| match error.kind() {
            // The limit on locked memory is reached, which waiting does not mend.
            io::ErrorKind::WouldBlock => Errno::ENOMEM.into(),
            _ => error,
        })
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

    /// The length in bytes.
    #[allow(clippy::len_without_is_empty, reason = "no mapping is empty")]
    #[inline]
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// The address of `len` bytes at `offset`.
    #[inline]
    pub fn at(&self, offset: usize, len: usize) -> *mut u8 {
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
        // SAFETY: `start` is in bounds and aligned. The caller promises that `T` consists of
        // atomics, for which every bit pattern is valid.
        unsafe { &*start }
    }
}
