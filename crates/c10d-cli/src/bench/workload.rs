//! One collective at one size: its buffers, its input, and what its output must be.

use std::ops::{DerefMut, Range};

use anyhow::Context;
use c10d::{Buffer, BufferMut, ProcessGroup, ReduceOp, Reducible, SharedBuffer, bf16, f16};

use super::{Args, Collective};

/// Inputs repeat with this period. It is prime, so data that lands at a wrong offset shows.
const PERIOD: usize = 1021;

pub(super) trait Number: Reducible + Default {
    /// The relative error allowed in an average.
    const TOLERANCE: f64;
    const IS_INTEGER: bool;

    /// Integers wrap.
    fn from_f64(value: f64) -> Self;
    fn to_f64(self) -> f64;
}

macro_rules! numbers {
    ($($type:ty: $is_integer:literal, $tolerance:expr, $from:expr, $to:expr;)*) => {$(
        impl Number for $type {
            const TOLERANCE: f64 = $tolerance;
            const IS_INTEGER: bool = $is_integer;

            fn from_f64(value: f64) -> Self {
                $from(value)
            }

            fn to_f64(self) -> f64 {
                $to(self)
            }
        }
    )*};
    ($($integer:ty),*) => {
        numbers!($($integer: true, 0.0, |value| value as i64 as Self, |value| value as f64;)*);
    };
}

numbers!(i8, u8, i32, u32, i64, u64);
numbers! {
    f16: false, 2e-3, f16::from_f64, f16::to_f64;
    bf16: false, 2e-2, bf16::from_f64, bf16::to_f64;
    f32: false, 2e-7, |value| value as f32, f64::from;
    f64: false, 4e-16, |value| value, |value| value;
}

type Elements<T> = Box<dyn DerefMut<Target = [T]>>;

pub(super) struct Workload<'a, T> {
    pg: &'a ProcessGroup,
    collective: Collective,
    op: ReduceOp,
    fixed_root: Option<usize>,
    /// The root of the present call.
    root: usize,
    /// Elements in one rank's block.
    block: usize,
    /// Elements in the full buffer.
    total: usize,
    /// One period of this rank's input.
    pattern: Vec<T>,
    pub(super) input: Elements<T>,
    pub(super) output: Elements<T>,
}

impl<'a, T: Number> Workload<'a, T> {
    pub(super) fn new(pg: &'a ProcessGroup, args: &Args, size: usize) -> anyhow::Result<Self> {
        use Collective::*;
        let blocks =
            if matches!(args.collective, AllGather | ReduceScatter | AllToAll | Gather | Scatter) {
                pg.world_size()
            } else {
                1
            };
        let block = if args.collective == Barrier { 0 } else { size / size_of::<T>() / blocks };
        let buffer = || -> anyhow::Result<Elements<T>> {
            if args.shared {
                return Ok(Box::new(SharedBuffer::zeroed(block * blocks)?));
            }
            let mut buffer = Vec::new();
            buffer
                .try_reserve_exact(block * blocks)
                .with_context(|| format!("cannot allocate {size} bytes"))?;
            buffer.resize(block * blocks, T::default());
            Ok(Box::new(buffer))
        };
        let mut workload = Self {
            pg,
            collective: args.collective,
            op: args.op.into(),
            fixed_root: args.root,
            root: 0,
            block,
            total: block * blocks,
            pattern: Vec::new(),
            input: buffer()?,
            output: buffer()?,
        };
        workload.pattern =
            (0..PERIOD).map(|index| T::from_f64(workload.value(pg.rank(), index))).collect();
        Ok(workload)
    }

    pub(super) fn bytes(&self) -> usize {
        self.total * size_of::<T>()
    }

    pub(super) fn block(&self) -> usize {
        self.block
    }

    /// Whether the library has the collective in this form.
    pub(super) fn has_form(&self, in_place: bool) -> bool {
        match self.collective {
            Collective::AllReduce | Collective::AllGather | Collective::ReduceScatter => true,
            Collective::Broadcast | Collective::Reduce | Collective::Barrier => in_place,
            _ => !in_place,
        }
    }

