//! The collective calls, and their validation.

use super::{Group, ProcessGroup};
use crate::backend::Request;
use crate::call::{Buffers, Call, Collective, Counts};
use crate::cause::Subject;
use crate::recorder::Address;
use crate::reduce::Reducer;
use crate::signature::{Op, Signature, digest};
use crate::view::{Target, View};
use crate::watch::Watch;
use crate::{Buffer, BufferMut, DType, ReduceOp, Reducible, Result};

impl ProcessGroup {
    /// Returns once every rank has called it.
    pub fn barrier(&self) -> Result<()> {
        self.run(Op::Barrier, Collective::Barrier, None, Target::of(&mut [0u8; 0]))
    }

    /// Copies `root`'s buffer into every other rank's.
    pub fn broadcast<B: BufferMut + ?Sized>(&self, buffer: &mut B, root: usize) -> Result<()> {
        self.run(Op::Broadcast, Collective::Broadcast { root }, None, Target::of(buffer))
    }

    /// Replaces every rank's buffer by the element-wise reduction of all of them.
    ///
    /// All ranks get the same bits, and so does every run with the same layout of ranks on hosts.
    pub fn all_reduce<B>(&self, buffer: &mut B, op: ReduceOp) -> Result<()>
    where
        B: BufferMut<Element: Reducible> + ?Sized,
    {
        let reducer = self.reducer::<B::Element>(Op::AllReduce, op)?;
        self.run(Op::AllReduce, Collective::AllReduce { reducer }, None, Target::of(buffer))
    }

    /// [`all_reduce`](Self::all_reduce) that leaves `input` as it is. The buffers are equally long.
    pub fn all_reduce_into<I, O>(&self, input: &I, output: &mut O, op: ReduceOp) -> Result<()>
    where
        I: Buffer<Element: Reducible> + ?Sized,
        O: BufferMut<Element = I::Element> + ?Sized,
    {
        let reducer = self.reducer::<I::Element>(Op::AllReduce, op)?;
        self.run(
            Op::AllReduce,
            Collective::AllReduce { reducer },
            Some(View::of(input)),
            Target::of(output),
        )
    }

    /// Replaces `root`'s buffer by the reduction of all ranks' buffers, and leaves the others alone.
    pub fn reduce<B>(&self, buffer: &mut B, op: ReduceOp, root: usize) -> Result<()>
    where
        B: BufferMut<Element: Reducible> + ?Sized,
    {
        let reducer = self.reducer::<B::Element>(Op::Reduce, op)?;
        self.run(Op::Reduce, Collective::Reduce { reducer, root }, None, Target::of(buffer))
    }

    /// Fills every rank's `output` with all ranks' inputs, in rank order.
    pub fn all_gather<I, O>(&self, input: &I, output: &mut O) -> Result<()>
    where
        I: Buffer + ?Sized,
        O: BufferMut<Element = I::Element> + ?Sized,
    {
        let input = View::of(input);
        let counts = Counts::Equal(input.count());
        self.run(Op::AllGather, Collective::AllGather { counts }, Some(input), Target::of(output))
    }

    /// [`all_gather`](Self::all_gather) in which each rank's input is its own block of `buffer`.
    pub fn all_gather_in_place<B: BufferMut + ?Sized>(&self, buffer: &mut B) -> Result<()> {
        let buffer = Target::of(buffer);
        let counts = self.equal_blocks(Op::AllGather, buffer.view())?;
        self.run(Op::AllGather, Collective::AllGather { counts }, None, buffer)
    }

    /// [`all_gather`](Self::all_gather) in which rank `r` gives `counts[r]` elements. All ranks
    /// pass the same counts.
    pub fn all_gather_v<I, O>(&self, input: &I, output: &mut O, counts: &[usize]) -> Result<()>
    where
        I: Buffer + ?Sized,
        O: BufferMut<Element = I::Element> + ?Sized,
    {
        let counts = Counts::Each(counts);
        self.run(
            Op::AllGatherV,
            Collective::AllGather { counts },
            Some(View::of(input)),
            Target::of(output),
        )
    }

    /// Fills `root`'s `output` with all ranks' inputs, in rank order. Elsewhere `output` is left
    /// alone and may be empty.
    pub fn gather<I, O>(&self, input: &I, output: &mut O, root: usize) -> Result<()>
    where
        I: Buffer + ?Sized,
        O: BufferMut<Element = I::Element> + ?Sized,
    {
        let input = View::of(input);
        let counts = Counts::Equal(input.count());
        self.run(Op::Gather, Collective::Gather { counts, root }, Some(input), Target::of(output))
    }

