//! One collective of `torch.distributed`: checked when it is made, and run now or later.

use c10d::{Error, ProcessGroup, ReduceOp, Reducible, Result};
use c10d_kernels::{DType, Reducer};

use crate::lists;
use crate::tensor::{Scratch, Span, Tensor, with_type};

/// Named as in `torch.distributed`, where the plain forms take lists of tensors.
#[derive(Clone, PartialEq)]
pub(crate) enum Kind {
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
    pub(crate) kind: Kind,
    pub(crate) inputs: Vec<Tensor>,
    pub(crate) outputs: Vec<Tensor>,
}

impl Kind {
    fn op(&self) -> Option<ReduceOp> {
        use Kind::*;
        match *self {
            AllReduce(op) | Reduce(op, _) | ReduceScatter(op) | ReduceScatterSingle(op) => Some(op),
            _ => None,
        }
    }

    fn name(&self) -> &'static str {
        match self {
            Self::Barrier => "barrier",
            Self::Broadcast(_) => "broadcast",
            Self::AllReduce(_) => "all_reduce",
            Self::Reduce(..) => "reduce",
            Self::AllGather => "all_gather",
            Self::AllGatherSingle => "all_gather_single",
            Self::Gather(_) => "gather",
            Self::GatherSingle(_) => "gather_single",
            Self::Scatter(_) => "scatter",
            Self::ReduceScatter(_) => "reduce_scatter",
            Self::ReduceScatterSingle(_) => "reduce_scatter_single",
            Self::AllToAll => "all_to_all",
            Self::AllToAllSingle { .. } => "all_to_all_single",
        }
    }
}

impl Call {
    fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        self.inputs.iter().chain(&self.outputs)
    }

    /// The operator that does what `op` means for these tensors.
    fn apply(&self, op: ReduceOp) -> ReduceOp {
        // Lightning averages flags. On Gloo it does so by hand, and gets true if any was.
        if (op, self.dtype()) == (ReduceOp::Avg, DType::Bool) { ReduceOp::Max } else { op }
    }

    fn dtype(&self) -> DType {
        let Some(Tensor { elements, .. }) = self.tensors().next() else { return DType::U8 };
        elements.reduced_as.filter(|_| self.kind.op().is_some()).unwrap_or(elements.moved_as)
    }

    /// Finds now what the group would refuse, since a queued call that fails poisons the group.
    pub(crate) fn check(&self, rank: usize, size: usize) -> Result<()> {
        let name = self.kind.name();
        let dtype = self.dtype();
        let invalid = |problem: String| Err(Error::invalid_argument(format!("{name}: {problem}")));
        if self.tensors().zip(self.tensors().skip(1)).any(|(a, b)| a.elements != b.elements) {
            return invalid("the tensors must all have one dtype".into());
        }
        match self.kind.op() {
            Some(_) if matches!(dtype, DType::Foreign(_)) => {
                let problem = format!("{name}: the c10d_rs backend cannot reduce this dtype");
                return Err(Error::unsupported(problem));
            }
            Some(op) if Reducer::new(dtype, self.apply(op), size).is_none() => {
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
            let unit = tensor.elements.size;
            Err(format!("{role} has {} elements but needs {}", tensor.bytes / unit, bytes / unit))
        };
        let all =
            |role, list: &[Tensor], bytes| list.iter().try_for_each(|it| expect(role, it, bytes));
        let (inputs, outputs) = (&self.inputs, &self.outputs);
        match &self.kind {
            Barrier | Broadcast(_) | AllReduce(_) | Reduce(..) => Ok(()),
            AllGatherSingle | GatherSingle(_) => all("the output", outputs, inputs[0].bytes * size),
            ReduceScatterSingle(_) => all("the input", inputs, outputs[0].bytes * size),
            Gather(_) | Scatter(_) if root != rank => Ok(()),
            AllGather | Gather(_) => expect("this rank's output", &outputs[rank], inputs[0].bytes),
            Scatter(_) | ReduceScatter(_) => {
                expect("this rank's input", &inputs[rank], outputs[0].bytes)
            }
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

        let dtype = self.dtype();
        let spans = |tensors: &[Tensor]| -> Vec<Span<T>> {
            tensors.iter().map(|it| it.span(dtype)).collect()
        };
        let first = |spans: &[Span<T>]| spans.first().copied().unwrap_or(Span::empty(dtype));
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
                return pg.reduce_scatter_in_place(&mut input, self.apply(op));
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
            let copy = Scratch::new(*input, input.len);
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
            AllReduce(op) => pg.all_reduce(&mut output, self.apply(op)),
            Reduce(op, root) => pg.reduce(&mut output, self.apply(op), root),
            AllGatherSingle => pg.all_gather(&input, &mut output),
            GatherSingle(root) => pg.gather(&input, &mut output, root),
            ReduceScatterSingle(op) => pg.reduce_scatter(&input, &mut output, self.apply(op)),
            AllToAllSingle { ref sent, ref received } => {
                pg.all_to_all_v(&input, &mut output, &counts(sent), &counts(received))
            }
            AllGather => lists::gather(pg, input, &outputs, None),
            Gather(root) => lists::gather(pg, input, &outputs, Some(root)),
            Scatter(root) => lists::scatter(pg, &inputs, output, lists::Scatter::From(root)),
            ReduceScatter(op) => {
                lists::scatter(pg, &inputs, output, lists::Scatter::Reduced(self.apply(op)))
            }
            AllToAll => lists::all_to_all(pg, &inputs, &outputs),
        }
    }
}
