//! Errors.

use std::sync::Arc;
use std::{fmt, io};

use c10d_sys::process::SpawnError;
use serde::{Deserialize, Serialize};

/// The result of a c10d call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Everything that can go wrong.
///
/// `Mismatch`, `PeerLost`, `Timeout` and `Aborted` poison the group on every rank: later calls fail
/// at once with the same cause. Ranks in fields are ranks of the group that the call was made on.
/// Each `message` names the group, the call and the ranks, and says what to try. `Debug` shows just
/// that, so a `main` that returns the error prints it.
///
/// ```
/// # use c10d::{Error, ReduceOp};
/// # c10d::run_on_threads(3, |pg| {
/// let mut grads = vec![0f32; if pg.rank() == 2 { 5 } else { 4 }];
/// let outcome = pg.all_reduce(&mut grads, ReduceOp::Sum);
/// assert!(matches!(outcome, Err(Error::Mismatch { rank: 2, field: c10d::Field::Length, .. })));
/// # Ok(()) }).unwrap();
/// ```
#[derive(Clone, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant describes its fields")]
pub enum Error {
    /// An argument is invalid. Nothing was sent, and the group stays usable.
    #[error("{message}")]
    #[non_exhaustive]
    InvalidArgument { message: String },

    /// A setting is invalid, or the ranks' settings do not fit together.
    #[error("{message}")]
    #[non_exhaustive]
    Config { message: String },

    /// A backend, transport or store is not compiled in or cannot be reached.
    #[error("{message}")]
    #[non_exhaustive]
    Unavailable { message: String },

    /// The backend cannot do this. Nothing was sent, and the group stays usable.
    #[error("{message}")]
    #[non_exhaustive]
    Unsupported { message: String },

    /// For `field`, `rank` passed `value` where `other` passed `other_value`.
    ///
    /// If further ranks show which of the two is in the minority, that one is `rank`.
    #[error("{message}")]
    #[non_exhaustive]
    Mismatch {
        rank: usize,
        other: usize,
        field: Field,
        value: Box<str>,
        other_value: Box<str>,
        message: String,
    },

    /// `rank` died or left while it was still needed, or the connection to it lost a message.
    #[error("{message}")]
    #[non_exhaustive]
    PeerLost { rank: usize, message: String },

    /// The deadline passed because `ranks` are late, stopped or cut off.
    #[error("{message}")]
    #[non_exhaustive]
    Timeout { ranks: Vec<usize>, message: String },

    /// `rank` aborted the group, or could not go on.
    #[error("{message}")]
    #[non_exhaustive]
    Aborted { rank: usize, message: String },

    /// The other ranks shrank the group without this one.
    #[error("{message}")]
    #[non_exhaustive]
    Excluded { message: String },

    /// The receive was cancelled before a message matched it.
    #[error("{message}")]
    #[non_exhaustive]
    Cancelled { message: String },

    /// The group was closed, or belongs to the parent of this forked process.
    #[error("{message}")]
    #[non_exhaustive]
    Closed { message: String },

    /// What arrived is not a valid value of the type it was received as. The group stays usable.
    #[error("{message}")]
    #[non_exhaustive]
    InvalidData { message: String },

    /// The operating system refused something. The message ends with what `cause` says.
    #[error("{message}")]
    #[non_exhaustive]
    Io { message: String, cause: Arc<io::Error> },
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl Error {
    /// An [`Error::InvalidArgument`], for implementations of [`Store`](crate::Store).
    pub fn invalid_argument(message: impl Into<String>) -> Self {
        Self::InvalidArgument { message: message.into() }
    }

    /// An [`Error::Unavailable`], for implementations of [`Store`](crate::Store).
    pub fn unavailable(message: impl Into<String>) -> Self {
        Self::Unavailable { message: message.into() }
    }

    /// An [`Error::Unsupported`], for implementations of [`Store`](crate::Store).
    pub fn unsupported(message: impl Into<String>) -> Self {
        Self::Unsupported { message: message.into() }
    }

    /// An [`Error::Io`] that says what was being done, as in "cannot read the data set".
    ///
    /// ```
    /// let read = |path| std::fs::read(path).map_err(|it| c10d::Error::io("cannot read the data", it));
    /// assert!(read("").unwrap_err().to_string().starts_with("cannot read the data: "));
    /// ```
    pub fn io(context: impl fmt::Display, cause: io::Error) -> Self {
        Self::Io {
            message: format!("{context}: {}", c10d_sys::process::explain(&cause)),
            cause: Arc::new(cause),
        }
    }

    #[doc(hidden)]
    pub fn config(message: impl Into<String>) -> Self {
        Self::Config { message: message.into() }
    }

    #[doc(hidden)]
    pub fn excluded(message: impl Into<String>) -> Self {
        Self::Excluded { message: message.into() }
    }

    #[doc(hidden)]
    pub fn timeout(ranks: Vec<usize>, message: impl Into<String>) -> Self {
        Self::Timeout { ranks, message: message.into() }
    }
}

#[doc(hidden)]
impl From<SpawnError> for Error {
    fn from(error: SpawnError) -> Self {
        match error {
            SpawnError::SmallStack { bytes, least } => Self::config(format!(
                "the stack size is {bytes}, but must be at least {least} bytes"
            )),
            SpawnError::Refused { name, cause } => {
                Self::io(format!("cannot start thread {name}"), cause)
            }
        }
    }
}

/// What two ranks disagree on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Field {
    /// Which collective was called.
    Operation,
    /// The element type.
    DType,
    /// The number of elements.
    Length,
    /// The reduction operator.
    ReduceOp,
    /// The root rank.
    Root,
    /// The per-rank counts of an uneven collective.
    Counts,
    /// A call so long ago that only its fingerprint is left.
    History,
    /// The name that the caller [gave](crate::ProcessGroup::named) the call.
    Name,
}

impl fmt::Display for Field {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Operation => "operation",
            Self::DType => "dtype",
            Self::Length => "length",
            Self::ReduceOp => "reduce op",
            Self::Root => "root",
            Self::Counts => "counts",
            Self::History => "history of calls",
            Self::Name => "name",
        })
    }
}

/// A failed `isend` or `irecv`, with the buffer it owned. `?` turns it into an [`Error`].
pub struct TransferError<B> {
    pub(crate) error: Error,
    pub(crate) buffer: B,
}

impl<B> TransferError<B> {
    /// Why the transfer failed.
    pub fn error(&self) -> &Error {
        &self.error
    }

    /// The error and the buffer.
    pub fn into_parts(self) -> (Error, B) {
        (self.error, self.buffer)
    }
}

impl<B> From<TransferError<B>> for Error {
    fn from(failed: TransferError<B>) -> Self {
        failed.error
    }
}

impl<B> fmt::Debug for TransferError<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TransferError").field("error", &self.error).finish_non_exhaustive()
    }
}

impl<B> fmt::Display for TransferError<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl<B> std::error::Error for TransferError<B> {}
