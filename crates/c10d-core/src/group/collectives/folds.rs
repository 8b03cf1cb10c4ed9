//! Reductions that fold in rank order: scans, and those with a function of the caller's.
//!
//! They need nothing of a backend but to move data. A short buffer goes to every rank. A long one goes
//! a window at a time: each rank gets one slice of all ranks' windows, folds those, and sends the results out.

use c10d_kernels::{Reducer, Scalar, Source};

use crate::buffer::{Target, View};
use crate::call::{Collective, Counts, Op, Signature};
use crate::group::Group;
use crate::{BufferMut, Element, Location, ProcessGroup, ReduceOp, Reducible, Result};

/// Up to this many bytes of all ranks together, every rank folds them all.
const SHORT: usize = 64 << 10;
/// The bytes of the buffer that are under way at once.
const WINDOW: usize = 1 << 20;

/// What each rank is to get of the ranks' blocks.
#[derive(Clone, Copy, PartialEq)]
enum Share {
    /// The same, which the fold leaves in the first block.
    Common,
    /// What the fold leaves in its own block.
    Own,
}

impl ProcessGroup {
    /// Replaces `buffer` by the reduction over the ranks up to and including this one. `Avg` divides by
    /// their number.
    ///
    /// ```
    /// # use c10d::ReduceOp;
    /// # c10d::run_on_threads(3, |pg| {
    /// let mut end = [10u64];
    /// pg.scan(&mut end, ReduceOp::Sum)?;
    /// assert_eq!(end, [[10], [20], [30]][pg.rank()]);
    /// # Ok(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    ///
    /// As for [`all_reduce`](Self::all_reduce); `Unsupported` for device memory.
    pub fn scan<B>(&self, buffer: &mut B, op: ReduceOp) -> Result<()>
    where
        B: BufferMut<Element: Reducible> + ?Sized,
    {
        self.prefixes::<<B::Element as Reducible>::ReducedAs>(Op::Scan, Target::numbers(buffer), op)
    }

    /// [`scan`](Self::scan) without this rank's own part. Rank 0 gets the operator's identity: 0 for
    /// `Sum` and `Avg`, 1 for `Product`, and the greatest value for `Min`.
    ///
    /// ```
    /// # use c10d::ReduceOp;
    /// # c10d::run_on_threads(3, |pg| {
    /// let mut offset = [10 + pg.rank()];
    /// pg.exclusive_scan(&mut offset, ReduceOp::Sum)?;
    /// assert_eq!(offset, [[0], [10], [21]][pg.rank()]);
    /// # Ok(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    ///
    /// As for [`scan`](Self::scan).
    pub fn exclusive_scan<B>(&self, buffer: &mut B, op: ReduceOp) -> Result<()>
    where
        B: BufferMut<Element: Reducible> + ?Sized,
    {
        self.prefixes::<<B::Element as Reducible>::ReducedAs>(
            Op::ExclusiveScan,
            Target::numbers(buffer),
            op,
        )
    }

    /// Folds each element over the ranks with `fold`, in rank order, and leaves the result on all.
    ///
    /// The function need only be associative, and must be the same on all ranks. Any rank may apply it
    /// to any element. If it panics, the group is aborted.
    ///
    /// ```
    /// # c10d::run_on_threads(3, |pg| {
    /// // The greatest score, and the first rank that has it.
    /// let mut best = [[[4, 9, 9][pg.rank()], pg.rank()]];
    /// pg.all_reduce_with(&mut best, |best, next| {
    ///     if next[0] > best[0] {
    ///         *best = *next;
    ///     }
    /// })?;
    /// assert_eq!(best, [[9, 1]]);
    /// # Ok(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    ///
    /// `Unsupported` for device memory; and [those of any call](Self#errors).
    pub fn all_reduce_with<B: BufferMut + ?Sized>(
        &self,
        buffer: &mut B,
        mut fold: impl FnMut(&mut B::Element, &B::Element),
    ) -> Result<()> {
        let fold_blocks = |blocks: &mut [B::Element], len: usize| {
            let (first, rest) = blocks.split_at_mut(len);
            for block in rest.chunks(len) {
                first.iter_mut().zip(block).for_each(|(result, next)| fold(result, next));
            }
        };
        self.fold_in_order(Op::AllReduceWith, None, Target::of(buffer), Share::Common, fold_blocks)
    }

    fn prefixes<T: Reducible + Scalar>(
        &self,
        call: Op,
        buffer: Target<'_>,
        op: ReduceOp,
    ) -> Result<()> {
        let reducer = self.reducer::<T>(call, op)?;
        let fold_blocks = |blocks: &mut [T], len: usize| {
            scan_blocks(reducer, blocks, len);
            if call == Op::ExclusiveScan {
                blocks.rotate_right(len);
                blocks[..len].fill(T::identity(op));
            }
        };
        self.fold_in_order(call, Some(op), buffer, Share::Own, fold_blocks)
    }

