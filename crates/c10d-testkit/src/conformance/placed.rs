//! A checked call's buffers, in ordinary or in shared memory.

use std::fmt::Debug;
use std::ops::{Deref, DerefMut, Range};

use c10d_core::{Element, SharedBuffer};

/// How many elements stand on either side of a shared buffer's contents, at least.
const MARGIN: usize = 1100;

pub(super) enum Placed<T: Element + PartialEq + Debug> {
    Ordinary(Vec<T>),
    /// Between margins of zeros, which must still be there when this is dropped.
    Shared(SharedBuffer<T>, Range<usize>),
}

impl<T: Element + PartialEq + Debug> Placed<T> {
    /// With a `shift`, the contents are in a shared buffer, that much further from its start.
    pub(super) fn new(contents: Vec<T>, shift: Option<usize>) -> Self {
        let Some(shift) = shift else { return Self::Ordinary(contents) };
        let range = MARGIN + shift..MARGIN + shift + contents.len();
        let mut buffer = SharedBuffer::zeroed(range.end + 4 * MARGIN).unwrap();
        buffer[range.clone()].copy_from_slice(&contents);
        Self::Shared(buffer, range)
    }
}

impl<T: Element + PartialEq + Debug> Deref for Placed<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        match self {
            Self::Ordinary(contents) => contents,
            Self::Shared(buffer, range) => &buffer[range.clone()],
        }
    }
}

impl<T: Element + PartialEq + Debug> DerefMut for Placed<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        match self {
            Self::Ordinary(contents) => contents,
            Self::Shared(buffer, range) => &mut buffer[range.clone()],
        }
    }
}

impl<T: Element + PartialEq + Debug> Drop for Placed<T> {
    fn drop(&mut self) {
        if let Self::Shared(buffer, range) = self {
            let mut margins = buffer[..range.start].iter().chain(&buffer[range.end..]);
            assert!(
                margins.all(|element| *element == T::zeroed()),
                "a call wrote outside {range:?}"
            );
        }
    }
}
