//! A collective as MPI's calls, once all ranks have met. Every choice here is the same on all ranks.

use std::ops::Range;

use c10d_core::call::{Collective, Counts};
use c10d_core::{ReduceOp, Result};
use c10d_kernels::{DType, Reducer, Source};

use crate::native::{Comm, MOST_BYTES};

/// How much is reduced in one call. MPI's own scratch memory grows with it.
const PIECE: usize = 16 << 20;
/// The same when this crate needs scratch memory too.
const STAGED_PIECE: usize = 2 << 20;

pub(crate) struct Runner<'a> {
    pub(crate) comm: &'a Comm,
    pub(crate) reproducible: bool,
}

/// Cuts a buffer into its blocks, each with its rank.
fn deal<'a>(mut buffer: &'a mut [u8], blocks: &[Range<usize>]) -> Vec<(usize, &'a mut [u8])> {
    blocks
        .iter()
        .map(|block| buffer.split_off_mut(..block.len()).unwrap_or_default())
        .enumerate()
        .collect()
}

fn parts<'a>(buffer: &'a [u8], blocks: &[Range<usize>]) -> Vec<(usize, &'a [u8])> {
    blocks.iter().map(|block| &buffer[block.clone()]).enumerate().collect()
}

fn total(blocks: &[Range<usize>]) -> usize {
    blocks.last().map_or(0, |last| last.end)
}

/// Whether MPI has a call for these blocks that can count them, and cannot mistake an empty one.
fn is_regular(counts: Counts<'_>, blocks: &[Range<usize>]) -> bool {
    matches!(counts, Counts::Equal(1..)) && (1..=MOST_BYTES).contains(&total(blocks))
}

/// MPI's operators never divide, so an average's last step is ours.
fn finish(reducer: Reducer, result: &mut [u8]) {
    if reducer.op() == ReduceOp::Avg {
        reducer.fold(result, [Source::Output]);
    }
}

