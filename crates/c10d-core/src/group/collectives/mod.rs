//! The collectives on whole buffers, and the path that all collectives take.

mod blocks;
mod folds;
mod validate;
mod values;

use c10d_kernels::{DType, Reducer};

use super::spans::CallSpan;
use super::{CallName, Group, ProcessGroup};
use crate::backend::{Deadline, Intent};
use crate::buffer::{Input, Target, View, ViewMut};
use crate::call::{Call, CallId, Collective, Op, Signature};
use crate::log::Summary;
use crate::{Buffer, BufferMut, ReduceOp, Reducible, Result};

impl ProcessGroup {
    /// Returns once every rank has called it.
    ///
    /// ```
    /// # c10d::run_on_threads(3, |pg| {
    /// pg.barrier()?;
    /// assert_eq!(pg.last_completed_call(), 1);
    /// # Ok(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    ///
    /// Only [those of any call](Self#errors).
    pub fn barrier(&self) -> Result<()> {
        self.run(Op::Barrier, Collective::Barrier, None, Target::of(&mut [0u8; 0]))
    }

    /// Copies `root`'s buffer into every other rank's.
    ///
    /// ```
    /// # c10d::run_on_threads(3, |pg| {
    /// let mut seed = [10 * pg.rank()];
    /// pg.broadcast(&mut seed, 2)?;
    /// assert_eq!(seed, [20]);
    /// # Ok(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    ///
    /// `InvalidArgument` if `root` is not a rank; and [those of any call](Self#errors).
    pub fn broadcast<B: BufferMut + ?Sized>(&self, buffer: &mut B, root: usize) -> Result<()> {
        self.run(Op::Broadcast, Collective::Broadcast { root }, None, Target::of(buffer))
    }

    /// Replaces every rank's buffer by the element-wise reduction of all of them.
    ///
    /// All ranks get the same bits, and so does every run with the same layout of ranks on hosts.
    ///
    /// ```
    /// # use c10d::ReduceOp;
    /// # c10d::run_on_threads(3, |pg| {
    /// let mut grads = vec![pg.rank() as f32, 4.0];
    /// pg.all_reduce(&mut grads, ReduceOp::Avg)?;
    /// assert_eq!(grads, [1.0, 4.0]);
    /// # Ok(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    ///
    /// `InvalidArgument` if `op` has no meaning for the type; and [those of any call](Self#errors).
    pub fn all_reduce<B>(&self, buffer: &mut B, op: ReduceOp) -> Result<()>
    where
        B: BufferMut<Element: Reducible> + ?Sized,
    {
        let reducer = self.reducer::<B::Element>(Op::AllReduce, op)?;
        self.run(Op::AllReduce, Collective::AllReduce { reducer }, None, Target::numbers(buffer))
    }

    /// [`all_reduce`](Self::all_reduce) that leaves `input` as it is. The buffers are equally long.
    ///
    /// ```
    /// # use c10d::ReduceOp;
    /// # c10d::run_on_threads(3, |pg| {
    /// let mut most = [0];
    /// pg.all_reduce_into(&[pg.rank() as u32], &mut most, ReduceOp::Max)?;
    /// assert_eq!(most, [2]);
    /// # Ok(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    ///
    /// `InvalidArgument` if the lengths differ, or `op` has no meaning for the type; and [those of
    /// any call](Self#errors).
    pub fn all_reduce_into<I, O>(&self, input: &I, output: &mut O, op: ReduceOp) -> Result<()>
    where
        I: Buffer<Element: Reducible> + ?Sized,
        O: BufferMut<Element = I::Element> + ?Sized,
    {
        let reducer = self.reducer::<I::Element>(Op::AllReduce, op)?;
        let collective = Collective::AllReduce { reducer };
        self.run(
            Op::AllReduce,
            collective,
            Some(Input::numbers(input).view()),
            Target::numbers(output),
        )
    }

