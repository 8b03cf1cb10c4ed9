//! Segments from POSIX shared memory, for sandboxes that deny `memfd_create`.

use std::fs::File;
use std::io;

use nix::fcntl::{OFlag, posix_fallocate};
use nix::sys::mman::shm_open;
use nix::sys::stat::Mode;
use shared_memory::ShmemConf;

/// Makes a file of `len` bytes in `/dev/shm`, and removes its name before returning. The peer
/// attaches through the descriptor, as to any segment, so only a process that is killed inside this
/// function leaves a file behind.
pub(crate) fn create(len: usize) -> io::Result<File> {
    let owner = ShmemConf::new().size(len).create().map_err(|error| {
        io::Error::other(format!("`memfd_create` is denied, and /dev/shm failed too: {error}"))
    })?;
    let file = shm_open(owner.get_os_id(), OFlag::O_RDWR | OFlag::O_CLOEXEC, Mode::empty())?;
    drop(owner);
    // /dev/shm is often small, and a page that it cannot give later would be a `SIGBUS`.
    posix_fallocate(&file, 0, len as _)?;
    Ok(file.into())
}
