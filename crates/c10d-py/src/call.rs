//! One collective of `torch.distributed`: checked when it is made, and run now or later.

use c10d::{Error, ProcessGroup, ReduceOp, Reducible, Result};
use c10d_kernels::{DType, Reducer};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::lists;
use crate::tensor::{Scratch, Span, Tensor, with_type};

/// Named as in `torch.distributed`, where the plain forms take lists of tensors.
#[derive(Clone, PartialEq)]
enum Kind {
    Barrier,
    Broadcast(usize),
    AllReduce(ReduceOp),
    Reduce(ReduceOp, usize),
    AllGather,
    AllGatherSingle,
    Gather(usize),
    GatherSingle(usize),
    Scatter(usize),
    ReduceScatter(ReduceOp),
    ReduceScatterSingle(ReduceOp),
    AllToAll,
    /// The lengths are in bytes, one for each rank.
    AllToAllSingle {
        sent: Vec<usize>,
        received: Vec<usize>,
    },
}

/// A call that works in place has only an output.
pub(crate) struct Call {
    name: String,
    kind: Kind,
    inputs: Vec<Tensor>,
    outputs: Vec<Tensor>,
}

fn reduce_op(name: Bound<'_, PyAny>) -> PyResult<ReduceOp> {
    Ok(match name.extract()? {
        "SUM" => ReduceOp::Sum,
        "AVG" => ReduceOp::Avg,
        "PRODUCT" => ReduceOp::Product,
        "MIN" => ReduceOp::Min,
        "MAX" => ReduceOp::Max,
        "BAND" => ReduceOp::BitAnd,
        "BOR" => ReduceOp::BitOr,
        "BXOR" => ReduceOp::BitXor,
        other => {
            let problem = format!("the c10d_rs backend has no ReduceOp.{other}");
            return Err(crate::error::raise(Error::unsupported(problem)));
        }
    })
}

/// Extracts a call from the tuple `(name, inputs, outputs, *arguments)`.
impl<'py> FromPyObject<'_, 'py> for Call {
    type Error = PyErr;

    fn extract(call: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        let name: String = call.get_item(0)?.extract()?;
        let op = || reduce_op(call.get_item(3)?);
        let root = |index: usize| match call.get_item(index)?.extract::<i64>()? {
            root @ ..0 => Err(PyValueError::new_err(format!("{name}: root {root} is not a rank"))),
            root => Ok(root as usize),
        };
        let kind = match &*name {
            "barrier" => Kind::Barrier,
            "broadcast" => Kind::Broadcast(root(3)?),
            "all_reduce" => Kind::AllReduce(op()?),
            "reduce" => Kind::Reduce(op()?, root(4)?),
            "all_gather" => Kind::AllGather,
            "all_gather_single" => Kind::AllGatherSingle,
            "gather" => Kind::Gather(root(3)?),
            "gather_single" => Kind::GatherSingle(root(3)?),
            "scatter" => Kind::Scatter(root(3)?),
            "reduce_scatter" => Kind::ReduceScatter(op()?),
            "reduce_scatter_single" => Kind::ReduceScatterSingle(op()?),
            "all_to_all" => Kind::AllToAll,
            "all_to_all_single" => Kind::AllToAllSingle {
                sent: call.get_item(3)?.extract()?,
                received: call.get_item(4)?.extract()?,
            },
            _ => return Err(PyValueError::new_err(format!("there is no call {name}"))),
        };
        let inputs = call.get_item(1)?.extract()?;
        let outputs = call.get_item(2)?.extract()?;
        Ok(Self { name, kind, inputs, outputs })
    }
}

