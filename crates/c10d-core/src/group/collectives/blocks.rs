//! The collectives on buffers that hold a block for each rank.

use crate::buffer::{Input, Target};
use crate::call::{Collective, Counts, Op};
use crate::{Buffer, BufferMut, ProcessGroup, ReduceOp, Reducible, Result};

/// How many numbers a reduction sees in one `T`.
const fn width<T: Reducible>() -> usize {
    size_of::<T>() / size_of::<T::ReducedAs>()
}

impl ProcessGroup {
    /// Fills every rank's `output` with all ranks' inputs, in rank order.
    ///
    /// ```
    /// # c10d::run_on_threads(3, |pg| {
    /// let mut all = [0; 6];
    /// pg.all_gather(&[pg.rank(), 9], &mut all)?;
    /// assert_eq!(all, [0, 9, 1, 9, 2, 9]);
    /// # Ok(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    ///
    /// `InvalidArgument` if `output` is not the world size times as long as `input`; and [those of
    /// any call](Self#errors).
    pub fn all_gather<I, O>(&self, input: &I, output: &mut O) -> Result<()>
    where
        I: Buffer + ?Sized,
        O: BufferMut<Element = I::Element> + ?Sized,
    {
        let input = Input::of(input);
        let counts = Counts::Equal(input.view().count());
        self.run(
            Op::AllGather,
            Collective::AllGather { counts },
            Some(input.view()),
            Target::of(output),
        )
    }

    /// [`all_gather`](Self::all_gather) in which each rank's input is its own block of `buffer`.
    ///
    /// ```
    /// # c10d::run_on_threads(3, |pg| {
    /// let mut weights = [0.0; 3];
    /// weights[pg.rank()] = pg.rank() as f32 + 0.5;
    /// pg.all_gather_in_place(&mut weights)?;
    /// assert_eq!(weights, [0.5, 1.5, 2.5]);
    /// # Ok(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    ///
    /// `InvalidArgument` if `buffer` does not divide into a block for each rank; and [those of any
    /// call](Self#errors).
    pub fn all_gather_in_place<B: BufferMut + ?Sized>(&self, buffer: &mut B) -> Result<()> {
        let buffer = Target::of(buffer);
        let counts = Counts::Equal(self.block_len(Op::AllGather, buffer.view().count())?);
        self.run(Op::AllGather, Collective::AllGather { counts }, None, buffer)
    }

    /// [`all_gather`](Self::all_gather) in which rank `r` gives `counts[r]` elements. All ranks
    /// pass the same counts.
    ///
    /// ```
    /// # c10d::run_on_threads(3, |pg| {
    /// let word = ["to", "", "day"][pg.rank()];
    /// let mut text = [0; 5];
    /// pg.all_gather_v(word.as_bytes(), &mut text, &[2, 0, 3])?;
    /// assert_eq!(&text, b"today");
    /// # Ok(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    ///
    /// `InvalidArgument` if the counts are not one for each rank, or do not fit the buffers; and
    /// [those of any call](Self#errors).
    pub fn all_gather_v<I, O>(&self, input: &I, output: &mut O, counts: &[usize]) -> Result<()>
    where
        I: Buffer + ?Sized,
        O: BufferMut<Element = I::Element> + ?Sized,
    {
        let counts = Counts::Each(counts);
        let collective = Collective::AllGather { counts };
        self.run(Op::AllGatherV, collective, Some(Input::of(input).view()), Target::of(output))
    }

    /// Fills `root`'s `output` with all ranks' inputs, in rank order. Elsewhere `output` is left
    /// alone and may be empty.
    ///
    /// ```
    /// # c10d::run_on_threads(3, |pg| {
    /// let mut all = vec![0; if pg.rank() == 0 { 3 } else { 0 }];
    /// pg.gather(&[10 * pg.rank()], &mut all, 0)?;
    /// assert!(pg.rank() != 0 || all == [0, 10, 20]);
    /// # Ok(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    ///
    /// `InvalidArgument` if `root` is not a rank, or its `output` is not the world size times as
    /// long as `input`; and [those of any call](Self#errors).
    pub fn gather<I, O>(&self, input: &I, output: &mut O, root: usize) -> Result<()>
    where
        I: Buffer + ?Sized,
        O: BufferMut<Element = I::Element> + ?Sized,
    {
        let input = Input::of(input);
        let counts = Counts::Equal(input.view().count());
        self.run(
            Op::Gather,
            Collective::Gather { counts, root },
            Some(input.view()),
            Target::of(output),
        )
    }

