//! A byte ring in a segment, with one writer and one reader.

#![allow(unsafe_code)]

mod cursor;

use std::io::{self, IoSlice};
use std::sync::Arc;
use std::{array, ptr, slice};

use self::cursor::{Corrupt, Cursor, ECHO, SharedCursor};
use crate::prefetch;
use crate::segment::{Segment, invalid};

/// Bytes are handed over at least this often, so that both sides copy at once.
const STRIDE: usize = 16 << 10;
/// A ring starts with the writer's shared cursor and then the reader's. The bytes follow.
pub(crate) const HEADER: usize = 2 * size_of::<SharedCursor>();

/// After a write of up to this many bytes, the lines for another like it are fetched at once.
const SHORT: usize = 2048 + 128;

/// Copies between a caller's buffer and a ring.
pub(crate) type CopyBytes = fn(&mut [u8], &[u8]);

/// One end of a ring.
#[derive(Debug)]
pub(crate) struct End {
    segment: Arc<Segment>,
    /// The addresses of the two shared cursors.
    ours: usize,
    theirs: usize,
    /// The offset in the segment of the ring's bytes.
    bytes: usize,
    capacity: usize,
    /// How many of the bytes are known to have pages.
    reserved: usize,
    cursor: Cursor,
    /// What to use instead of `memcpy`.
    pub(crate) copy: Option<CopyBytes>,
}

/// How many bytes moved, and whether the other side must be woken.
pub(crate) type Moved = (usize, bool);

impl End {
    /// The bytes of segment that a ring takes.
    pub(crate) const fn footprint(capacity: usize) -> usize {
        HEADER + capacity
    }

    pub(crate) fn writer(segment: Arc<Segment>, at: usize, capacity: usize) -> Self {
        let cursors = segment.at(at, HEADER).cast::<SharedCursor>();
        assert!(cursors.is_aligned());
        let [ours, theirs] = [0, 1].map(|side| cursors.wrapping_add(side).expose_provenance());
        Self {
            segment,
            ours,
            theirs,
            bytes: at + HEADER,
            capacity,
            reserved: 0,
            copy: None,
            cursor: Cursor::writer(capacity),
        }
    }

    pub(crate) fn reader(segment: Arc<Segment>, at: usize, capacity: usize) -> Self {
        let writer = Self::writer(segment, at, capacity);
        Self {
            ours: writer.theirs,
            theirs: writer.ours,
            cursor: Cursor::reader(capacity),
            ..writer
        }
    }

    #[inline]
    fn parts(&mut self) -> (&mut Cursor, &SharedCursor, &SharedCursor) {
        let [ours, theirs] = [self.ours, self.theirs].map(ptr::with_exposed_provenance);
        // SAFETY: both lie in the segment. A shared cursor consists of atomics, and the layout keeps
        // its bytes for it alone.
        unsafe { (&mut self.cursor, &*ours, &*theirs) }
    }

    /// # Safety
    ///
    /// As for [`ptr::copy_nonoverlapping`], and the bytes at `to` must be initialised if this end has
    /// a `copy` of its own.
    #[inline(always)]
    unsafe fn copy(&self, from: *const u8, to: *mut u8, len: usize) {
        // SAFETY: the caller promises it all.
        unsafe {
            match self.copy {
                Some(copy) => {
                    copy(slice::from_raw_parts_mut(to, len), slice::from_raw_parts(from, len))
                }
                None => ptr::copy_nonoverlapping(from, to, len),
            }
        }
    }

    /// How far it is to the end of the stride, or of the ring. Stopping there keeps the two sides of a
    /// long message off each other's cache lines.
    #[inline(always)]
    fn contiguous(&self) -> usize {
        let offset = self.cursor.offset();
        (STRIDE - offset % STRIDE).min(self.capacity - offset)
    }

    /// Claims up to `wanted` contiguous bytes.
    #[inline(always)]
    fn claim(&mut self, wanted: usize) -> io::Result<(*mut u8, usize)> {
        let offset = self.cursor.offset();
        let wanted = wanted.min(self.contiguous());
        let (cursor, _, theirs) = self.parts();
        let len = cursor
            .available(theirs, wanted)
            .map_err(|Corrupt| invalid("the peer corrupted the ring's counters"))?;
        cursor.advance(len);
        Ok((self.segment.at(self.bytes + offset, len), len))
    }

