//! All that the backend needs of CUDA and NCCL.

#![allow(unsafe_code)]

use std::fmt;
use std::ops::Range;
use std::sync::atomic::AtomicUsize;

use c10d_core::topology::LocalDevice;
use c10d_core::{ReduceOp, Result};
use c10d_kernels::DType;

pub type UniqueId = [u8; 128];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Stream(pub usize);

impl Stream {
    /// CUDA's per-thread default stream: one handle that means a different stream on each thread.
    pub const PER_THREAD: Self = Self(2);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Event(pub usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Comm(pub usize);

/// A rank's place in a split.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Part {
    pub color: usize,
    pub rank: usize,
}

/// Bytes of device memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Region {
    pub address: usize,
    pub len: usize,
}

impl Region {
    pub(crate) fn part(self, range: Range<usize>) -> Self {
        assert!(range.end <= self.len);
        Self { address: self.address + range.start, len: range.len() }
    }
}

/// A type and an operator that NCCL has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Arithmetic {
    pub dtype: DType,
    pub op: ReduceOp,
}

/// One of NCCL's operations. None has an empty input.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Broadcast {
        buffer: Region,
        root: usize,
    },
    AllReduce {
        input: Region,
        output: Region,
        arithmetic: Arithmetic,
    },
    /// Only the root's output is used.
    Reduce {
        input: Region,
        output: Region,
        arithmetic: Arithmetic,
        root: usize,
    },
    AllGather {
        input: Region,
        output: Region,
    },
    ReduceScatter {
        input: Region,
        output: Region,
        arithmetic: Arithmetic,
    },
    Send {
        buffer: Region,
        peer: usize,
    },
    Recv {
        buffer: Region,
        peer: usize,
    },
}

/// One rank's GPU.
///
/// # Safety
///
/// The handles given to an unsafe method must be live ones of the selected device, and its regions
/// must stay allocated until their stream has passed the work. Only one thread at a time may use
/// a communicator.
#[allow(clippy::missing_safety_doc, reason = "the trait states it for all")]
pub trait Gpu: fmt::Debug + Send + Sync {
    /// The devices that this process can see.
    fn devices(&self) -> Result<Vec<LocalDevice>>;
    /// What tells a device from all others, in any process.
    fn uuid(&self, ordinal: usize) -> Option<u128>;
    /// What is known to be wrong with this NCCL, for people to read.
    fn caveat(&self) -> Option<String>;
    fn unique_id(&self) -> Result<UniqueId>;
    /// Picks the device that all methods below use. It is called once.
    fn select(&self, ordinal: usize) -> Result<()>;

    /// The device's context, which is the same for all its users in this process.
    fn context(&self) -> usize;
    /// Makes the device's context current on the calling thread, unless the thread has a context.
    fn adopt_thread(&self) -> Result<()>;

    /// Starts to form a communicator.
    fn open(&self, id: &UniqueId, rank: usize, size: usize) -> Result<Comm>;
    /// Starts to divide a communicator; all its ranks must. The handle of this rank's part appears in
    /// `child`, which must stay in place until the communicator is ready again, or aborted.
    unsafe fn split(&self, comm: Comm, part: Option<Part>, child: &AtomicUsize) -> Result<()>;
    /// Whether the host's part of the communicator's last operation is over; or NCCL's error.
    unsafe fn is_ready(&self, comm: Comm) -> Result<bool>;
    /// Starts to put the steps on a stream, to run all at once.
    unsafe fn submit(&self, comm: Comm, steps: &[Step], stream: Stream) -> Result<()>;
    /// Starts to flush the communicator.
    unsafe fn finalize(&self, comm: Comm) -> Result<()>;
    /// Frees a communicator that was flushed. It blocks until the network has taken all that was
    /// sent, and the host's other ranks have flushed theirs.
    unsafe fn destroy(&self, comm: Comm) -> Result<()>;
    /// Ends the communicator's work on the device, and frees the communicator.
    unsafe fn abort(&self, comm: Comm) -> Result<()>;

    fn create_stream(&self) -> Result<Stream>;
    unsafe fn destroy_stream(&self, stream: Stream) -> Result<()>;
    /// Whether work on the stream would go into a graph, or break one that is being captured.
    unsafe fn is_capturing(&self, stream: Stream) -> Result<bool>;
    /// A new event, which happens when the stream has done all that it has now.
    unsafe fn record(&self, stream: Stream) -> Result<Event>;
    unsafe fn has_happened(&self, event: Event) -> Result<bool>;
    unsafe fn make_wait(&self, stream: Stream, event: Event) -> Result<()>;
    unsafe fn destroy_event(&self, event: Event) -> Result<()>;

    /// Takes effect in the stream's order.
    unsafe fn allocate(&self, len: usize, stream: Stream) -> Result<Region>;
    /// Takes effect in the stream's order.
    unsafe fn free(&self, region: Region, stream: Stream) -> Result<()>;
    /// Waits for the stream, and for the copy.
    unsafe fn upload(&self, from: &[u8], to: Region, stream: Stream) -> Result<()>;
    /// Waits for the stream, and for the copy.
    unsafe fn download(&self, from: Region, to: &mut [u8], stream: Stream) -> Result<()>;
}