    /// `fold` gets a block from each rank, and their length, which is not 0. `buffer` holds `T`s.
    fn fold_in_order<T: Element>(
        &self,
        op: Op,
        reduce_op: Option<ReduceOp>,
        mut buffer: Target<'_>,
        share: Share,
        mut fold: impl FnMut(&mut [T], usize),
    ) -> Result<()> {
        let group = self.group();
        let (size, count, unit) = (self.world_size(), buffer.view().count(), size_of::<T>());
        group.check_usable(op)?;
        if buffer.view().location() != Location::Host {
            return Err(group.not_on_host(op, buffer.view().location() == Location::Scattered));
        }
        let _turn = group.turn(op)?;
        let _watch = (!std::thread::panicking()).then(|| AbortOnPanic(group));
        let mut is_valid = true;
        // Every step carries the whole call's arguments, so that ranks which differ never get past the first.
        let mut run = |collective, input: Option<&[T]>, output: &mut [T]| {
            let amend = |signature: &mut Signature| {
                (signature.count, signature.reduce_op) = (count as u64, reduce_op)
            };
            match self.run_amended(op, collective, input.map(View::of), Target::of(output), amend) {
                // The other ranks go on, so this one must too.
                Err(crate::Error::InvalidData { .. }) => is_valid = false,
                outcome => outcome?,
            }
            Ok::<_, crate::Error>(())
        };
        let bytes = buffer.lend().host().expect("it is on the host");

        if count < size || count.saturating_mul(unit * size) <= SHORT {
            let mut blocks = bytemuck::zeroed_vec::<T>(count * size);
            crate::buffer::read_into(&mut blocks[self.rank() * count..][..count], bytes);
            run(Collective::AllGather { counts: Counts::Equal(count) }, None, &mut blocks)?;
            if count > 0 {
                fold(&mut blocks, count);
            }
            let own = if share == Share::Own { self.rank() } else { 0 };
            bytes.copy_from_slice(bytemuck::cast_slice(&blocks[own * count..][..count]));
        } else {
            let len = count.div_ceil(size).min((WINDOW / unit / size).max(1));
            let [mut window, mut blocks] = [(); 2].map(|()| bytemuck::zeroed_vec::<T>(len * size));
            for part in bytes.chunks_mut(len * size * unit) {
                // The last window is padded, and `fold` sees none of the padding.
                let (held, counts) = (part.len() / unit, Counts::Equal(len));
                crate::buffer::read_into(&mut window[..held], part);
                run(
                    Collective::AllToAll { send: counts, recv: counts },
                    Some(&window),
                    &mut blocks,
                )?;
                let own = held.saturating_sub(self.rank() * len).min(len);
                if own > 0 {
                    (1..size).for_each(|rank| {
                        blocks.copy_within(rank * len..rank * len + own, rank * own)
                    });
                    fold(&mut blocks[..own * size], own);
                    (1..size).rev().for_each(|rank| {
                        blocks.copy_within(rank * own..(rank + 1) * own, rank * len)
                    });
                }
                match share {
                    Share::Common => {
                        run(Collective::AllGather { counts }, Some(&blocks[..len]), &mut window)
                    }
                    Share::Own => run(
                        Collective::AllToAll { send: counts, recv: counts },
                        Some(&blocks),
                        &mut window,
                    ),
                }?;
                part.copy_from_slice(bytemuck::cast_slice(&window[..held]));
            }
        }
        if is_valid { Ok(()) } else { Err(Group::invalid_data(&group.site(op))) }
    }
}

/// The other ranks would wait for the rest of a call whose function has panicked.
struct AbortOnPanic<'a>(&'a Group);

impl Drop for AbortOnPanic<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.0.abort("the function of all_reduce_with panicked");
        }
    }
}

/// Replaces each block of `len` elements by the reduction of it and those before it.
fn scan_blocks<T: Reducible>(reducer: Reducer, blocks: &mut [T], len: usize) {
    // 16-bit floats accumulate in `f32`.
    let wide = reducer.widened().unwrap_or(reducer);
    let size = len * wide.dtype().size();
    let mut scratch = [(); 2].map(|()| vec![0u64; size.div_ceil(8)]);
    let [total, part] =
        scratch.each_mut().map(|words| &mut bytemuck::cast_slice_mut(words)[..size]);
    for (index, block) in blocks.chunks_mut(len).enumerate() {
        let mut block = Target::of(block);
        let block = block.lend().host().expect("it is on the host");
        if reducer.rounds() {
            reducer.widen(part, block)
        } else {
            part.copy_from_slice(block)
        }
        match index {
            0 => total.copy_from_slice(part),
            _ => wide.partial().fold_pair(total, Source::Output, Source::Bytes(part)),
        }
        let last = Reducer::new(wide.dtype(), wide.op(), index + 1)
            .expect("it has the same type and operator");
        last.fold(part, [Source::Bytes(total)]);
        if reducer.rounds() { reducer.narrow(block, part) } else { block.copy_from_slice(part) }
    }
}
