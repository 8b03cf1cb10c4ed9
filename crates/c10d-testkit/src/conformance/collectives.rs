//! Making one collective call, and checking all that it wrote and all that it must not.

use std::fmt::Debug;
use std::ops::Range;

use c10d_core::{Element, ProcessGroup, ReduceOp};

use super::model::{Value, noise};
use super::placed::Placed;

macro_rules! forms {
    ($($form:ident),*) => {
        /// Every collective method that takes buffers, and the barrier.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[allow(missing_docs)]
        pub enum Form {
            $($form),*
        }

        impl Form {
            /// Every form.
            pub const ALL: [Form; 18] = [$(Form::$form),*];
        }
    };
}

forms!(
    Barrier,
    Broadcast,
    AllReduce,
    AllReduceInto,
    Reduce,
    AllGather,
    AllGatherInPlace,
    AllGatherV,
    Gather,
    GatherV,
    Scatter,
    ScatterV,
    ReduceScatter,
    ReduceScatterInPlace,
    ReduceScatterV,
    AllToAll,
    AllToAllV,
    SendRecv
);

impl Form {
    /// Whether the call takes an operator.
    pub fn reduces(self) -> bool {
        use Form::*;
        matches!(
            self,
            AllReduce
                | AllReduceInto
                | Reduce
                | ReduceScatter
                | ReduceScatterInPlace
                | ReduceScatterV
        )
    }

    pub(super) fn has_blocks(self) -> bool {
        use Form::*;
        !matches!(self, Barrier | Broadcast | AllReduce | AllReduceInto | Reduce | SendRecv)
    }

    fn is_uneven(self) -> bool {
        use Form::*;
        matches!(self, AllGatherV | GatherV | ScatterV | ReduceScatterV | AllToAllV)
    }
}

/// The arguments of a checked call.
#[derive(Clone, Debug)]
#[must_use]
pub struct Check {
    pg: ProcessGroup,
    count: usize,
    root: usize,
    counts: Option<Vec<usize>>,
    salt: u64,
    is_shared: bool,
}

/// Stands for "nobody" as the owner of the values that an output starts with.
const BLANK: usize = 1000;

impl Check {
    /// A call with `count` elements in the buffer, or in each of its blocks.
    pub fn new(pg: &ProcessGroup, count: usize) -> Self {
        Self { pg: pg.clone(), count, root: 0, counts: None, salt: count as u64, is_shared: false }
    }

    /// The root, for the forms that have one.
    pub fn root(self, root: usize) -> Self {
        Self { root, ..self }
    }

    /// Varies the data, so that what is left from a similar call cannot pass for the result.
    pub fn salt(self, salt: u64) -> Self {
        Self { salt, ..self }
    }

    /// Whether this rank's buffers are parts of `SharedBuffer`s. Each rank's then start at another
    /// offset in a page.
    pub fn shared(self, is_shared: bool) -> Self {
        Self { is_shared, ..self }
    }

    fn place<T: Element + PartialEq + Debug>(&self, contents: Vec<T>) -> Placed<T> {
        let shift = noise(self.salt, self.pg.rank(), contents.len()) as usize % 4096;
        Placed::new(contents, self.is_shared.then_some(shift))
    }

    /// The counts of the uneven forms. By default they are a mix of `count`, less, and none.
    pub fn counts(self, counts: &[usize]) -> Self {
        Self { counts: Some(counts.into()), ..self }
    }

    /// Makes the call on elements of type `T`, and panics if it fails or is wrong.
    pub fn run<T: Value>(&self, form: Form, op: ReduceOp) {
        self.try_run::<T>(form, op)
            .unwrap_or_else(|error| panic!("{form:?} failed in {self:?}: {error}"));
    }

    /// Like [`run`](Self::run), but returns the call's error.
    pub fn try_run<T: Value>(&self, form: Form, op: ReduceOp) -> c10d_core::Result<()> {
        if form.reduces() {
            self.try_reduction::<T>(form, op)
        } else {
            self.try_movement(form, |noise| T::sample(op, noise))
        }
    }

    pub(super) fn movement<T: Element + PartialEq + Debug>(
        &self,
        form: Form,
        sample: impl Fn(u64) -> T,
    ) {
        self.try_movement(form, sample).unwrap();
    }

    /// The length of block `rank`; in an all-to-all, of the block that `sender` has for `rank`.
    fn block_len(&self, form: Form, sender: usize, rank: usize) -> usize {
        match &self.counts {
            _ if !form.is_uneven() => self.count,
            Some(counts) => {
                counts[rank] * usize::from(form != Form::AllToAllV || counts[sender] > 0)
            }
            None => {
                let lens = [self.count, 0, self.count / 2 + 1, self.count];
                let shift = if form == Form::AllToAllV { 3 * sender } else { 0 };
                lens[(rank + self.root + shift) % 4]
            }
        }
    }

    fn block(&self, form: Form, sender: usize, rank: usize) -> Range<usize> {
        let start = (0..rank).map(|before| self.block_len(form, sender, before)).sum();
        start..start + self.block_len(form, sender, rank)
    }

    fn lens(&self, form: Form) -> Vec<usize> {
        (0..self.pg.world_size()).map(|rank| self.block_len(form, self.pg.rank(), rank)).collect()
    }

