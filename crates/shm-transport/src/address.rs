//! The name that the kernel gave a listener.

use std::str::FromStr;
use std::{fmt, io};

use serde::{Deserialize, Serialize};

const SCHEME: &str = "shm://";
/// The length of `sun_path`, less the leading NUL.
const MAX_NAME_LEN: usize = 107;

/// Where a [`Listener`](crate::Listener) can be reached from within its network namespace.
///
/// It prints and parses as `shm://<name>`. The kernel reuses the name once the listener is closed.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Address(String);

impl Address {
    pub(crate) fn from_name(name: &[u8]) -> io::Result<Self> {
        let text = String::from_utf8_lossy(name);
        if name.is_empty()
            || name.len() > MAX_NAME_LEN
            || !name.iter().all(u8::is_ascii_alphanumeric)
        {
            return Err(io::Error::new(
                io::ErrorKind::InvalidInput,
                format!("{text:?} is not the name of a listener"),
            ));
        }
        Ok(Self(text.into_owned()))
    }

    pub(crate) fn name(&self) -> &[u8] {
        self.0.as_bytes()
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{SCHEME}{}", self.0)
    }
}

impl FromStr for Address {
    type Err = io::Error;

    fn from_str(text: &str) -> io::Result<Self> {
        let wrong_scheme = || {
            io::Error::new(
                io::ErrorKind::InvalidInput,
                format!("{text:?} does not start with {SCHEME}"),
            )
        };
        let name = text.trim().strip_prefix(SCHEME).ok_or_else(wrong_scheme)?;
        Self::from_name(name.as_bytes())
    }
}

impl TryFrom<String> for Address {
    type Error = io::Error;

    fn try_from(text: String) -> io::Result<Self> {
        text.parse()
    }
}

impl From<Address> for String {
    fn from(address: Address) -> Self {
        address.to_string()
    }
}
