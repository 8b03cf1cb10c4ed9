//! Makes a `Vec` of plain data in an object travel as its bytes, which is much faster.
//!
//! Serde takes a `Vec` element by element. With `#[serde(with = "c10d::bulk")]` it takes the bytes.
//!
//! ```
//! #[derive(serde::Serialize, serde::Deserialize)]
//! struct Model {
//!     steps: u64,
//!     #[serde(with = "c10d::bulk")]
//!     weights: Vec<f32>,
//! }
//!
//! # c10d::run_on_threads(3, |pg| {
//! let model = (pg.rank() == 0).then(|| Model { steps: 7, weights: vec![0.5; 1 << 20] });
//! assert_eq!(pg.broadcast_object(model, 0)?.weights[9], 0.5);
//! # Ok(()) }).unwrap();
//! ```
//!
//! The value still describes itself, so reading it as another type is an error. In any format it is a
//! sequence: the name of the element type, the number of elements, and strings of their bytes as they
//! lie in memory.

use std::fmt;
use std::marker::PhantomData;

use bytemuck::Pod;
use c10d_kernels::DType;
use serde::de::{self, DeserializeSeed, SeqAccess, Visitor};
use serde::ser::SerializeSeq;
use serde::{Deserializer, Serialize, Serializer};

use crate::Element;

/// The longest string that the decoder lends without allocating.
const PIECE: usize = 4096;
/// The most bytes that are reserved on the word of the sender alone.
const RESERVATION_LIMIT: usize = 1 << 30;

struct Piece<'a>(&'a [u8]);

impl Serialize for Piece<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(self.0)
    }
}

/// For serde to call.
///
/// # Errors
///
/// The serializer's.
pub fn serialize<T: Element + Pod, S: Serializer>(
    values: &[T],
    serializer: S,
) -> Result<S::Ok, S::Error> {
    let pieces = bytemuck::cast_slice::<T, u8>(values).chunks(PIECE);
    let mut sequence = serializer.serialize_seq(Some(2 + pieces.len()))?;
    sequence.serialize_element(&DType::of::<T>().to_string())?;
    sequence.serialize_element(&values.len())?;
    pieces.into_iter().try_for_each(|piece| sequence.serialize_element(&Piece(piece)))?;
    sequence.end()
}

/// For serde to call.
///
/// # Errors
///
/// The deserializer's, as for another element type.
pub fn deserialize<'de, T: Element + Pod, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Vec<T>, D::Error> {
    deserializer.deserialize_seq(Whole(PhantomData))
}

struct Whole<T>(PhantomData<T>);

impl<'de, T: Element + Pod> Visitor<'de> for Whole<T> {
    type Value = Vec<T>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "bulk data of {}", DType::of::<T>())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut sequence: A) -> Result<Vec<T>, A::Error> {
        let dtype: String =
            sequence.next_element()?.ok_or_else(|| de::Error::invalid_length(0, &self))?;
        if dtype != DType::of::<T>().to_string() {
            return Err(de::Error::invalid_type(
                de::Unexpected::Other(&format!("bulk data of {dtype}")),
                &self,
            ));
        }
        let count: usize =
            sequence.next_element()?.ok_or_else(|| de::Error::invalid_length(1, &self))?;
        let values = Vec::with_capacity(count.min(RESERVATION_LIMIT / size_of::<T>()));
        let mut filling = Filling { values, bytes: 0 };
        while sequence.next_element_seed(&mut filling)?.is_some() {}
        if count.checked_mul(size_of::<T>()) != Some(filling.bytes) {
            return Err(de::Error::custom(format_args!(
                "{} bytes are not {count} x {dtype}",
                filling.bytes
            )));
        }
        Ok(filling.values)
    }
}

struct Filling<T> {
    values: Vec<T>,
    /// A piece may end in the middle of an element.
    bytes: usize,
}

impl<'de, T: Pod> DeserializeSeed<'de> for &mut Filling<T> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_bytes(self)
    }
}

impl<'de, T: Pod> Visitor<'de> for &mut Filling<T> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("bytes")
    }

    fn visit_bytes<E>(self, piece: &[u8]) -> Result<(), E> {
        let end = self.bytes + piece.len();
        match bytemuck::try_cast_slice(piece) {
            Ok(values) if self.bytes.is_multiple_of(size_of::<T>()) => {
                self.values.extend_from_slice(values);
            }
            _ => {
                self.values.resize(end.div_ceil(size_of::<T>()), T::zeroed());
                bytemuck::cast_slice_mut(&mut self.values)[self.bytes..end].copy_from_slice(piece);
            }
        }
        self.bytes = end;
        Ok(())
    }

    /// Formats such as JSON have no strings of bytes.
    fn visit_seq<A: SeqAccess<'de>>(self, mut bytes: A) -> Result<(), A::Error> {
        while let Some(byte) = bytes.next_element()? {
            (&mut *self).visit_bytes(&[byte])?;
        }
        Ok(())
    }
}