    /// Nccl-tests' ratio of bus bandwidth to algorithm bandwidth.
    pub(super) fn bus_factor(&self) -> f64 {
        let share = 1.0 - 1.0 / self.pg.world_size() as f64;
        match self.collective {
            Collective::AllReduce => 2.0 * share,
            Collective::Broadcast
            | Collective::Reduce
            | Collective::SendRecv
            | Collective::Barrier => 1.0,
            Collective::PingPong => 2.0,
            _ => share,
        }
    }

    /// An element of `rank`'s input: a small whole number. In a sum or product, all but at most
    /// four ranks give the neutral element, so that the result is exact in any type.
    fn value(&self, rank: usize, index: usize) -> f64 {
        let index = index % PERIOD;
        let stride = self.pg.world_size().div_ceil(4);
        let contributes = (index + rank).is_multiple_of(stride);
        let noise = ((index + 1) * (rank + 3)).wrapping_mul(2_654_435_761) >> 13;
        match (self.op, contributes) {
            (ReduceOp::Product, true) => (1 + noise % 3) as f64,
            (ReduceOp::Product, false) => 1.0,
            (ReduceOp::Sum | ReduceOp::Avg, false) if self.reduces() => 0.0,
            _ => (1 + noise % 31) as f64,
        }
    }

    fn reduces(&self) -> bool {
        matches!(
            self.collective,
            Collective::AllReduce | Collective::Reduce | Collective::ReduceScatter
        )
    }

    fn reduced(&self, index: usize) -> f64 {
        let values = (0..self.pg.world_size()).map(|rank| self.value(rank, index));
        match self.op {
            ReduceOp::Product => values.product(),
            ReduceOp::Min => values.fold(f64::MAX, f64::min),
            ReduceOp::Max => values.fold(f64::MIN, f64::max),
            ReduceOp::Avg if T::IS_INTEGER => {
                (values.sum::<f64>() / self.pg.world_size() as f64).trunc()
            }
            ReduceOp::Avg => values.sum::<f64>() / self.pg.world_size() as f64,
            _ => values.sum(),
        }
    }

    fn own_block(&self) -> Range<usize> {
        self.pg.rank() * self.block..(self.pg.rank() + 1) * self.block
    }

    /// Writes the input afresh. An untouched buffer would stay in the cache, and shorten the times.
    pub(super) fn prepare(&mut self, in_place: bool) {
        self.root = self.fixed_root.unwrap_or((self.root + 1) % self.pg.world_size());
        let range = match self.collective {
            Collective::AllGather if in_place => self.own_block(),
            Collective::AllGather | Collective::Gather => 0..self.block,
            _ => 0..self.total,
        };
        let buffer = if in_place { &mut self.output } else { &mut self.input };
        for chunk in buffer[range].chunks_mut(PERIOD) {
            chunk.copy_from_slice(&self.pattern[..chunk.len()]);
        }
    }

    /// Erases earlier results, so that a call which does nothing cannot pass the check.
    pub(super) fn erase(&mut self) {
        self.output.fill(T::from_f64(127.0));
    }

    /// How many elements of the input and of the output a call takes.
    pub(super) fn lengths(&self, in_place: bool) -> (usize, usize) {
        match self.collective {
            Collective::AllGather | Collective::Gather => (self.block, self.total),
            Collective::ReduceScatter if !in_place => (self.total, self.block),
            Collective::Scatter => (self.total, self.block),
            _ => (self.total, self.total),
        }
    }

    pub(super) fn call(&mut self, in_place: bool) -> c10d::Result<()> {
        let (read, written) = self.lengths(in_place);
        self.next_call(in_place).make(&self.input[..read], &mut self.output[..written])
    }