    /// [`gather`](Self::gather) in which rank `r` gives `counts[r]` elements. All ranks pass the
    /// same counts.
    ///
    /// ```
    /// # c10d::run_on_threads(3, |pg| {
    /// let word = ["to", "", "day"][pg.rank()];
    /// let mut text = [0; 5];
    /// pg.gather_v(word.as_bytes(), &mut text, &[2, 0, 3], 1)?;
    /// assert!(pg.rank() != 1 || &text == b"today");
    /// # Ok(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    ///
    /// `InvalidArgument` if `root` is not a rank, or the counts are not one for each rank, or do
    /// not fit the buffers; and [those of any call](Self#errors).
    pub fn gather_v<I, O>(
        &self,
        input: &I,
        output: &mut O,
        counts: &[usize],
        root: usize,
    ) -> Result<()>
    where
        I: Buffer + ?Sized,
        O: BufferMut<Element = I::Element> + ?Sized,
    {
        let counts = Counts::Each(counts);
        let collective = Collective::Gather { counts, root };
        self.run(Op::GatherV, collective, Some(Input::of(input).view()), Target::of(output))
    }

    /// Deals the blocks of `root`'s `input` to the ranks in order. Elsewhere `input` is not read
    /// and may be empty.
    ///
    /// ```
    /// # c10d::run_on_threads(3, |pg| {
    /// let all = if pg.rank() == 0 { vec![0, 10, 20] } else { vec![] };
    /// let mut own = [0];
    /// pg.scatter(&all, &mut own, 0)?;
    /// assert_eq!(own, [10 * pg.rank()]);
    /// # Ok(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    ///
    /// `InvalidArgument` if `root` is not a rank, or its `input` is not the world size times as
    /// long as `output`; and [those of any call](Self#errors).
    pub fn scatter<I, O>(&self, input: &I, output: &mut O, root: usize) -> Result<()>
    where
        I: Buffer + ?Sized,
        O: BufferMut<Element = I::Element> + ?Sized,
    {
        let output = Target::of(output);
        let counts = Counts::Equal(output.view().count());
        self.run(
            Op::Scatter,
            Collective::Scatter { counts, root },
            Some(Input::of(input).view()),
            output,
        )
    }

    /// [`scatter`](Self::scatter) in which rank `r` gets `counts[r]` elements. All ranks pass the
    /// same counts.
    ///
    /// ```
    /// # c10d::run_on_threads(3, |pg| {
    /// let counts = [2, 0, 3];
    /// let mut word = vec![0; counts[pg.rank()]];
    /// pg.scatter_v(b"today", &mut word, &counts, 0)?;
    /// assert_eq!(word, ["to", "", "day"][pg.rank()].as_bytes());
    /// # Ok(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    ///
    /// `InvalidArgument` if `root` is not a rank, or the counts are not one for each rank, or do
    /// not fit the buffers; and [those of any call](Self#errors).
    pub fn scatter_v<I, O>(
        &self,
        input: &I,
        output: &mut O,
        counts: &[usize],
        root: usize,
    ) -> Result<()>
    where
        I: Buffer + ?Sized,
        O: BufferMut<Element = I::Element> + ?Sized,
    {
        let counts = Counts::Each(counts);
        let collective = Collective::Scatter { counts, root };
        self.run(Op::ScatterV, collective, Some(Input::of(input).view()), Target::of(output))
    }

    /// Gives rank `r` the reduction of block `r` of all ranks' inputs.
    ///
    /// ```
    /// # use c10d::ReduceOp;
    /// # c10d::run_on_threads(3, |pg| {
    /// let mut shard = [0];
    /// pg.reduce_scatter(&[1, 10, 100], &mut shard, ReduceOp::Sum)?;
    /// assert_eq!(shard[0], [3, 30, 300][pg.rank()]);
    /// # Ok(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    ///
    /// `InvalidArgument` if `input` is not the world size times as long as `output`, or `op` has no
    /// meaning for the type; and [those of any call](Self#errors).
    pub fn reduce_scatter<I, O>(&self, input: &I, output: &mut O, op: ReduceOp) -> Result<()>
    where
        I: Buffer<Element: Reducible> + ?Sized,
        O: BufferMut<Element = I::Element> + ?Sized,
    {
        let reducer = self.reducer::<I::Element>(Op::ReduceScatter, op)?;
        let output = Target::numbers(output);
        let counts = Counts::Equal(output.view().count());
        let collective = Collective::ReduceScatter { reducer, counts };
        self.run(Op::ReduceScatter, collective, Some(Input::numbers(input).view()), output)
    }

    /// [`reduce_scatter`](Self::reduce_scatter) that leaves each rank's result in its own block of
    /// `buffer`. The other blocks are left alone.
    ///
    /// ```
    /// # use c10d::ReduceOp;
    /// # c10d::run_on_threads(3, |pg| {
    /// let mut grads = [1, 10, 100];
    /// pg.reduce_scatter_in_place(&mut grads, ReduceOp::Sum)?;
    /// assert_eq!(grads, [[3, 10, 100], [1, 30, 100], [1, 10, 300]][pg.rank()]);
    /// # Ok(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    ///
    /// `InvalidArgument` if `buffer` does not divide into a block for each rank, or `op` has no
    /// meaning for the type; and [those of any call](Self#errors).
    pub fn reduce_scatter_in_place<B>(&self, buffer: &mut B, op: ReduceOp) -> Result<()>
    where
        B: BufferMut<Element: Reducible> + ?Sized,
    {
        let reducer = self.reducer::<B::Element>(Op::ReduceScatter, op)?;
        let len = self.block_len(Op::ReduceScatter, buffer.memory().len)?;
        let (counts, buffer) =
            (Counts::Equal(len * width::<B::Element>()), Target::numbers(buffer));
        self.run(Op::ReduceScatter, Collective::ReduceScatter { reducer, counts }, None, buffer)
    }