    /// [`gather`](Self::gather) in which rank `r` gives `counts[r]` elements. All ranks pass the
    /// same counts.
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
        self.run(
            Op::GatherV,
            Collective::Gather { counts, root },
            Some(View::of(input)),
            Target::of(output),
        )
    }

    /// Deals the blocks of `root`'s `input` to the ranks in order. Elsewhere `input` is not read
    /// and may be empty.
    pub fn scatter<I, O>(&self, input: &I, output: &mut O, root: usize) -> Result<()>
    where
        I: Buffer + ?Sized,
        O: BufferMut<Element = I::Element> + ?Sized,
    {
        let output = Target::of(output);
        let counts = Counts::Equal(output.view().count());
        self.run(Op::Scatter, Collective::Scatter { counts, root }, Some(View::of(input)), output)
    }

    /// [`scatter`](Self::scatter) in which rank `r` gets `counts[r]` elements. All ranks pass the
    /// same counts.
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
        self.run(
            Op::ScatterV,
            Collective::Scatter { counts, root },
            Some(View::of(input)),
            Target::of(output),
        )
    }

    /// Gives rank `r` the reduction of block `r` of all ranks' inputs.
    pub fn reduce_scatter<I, O>(&self, input: &I, output: &mut O, op: ReduceOp) -> Result<()>
    where
        I: Buffer<Element: Reducible> + ?Sized,
        O: BufferMut<Element = I::Element> + ?Sized,
    {
        let (reducer, output) =
            (self.reducer::<I::Element>(Op::ReduceScatter, op)?, Target::of(output));
        let counts = Counts::Equal(output.view().count());
        self.run(
            Op::ReduceScatter,
            Collective::ReduceScatter { reducer, counts },
            Some(View::of(input)),
            output,
        )
    }

    /// [`reduce_scatter`](Self::reduce_scatter) that leaves each rank's result in its own block of
    /// `buffer`. The other blocks are left alone.
    pub fn reduce_scatter_in_place<B>(&self, buffer: &mut B, op: ReduceOp) -> Result<()>
    where
        B: BufferMut<Element: Reducible> + ?Sized,
    {
        let (reducer, buffer) =
            (self.reducer::<B::Element>(Op::ReduceScatter, op)?, Target::of(buffer));
        let counts = self.equal_blocks(Op::ReduceScatter, buffer.view())?;
        self.run(Op::ReduceScatter, Collective::ReduceScatter { reducer, counts }, None, buffer)
    }

    /// [`reduce_scatter`](Self::reduce_scatter) in which block `r` has `counts[r]` elements. All
    /// ranks pass the same counts.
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
        let (reducer, counts) =
            (self.reducer::<I::Element>(Op::ReduceScatterV, op)?, Counts::Each(counts));
        self.run(
            Op::ReduceScatterV,
            Collective::ReduceScatter { reducer, counts },
            Some(View::of(input)),
            Target::of(output),
        )
    }

    /// Sends block `r` of `input` to rank `r`, and fills block `r` of `output` from rank `r`.
    pub fn all_to_all<I, O>(&self, input: &I, output: &mut O) -> Result<()>
    where
        I: Buffer + ?Sized,
        O: BufferMut<Element = I::Element> + ?Sized,
    {
        let input = View::of(input);
        let counts = self.equal_blocks(Op::AllToAll, input)?;
        self.run(
            Op::AllToAll,
            Collective::AllToAll { send: counts, recv: counts },
            Some(input),
            Target::of(output),
        )
    }

    /// [`all_to_all`](Self::all_to_all) that sends `send_counts[r]` elements to rank `r` and
    /// receives `recv_counts[r]` from it. Counts that do not pair up are a mismatch.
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
        self.run(Op::AllToAllV, collective, Some(View::of(input)), Target::of(output))
    }

    #[inline(always)]
    fn reducer<T: Reducible>(&self, call: Op, op: ReduceOp) -> Result<Reducer> {
        let dtype = DType::of::<T>();
        Reducer::new(dtype, op, self.world_size()).ok_or_else(|| {
            self.group().invalid(call, format_args!("{op} has no meaning for {dtype}"))
        })
    }

    fn equal_blocks(&self, op: Op, buffer: View<'_>) -> Result<Counts<'static>> {
        let (count, size) = (buffer.count(), self.world_size());
        if !count.is_multiple_of(size) {
            return Err(self.group().invalid(
                op,
                format_args!("{count} elements do not divide into {size} equal blocks"),
            ));
        }
        Ok(Counts::Equal(count / size))
    }

    /// Validates, numbers, records and executes a collective. With no `input` it is in place.
    pub(super) fn run(
        &self,
        op: Op,
        collective: Collective<'_>,
        input: Option<View<'_>>,
        mut output: Target<'_>,
    ) -> Result<()> {
        let group = self.group();
        group.check_usable(op)?;
        let (signature, counts) = group.validate(op, collective, input, output.view())?;
        group.vet(op, Request::Collective { collective, input, output: output.view() })?;

        let _turn = group.turn(op)?;
        let (seq, stamp) = group.state.enter(signature, counts);
        let subject = Subject { op, seq: Some(seq) };
        let mut watch = Watch::new(subject, self.timeout);
        let entry =
            group.recorder.begin(&group.state.identity, Address::Collective { seq }, signature);
        let buffers = match input {
            Some(input) => Buffers::Apart(input, output.lend()),
            None => Buffers::InPlace(output.lend()),
        };
        let outcome = group.backend.execute(Call { collective, buffers, stamp }, &mut watch);
        group.recorder.end(entry, outcome.is_ok());
        outcome.map_err(|fault| group.fail(subject, fault))?;
        watch.end(&group.state);
        group.state.complete(seq);
        if output.settle() { Ok(()) } else { Err(Group::invalid_data(&group.site(subject))) }
    }
}