impl Call {
    fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        self.inputs.iter().chain(&self.outputs)
    }

    fn op(&self) -> Option<ReduceOp> {
        use Kind::*;
        match self.kind {
            AllReduce(op) | Reduce(op, _) | ReduceScatter(op) | ReduceScatterSingle(op) => Some(op),
            _ => None,
        }
    }

    fn dtype(&self) -> DType {
        match (self.tensors().next(), self.op()) {
            (Some(Tensor { dtype: Some(dtype), .. }), Some(_)) => *dtype,
            (first, _) => first.map_or(DType::U8, Tensor::moved_as),
        }
    }

    /// Finds now what the group would refuse, since a queued call that fails poisons the group.
    pub(crate) fn check(&self, rank: usize, size: usize) -> Result<()> {
        let name = &self.name;
        let dtype = self.dtype();
        let invalid = |problem: String| Err(Error::invalid_argument(format!("{name}: {problem}")));
        let first = self.tensors().next().and_then(|tensor| tensor.dtype);
        if self.tensors().any(|tensor| tensor.dtype != first) {
            return invalid("the tensors must all have one dtype".into());
        }
        match self.op() {
            Some(_) if first.is_none() => {
                let problem = format!("{name}: the c10d_rs backend cannot reduce this dtype");
                return Err(Error::unsupported(problem));
            }
            Some(op) if Reducer::new(dtype, op, size).is_none() => {
                return invalid(format!("{op} has no meaning for {dtype}"));
            }
            _ => {}
        }
        self.check_lengths(rank, size).or_else(invalid)
    }

    fn check_lengths(&self, rank: usize, size: usize) -> Result<(), String> {
        use Kind::*;

        let root = match self.kind {
            Broadcast(root)
            | Reduce(_, root)
            | Gather(root)
            | GatherSingle(root)
            | Scatter(root) => root,
            _ => rank,
        };
        if root >= size {
            return Err(format!("root {root} is not a rank of this group of {size}"));
        }
        let at_root = usize::from(root == rank);
        let (inputs, outputs) = match self.kind {
            Barrier => (0, 0),
            Broadcast(_) | AllReduce(_) | Reduce(..) => (0, 1),
            AllGatherSingle | ReduceScatterSingle(_) | AllToAllSingle { .. } => (1, 1),
            GatherSingle(_) => (1, at_root),
            AllGather | Gather(_) => (1, size * at_root),
            Scatter(_) | ReduceScatter(_) => (size * at_root, 1),
            AllToAll => (size, size),
        };
        let counts =
            [("input", self.inputs.len(), inputs), ("output", self.outputs.len(), outputs)];
        for (role, has, needs) in counts {
            if has != needs {
                return Err(format!("it needs {needs} {role} tensors, but has {has}"));
            }
        }

        let expect = |role: &str, tensor: &Tensor, bytes: usize| {
            if tensor.bytes == bytes {
                return Ok(());
            }
            let unit = self.dtype().size();
            Err(format!("{role} has {} elements but needs {}", tensor.bytes / unit, bytes / unit))
        };
        let all =
            |role, list: &[Tensor], bytes| list.iter().try_for_each(|it| expect(role, it, bytes));
        let (inputs, outputs) = (&self.inputs, &self.outputs);
        match &self.kind {
            Barrier | Broadcast(_) | AllReduce(_) | Reduce(..) => Ok(()),
            AllGatherSingle | GatherSingle(_) => all("the output", outputs, inputs[0].bytes * size),
            ReduceScatterSingle(_) => all("the input", inputs, outputs[0].bytes * size),
            Gather(_) => all("an output", outputs, inputs[0].bytes),
            Scatter(_) => all("an input", inputs, outputs[0].bytes),
            AllGather => expect("this rank's output", &outputs[rank], inputs[0].bytes),
            ReduceScatter(_) => expect("this rank's input", &inputs[rank], outputs[0].bytes),
            AllToAll => expect("this rank's output", &outputs[rank], inputs[rank].bytes),
            AllToAllSingle { sent, received } => {
                if (sent.len(), received.len()) != (size, size) || sent[rank] != received[rank] {
                    return Err(format!("it needs {size} splits a side that agree on this rank's"));
                }
                all("the input", inputs, sent.iter().sum())?;
                all("the output", outputs, received.iter().sum())
            }
        }
    }

    /// Runs the call, which must have passed [`check`](Self::check).
    pub(crate) fn run(&self, pg: &ProcessGroup) -> Result<()> {
        with_type!(self.dtype(), T => self.run_as::<T>(pg))
    }

    fn run_as<T: Reducible>(&self, pg: &ProcessGroup) -> Result<()> {
        use Kind::*;

        let spans = |tensors: &[Tensor]| tensors.iter().map(Tensor::span).collect::<Vec<Span<T>>>();
        let first = |spans: &[Span<T>]| spans.first().copied().unwrap_or(Span::EMPTY);
        let mut inputs = spans(&self.inputs);
        let outputs = spans(&self.outputs);
        let mut input = first(&inputs);
        let mut output = first(&outputs);
        let own = |whole: Span<T>, len: usize| whole.part(pg.rank() * len..(pg.rank() + 1) * len);
        match self.kind {
            AllGatherSingle if input.is(own(output, input.len)) => {
                return pg.all_gather_in_place(&mut output);
            }
            ReduceScatterSingle(op) if output.is(own(input, output.len)) => {
                return pg.reduce_scatter_in_place(&mut input, op);
            }
            _ => {}
        }

        // An input that overlaps an output is copied first. But the calls that go through the
        // window of `lists` read each element before they write it, so their input may be exactly
        // one of their outputs.
        let is_windowed =
            matches!(self.kind, AllGather | Gather(_) | Scatter(_) | ReduceScatter(_));
        let clashes = |input: Span<T>| {
            outputs
                .iter()
                .any(|&output| input.overlaps(output) && !(is_windowed && input.is(output)))
        };
        let mut copies = Vec::new();
        for input in inputs.iter_mut().filter(|input| clashes(**input)) {
            let copy = Scratch::new(input.len);
            copy.span.copy_from(*input);
            *input = copy.span;
            copies.push(copy);
        }

        let input = first(&inputs);
        let counts = |bytes: &[usize]| -> Vec<_> {
            bytes.iter().map(|bytes| bytes / size_of::<T>()).collect()
        };
        match self.kind {
            Barrier => pg.barrier(),
            Broadcast(root) => pg.broadcast(&mut output, root),
            AllReduce(op) => pg.all_reduce(&mut output, op),
            Reduce(op, root) => pg.reduce(&mut output, op, root),
            AllGatherSingle => pg.all_gather(&input, &mut output),
            GatherSingle(root) => pg.gather(&input, &mut output, root),
            ReduceScatterSingle(op) => pg.reduce_scatter(&input, &mut output, op),
            AllToAllSingle { ref sent, ref received } => {
                pg.all_to_all_v(&input, &mut output, &counts(sent), &counts(received))
            }
            AllGather => lists::gather(pg, input, &outputs, None),
            Gather(root) => lists::gather(pg, input, &outputs, Some(root)),
            Scatter(root) => lists::scatter(pg, &inputs, output, |input, output, counts| {
                pg.scatter_v(input, output, counts, root)
            }),
            ReduceScatter(op) => lists::scatter(pg, &inputs, output, |input, output, counts| {
                pg.reduce_scatter_v(input, output, counts, op)
            }),
            AllToAll => lists::all_to_all(pg, &inputs, &outputs),
        }
    }
}
