//! The choice of transport. It lives here because it exists whichever backends are compiled in.

/// How the CPU backend moves bytes between ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Transport {
    /// Shared memory where it works, and TCP elsewhere.
    Auto,
    /// Shared memory, and an error where it does not work.
    Shm,
    /// TCP, also within a host.
    Tcp,
}