    /// [`reduce_scatter`](Self::reduce_scatter) in which block `r` has `counts[r]` elements. All
    /// ranks pass the same counts.
    ///
    /// ```
    /// # use c10d::ReduceOp;
    /// # c10d::run_on_threads(3, |pg| {
    /// let counts = [2, 0, 1];
    /// let mut shard = vec![0; counts[pg.rank()]];
    /// pg.reduce_scatter_v(&[1, 10, 100], &mut shard, &counts, ReduceOp::Sum)?;
    /// assert_eq!(shard, [vec![3, 30], vec![], vec![300]][pg.rank()]);
    /// # Ok(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    ///
    /// `InvalidArgument` if the counts are not one for each rank, or do not fit the buffers, or
    /// `op` has no meaning for the type; and [those of any call](Self#errors).
    pub fn reduce_scatter_v<I, O>(
        &self,
        input: &I,
        output: &mut O,
        counts: &[usize],
        op: ReduceOp,
    ) -> Result<()>
    where
        I: Buffer<Element: Reducible> + ?Sized,
        O: BufferMut<Element = I::Element> + ?Sized,
    {
        let reducer = self.reducer::<I::Element>(Op::ReduceScatterV, op)?;
        let scaled: Vec<usize>;
        let counts = Counts::Each(match width::<I::Element>() {
            1 => counts,
            width => {
                scaled = counts.iter().map(|count| count.saturating_mul(width)).collect();
                &scaled
            }
        });
        let collective = Collective::ReduceScatter { reducer, counts };
        self.run(
            Op::ReduceScatterV,
            collective,
            Some(Input::numbers(input).view()),
            Target::numbers(output),
        )
    }

    /// Sends block `r` of `input` to rank `r`, and fills block `r` of `output` from rank `r`.
    ///
    /// ```
    /// # c10d::run_on_threads(3, |pg| {
    /// let matrix = [b"abc", b"def", b"ghi"];
    /// let mut column = [0; 3];
    /// pg.all_to_all(matrix[pg.rank()], &mut column)?;
    /// assert_eq!(&column, [b"adg", b"beh", b"cfi"][pg.rank()]);
    /// # Ok(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    ///
    /// `InvalidArgument` if the lengths differ, or do not divide into a block for each rank; and
    /// [those of any call](Self#errors).
    pub fn all_to_all<I, O>(&self, input: &I, output: &mut O) -> Result<()>
    where
        I: Buffer + ?Sized,
        O: BufferMut<Element = I::Element> + ?Sized,
    {
        let input = Input::of(input);
        let counts = Counts::Equal(self.block_len(Op::AllToAll, input.view().count())?);
        let collective = Collective::AllToAll { send: counts, recv: counts };
        self.run(Op::AllToAll, collective, Some(input.view()), Target::of(output))
    }

    /// [`all_to_all`](Self::all_to_all) that sends `send_counts[r]` elements to rank `r` and
    /// receives `recv_counts[r]` from it. Counts that do not pair up are a mismatch.
    ///
    /// ```
    /// # c10d::run_on_threads(3, |pg| {
    /// // Rank `r` gets `r` elements from everyone. An `all_to_all` tells it so.
    /// let send_counts = [0, 1, 2];
    /// let mut recv_counts = [0; 3];
    /// pg.all_to_all(&send_counts, &mut recv_counts)?;
    /// let mut output = vec![0; recv_counts.iter().sum()];
    /// pg.all_to_all_v(b"abc", &mut output, &send_counts, &recv_counts)?;
    /// assert_eq!(output, ["", "aaa", "bcbcbc"][pg.rank()].as_bytes());
    /// # Ok(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    ///
    /// `InvalidArgument` if the counts are not one for each rank, or do not fit the buffers; and
    /// [those of any call](Self#errors).
    pub fn all_to_all_v<I, O>(
        &self,
        input: &I,
        output: &mut O,
        send_counts: &[usize],
        recv_counts: &[usize],
    ) -> Result<()>
    where
        I: Buffer + ?Sized,
        O: BufferMut<Element = I::Element> + ?Sized,
    {
        let collective = Collective::AllToAll {
            send: Counts::Each(send_counts),
            recv: Counts::Each(recv_counts),
        };
        self.run(Op::AllToAllV, collective, Some(Input::of(input).view()), Target::of(output))
    }

    #[inline]
    fn block_len(&self, op: Op, count: usize) -> Result<usize> {
        let size = self.world_size();
        if !count.is_multiple_of(size) {
            return Err(self.group().invalid(
                op,
                format_args!("{count} elements do not divide into {size} equal blocks"),
            ));
        }
        Ok(count / size)
    }
}
