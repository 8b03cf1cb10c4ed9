//! The names of calls.

use std::fmt;

use serde::{Deserialize, Serialize};

macro_rules! operations {
    ($($variant:ident $name:literal),* $(,)?) => {
        /// A call as its caller named it. In-place and out-of-place forms count as one.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
        pub enum Op {
            $($variant),*
        }

        impl Op {
            pub(super) const ALL: &[Op] = &[$(Op::$variant),*];

            pub fn name(self) -> &'static str {
                match self {
                    $(Op::$variant => $name),*
                }
            }
        }
    };
}

operations! {
    Barrier "barrier", Broadcast "broadcast", AllReduce "all_reduce", Reduce "reduce",
    AllGather "all_gather", AllGatherV "all_gather_v", Gather "gather", GatherV "gather_v",
    Scatter "scatter", ScatterV "scatter_v", ReduceScatter "reduce_scatter", ReduceScatterV "reduce_scatter_v",
    AllToAll "all_to_all", AllToAllV "all_to_all_v",
    BroadcastObject "broadcast_object", AllGatherObject "all_gather_object", GatherObject "gather_object",
    Send "send", Recv "recv", SendRecv "send_recv", Batch "batch", Isend "isend", Irecv "irecv",
    SendObject "send_object", RecvObject "recv_object",
    Init "init", Split "split", NewGroup "new_group", Shrink "shrink",
    Enqueue "enqueue", Synchronize "synchronize", Abort "abort", Close "close",
    Wait "wait", WriteTrace "write_trace",
    Admit "admit", Step "step", Finish "finish",
    Scan "scan", ExclusiveScan "exclusive_scan", AllReduceWith "all_reduce_with",
    AllGatherVec "all_gather_vec", GatherVec "gather_vec",
    Probe "probe", RecvVec "recv_vec", IsendObject "isend_object", IrecvObject "irecv_object",
}

impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// A call, as far as another rank can identify it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CallId {
    pub op: Op,
    /// Collectives are numbered from 1 in each group; other calls have no number.
    pub seq: Option<u64>,
}

impl CallId {
    /// Whether this is the step in which a new group's members connect to each other.
    pub fn forms_group(self) -> bool {
        self.seq.is_none() && matches!(self.op, Op::Init | Op::Split | Op::NewGroup | Op::Shrink)
    }
}

impl From<Op> for CallId {
    fn from(op: Op) -> Self {
        Self { op, seq: None }
    }
}

impl fmt::Display for CallId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.seq {
            Some(seq) => write!(f, "{} (call {seq})", self.op),
            None => self.op.fmt(f),
        }
    }
}
