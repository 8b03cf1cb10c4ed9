//! Collectives that return what they get, for when the caller has no buffer or no lengths.

use crate::buffer::{Input, Target, View};
use crate::call::{Collective, Counts, Op};
use crate::{Buffer, ProcessGroup, ReduceOp, Reducible, Result};

impl ProcessGroup {
    /// [`all_reduce`](Self::all_reduce) of one number, or one array of them.
    ///
    /// ```
    /// # use c10d::ReduceOp;
    /// # c10d::run_on_threads(3, |pg| {
    /// assert_eq!(pg.all_reduce_value(pg.rank(), ReduceOp::Max)?, 2);
    /// assert_eq!(pg.all_reduce_value([1.0, 0.5], ReduceOp::Sum)?, [3.0, 1.5]);
    /// # Ok(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    ///
    /// As for [`all_reduce`](Self::all_reduce).
    pub fn all_reduce_value<T: Reducible>(&self, value: T, op: ReduceOp) -> Result<T> {
        let mut buffer = [value];
        self.all_reduce(&mut buffer, op).map(|()| buffer[0])
    }

    /// Returns each rank's `input`, in rank order. They may have any lengths.
    ///
    /// ```
    /// # c10d::run_on_threads(3, |pg| {
    /// let all = pg.all_gather_vec(&vec![7u8; pg.rank()])?;
    /// assert_eq!(all, [vec![], vec![7], vec![7, 7]]);
    /// # Ok(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    ///
    /// Only [those of any call](Self#errors).
    pub fn all_gather_vec<B: Buffer + ?Sized>(&self, input: &B) -> Result<Vec<Vec<B::Element>>> {
        Ok(self.collect_vecs(Op::AllGatherVec, Input::of(input).view(), None)?.unwrap_or_default())
    }

    /// [`all_gather_vec`](Self::all_gather_vec) on `root`, and `None` elsewhere.
    ///
    /// ```
    /// # c10d::run_on_threads(3, |pg| {
    /// if let Some(all) = pg.gather_vec(&vec![7u8; pg.rank()], 0)? {
    ///     assert_eq!(all[2], [7, 7]);
    /// }
    /// # Ok(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    ///
    /// `InvalidArgument` if `root` is not a rank; and [those of any call](Self#errors).
    pub fn gather_vec<B: Buffer + ?Sized>(
        &self,
        input: &B,
        root: usize,
    ) -> Result<Option<Vec<Vec<B::Element>>>> {
        self.group().check_rank(Op::GatherVec, "root", root)?;
        self.collect_vecs(Op::GatherVec, Input::of(input).view(), Some(root))
    }

    fn collect_vecs<T: crate::Element>(
        &self,
        op: Op,
        input: View<'_>,
        root: Option<usize>,
    ) -> Result<Option<Vec<Vec<T>>>> {
        let group = self.group();
        group.check_usable(op)?;
        group.check_location(op, input)?;
        let _turn = group.turn(op)?;
        let mut lens = vec![input.count(); self.world_size()];
        self.run(
            op,
            Collective::AllGather { counts: Counts::Equal(1) },
            None,
            Target::of(&mut lens),
        )?;
        self.gather_parts(op, input, &lens, root, |_, part| Ok(part.to_vec()))
    }

    /// Gathers parts of known lengths at `root`, or everywhere, and makes a value of each rank's.
    pub(in crate::group) fn gather_parts<T: crate::Element, V>(
        &self,
        op: Op,
        input: View<'_>,
        lens: &[usize],
        root: Option<usize>,
        convert: impl Fn(usize, &[T]) -> Result<V>,
    ) -> Result<Option<Vec<V>>> {
        let collects = root.is_none_or(|root| root == self.rank());
        let mut all = bytemuck::zeroed_vec::<T>(if collects { lens.iter().sum() } else { 0 });
        let counts = Counts::Each(lens);
        let collective = root
            .map_or(Collective::AllGather { counts }, |root| Collective::Gather { counts, root });
        self.run(op, collective, Some(input), Target::of(&mut all))?;
        let mut rest = &all[..];
        let part = |(rank, &len)| convert(rank, rest.split_off(..len).unwrap_or_default());
        collects.then(|| lens.iter().enumerate().map(part).collect()).transpose()
    }
}
