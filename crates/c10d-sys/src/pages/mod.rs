//! Memory that the other processes of a host can map, found again by its address.

#![allow(unsafe_code)]

mod registry;

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock};

use nix::errno::Errno;
use nix::fcntl::{FallocateFlags, FcntlArg, SealFlag, fallocate, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::resource::{Resource, getrlimit};
use nix::unistd::{SysconfVar, sysconf};

pub use self::registry::{find, with_id};
use crate::process::ForkEpoch;

/// Fewer bytes than this are not worth a descriptor, since they are staged as quickly.
const LEAST_SHARED: usize = 4096;

#[inline]
pub fn page_size() -> usize {
    static SIZE: LazyLock<usize> = LazyLock::new(|| {
        sysconf(SysconfVar::PAGE_SIZE).ok().flatten().expect("Linux has a page size") as usize
    });
    *SIZE
}

/// The whole pages in a range of addresses, or of offsets from the start of a page.
pub fn whole_pages(range: &Range<usize>) -> Range<usize> {
    let start = range.start.next_multiple_of(page_size()).min(range.end);
    start..(range.end - range.end % page_size()).max(start)
}

/// Zeroed pages that this process owns. They are a [`Region`] if they can be, and else private.
#[derive(Debug)]
pub struct Pages {
    start: NonNull<u8>,
    len: usize,
    region: Option<Arc<Region>>,
    epoch: ForkEpoch,
}

// SAFETY: `Pages` owns its mapping, as a `Box` would, and gives out only a raw pointer.
unsafe impl Send for Pages {}
// SAFETY: as for `Send`.
unsafe impl Sync for Pages {}

/// Pages that are backed by a sealed `memfd`.
///
/// The file has one more page than the owner maps. Its first byte is 1 until the owner frees the
/// pages, which tells the others when to unmap them.
#[derive(Debug)]
pub struct Region {
    id: u64,
    file: File,
    addresses: Range<usize>,
}

/// Maps `len` bytes of a `file` from an offset, or zeroed memory, at `address` or else anywhere.
///
/// # Safety
///
/// Whatever is mapped at `address` is replaced, so it must be the caller's to replace.
unsafe fn map(
    address: Option<usize>,
    len: usize,
    flags: libc::c_int,
    file: Option<(&File, usize)>,
) -> io::Result<NonNull<u8>> {
    let fixed = if address.is_some() { libc::MAP_FIXED } else { 0 };
    let (descriptor, offset, backing) = match file {
        Some((file, offset)) => (file.as_raw_fd(), offset as libc::off_t, 0),
        None => (-1, 0, libc::MAP_ANONYMOUS),
    };
    let address = ptr::without_provenance_mut(address.unwrap_or(0));
    let access = libc::PROT_READ | libc::PROT_WRITE;
    // SAFETY: the caller vouches for a fixed address, and any other mapping is a new one.
    match unsafe { libc::mmap(address, len, access, flags | fixed | backing, descriptor, offset) } {
        libc::MAP_FAILED => Err(io::Error::last_os_error()),
        start => Ok(NonNull::new(start.cast()).expect("the kernel maps nothing at address 0")),
    }
}

/// A file of `len` bytes that nobody can resize, if this process can have one.
fn sealed_file(len: usize) -> Option<File> {
    let limit = |resource| getrlimit(resource).ok().map(|(soft, _)| soft);
    // A longer file would bring `SIGXFSZ`.
    if len as u64 > limit(Resource::RLIMIT_FSIZE)? {
        return None;
    }
    let flags = MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING;
    let file = File::from(memfd_create(c"c10d-buffer", flags).ok()?);
    // Buffers only get faster by being shared, so they leave half of the descriptors to the rest.
    if file.as_raw_fd() as u64 >= limit(Resource::RLIMIT_NOFILE)? / 2 {
        return None;
    }
    file.set_len(len as u64).ok()?;
    let seals = SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_GROW | SealFlag::F_SEAL_SEAL;
    fcntl(&file, FcntlArg::F_ADD_SEALS(seals)).ok()?;
    Some(file)
}

/// Gives a file all its pages now, so that a shortage is an error and not a `SIGBUS`.
fn allocate(file: &File, len: usize) -> io::Result<()> {
    // A signal undoes the call that it interrupts, so each does only a little.
    const AT_ONCE: usize = 1 << 20;
    let mut done = 0;
    while done < len {
        let more = AT_ONCE.min(len - done);
        match fallocate(file, FallocateFlags::empty(), done as _, more as _) {
            Ok(()) => done += more,
            Err(Errno::EINTR) => {}
            Err(Errno::ENOSPC) => return Err(Errno::ENOMEM.into()),
            Err(errno) => return Err(errno.into()),
        }
    }
    file.write_all_at(&[1], (len - page_size()) as u64)
}

impl Pages {
    /// At least `len` bytes, and no more than `isize::MAX` may be asked for.
    pub fn zeroed(len: usize) -> io::Result<Self> {
        let is_worth_sharing = len >= LEAST_SHARED;
        let len = len.max(1).next_multiple_of(page_size());
        // Private memory comes first in any case. The kernel refuses a length of that which it
        // could never supply, where it would grant a `memfd` and then kill for it.
        // SAFETY: no address is given.
        let start = unsafe { map(None, len, libc::MAP_PRIVATE, None) }?;
        let mut pages = Self { start, len, region: None, epoch: ForkEpoch::now() };
        let file_len = len + page_size();
        let Some(file) = is_worth_sharing.then(|| sealed_file(file_len)).flatten() else {
            return Ok(pages);
        };
        match allocate(&file, file_len) {
            Err(error) if error.kind() == io::ErrorKind::OutOfMemory => return Err(error),
            // A sandbox denies the call.
            Err(_) => return Ok(pages),
            Ok(()) => {}
        }
        let address = start.as_ptr().expose_provenance();
        // SAFETY: the pages at `address` were mapped above, and nothing refers to them yet.
        unsafe {
            map(Some(address), len, libc::MAP_SHARED | libc::MAP_POPULATE, Some((&file, 0)))
        }?;

        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        let region = Arc::new(Region {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            file,
            addresses: address..address + len,
        });
        registry::insert(region.clone());
        pages.region = Some(region);
        Ok(pages)
    }

    #[inline]
    pub fn start(&self) -> NonNull<u8> {
        self.start
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // In a forked child the file is still the parent's.
        if let Some(region) = self.region.as_ref().filter(|_| !self.epoch.is_inherited()) {
            registry::remove(region);
            region.free(0..region.file_len());
        }
        // SAFETY: the mapping is ours, and no borrow of it outlives `self`.
        unsafe { libc::munmap(self.start.as_ptr().cast(), self.len) };
    }
}

impl Region {
    /// A number, never 0, that this process gives to no other region.
    pub fn id(&self) -> u64 {
        self.id
    }

    pub fn file(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }

    pub fn file_len(&self) -> usize {
        self.addresses.len() + page_size()
    }

    /// Where in the file an address lies.
    pub fn offset_of(&self, address: usize) -> usize {
        address - self.addresses.start
    }

    /// Frees a range of the file's pages, although other processes may still map them.
    fn free(&self, offsets: Range<usize>) {
        let punch = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
        // If this fails, the pages go with the last mapping.
        let _ = fallocate(&self.file, punch, offsets.start as _, offsets.len() as _);
    }

    /// Puts fresh private pages in the place of the [whole pages](whole_pages) at `addresses`, so
    /// that no other process can change them any more. The region is not [found](find) again.
    ///
    /// It aborts the process if it cannot, since the memory could then change at any time.
    ///
    /// # Safety
    ///
    /// The caller must have the bytes at `addresses` borrowed mutably. They become zeros.
    pub unsafe fn withdraw(&self, addresses: &Range<usize>) {
        let pages = whole_pages(addresses);
        assert!(self.addresses.start <= pages.start && pages.end <= self.addresses.end);
        if pages.is_empty() {
            return;
        }
        registry::make_private(self, &pages, || {
            let flags = libc::MAP_PRIVATE | libc::MAP_NORESERVE;
            // SAFETY: the pages lie within what the caller has borrowed.
            if let Err(error) = unsafe { map(Some(pages.start), pages.len(), flags, None) } {
                crate::wait_notice::warn(&format!("cannot take a shared buffer back: {error}"));
                std::process::abort();
            }
        });
        self.free(self.offset_of(pages.start)..self.offset_of(pages.end));
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use super::*;

    fn region(pages: &Pages, offsets: Range<usize>) -> Option<Arc<Region>> {
        let start = pages.start.addr().get();
        find(&(start + offsets.start..start + offsets.end))
    }

    #[test]
    fn a_region_is_found_by_any_range_within_it_until_it_is_freed() {
        let len = 4 * page_size();
        let pages = Pages::zeroed(len).unwrap();
        let found = region(&pages, 0..len).unwrap();
        assert_eq!(region(&pages, 5..77).unwrap().id, found.id);
        assert!(region(&pages, 5..len + 1).is_none());
        assert_eq!(found.file.metadata().unwrap().blocks() as usize * 512, found.file_len());
        drop(pages);
        assert_eq!(found.file.metadata().unwrap().blocks(), 0);
        assert!(with_id(found.id).is_none());
    }

    #[test]
    fn withdrawn_pages_are_out_of_the_files_reach_and_their_neighbours_are_kept() {
        let page = page_size();
        let pages = Pages::zeroed(4 * page).unwrap();
        let found = region(&pages, 0..1).unwrap();
        let start = pages.start.addr().get();
        // SAFETY: nothing else uses the pages.
        unsafe { found.withdraw(&(start + 1..start + 3 * page + 1)) };
        found.file.write_all_at(&vec![7; 4 * page], 0).unwrap();
        // SAFETY: the bytes lie within the pages.
        let firsts = [0, 1, 2, 3].map(|index| unsafe { pages.start.add(index * page).read() });
        assert_eq!(firsts, [7, 0, 0, 7]);
        assert!(region(&pages, 0..1).is_none());
    }
}