    /// Replaces `root`'s buffer by the reduction of all ranks' buffers, and leaves the others
    /// alone.
    ///
    /// ```
    /// # use c10d::ReduceOp;
    /// # c10d::run_on_threads(3, |pg| {
    /// let mut count = [5u64];
    /// pg.reduce(&mut count, ReduceOp::Sum, 0)?;
    /// assert_eq!(count, if pg.rank() == 0 { [15] } else { [5] });
    /// # Ok(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    ///
    /// `InvalidArgument` if `root` is not a rank, or `op` has no meaning for the type; and [those
    /// of any call](Self#errors).
    pub fn reduce<B>(&self, buffer: &mut B, op: ReduceOp, root: usize) -> Result<()>
    where
        B: BufferMut<Element: Reducible> + ?Sized,
    {
        let reducer = self.reducer::<B::Element>(Op::Reduce, op)?;
        self.run(Op::Reduce, Collective::Reduce { reducer, root }, None, Target::numbers(buffer))
    }

    #[inline(always)]
    pub(super) fn reducer<T: Reducible>(&self, call: Op, op: ReduceOp) -> Result<Reducer> {
        let dtype = DType::of::<T::ReducedAs>();
        Reducer::new(dtype, op, self.world_size()).ok_or_else(|| {
            self.group().invalid(call, format_args!("{op} has no meaning for {dtype}"))
        })
    }

    /// Validates, numbers, records and executes a collective. With no `input`, the collective is in
    /// place.
    ///
    /// Inlined, most of the validation and the stamp are worked out when the caller is compiled.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn run(
        &self,
        op: Op,
        collective: Collective<'_>,
        input: Option<View<'_>>,
        output: Target<'_>,
    ) -> Result<()> {
        self.run_amended(op, collective, input, output, |_| {})
    }

    /// [`run`](Self::run) for a step of a larger call, which adds that call's arguments to the signature.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn run_amended(
        &self,
        op: Op,
        collective: Collective<'_>,
        input: Option<View<'_>>,
        output: Target<'_>,
        amend: impl FnOnce(&mut Signature),
    ) -> Result<()> {
        let (seq, is_valid) = output.lend_to(
            #[cfg_attr(not(debug_assertions), inline(always))]
            |output| self.execute(op, collective, input, output, amend),
        )?;
        let seq = Some(seq);
        if is_valid {
            Ok(())
        } else {
            Err(Group::invalid_data(&self.group().site(CallId { op, seq })))
        }
    }

    /// Returns the call's number.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn execute(
        &self,
        op: Op,
        collective: Collective<'_>,
        input: Option<View<'_>>,
        output: ViewMut<'_>,
        amend: impl FnOnce(&mut Signature),
    ) -> Result<u64> {
        let group = self.group();
        let state = &*group.state;
        group.check_usable(op)?;
        let (mut signature, counts) = group.validate(op, collective, input, output.view())?;
        amend(&mut signature);
        signature.counts ^= self.call_name.as_ref().map_or(0, |&CallName(_, digest)| digest);
        group.vet(op, || Intent::Collective { collective, input, output: output.view() })?;

        let bytes = output.view().size().max(input.map_or(0, |input| input.size()));
        let span = CallSpan::enter(move || group.span(op, Some(bytes)));
        let _turn = group.turn(op)?;
        let (seq, stamp) = state.log.stamp(&signature);
        if let Some(counts) = counts {
            state.log.keep_counts(seq, counts);
        }
        if let Some(CallName(name, _)) = &self.call_name {
            state.log.keep_name(seq, name);
        }
        let call_id = CallId { op, seq: Some(seq) };
        let summary = Summary::collective(stamp, &signature);
        let mut deadline = Deadline::of_call(call_id, self.timeout, summary);
        if !group.capabilities.publishes_first {
            deadline.start(state);
        }
        let call = Call { collective, input, output, stamp };
        let outcome = group.backend.execute(call, &mut deadline);
        deadline.end(state, outcome.is_ok());
        span.number(seq);
        outcome.map_err(|fault| group.fail(deadline.call_id, fault))?;
        state.log.complete(seq, bytes);
        Ok(seq)
    }
}
