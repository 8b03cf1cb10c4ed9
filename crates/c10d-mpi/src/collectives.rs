//! A collective as MPI's calls, once all ranks have met. Every choice here is the same on all ranks.

use std::ops::Range;

use c10d_core::call::{Collective, Counts};
use c10d_core::{ReduceOp, Result};
use c10d_kernels::{DType, Reducer, Source};

use crate::native::{Comm, MAX_BYTES};

/// How much is reduced in one call. MPI's own scratch memory grows with it.
const CHUNK: usize = 16 << 20;
/// How much is reduced in one call when this crate needs scratch memory too.
const STAGED_CHUNK: usize = 2 << 20;

pub(crate) struct Runner<'a> {
    pub(crate) comm: &'a Comm,
    pub(crate) reproducible: bool,
}

/// Cuts a buffer into its blocks, each with its rank.
fn split_mut<'a>(mut buffer: &'a mut [u8], blocks: &[Range<usize>]) -> Vec<(usize, &'a mut [u8])> {
    blocks
        .iter()
        .map(|block| buffer.split_off_mut(..block.len()).unwrap_or_default())
        .enumerate()
        .collect()
}

fn split<'a>(buffer: &'a [u8], blocks: &[Range<usize>]) -> Vec<(usize, &'a [u8])> {
    blocks.iter().map(|block| &buffer[block.clone()]).enumerate().collect()
}

fn total(blocks: &[Range<usize>]) -> usize {
    blocks.last().map_or(0, |last| last.end)
}

