//! Telling beforehand whether two processes can reach each other's listeners.

use std::str::FromStr;
use std::{fmt, io};

use c10d_sys::host;
use serde::{Deserialize, Serialize};

const SCHEME: &str = "shm:";

/// A running kernel, and a network namespace in it: the reach of an [`Address`](crate::Address).
///
/// Send it along with an address, and connect only if it equals your own. Elsewhere the same address
/// may belong to another listener. Equal domains do not promise a connection, which also takes the
/// same user, so be ready to fall back.
///
/// It prints and parses as `shm:<boot id>_<device>_<inode>`.
///
/// ```
/// use shm_transport::Domain;
///
/// let theirs: Domain = Domain::current()?.to_string().parse()?;
/// assert_eq!(theirs, Domain::current()?);
/// # Ok::<(), std::io::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Domain {
    boot_id: String,
    namespace: (u64, u64),
}

impl Domain {
    /// The domain of the calling thread.
    ///
    /// # Errors
    ///
    /// If `/proc` does not tell. Nothing can be assumed then, so use another transport.
    pub fn current() -> io::Result<Self> {
        let read = || {
            Self::new(&host::boot_id()?, host::network_namespace()?)
                .ok_or(io::Error::new(io::ErrorKind::InvalidData, "the boot id is not one"))
        };
        read().map_err(|error| {
            io::Error::new(
                error.kind(),
                format!("cannot read this host's identity in /proc: {error}"),
            )
        })
    }

    fn new(boot_id: &str, namespace: (u64, u64)) -> Option<Self> {
        let is_uuid =
            boot_id.len() == 36 && boot_id.bytes().all(|c| c == b'-' || c.is_ascii_hexdigit());
        is_uuid.then(|| Self { boot_id: boot_id.to_ascii_lowercase(), namespace })
    }
}

impl fmt::Display for Domain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { boot_id, namespace: (device, inode) } = self;
        write!(f, "{SCHEME}{boot_id}_{device:x}_{inode:x}")
    }
}

impl FromStr for Domain {
    type Err = io::Error;

    fn from_str(text: &str) -> io::Result<Self> {
        let parse = || {
            let (boot_id, namespace) = text.trim().strip_prefix(SCHEME)?.split_once('_')?;
            let (device, inode) = namespace.split_once('_')?;
            let number = |digits| u64::from_str_radix(digits, 16).ok();
            Self::new(boot_id, (number(device)?, number(inode)?))
        };
        parse().ok_or_else(|| {
            let problem = format!("{text:?} is not of the form {SCHEME}<boot id>_<device>_<inode>");
            io::Error::new(io::ErrorKind::InvalidInput, problem)
        })
    }
}

impl TryFrom<String> for Domain {
    type Error = io::Error;

    fn try_from(text: String) -> io::Result<Self> {
        text.parse()
    }
}

impl From<Domain> for String {
    fn from(domain: Domain) -> Self {
        domain.to_string()
    }
}
