//! The limit on open files, which a store with many clients soon reaches.

use nix::sys::resource::{Resource, getrlimit, setrlimit};

#[derive(Clone, Copy)]
pub(crate) struct Descriptors {
    pub(crate) soft: u64,
    pub(crate) hard: u64,
}

impl Descriptors {
    pub(crate) fn now() -> nix::Result<Self> {
        getrlimit(Resource::RLIMIT_NOFILE).map(|(soft, hard)| Self { soft, hard })
    }

    /// Raises the limit as far as it will go, and returns what it was.
    pub(crate) fn raise() -> nix::Result<Self> {
        let old = Self::now()?;
        // This fails if the hard limit is above the kernel's own maximum. The old limit then stays.
        let _ = setrlimit(Resource::RLIMIT_NOFILE, old.hard, old.hard);
        Ok(old)
    }
}
