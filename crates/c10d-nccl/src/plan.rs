//! A collective as NCCL's operations. No I/O.

use c10d_core::ReduceOp;
use c10d_core::call::{Collective, Counts};
use c10d_kernels::{DType, Reducer};

use crate::gpu::{Arithmetic, Region, Step};

/// How NCCL does a reduction, if it can.
pub(crate) fn arithmetic(reducer: Reducer) -> Option<Arithmetic> {
    use DType::*;
    use ReduceOp::*;

    let (dtype, op) = match (reducer.dtype(), reducer.op()) {
        (Bool, Sum | Max | BitOr) => (U8, Max),
        (Bool, Product | Min | BitAnd) => (U8, Min),
        (C32, op @ (Sum | Avg)) => (F32, op),
        (C64, op @ (Sum | Avg)) => (F64, op),
        (
            dtype @ (U8 | I8 | U32 | I32 | U64 | I64 | F16 | Bf16 | F32 | F64),
            op @ (Sum | Avg | Product | Min | Max),
        ) => (dtype, op),
        _ => return None,
    };
    Some(Arithmetic { dtype, op })
}

/// The call's reduction, if it has one that NCCL lacks.
pub(crate) fn unsupported_reduction(collective: Collective<'_>) -> Option<Reducer> {
    use Collective::*;

    let (AllReduce { reducer } | Reduce { reducer, .. } | ReduceScatter { reducer, .. }) =
        collective
    else {
        return None;
    };
    arithmetic(reducer).is_none().then_some(reducer)
}

/// Which of its buffers a rank uses in a collective.
pub(crate) struct Access {
    pub(crate) reads_input: bool,
    pub(crate) writes_output: bool,
}

pub(crate) fn access(collective: Collective<'_>, rank: usize) -> Access {
    let (reads_input, writes_output) = match collective {
        Collective::Broadcast { root } => (rank == root, rank != root),
        Collective::Reduce { root, .. } | Collective::Gather { root, .. } => (true, rank == root),
        Collective::Scatter { root, .. } => (rank == root, true),
        _ => (true, true),
    };
    Access { reads_input, writes_output }
}

/// This rank among its peers, and the size of an element.
#[derive(Clone, Copy)]
pub(crate) struct Shape {
    pub(crate) rank: usize,
    pub(crate) size: usize,
    pub(crate) unit: usize,
}

/// With no `input` the call is in place. A buffer that this rank does not use may be anything.
pub(crate) fn steps(
    collective: Collective<'_>,
    Shape { rank, size, unit }: Shape,
    input: Option<Region>,
    output: Region,
) -> Vec<Step> {
    let blocks = |whole: Region, counts: Counts<'_>| {
        counts.blocks(size, unit).into_iter().map(move |block| whole.part(block)).enumerate()
    };
    let own = |whole, counts| blocks(whole, counts).nth(rank).unwrap_or_default().1;
    let native = |reducer| arithmetic(reducer).expect("the backend sends no other reduction here");
    let send = |(peer, buffer)| Step::Send { buffer, peer };
    let recv = |(peer, buffer)| Step::Recv { buffer, peer };
    let whole = input.unwrap_or(output);

    let mut steps = Vec::new();
    match collective {
        Collective::Barrier => {}
        Collective::Broadcast { root } => steps.push(Step::Broadcast { buffer: output, root }),
        Collective::AllReduce { reducer } => {
            steps.push(Step::AllReduce { input: whole, output, arithmetic: native(reducer) })
        }
        Collective::Reduce { reducer, root } => {
            steps.push(Step::Reduce { input: whole, output, arithmetic: native(reducer), root })
        }
        Collective::AllGather { counts: counts @ Counts::Equal(_) } => {
            let input = input.unwrap_or_else(|| own(output, counts));
            steps.push(Step::AllGather { input, output });
        }
        Collective::AllGather { counts } => {
            steps.extend((0..size).map(|peer| send((peer, whole))));
            steps.extend(blocks(output, counts).map(recv));
        }
        Collective::ReduceScatter { reducer, counts: counts @ Counts::Equal(_) } => {
            let output = if input.is_some() { output } else { own(output, counts) };
            steps.push(Step::ReduceScatter { input: whole, output, arithmetic: native(reducer) });
        }
        Collective::ReduceScatter { reducer, counts } => {
            let reduce_to_owner = |(root, input)| Step::Reduce {
                input,
                output: if root == rank { output } else { input },
                arithmetic: native(reducer),
                root,
            };
            steps.extend(blocks(whole, counts).map(reduce_to_owner));
        }
        Collective::Gather { counts, root } => {
            steps.push(send((root, whole)));
            if rank == root {
                steps.extend(blocks(output, counts).map(recv));
            }
        }
        Collective::Scatter { counts, root } => {
            if rank == root {
                steps.extend(blocks(whole, counts).map(send));
            }
            steps.push(recv((root, output)));
        }
        Collective::AllToAll { send: sent, recv: received } => {
            steps.extend(blocks(whole, sent).map(send));
            steps.extend(blocks(output, received).map(recv));
        }
    }
    steps.retain(|step| !is_empty(step));
    steps
}

/// Whether a step moves no bytes. All ranks in such a step can tell, so all leave it out.
pub(crate) fn is_empty(step: &Step) -> bool {
    use Step::*;

    let (Broadcast { buffer: input, .. }
    | Send { buffer: input, .. }
    | Recv { buffer: input, .. }
    | AllReduce { input, .. }
    | Reduce { input, .. }
    | AllGather { input, .. }
    | ReduceScatter { input, .. }) = step;
    input.len == 0
}

/// Whether each rank's result has something of every other's.
pub(crate) fn needs_every_rank(step: &Step) -> bool {
    matches!(step, Step::AllReduce { .. } | Step::AllGather { .. } | Step::ReduceScatter { .. })
}
