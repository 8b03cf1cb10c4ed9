//! The copies and folds of the algorithms at the board, spread over threads where they are long.

use std::ops::Range;

use c10d_kernels::{Reducer, Source, copy, stream};
use c10d_sys::crew::Crew;
use parking_lot::Mutex;
use smallvec::SmallVec;

use super::blocks::clip;

/// The fewest bytes that are worth handing to another thread.
const LEAST_PART: usize = 32 << 10;
/// With buffers of this many bytes on each rank, a call's output would not stay in the cache.
const UNCACHED: usize = 32 << 20;

/// How one call moves its bytes. Each element is folded on its own, so the threads change no bit.
#[derive(Clone, Copy)]
pub(crate) struct Mover<'a> {
    crew: &'a Crew,
    is_uncached: bool,
}

impl<'a> Mover<'a> {
    /// For a call whose buffers have this many `bytes`.
    #[inline]
    pub(super) fn new(crew: &'a Crew, bytes: usize) -> Self {
        Self { crew, is_uncached: bytes >= UNCACHED }
    }

    #[inline]
    pub(super) fn threads(self) -> usize {
        self.crew.size()
    }

    #[inline]
    fn is_alone(self, len: usize) -> bool {
        len < 2 * LEAST_PART || self.threads() == 1
    }

    /// The length of each thread's part of `len` bytes: whole blocks of the fold's loop.
    fn part_len(self, len: usize) -> usize {
        len.div_ceil(self.threads().min(len / LEAST_PART)).next_multiple_of(128)
    }

    /// Gives each of the `parts` to a thread.
    fn share<T: Send>(self, parts: impl Iterator<Item = T>, work: impl Fn(T) + Sync) {
        let parts: SmallVec<[_; 64]> = parts.map(|part| Mutex::new(Some(part))).collect();
        self.crew.run(parts.len(), &|index| parts[index].lock().take().into_iter().for_each(&work));
    }

    /// Has `work` done on all of `range`, in one part for each thread.
    pub(super) fn divide(self, range: Range<usize>, work: impl Fn(Range<usize>) + Sync) {
        if self.is_alone(range.len()) {
            return work(range);
        }
        let (len, end) = (self.part_len(range.len()), range.end);
        self.share(range.step_by(len).map(|start| clip(&(start..start + len), end)), work);
    }

    #[inline]
    fn copy_by(self, way: impl Fn(&mut [u8], &[u8]) + Sync, to: &mut [u8], from: &[u8]) {
        if self.is_alone(to.len()) { way(to, from) } else { self.copy_in_parts(&way, to, from) }
    }

    #[inline(never)]
    fn copy_in_parts(self, way: &(dyn Fn(&mut [u8], &[u8]) + Sync), to: &mut [u8], from: &[u8]) {
        assert_eq!(to.len(), from.len());
        let len = self.part_len(to.len());
        self.share(to.chunks_mut(len).zip(from.chunks(len)), |(to, from)| way(to, from));
    }

    /// Copies bytes that will soon be read, as those in an outbox are.
    #[inline]
    pub(super) fn copy(self, to: &mut [u8], from: &[u8]) {
        self.copy_by(copy, to, from);
    }

    /// Copies to a part of the call's output that the call has not read.
    #[inline]
    pub(super) fn deliver(self, to: &mut [u8], from: &[u8]) {
        if self.is_uncached { self.copy_by(stream, to, from) } else { self.copy(to, from) }
    }

    /// As [`Reducer::fold_and_copy`].
    #[inline]
    pub(super) fn fold<'b>(
        self,
        reducer: &Reducer,
        output: &mut [u8],
        copy: Option<&mut [u8]>,
        sources: impl Iterator<Item = Source<'b>>,
    ) {
        if self.is_alone(output.len()) {
            return reducer.fold_and_copy(output, copy, sources);
        }
        self.fold_in_parts(reducer, output, copy, sources);
    }

    #[inline(never)]
    fn fold_in_parts<'b>(
        self,
        reducer: &Reducer,
        output: &mut [u8],
        copy: Option<&mut [u8]>,
        sources: impl Iterator<Item = Source<'b>>,
    ) {
        let sources: SmallVec<[_; 64]> = sources.collect();
        let len = self.part_len(output.len());
        let mut copies = copy.into_iter().flat_map(|copy| copy.chunks_mut(len));
        let parts = output.chunks_mut(len).enumerate().map(|part| (part, copies.next()));
        self.share(parts, |((index, output), copy)| {
            let part = index * len..index * len + output.len();
            let cut = |&source| match source {
                Source::Bytes(bytes) => Source::Bytes(&bytes[part.clone()]),
                destination => destination,
            };
            reducer.fold_and_copy(output, copy, sources.iter().map(cut));
        });
    }
}
