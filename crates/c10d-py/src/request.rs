//! From the arguments of a `ProcessGroup` method to checked calls.

use std::time::Duration;

use c10d::{ProcessGroup, ReduceOp};
use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDelta, PyList, PyTuple};

use crate::call::{Call, Kind};
use crate::error::raise;
use crate::tensor::Tensor;
use crate::torch::Torch;

/// How a request has come here. Both paths lead to the same calls.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Path {
    /// Past PyTorch's dispatcher, which is right only if that would have had nothing to do.
    Direct,
    /// Through the dispatcher, and with plain copies in place of other tensors.
    Dispatched,
}

pub(crate) enum Request {
    Collectives { calls: Vec<Call>, timeout: Option<Duration>, is_async: bool },
    Send { tensor: Tensor, peer: usize, tag: u32 },
    Receive { tensor: Tensor, peer: Option<usize>, tag: u32 },
}

type Object<'py> = Bound<'py, PyAny>;

enum Stop {
    /// The arguments are not plain tensors in the method's usual form.
    Unusual,
    Raised(PyErr),
}

impl From<PyErr> for Stop {
    fn from(error: PyErr) -> Self {
        Self::Raised(error)
    }
}

fn invalid<T>(problem: String) -> Result<T, Stop> {
    Err(PyValueError::new_err(problem).into())
}

fn integer(object: &Object<'_>) -> Result<i64, Stop> {
    object.extract().map_err(|_| Stop::Unusual)
}

fn tag(object: &Object<'_>) -> Result<u32, Stop> {
    let tag = integer(object)?;
    u32::try_from(tag)
        .or_else(|_| invalid(format!("the tag is {tag}, but must be from 0 to 2^32 - 1")))
}

fn list<'py>(object: &Object<'py>) -> Option<Vec<Object<'py>>> {
    match object.cast::<PyList>() {
        Ok(list) => Some(list.iter().collect()),
        Err(_) => Some(object.cast::<PyTuple>().ok()?.iter().collect()),
    }
}

/// A list form has one entry for each device of the rank. PyTorch also takes the entry alone.
fn only<'py>(object: &Object<'py>) -> Result<Object<'py>, Stop> {
    match list(object).as_deref() {
        None => Ok(object.clone()),
        Some([entry]) => Ok(entry.clone()),
        Some(all) => {
            invalid(format!("a rank takes part with one tensor, and not with {}", all.len()))
        }
    }
}

/// A tensor for each rank, or none.
fn blocks<'py>(object: &Object<'py>) -> Result<Vec<Object<'py>>, Stop> {
    let entries = list(object).ok_or(Stop::Unusual)?;
    match entries.first().and_then(list) {
        Some(_) => list(&only(object)?).ok_or(Stop::Unusual),
        None => Ok(entries),
    }
}

/// Reads the arguments of one request.
struct Reader<'a, 'py> {
    torch: &'static Torch,
    pg: &'a ProcessGroup,
    method: &'a str,
    path: Path,
    /// One of PyTorch's classes such as `AllreduceOptions`, which have no common base.
    options: Option<Object<'py>>,
    /// The tensors that will hold the result.
    outputs: Vec<Object<'py>>,
}

impl Request {
    /// The request and the tensors that will hold its result, or `None` if it is not for this `path`.
    /// The `options` may also be the last of the arguments that are `given`.
    pub(crate) fn read<'py>(
        pg: &ProcessGroup,
        method: &str,
        given: &Bound<'py, PyTuple>,
        options: Option<Object<'py>>,
        path: Path,
    ) -> PyResult<Option<(Self, Vec<Object<'py>>)>> {
        let torch = Torch::get(given.py())?;
        if path == Path::Direct && torch.is_observed(given.py())? {
            return Ok(None);
        }
        let mut reader = Reader { torch, pg, method, path, options, outputs: Vec::new() };
        match reader.request(given.py(), &given.iter().collect::<Vec<_>>()) {
            Ok(request) => Ok(Some((request, reader.outputs))),
            Err(Stop::Unusual) => Ok(None),
            Err(Stop::Raised(error)) => Err(error),
        }
    }
}

