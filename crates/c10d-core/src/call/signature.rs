//! What ranks must agree on about a call, and its fingerprint on the wire.

use std::fmt;

use c10d_kernels::DType;
use serde::{Deserialize, Serialize};

use super::Op;
use crate::{Field, ReduceOp};

/// The arguments of a call that must be the same on every rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Signature {
    pub op: Op,
    pub dtype: DType,
    pub reduce_op: Option<ReduceOp>,
    pub root: Option<u16>,
    /// Elements in the buffer, in one of its equal blocks, or in all uneven blocks together.
    pub count: u64,
    /// A digest of the per-rank counts, or 0.
    pub counts: u64,
}

/// A field on which two signatures differ, and their two values.
pub type Difference = (Field, String, String);

impl Signature {
    /// The signature of a point-to-point message.
    #[inline]
    pub fn message(op: Op, dtype: DType, count: usize) -> Self {
        Self { op, dtype, reduce_op: None, root: None, count: count as u64, counts: 0 }
    }

    /// The most telling field on which the two differ.
    pub fn difference(&self, other: &Self) -> Option<Difference> {
        fn differ<T: PartialEq + fmt::Display>(field: Field, a: T, b: T) -> Option<Difference> {
            (a != b).then(|| (field, a.to_string(), b.to_string()))
        }
        let digest = |counts: u64| format!("counts with digest {counts:016x}");
        differ(Field::Operation, self.op, other.op)
            .or_else(|| differ(Field::DType, self.dtype, other.dtype))
            .or_else(|| differ(Field::Root, self.root?, other.root?))
            .or_else(|| differ(Field::ReduceOp, self.reduce_op?, other.reduce_op?))
            .or_else(|| differ(Field::Counts, digest(self.counts), digest(other.counts)))
            .or_else(|| differ(Field::Length, self.count, other.count))
    }

    /// Bits 0..6 operation, 6..10 reduce op, 10..27 root, 27..60 dtype. Absent options are 0.
    #[inline]
    fn pack(&self) -> u64 {
        let reduce_op = self.reduce_op.map_or(0, |op| op as u64 + 1);
        let root = self.root.map_or(0, |root| u64::from(root) + 1);
        self.op as u64 | reduce_op << 6 | root << 10 | self.dtype.code() << 27
    }
}

/// A call's fingerprint, which is sent with every message and flag of the call.
///
/// It spells out the signature, so that a mismatch can be explained after the sender has gone. The
/// last word holds 16 bits of the call's number under 48 bits of a digest of its counts and of all
/// earlier calls, so that a mismatch which nobody saw at the time shows in the next exchange.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp(pub [u64; 3]);

impl Stamp {
    /// The stamp of call number `seq`. `history` is the [`digest`](Self::digest) of the stamp
    /// before it, which was worked out while that call waited.
    #[inline]
    pub(crate) fn new(history: u64, signature: &Signature, seq: u64) -> Self {
        Self([signature.pack(), signature.count, (history ^ signature.counts) << 16 | seq & 0xffff])
    }

    /// A digest of this call and all before it.
    #[inline]
    pub(crate) fn digest(&self) -> u64 {
        digest(self.0)
    }

    /// The stamp of the call after this one, which is call number `seq`.
    pub fn next(&self, signature: &Signature, seq: u64) -> Self {
        Self::new(self.digest(), signature, seq)
    }

    /// The stamp of a point-to-point message, in which only the type must match.
    #[inline]
    pub fn message(dtype: DType) -> Self {
        Self([Signature::message(Op::Send, dtype, 0).pack(), 0, 0])
    }

    /// The signature, less the digest of its counts; `None` for a corrupt stamp.
    pub fn signature(&self) -> Option<Signature> {
        let field = |shift: u32, bits: u32| self.0[0] >> shift & ((1 << bits) - 1);
        let reduce_op = match field(6, 4).checked_sub(1) {
            Some(index) => Some(*ReduceOp::ALL.get(index as usize)?),
            None => None,
        };
        Some(Signature {
            op: *Op::ALL.get(field(0, 6) as usize)?,
            dtype: DType::from_code(field(27, 37))?,
            reduce_op,
            root: field(10, 17).checked_sub(1).map(u16::try_from).transpose().ok()?,
            count: self.0[1],
            counts: 0,
        })
    }

    /// The call's full number. The stamp holds only 16 bits of it, so `near` must be a number
    /// within 2¹⁵ of it.
    pub fn seq(&self, near: u64) -> u64 {
        let offset = (self.0[2] as u16).wrapping_sub(near as u16) as i16;
        near.saturating_add_signed(i64::from(offset))
    }
}

/// A 64-bit digest that is the same in every build. It guards against accidents, not attacks.
#[inline]
pub fn digest(words: impl IntoIterator<Item = u64>) -> u64 {
    words.into_iter().fold(0x243f_6a88_85a3_08d3, |state, word| {
        let product = u128::from(state ^ word) * 0x9e37_79b9_7f4a_7c15;
        (product as u64 ^ (product >> 64) as u64).wrapping_add(state.rotate_left(29))
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::select;
    use proptest::test_runner::RngSeed;

    use super::*;

    prop_compose! {
        fn signature()(
            op in select(Op::ALL),
            dtype in prop_oneof![select(DType::REDUCIBLE), Just(DType::Object), any::<u32>().prop_map(DType::Opaque), any::<[u8; 4]>().prop_map(DType::Foreign)],
            reduce_op in prop::option::of(select(&ReduceOp::ALL[..])),
            root in prop_oneof![any::<Option<u16>>(), Just(Some(u16::MAX))],
            count: u64,
        ) -> Signature {
            Signature { op, dtype, reduce_op, root, count, counts: 0 }
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn a_stamp_spells_out_its_call(signature in signature(), seq in 40_000..u64::MAX / 2, off in -30_000i64..30_000) {
            let stamp = Stamp::default().next(&signature, seq);
            prop_assert_eq!(stamp.signature(), Some(signature));
            prop_assert_eq!(stamp.seq(seq.saturating_add_signed(off)), seq);
        }

        #[test]
        fn an_earlier_difference_shows_in_later_stamps(a in signature(), b in signature(), later in signature()) {
            let after = |first| Stamp::default().next(first, 1).next(&later, 2).next(&later, 3);
            prop_assert_eq!(after(&a) == after(&b), a == b);
        }

        #[test]
        fn arbitrary_words_decode_to_themselves_or_to_nothing(word: u64, shift in 0..40) {
            let stamp = Stamp([word >> shift, 0, 0]);
            prop_assert!(stamp.signature().is_none_or(|signature| signature.pack() == stamp.0[0]));
        }
    }
}