    fn compare<T: Debug>(
        &self,
        form: Form,
        actual: &[T],
        expected: &[T],
        is_right: impl Fn(&T, &T) -> bool,
    ) {
        assert_eq!(actual.len(), expected.len());
        let first_wrong =
            actual.iter().zip(expected).position(|(actual, expected)| !is_right(actual, expected));
        if let Some(index) = first_wrong {
            let name = std::any::type_name::<T>();
            panic!(
                "wrong result: {form:?} on {name} gave {:?} at {index} instead of {:?}, in {self:?}",
                actual[index], expected[index]
            );
        }
    }

    fn try_movement<T: Element + PartialEq + Debug>(
        &self,
        form: Form,
        sample: impl Fn(u64) -> T,
    ) -> c10d_core::Result<()> {
        let pg = &self.pg;
        let rank = self.pg.rank();
        let size = self.pg.world_size();
        let root = self.root;
        let salt = self.salt + form as u64;
        let data = |owner: usize, range: Range<usize>| {
            range.map(|index| sample(noise(salt, owner, index))).collect::<Vec<T>>()
        };
        let lens = self.lens(form);
        let own = self.block(form, rank, rank);
        let total = lens.iter().sum();
        let gathered = || {
            (0..size)
                .flat_map(|owner| data(owner, self.block(form, owner, owner)))
                .collect::<Vec<T>>()
        };
        let at_root = |len: usize| if rank == root { len } else { 0 };

        let expected = match form {
            Form::Barrier => return pg.barrier(),
            Form::Broadcast => data(root, 0..self.count),
            Form::SendRecv => data((rank + size - 1) % size, 0..self.count),
            Form::Gather | Form::GatherV if rank != root => data(BLANK, 0..self.count % 2),
            Form::Scatter | Form::ScatterV => data(root, own.clone()),
            Form::AllToAll | Form::AllToAllV => {
                (0..size).flat_map(|sender| data(sender, self.block(form, sender, rank))).collect()
            }
            _ => gathered(),
        };
        let initial_owner = if form == Form::Broadcast { rank } else { BLANK };
        let output = &mut *self.place(data(initial_owner, 0..expected.len()));
        let input = |range| self.place(data(rank, range));
        match form {
            Form::Broadcast => pg.broadcast(output, root),
            Form::SendRecv => {
                let (previous, next) = ((rank + size - 1) % size, (rank + 1) % size);
                pg.send_recv(&*input(0..self.count), next, output, previous, 7).map(drop)
            }
            Form::AllGather => pg.all_gather(&*input(own), output),
            Form::AllGatherV => pg.all_gather_v(&*input(own), output, &lens),
            Form::AllGatherInPlace => {
                output[own.clone()].copy_from_slice(&input(own));
                pg.all_gather_in_place(output)
            }
            Form::Gather => pg.gather(&*input(own), output, root),
            Form::GatherV => pg.gather_v(&*input(own), output, &lens, root),
            Form::Scatter => pg.scatter(&*input(0..at_root(total)), output, root),
            Form::ScatterV => pg.scatter_v(&*input(0..at_root(total)), output, &lens, root),
            Form::AllToAll => pg.all_to_all(&*input(0..total), output),
            Form::AllToAllV => {
                let incoming: Vec<usize> =
                    (0..size).map(|sender| self.block_len(form, sender, rank)).collect();
                pg.all_to_all_v(&*input(0..total), output, &lens, &incoming)
            }
            _ => panic!("{form:?} needs an operator"),
        }?;
        self.compare(form, output, &expected, T::eq);
        Ok(())
    }

    fn try_reduction<T: Value>(&self, form: Form, op: ReduceOp) -> c10d_core::Result<()> {
        let pg = &self.pg;
        let rank = self.pg.rank();
        let salt = self.salt + form as u64;
        let value = |owner: usize, index: usize| T::sample(op, noise(salt, owner, index));
        let lens = self.lens(form);
        let (total, reduced) = match form {
            _ if form.has_blocks() => (lens.iter().sum(), self.block(form, rank, rank)),
            Form::Reduce if rank != self.root => (self.count, 0..0),
            _ => (self.count, 0..self.count),
        };
        let input: Vec<T> = (0..total).map(|index| value(rank, index)).collect();
        let (output, start) = match form {
            Form::AllReduce | Form::Reduce | Form::ReduceScatterInPlace => {
                (input.clone(), reduced.start)
            }
            _ => (reduced.clone().map(|index| value(BLANK, index)).collect(), 0),
        };
        let mut expected = output.clone();
        let (input, output) = (&*self.place(input), &mut *self.place(output));
        let mut column = Vec::new();
        match form {
            Form::AllReduce => pg.all_reduce(output, op),
            Form::AllReduceInto => pg.all_reduce_into(input, output, op),
            Form::Reduce => pg.reduce(output, op, self.root),
            Form::ReduceScatter => pg.reduce_scatter(input, output, op),
            Form::ReduceScatterInPlace => pg.reduce_scatter_in_place(output, op),
            _ => pg.reduce_scatter_v(input, output, &lens, op),
        }?;
        for (slot, index) in expected[start..].iter_mut().zip(reduced) {
            column.clear();
            column.extend((0..pg.world_size()).map(|owner| value(owner, index)));
            *slot = T::fold(op, &column).expect("the pair has a meaning");
        }
        self.compare(form, output, &expected, |actual, expected| {
            actual == expected || (op == ReduceOp::Avg && actual.is_near(*expected))
        });
        Ok(())
    }
}