/// Whether MPI has a call for these blocks that can count them, and cannot mistake an empty one.
fn is_regular(counts: Counts<'_>, blocks: &[Range<usize>]) -> bool {
    matches!(counts, Counts::Equal(1..)) && (1..=MAX_BYTES).contains(&total(blocks))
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
        let comm = self.comm;
        let rank = comm.rank;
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
                if let Some(input) = input {
                    output[blocks[rank].clone()].copy_from_slice(input);
                }
                match output.len() {
                    0 => Ok(()),
                    1..=MAX_BYTES => comm.all_gather_in_place(output, &blocks),
                    _ => {
                        for (owner, block) in split_mut(output, &blocks) {
                            self.broadcast(block, owner)?;
                        }
                        Ok(())
                    }
                }
            }
            (Collective::Gather { counts, root }, Some(input)) => match blocks(counts) {
                blocks if is_regular(counts, &blocks) => comm.gather(input, output, root),
                blocks => {
                    let receives =
                        if rank == root { split_mut(output, &blocks) } else { Vec::new() };
                    comm.exchange(vec![(root, input)], receives)
                }
            },
            (Collective::Scatter { counts, root }, Some(input)) => match blocks(counts) {
                blocks if is_regular(counts, &blocks) => comm.scatter(input, output, root),
                blocks => {
                    let sends = if rank == root { split(input, &blocks) } else { Vec::new() };
                    comm.exchange(sends, vec![(root, output)])
                }
            },
            (Collective::AllToAll { send, recv }, Some(input)) => match blocks(send) {
                sent if is_regular(send, &sent) => comm.all_to_all(input, output),
                sent => comm.exchange(split(input, &sent), split_mut(output, &blocks(recv))),
            },
            (_, None) => unreachable!("{collective:?} has no form in place"),
        }
    }

    /// Checks that an uneven all-to-all's counts pair up. If they do not, every rank gets a sender
    /// and a receiver who disagree, with the count of each.
    pub(crate) fn find_count_mismatch(
        &self,
        send: &[usize],
        recv: &[usize],
    ) -> Result<Option<[(usize, usize); 2]>> {
        let comm = self.comm;
        let mut announced = vec![0; recv.len()];
        comm.all_to_all(bytemuck::cast_slice(send), bytemuck::cast_slice_mut(&mut announced))?;
        let mismatch = (0..comm.size).find(|&sender| announced[sender] != recv[sender]);

        // The highest rank that has found a mismatch reports it. Zero stands for none.
        let mut reporter = [if mismatch.is_some() { comm.rank as u64 + 1 } else { 0 }];
        let highest = Reducer::new(DType::U64, ReduceOp::Max, 1).expect("integers have a maximum");
        comm.all_reduce(bytemuck::cast_slice_mut(&mut reporter), highest)?;
        let Some(receiver) = (reporter[0] as usize).checked_sub(1) else { return Ok(None) };

        let mut report =
            mismatch.map_or([0; 3], |sender| [sender, announced[sender], recv[sender]]);
        comm.broadcast(bytemuck::cast_slice_mut(&mut report), receiver)?;
        let [sender, sent, expected] = report;
        Ok(Some([(sender, sent), (receiver, expected)]))
    }

    fn broadcast(&self, buffer: &mut [u8], root: usize) -> Result<()> {
        buffer.chunks_mut(MAX_BYTES).try_for_each(|chunk| self.comm.broadcast(chunk, root))
    }

    fn is_direct(&self, reducer: Reducer) -> bool {
        !self.reproducible && reducer.widened().is_none()
    }

    /// Reduces for all ranks, or for a `root`. On a rank that does not get the result, `output` is
    /// not written, and may be empty if there is an `input`.
    fn reduce(
        &self,
        reducer: Reducer,
        input: Option<&[u8]>,
        output: &mut [u8],
        root: Option<usize>,
    ) -> Result<()> {
        let len = input.map_or(output.len(), <[u8]>::len);
        let gets_result = root.is_none_or(|root| root == self.comm.rank);
        let step = match self.reproducible {
            true => (STAGED_CHUNK / self.comm.size).next_multiple_of(64),
            false if self.is_direct(reducer) => CHUNK,
            false => STAGED_CHUNK,
        };
        let mut scratch = Vec::<f32>::new();
        for start in (0..len).step_by(step) {
            let chunk = start..len.min(start + step);
            // MPI's call must be in place on all ranks or on none, and ours need not be.
            let own = match input {
                Some(input) if gets_result => {
                    output[chunk.clone()].copy_from_slice(&input[chunk.clone()]);
                    &output[chunk.clone()]
                }
                Some(input) => &input[chunk.clone()],
                None => &output[chunk.clone()],
            };
            if self.reproducible {
                let blocks = Counts::Equal(own.len()).blocks(self.comm.size, 1);
                scratch.resize(total(&blocks).div_ceil(4), 0.0);
                let all = &mut bytemuck::cast_slice_mut(&mut scratch)[..total(&blocks)];
                all[blocks[self.comm.rank].clone()].copy_from_slice(own);
                self.comm.all_gather_in_place(all, &blocks)?;
                if gets_result {
                    let sources = all.chunks(chunk.len()).map(Source::Bytes);
                    reducer.fold(&mut output[chunk], sources);
                }
            } else if let Some(wide_reducer) = reducer.widened() {
                scratch.resize(own.len() / 2, 0.0);
                let wide = bytemuck::cast_slice_mut(&mut scratch);
                reducer.widen(wide, own);
                if gets_result {
                    self.reduce_in_place(wide_reducer, wide, root)?;
                    reducer.narrow(&mut output[chunk], wide);
                } else {
                    self.comm.reduce_to(wide, wide_reducer, root.unwrap_or(0))?;
                }
            } else if gets_result {
                self.reduce_in_place(reducer, &mut output[chunk], root)?;
            } else {
                self.comm.reduce_to(own, reducer, root.unwrap_or(0))?;
            }
        }
        Ok(())
    }

    fn reduce_in_place(
        &self,
        reducer: Reducer,
        buffer: &mut [u8],
        root: Option<usize>,
    ) -> Result<()> {
        match root {
            None => self.comm.all_reduce(buffer, reducer)?,
            // Libraries have had faults in `MPI_Reduce` in place, and gain little from it.
            Some(_) => {
                let own = buffer.to_vec();
                self.comm.reduce_as_root(&own, buffer, reducer)?;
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
        if self.is_direct(reducer) && total(blocks) <= CHUNK && !blocks.iter().any(Range::is_empty)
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
        for (owner, block) in blocks.iter().cloned().enumerate() {
            match input {
                Some(input) => self.reduce(reducer, Some(&input[block]), output, Some(owner))?,
                None => self.reduce(reducer, None, &mut output[block], Some(owner))?,
            }
        }
        Ok(())
    }
}