impl Runner<'_> {
    /// With no `input` the call is in place. Elements have `unit` bytes.
    pub(crate) fn run(
        &self,
        collective: Collective<'_>,
        input: Option<&[u8]>,
        output: &mut [u8],
        unit: usize,
    ) -> Result<()> {
        let (comm, rank) = (self.comm, self.comm.rank);
        let blocks = |counts: Counts<'_>| counts.blocks(comm.size, unit);
        match (collective, input) {
            (Collective::Barrier, _) => Ok(()),
            (Collective::Broadcast { root }, _) => self.broadcast(output, root),
            (Collective::AllReduce { reducer }, _) => self.reduce(reducer, input, output, None),
            (Collective::Reduce { reducer, root }, _) => {
                self.reduce(reducer, input, output, Some(root))
            }
            (Collective::ReduceScatter { reducer, counts }, _) => {
                self.reduce_scatter(reducer, input, output, &blocks(counts))
            }
            (Collective::AllGather { counts }, _) => {
                let blocks = blocks(counts);
                input
                    .into_iter()
                    .for_each(|input| output[blocks[rank].clone()].copy_from_slice(input));
                match output.len() {
                    0 => Ok(()),
                    1..=MOST_BYTES => comm.all_gather_in_place(output, &blocks),
                    _ => deal(output, &blocks)
                        .into_iter()
                        .try_for_each(|(owner, block)| self.broadcast(block, owner)),
                }
            }
            (Collective::Gather { counts, root }, Some(input)) => match blocks(counts) {
                blocks if is_regular(counts, &blocks) => comm.gather(input, output, root),
                blocks => comm.exchange(
                    vec![(root, input)],
                    deal(output, if rank == root { &blocks } else { &[] }),
                ),
            },
            (Collective::Scatter { counts, root }, Some(input)) => match blocks(counts) {
                blocks if is_regular(counts, &blocks) => comm.scatter(input, output, root),
                blocks => comm.exchange(
                    parts(input, if rank == root { &blocks } else { &[] }),
                    vec![(root, output)],
                ),
            },
            (Collective::AllToAll { send, recv }, Some(input)) => match blocks(send) {
                sent if is_regular(send, &sent) => comm.all_to_all(input, output),
                sent => comm.exchange(parts(input, &sent), deal(output, &blocks(recv))),
            },
            (_, None) => unreachable!("{collective:?} has no form in place"),
        }
    }

    /// Checks that an uneven all-to-all's counts pair up. If they do not, every rank gets a sender
    /// and a receiver who disagree, with the count of each.
    pub(crate) fn find_odd_pair(
        &self,
        send: &[usize],
        recv: &[usize],
    ) -> Result<Option<[(usize, usize); 2]>> {
        let (comm, mut announced) = (self.comm, vec![0; recv.len()]);
        comm.all_to_all(bytemuck::cast_slice(send), bytemuck::cast_slice_mut(&mut announced))?;
        let odd = (0..comm.size).find(|&sender| announced[sender] != recv[sender]);
        let mut witness = [odd.map_or(0, |_| comm.rank as u64 + 1)];
        let highest = Reducer::new(DType::U64, ReduceOp::Max, 1).expect("integers have a maximum");
        comm.all_reduce(bytemuck::cast_slice_mut(&mut witness), highest)?;
        let Some(receiver) = (witness[0] as usize).checked_sub(1) else { return Ok(None) };
        let mut pair = odd.map_or([0; 3], |sender| [sender, announced[sender], recv[sender]]);
        comm.broadcast(bytemuck::cast_slice_mut(&mut pair), receiver)?;
        Ok(Some([(pair[0], pair[1]), (receiver, pair[2])]))
    }

    fn broadcast(&self, buffer: &mut [u8], root: usize) -> Result<()> {
        buffer.chunks_mut(MOST_BYTES).try_for_each(|piece| self.comm.broadcast(piece, root))
    }

    fn is_direct(&self, reducer: Reducer) -> bool {
        !self.reproducible && reducer.widened().is_none()
    }

    /// Reduces for all ranks, or for a `root`. Elsewhere `output` is not written, and with an
    /// `input` it may be empty.
    fn reduce(
        &self,
        reducer: Reducer,
        input: Option<&[u8]>,
        output: &mut [u8],
        root: Option<usize>,
    ) -> Result<()> {
        let (len, is_wanted) = (
            input.map_or(output.len(), <[u8]>::len),
            root.is_none_or(|root| root == self.comm.rank),
        );
        let step = match self.reproducible {
            true => (STAGED_PIECE / self.comm.size).next_multiple_of(64),
            false if self.is_direct(reducer) => PIECE,
            false => STAGED_PIECE,
        };
        let mut scratch = Vec::<f32>::new();
        for piece in (0..len).step_by(step).map(|start| start..len.min(start + step)) {
            // MPI's call must be in place on all ranks or on none, and ours need not be.
            let own = match input {
                Some(input) if is_wanted => {
                    output[piece.clone()].copy_from_slice(&input[piece.clone()]);
                    &output[piece.clone()]
                }
                Some(input) => &input[piece.clone()],
                None => &output[piece.clone()],
            };
            if self.reproducible {
                let blocks = Counts::Equal(own.len()).blocks(self.comm.size, 1);
                scratch.resize(total(&blocks).div_ceil(4), 0.0);
                let all = &mut bytemuck::cast_slice_mut(&mut scratch)[..total(&blocks)];
                all[blocks[self.comm.rank].clone()].copy_from_slice(own);
                self.comm.all_gather_in_place(all, &blocks)?;
                if is_wanted {
                    reducer.fold(
                        &mut output[piece.clone()],
                        all.chunks(piece.len()).map(Source::Bytes),
                    );
                }
            } else if let Some(wide_reducer) = reducer.widened() {
                scratch.resize(own.len() / 2, 0.0);
                let wide = bytemuck::cast_slice_mut(&mut scratch);
                reducer.widen(wide, own);
                if is_wanted {
                    self.reduce_here(wide_reducer, wide, root)?;
                    reducer.narrow(&mut output[piece], wide);
                } else {
                    self.comm.contribute(wide, wide_reducer, root.unwrap_or(0))?;
                }
            } else if is_wanted {
                self.reduce_here(reducer, &mut output[piece], root)?;
            } else {
                self.comm.contribute(own, reducer, root.unwrap_or(0))?;
            }
        }
        Ok(())
    }

    fn reduce_here(&self, reducer: Reducer, buffer: &mut [u8], root: Option<usize>) -> Result<()> {
        match root {
            None => self.comm.all_reduce(buffer, reducer)?,
            // Libraries have had faults in `MPI_Reduce` in place, and gain little from it.
            Some(_) => {
                let own = buffer.to_vec();
                self.comm.collect(&own, buffer, reducer)?;
            }
        }
        finish(reducer, buffer);
        Ok(())
    }

    fn reduce_scatter(
        &self,
        reducer: Reducer,
        input: Option<&[u8]>,
        output: &mut [u8],
        blocks: &[Range<usize>],
    ) -> Result<()> {
        let own = blocks[self.comm.rank].clone();
        if self.is_direct(reducer) && total(blocks) <= PIECE && !blocks.iter().any(Range::is_empty)
        {
            // MPI's form in place would overwrite the first block.
            let mut result = vec![0; if input.is_some() { 0 } else { own.len() }];
            let (from, to) = match input {
                Some(input) => (input, &mut *output),
                None => (&*output, &mut result[..]),
            };
            self.comm.reduce_scatter(from, to, blocks, reducer)?;
            finish(reducer, to);
            if input.is_none() {
                output[own].copy_from_slice(&result);
            }
            return Ok(());
        }
        blocks.iter().cloned().enumerate().try_for_each(|(owner, block)| match input {
            Some(input) => self.reduce(reducer, Some(&input[block]), output, Some(owner)),
            None => self.reduce(reducer, None, &mut output[block], Some(owner)),
        })
    }
}