impl Group {
    /// Checks the arguments against each other, and extracts what the ranks must agree on.
    #[inline(always)]
    fn validate<'a>(
        &self,
        op: Op,
        collective: Collective<'a>,
        input: Option<View<'_>>,
        output: View<'_>,
    ) -> Result<(Signature, Option<&'a [usize]>)> {
        use Collective::*;

        let rank = self.state.rank();
        let (reducer, root, counts) = match collective {
            Barrier => (None, None, None),
            Broadcast { root } => (None, Some(root), None),
            AllReduce { reducer } => (Some(reducer), None, None),
            Reduce { reducer, root } => (Some(reducer), Some(root), None),
            AllGather { counts } | AllToAll { send: counts, .. } => (None, None, Some(counts)),
            Gather { counts, root } | Scatter { counts, root } => (None, Some(root), Some(counts)),
            ReduceScatter { reducer, counts } => (Some(reducer), None, Some(counts)),
        };
        root.map_or(Ok(()), |root| self.check_rank(op, "root", root))?;
        self.check_location(op, output)?;
        let total = counts.map_or(Ok(output.count()), |counts| self.total(op, counts))?;

        if let Some(input) = input {
            self.check_location(op, input)?;
            let own = counts.map(|counts| counts.of(rank));
            let at_root = Some(total).filter(|_| root == Some(rank));
            let (input_needs, output_needs) = match collective {
                AllGather { .. } => (own, Some(total)),
                Gather { .. } => (own, at_root),
                Scatter { .. } => (at_root, own),
                ReduceScatter { .. } => (Some(total), own),
                AllToAll { send, recv } => {
                    let received = self.total(op, recv)?;
                    let (sent, expected) = (send.of(rank), recv.of(rank));
                    if sent != expected {
                        return Err(self.invalid(
                            op,
                            format_args!(
                                "this rank sends itself {sent} elements but expects {expected}"
                            ),
                        ));
                    }
                    (Some(total), Some(received))
                }
                _ => (None, Some(input.count())),
            };
            for (role, has, needs) in
                [("input", input.count(), input_needs), ("output", output.count(), output_needs)]
            {
                if let Some(needs) = needs.filter(|&needs| needs != has) {
                    return Err(self.invalid(
                        op,
                        format_args!("the {role} has {has} elements but needs {needs}"),
                    ));
                }
            }
        }
        if total.checked_mul(output.dtype().size()).is_none_or(|bytes| bytes > isize::MAX as usize)
        {
            return Err(self.invalid(op, "the counts add up to more than any buffer can hold"));
        }

        let (count, shared_counts) = match (collective, counts) {
            // Each rank has counts of its own; the backend checks them in pairs.
            (AllToAll { .. }, Some(Counts::Each(_))) => (0, None),
            (_, Some(Counts::Each(counts))) => (total, Some(counts)),
            (_, Some(Counts::Equal(count))) => (count, None),
            (_, None) => (total, None),
        };
        let signature = Signature {
            op,
            dtype: output.dtype(),
            reduce_op: reducer.map(|reducer| reducer.op()),
            root: root.map(|root| root as u16),
            count: count as u64,
            counts: shared_counts
                .map_or(0, |counts| digest(counts.iter().map(|&count| count as u64))),
        };
        Ok((signature, shared_counts))
    }

    fn total(&self, op: Op, counts: Counts<'_>) -> Result<usize> {
        let size = self.state.size();
        let total = match counts {
            Counts::Equal(count) => count.checked_mul(size),
            Counts::Each(counts) if counts.len() == size => {
                counts.iter().try_fold(0usize, |sum, &count| sum.checked_add(count))
            }
            Counts::Each(counts) => {
                return Err(self.invalid(
                    op,
                    format_args!("there are {} counts for {size} ranks", counts.len()),
                ));
            }
        };
        total.ok_or_else(|| self.invalid(op, "the counts add up to more than any buffer can hold"))
    }
}