    #[inline]
    fn publish(&mut self) -> bool {
        let (cursor, ours, theirs) = self.parts();
        cursor.publish(ours, theirs)
    }

    /// Whether `len` bytes can be moved now.
    #[inline]
    pub(crate) fn has(&mut self, len: usize) -> bool {
        let (cursor, _, theirs) = self.parts();
        cursor.available(theirs, len) == Ok(len)
    }

    /// Allocates pages for the next `len` bytes, so that a ring which carries little stays small.
    #[cold]
    fn reserve(&mut self, len: usize) -> io::Result<()> {
        let wanted = (self.cursor.offset() + len.min(self.capacity)).next_power_of_two();
        let end = wanted.max(1024).min(self.capacity);
        if end > self.reserved {
            self.segment.reserve(self.bytes + self.reserved..self.bytes + end)?;
            self.reserved = end;
        }
        Ok(())
    }

    /// Writes as much as fits. Only for a writer.
    #[inline]
    pub(crate) fn write(&mut self, slices: &[IoSlice<'_>]) -> io::Result<Moved> {
        let total = slices.iter().fold(0usize, |sum, slice| sum.saturating_add(slice.len()));
        if self.reserved < self.capacity
            && total > self.reserved.saturating_sub(self.cursor.offset())
        {
            self.reserve(total)?;
        }
        let is_in_one_piece = total <= self.contiguous();
        let moved = if (1..=ECHO).contains(&total) && is_in_one_piece && self.has(total) {
            self.write_with_echo(slices, total)
        } else {
            self.write_in_strides(slices)
        };
        if total <= SHORT {
            // A write cannot be published before its lines are here.
            let next = self.segment.at(self.bytes + self.cursor.offset(), 0);
            (63..total + 63)
                .step_by(64)
                .for_each(|ahead| prefetch::for_writing(next.wrapping_add(ahead)));
        }
        moved
    }

    /// There must be room for all the `total` bytes, in one piece.
    #[inline]
    fn write_with_echo(&mut self, slices: &[IoSlice<'_>], total: usize) -> io::Result<Moved> {
        let mut bytes = [0; ECHO];
        let mut filled = 0;
        for slice in slices {
            bytes[filled..][..slice.len()].copy_from_slice(slice);
            filled += slice.len();
        }
        let (start, len) = self.claim(total)?;
        // SAFETY: `claim` gave `len` bytes inside the segment, which are at most `total`.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), start, len) };
        let (cursor, ours, theirs) = self.parts();
        let (words, _) = bytes.as_chunks();
        cursor.echo(ours, len, array::from_fn(|index| u64::from_ne_bytes(words[index])));
        Ok((len, cursor.publish(ours, theirs)))
    }

    fn write_in_strides(&mut self, slices: &[IoSlice<'_>]) -> io::Result<Moved> {
        let mut moved = 0;
        let mut published = 0;
        let mut wake = false;
        'slices: for slice in slices {
            let mut rest = &slice[..];
            while !rest.is_empty() {
                let (start, len) = self.claim(rest.len())?;
                if len == 0 {
                    break 'slices;
                }
                // SAFETY: `claim` gave `len` bytes inside the segment. The caller's slice has at
                // least that many, and lies outside the segment. A peer that breaks the protocol
                // can garble the bytes, but they are only copied.
                unsafe { self.copy(rest.as_ptr(), start, len) };
                rest = &rest[len..];
                moved += len;
                if self.cursor.offset().is_multiple_of(STRIDE) {
                    wake |= self.publish();
                    published = moved;
                }
            }
        }
        if moved > published {
            wake |= self.publish();
        }
        Ok((moved, wake))
    }

    /// Reads as much as is there. Only for a reader.
    #[inline]
    pub(crate) fn read(&mut self, buffer: &mut [u8]) -> io::Result<Moved> {
        // SAFETY: a mutable slice is valid for writes of its whole length.
        unsafe { self.read_to(buffer.as_mut_ptr(), buffer.len()) }
    }

    /// Reads as much as is there into a buffer that need not be initialised. Only for a reader.
    #[cfg(feature = "tokio")]
    pub(crate) fn fill(&mut self, buffer: &mut tokio::io::ReadBuf<'_>) -> io::Result<Moved> {
        assert!(self.copy.is_none());
        // SAFETY: the unfilled part is valid for writes of its length. `read_to` writes only
        // initialised bytes to it, and returns how many.
        let moved = unsafe {
            let room = buffer.unfilled_mut();
            let moved = self.read_to(room.as_mut_ptr().cast(), room.len())?;
            buffer.assume_init(moved.0);
            moved
        };
        buffer.advance(moved.0);
        Ok(moved)
    }

    /// # Safety
    ///
    /// `to` must be valid for writing `room` bytes, and initialised if this end has a `copy`.
    #[inline]
    unsafe fn read_to(&mut self, to: *mut u8, room: usize) -> io::Result<Moved> {
        let mut moved = 0;
        let mut wake = false;
        if room > ECHO {
            // Prefetch the first bytes, so that they cross between the cores together with the
            // writer's position and not after it.
            let next = self.segment.at(self.bytes + self.cursor.offset(), 0);
            for ahead in [0, 63] {
                prefetch::for_reading(next.wrapping_add(ahead));
            }
        }
        while moved < room {
            let (start, len) = self.claim(room - moved)?;
            if len == 0 {
                break;
            }
            let (cursor, _, theirs) = self.parts();
            let echo = cursor.recall(theirs, len);
            let from = echo.as_ref().map_or(start.cast_const(), |words| words.as_ptr().cast());
            // SAFETY: `claim` gave `len` bytes inside the segment, and an echo has as many. They are
            // at most `room - moved`, so they fit in the caller's buffer, which lies outside the
            // segment. A peer that breaks the protocol can garble them, but they are only copied.
            unsafe { self.copy(from, to.add(moved), len) };
            moved += len;
            wake |= self.publish();
        }
        Ok((moved, wake))
    }

    pub(crate) fn arm_wakeup(&mut self) -> bool {
        let (cursor, ours, theirs) = self.parts();
        cursor.arm_wakeup(ours, theirs)
    }

    pub(crate) fn disarm_wakeup(&mut self) {
        let (cursor, ours, _) = self.parts();
        cursor.disarm_wakeup(ours);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const CAPACITY: usize = 256;

    fn ring() -> (End, End, Arc<Segment>) {
        let segment = Arc::new(Segment::create(End::footprint(CAPACITY)).unwrap().0);
        let writer = End::writer(segment.clone(), 0, CAPACITY);
        let reader = End::reader(segment.clone(), 0, CAPACITY);
        (writer, reader, segment)
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn a_ring_is_a_bounded_queue(steps in prop::collection::vec((prop_oneof![prop::collection::vec(any::<u8>(), 0..50), prop::collection::vec(any::<u8>(), 0..300)], 0..300usize), 0..40)) {
            let (mut writer, mut reader, _) = ring();
            let mut model = VecDeque::<u8>::new();
            for (bytes, wanted) in steps {
                let (head, tail) = bytes.split_at(bytes.len() / 3);
                let (written, _) = writer.write(&[IoSlice::new(head), IoSlice::new(tail)]).unwrap();
                prop_assert_eq!(written, bytes.len().min(CAPACITY - model.len()));
                model.extend(&bytes[..written]);
                let mut buffer = vec![0; wanted];
                let (read, _) = reader.read(&mut buffer).unwrap();
                let expected: Vec<u8> = model.drain(..wanted.min(model.len())).collect();
                prop_assert_eq!(&buffer[..read], expected);
            }
        }

        #[test]
        fn impossible_counters_are_an_error(position in CAPACITY as u64 + 1..u64::MAX - CAPACITY as u64) {
            let (mut writer, mut reader, segment) = ring();
            for offset in [0, size_of::<SharedCursor>()] {
                // SAFETY: each shared cursor starts with its position, and no other thread runs.
                unsafe { segment.at(offset, 8).cast::<u64>().write(position) };
            }
            prop_assert_eq!(reader.read(&mut [0; 8]).unwrap_err().kind(), io::ErrorKind::InvalidData);
            prop_assert_eq!(writer.write(&[IoSlice::new(&[0; 8])]).unwrap_err().kind(), io::ErrorKind::InvalidData);
        }
    }
}
