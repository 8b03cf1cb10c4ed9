//! Which host this is.

use std::fs;
use std::os::unix::fs::MetadataExt;

use c10d_core::topology::Place;

/// What cannot be read is left out, and the rank then shares memory with no other.
pub(crate) fn place(host_id: Option<String>) -> Place {
    Place {
        host_name: nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned(),
        boot_id: c10d_sys::procfs::boot_id(),
        network: fs::metadata("/proc/thread-self/ns/net")
            .ok()
            .map(|namespace| (namespace.dev(), namespace.ino())),
        host_id,
        devices: Vec::new(),
    }
}
