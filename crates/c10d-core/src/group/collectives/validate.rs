//! What one rank can check of a collective's arguments.

use crate::Result;
use crate::buffer::View;
use crate::call::{Collective, Counts, Op, Signature, digest};
use crate::group::Group;

impl Group {
    /// Checks the arguments against each other, and extracts what the ranks must agree on.
    #[inline(always)]
    pub(super) fn validate<'a>(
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
        if let Some(root) = root {
            self.check_rank(op, "root", root)?;
        }
        self.check_location(op, output)?;
        let total = match counts {
            Some(counts) => self.total(op, counts)?,
            None => output.count(),
        };

        if let Some(input) = input {
            self.check_location(op, input)?;
            let own = counts.map(|counts| counts.of(rank));
            let at_root = (root == Some(rank)).then_some(total);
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
            let lengths =
                [("input", input.count(), input_needs), ("output", output.count(), output_needs)];
            for (role, has, needs) in lengths {
                if let Some(needs) = needs
                    && needs != has
                {
                    return Err(self.invalid(
                        op,
                        format_args!("the {role} has {has} elements but needs {needs}"),
                    ));
                }
            }
        }
        let bytes = total.checked_mul(output.dtype().size());
        if bytes.is_none_or(|bytes| bytes > isize::MAX as usize) {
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

    #[inline]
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