impl<'py> Reader<'_, 'py> {
    fn request(&mut self, py: Python<'py>, given: &[Object<'py>]) -> Result<Request, Stop> {
        let operands = match self.method {
            "send" | "recv" | "recv_anysource" => return self.transfer(py, given),
            "barrier" => 0,
            "allreduce" | "allreduce_coalesced" | "broadcast" | "reduce" => 1,
            "all_to_all_single" => 4,
            _ => 2,
        };
        let (operands, rest) = given.split_at_checked(operands).ok_or(Stop::Unusual)?;
        match (rest, &self.options) {
            ([], _) => {}
            ([options], None) => self.options = Some(options.clone()),
            _ => return Err(Stop::Unusual),
        }
        let (mut is_async, mut timeout) = (true, None);
        if let Some(options) = &self.options {
            is_async =
                options.getattr(intern!(py, "asyncOp")).map_err(|_| Stop::Unusual)?.is_truthy()?;
            // An unset timeout is negative.
            let given = options.getattr(intern!(py, "timeout"))?;
            if given.is_instance_of::<PyDelta>()
                && integer(&given.getattr(intern!(py, "days"))?)? >= 0
            {
                timeout = Some(given.extract()?);
            }
        }
        if is_async {
            self.refuse_if_registered(py)?;
        }
        let calls = self.calls(operands)?;
        for call in &calls {
            call.check(self.pg.rank(), self.pg.world_size()).map_err(raise)?;
        }
        Ok(Request::Collectives { calls, timeout, is_async })
    }

    fn refuse_if_registered(&self, py: Python<'_>) -> Result<(), Stop> {
        let is_missed = self.path == Path::Direct && self.torch.registers_work(py)?;
        if is_missed { Err(Stop::Unusual) } else { Ok(()) }
    }

    fn transfer(&mut self, py: Python<'_>, given: &[Object<'py>]) -> Result<Request, Stop> {
        self.refuse_if_registered(py)?;
        Ok(match (self.method, given) {
            ("send", [tensors, peer, label]) => Request::Send {
                tensor: self.input(&only(tensors)?)?,
                peer: self.rank("peer", peer)?,
                tag: tag(label)?,
            },
            ("recv", [tensors, peer, label]) => Request::Receive {
                tensor: self.output(&only(tensors)?)?,
                peer: Some(self.rank("peer", peer)?),
                tag: tag(label)?,
            },
            ("recv_anysource", [tensors, label]) => Request::Receive {
                tensor: self.output(&only(tensors)?)?,
                peer: None,
                tag: tag(label)?,
            },
            _ => return Err(Stop::Unusual),
        })
    }

    fn calls(&mut self, operands: &[Object<'py>]) -> Result<Vec<Call>, Stop> {
        let one = |object| only(object).map(|tensor| vec![tensor]);
        let (kind, outputs, inputs) = match (self.method, operands) {
            ("barrier", []) => (Kind::Barrier, Vec::new(), Vec::new()),
            ("allreduce", [tensors]) => (Kind::AllReduce(self.op()?), one(tensors)?, Vec::new()),
            ("broadcast", [tensors]) => (Kind::Broadcast(self.root()?), one(tensors)?, Vec::new()),
            ("reduce", [tensors]) => {
                (Kind::Reduce(self.op()?, self.root()?), one(tensors)?, Vec::new())
            }
            ("allgather", [to, from]) => (Kind::AllGather, blocks(to)?, one(from)?),
            ("all_gather_single", [to, from]) => (Kind::AllGatherSingle, one(to)?, one(from)?),
            ("gather", [to, from]) => (Kind::Gather(self.root()?), blocks(to)?, one(from)?),
            ("gather_single", [to, from]) => {
                let root = self.root()?;
                let to = if root == self.pg.rank() { one(to)? } else { Vec::new() };
                (Kind::GatherSingle(root), to, one(from)?)
            }
            ("scatter", [to, from]) => (Kind::Scatter(self.root()?), one(to)?, blocks(from)?),
            ("reduce_scatter", [to, from]) => {
                (Kind::ReduceScatter(self.op()?), one(to)?, blocks(from)?)
            }
            ("reduce_scatter_single", [to, from]) => {
                (Kind::ReduceScatterSingle(self.op()?), one(to)?, one(from)?)
            }
            ("alltoall", [to, from]) => (Kind::AllToAll, blocks(to)?, blocks(from)?),
            ("all_to_all_single", [to, from, received, sent]) => {
                let (sent, received) = (self.split(from, sent)?, self.split(to, received)?);
                (Kind::AllToAllSingle { sent, received }, one(to)?, one(from)?)
            }
            _ => return self.coalesced(operands),
        };
        Ok(vec![self.call(kind, &outputs, &inputs)?])
    }

    /// One call for each tensor.
    fn coalesced(&mut self, operands: &[Object<'py>]) -> Result<Vec<Call>, Stop> {
        let lists: Vec<_> =
            operands.iter().map(list).collect::<Option<_>>().ok_or(Stop::Unusual)?;
        let (kind, outputs, inputs) = match (self.method, &lists[..]) {
            ("allreduce_coalesced", [tensors]) => return self.all_reduce_each(tensors),
            ("all_gather_single_coalesced", [to, from]) => {
                (Kind::AllGatherSingle, vec![to.clone()], from)
            }
            ("reduce_scatter_single_coalesced", [to, from]) => {
                (Kind::ReduceScatterSingle(self.op()?), vec![to.clone()], from)
            }
            ("allgather_coalesced", [to, from]) => (
                Kind::AllGather,
                to.iter().map(list).collect::<Option<_>>().ok_or(Stop::Unusual)?,
                from,
            ),
            _ => return Err(Stop::Unusual),
        };
        if outputs.iter().any(|row| row.len() != inputs.len()) {
            return invalid(format!("{}: each input needs its output", self.method));
        }
        let call = |(index, input): (usize, &Object<'py>)| {
            let column: Vec<_> = outputs.iter().map(|row| row[index].clone()).collect();
            self.call(kind.clone(), &column, std::slice::from_ref(input))
        };
        inputs.iter().enumerate().map(call).collect()
    }

    fn all_reduce_each(&mut self, tensors: &[Object<'py>]) -> Result<Vec<Call>, Stop> {
        let op = self.op()?;
        let calls = tensors.chunks(1).map(|tensor| self.call(Kind::AllReduce(op), tensor, &[]));
        let calls: Vec<Call> = calls.collect::<Result<_, _>>()?;
        // Tied weights would be reduced twice, so they need copies.
        let mut ranges: Vec<_> = calls.iter().map(|call| call.outputs[0].addresses()).collect();
        ranges.retain(|range| !range.is_empty());
        ranges.sort_by_key(|range| range.start);
        let is_tied = ranges.windows(2).any(|pair| pair[1].start < pair[0].end);
        if is_tied { Err(Stop::Unusual) } else { Ok(calls) }
    }

    fn call(
        &mut self,
        kind: Kind,
        outputs: &[Object<'py>],
        inputs: &[Object<'py>],
    ) -> Result<Call, Stop> {
        let inputs = inputs.iter().map(|it| self.input(it)).collect::<Result<_, _>>()?;
        let outputs = outputs.iter().map(|it| self.output(it)).collect::<Result<_, _>>()?;
        Ok(Call { kind, inputs, outputs })
    }

    fn check_class(&self, tensor: &Object<'py>) -> Result<(), Stop> {
        let is_usual = self.torch.is_of_plain_class(tensor)
            || (self.path == Path::Dispatched && self.torch.is_tensor(tensor)?);
        if is_usual { Ok(()) } else { Err(Stop::Unusual) }
    }

    fn input(&self, tensor: &Object<'py>) -> Result<Tensor, Stop> {
        self.check_class(tensor)?;
        Tensor::plain(tensor)?.ok_or(Stop::Unusual)
    }

    fn output(&mut self, tensor: &Object<'py>) -> Result<Tensor, Stop> {
        self.outputs.push(tensor.clone());
        self.input(tensor)
    }

    fn op(&self) -> Result<ReduceOp, Stop> {
        let Some(options) = &self.options else { return Ok(ReduceOp::Sum) };
        let py = options.py();
        let op = options.getattr(intern!(py, "reduceOp")).map_err(|_| Stop::Unusual)?;
        Ok(self.torch.operator(integer(&op.getattr(intern!(py, "op"))?)?)?)
    }

    fn root(&self) -> Result<usize, Stop> {
        let Some(options) = &self.options else { return Ok(0) };
        let root = options.getattr(intern!(options.py(), "rootRank")).map_err(|_| Stop::Unusual)?;
        self.rank("root", &root)
    }

    fn rank(&self, role: &str, rank: &Object<'py>) -> Result<usize, Stop> {
        let (method, rank, size) = (self.method, integer(rank)?, self.pg.world_size());
        match usize::try_from(rank) {
            Ok(rank) if rank < size => Ok(rank),
            _ => invalid(format!("{method}: {role} {rank} is not a rank of this group of {size}")),
        }
    }

    /// The bytes in each rank's `rows` of a tensor. With no rows given, all ranks get as many.
    fn split(&self, tensor: &Object<'py>, rows: &Object<'py>) -> Result<Vec<usize>, Stop> {
        let bytes = self.input(tensor)?.bytes;
        let rows = rows.try_iter().map_err(|_| Stop::Unusual)?.map(|count| integer(&count?));
        let mut rows: Vec<i64> = rows.collect::<Result<_, _>>()?;
        let Ok(total) = tensor.len() else {
            return invalid("all_to_all_single: a scalar has no rows to split".into());
        };
        if rows.is_empty() {
            rows = vec![(total / self.pg.world_size()) as i64; self.pg.world_size()];
        }
        let fits = |count: &i64| (0..=total as i64).contains(count);
        if !rows.iter().all(fits) || rows.iter().sum::<i64>() != total as i64 {
            return invalid(format!("all_to_all_single: {total} rows do not split into {rows:?}"));
        }
        Ok(rows.iter().map(|&count| count as usize * (bytes / total.max(1))).collect())
    }
}