    pub(super) fn next_call(&self, in_place: bool) -> Call<'a> {
        Call { pg: self.pg, collective: self.collective, op: self.op, root: self.root, in_place }
    }

    /// How many elements of the last call's output are wrong on this rank.
    pub(super) fn count_wrong(&self, in_place: bool) -> u64 {
        let (rank, size) = (self.pg.rank(), self.pg.world_size());
        let root = self.root;
        let own = self.own_block();
        // Counts the elements of `block` that differ from the input of `source`, or from the
        // reduction if there is no source. The block is compared with the elements from `start` on.
        let check = |block: &[T], source: Option<usize>, start: usize| {
            let expect = |index| match source {
                Some(source) => self.value(source, start + index),
                None => self.reduced(start + index),
            };
            let expected: Vec<f64> = (0..PERIOD.min(block.len())).map(expect).collect();
            let tolerance =
                if source.is_none() && self.op == ReduceOp::Avg { T::TOLERANCE } else { 0.0 };
            let is_right = |(actual, expected): (&T, &f64)| {
                (actual.to_f64() - expected).abs() <= tolerance * expected
            };
            let wrong_in =
                |chunk: &[T]| chunk.iter().zip(&expected).filter(|&pair| !is_right(pair)).count();
            block.chunks(PERIOD).map(wrong_in).sum::<usize>()
        };
        let check_each_rank = |start| {
            (0..size)
                .map(|source| {
                    check(&self.output[source * self.block..][..self.block], Some(source), start)
                })
                .sum()
        };
        let wrong = match self.collective {
            Collective::Reduce if rank != root => check(&self.output, Some(rank), 0),
            Collective::AllReduce | Collective::Reduce => check(&self.output, None, 0),
            Collective::Broadcast => check(&self.output, Some(root), 0),
            Collective::Gather if rank != root => 0,
            Collective::AllGather | Collective::Gather => check_each_rank(0),
            Collective::ReduceScatter => {
                let result = if in_place { own.clone() } else { 0..self.block };
                check(&self.output[result], None, own.start)
            }
            Collective::AllToAll => check_each_rank(own.start),
            Collective::Scatter => check(&self.output[..self.block], Some(root), own.start),
            Collective::SendRecv => check(&self.output, Some((rank + size - 1) % size), 0),
            Collective::PingPong => check(&self.output, Some(rank ^ 1), 0),
            Collective::Barrier => 0,
        };
        wrong as u64
    }
}

/// A call, short of its buffers.
#[derive(Clone, Copy)]
pub(super) struct Call<'a> {
    pg: &'a ProcessGroup,
    collective: Collective,
    op: ReduceOp,
    root: usize,
    in_place: bool,
}

impl Call<'_> {
    #[inline]
    pub(super) fn make<T: Number>(
        self,
        input: &(impl Buffer<Element = T> + ?Sized),
        output: &mut (impl BufferMut<Element = T> + ?Sized),
    ) -> c10d::Result<()> {
        let Self { pg, collective, op, root, in_place } = self;
        match (collective, in_place) {
            (Collective::AllReduce, true) => pg.all_reduce(output, op),
            (Collective::AllReduce, false) => pg.all_reduce_into(input, output, op),
            (Collective::Broadcast, _) => pg.broadcast(output, root),
            (Collective::Reduce, _) => pg.reduce(output, op, root),
            (Collective::AllGather, true) => pg.all_gather_in_place(output),
            (Collective::AllGather, false) => pg.all_gather(input, output),
            (Collective::ReduceScatter, true) => pg.reduce_scatter_in_place(output, op),
            (Collective::ReduceScatter, false) => pg.reduce_scatter(input, output, op),
            (Collective::AllToAll, _) => pg.all_to_all(input, output),
            (Collective::Gather, _) => pg.gather(input, output, root),
            (Collective::Scatter, _) => pg.scatter(input, output, root),
            (Collective::SendRecv, _) => {
                let (rank, size) = (pg.rank(), pg.world_size());
                let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
                pg.send_recv(input, next, output, previous, 0).map(drop)
            }
            (Collective::PingPong, _) if pg.rank() % 2 == 0 => {
                pg.send(input, pg.rank() + 1, 0)?;
                pg.recv(output, pg.rank() + 1, 0).map(drop)
            }
            (Collective::PingPong, _) => {
                pg.recv(output, pg.rank() - 1, 0)?;
                pg.send(input, pg.rank() - 1, 0)
            }
            (Collective::Barrier, _) => pg.barrier(),
        }
    }
}
