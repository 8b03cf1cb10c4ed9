//! NCCL with nothing of ours around it: the yardstick of `c10d bench`.

use std::path::Path;

use c10d_core::{Error, ProcessGroup, ReduceOp, Reducible, Result};
use c10d_kernels::{DType, Reducer};

use super::{Cuda, Nccl, check_driver};
use crate::buffer::{DeviceMut, DeviceRef, Slice, SliceMut};
use crate::gpu::{Comm, Gpu, Step};
use crate::plan;

/// A blocking communicator, as nccl-tests use. It has no deadlines.
#[derive(Debug)]
pub struct Bare {
    cuda: Cuda,
    comm: Comm,
}

#[allow(clippy::missing_errors_doc, reason = "only the benchmark calls it")]
impl Bare {
    /// Forms a communicator of the ranks and the devices of `pg`. All its ranks call this.
    pub fn open(pg: &ProcessGroup, library: Option<&Path>) -> Result<Self> {
        let nccl = Nccl::load(library).map_err(Error::unavailable)?;
        let cuda = Cuda::new(check_driver().map_err(Error::unavailable)?, nccl);
        cuda.select(pg.topology().ranks()[pg.rank()].devices[0].ordinal)?;
        let mut id = if pg.rank() == 0 { cuda.unique_id()? } else { [0; _] };
        pg.broadcast(&mut id, 0)?;
        let comm = cuda.on_device(|_| cuda.nccl.open(&id, pg.rank(), pg.world_size(), true))?;
        Ok(Self { cuda, comm })
    }

    /// Queues an all-reduce on the buffers' stream, `times` over. With no `input` it is in place.
    pub fn all_reduce<T: Reducible, I: Slice<T>, O: SliceMut<T>>(
        &mut self,
        input: Option<&DeviceRef<'_, T, I>>,
        output: &mut DeviceMut<'_, T, O>,
        op: ReduceOp,
        times: u32,
    ) -> Result<()> {
        let (output, stream) = output.raw.locate();
        let (input, input_stream) = input.map_or((output, stream), |input| input.raw.locate());
        if (input.len, input_stream) != (output.len, stream) {
            return Err(Error::invalid_argument("the buffers differ in length or in stream"));
        }
        let reducer = Reducer::new(DType::of::<T::ReducedAs>(), op, 1);
        let arithmetic = reducer
            .and_then(plan::arithmetic)
            .ok_or_else(|| Error::unsupported(format!("NCCL has no {op} of this type")))?;
        let steps = [Step::AllReduce { input, output, arithmetic }];
        // SAFETY: `self` owns the communicator, and cudarc frees the slices in their stream's order.
        let submit = |_| unsafe { self.cuda.nccl.submit(self.comm, &steps, stream) };
        self.cuda.on_device(|_| (0..times).try_for_each(submit))
    }

    /// Waits for the host's other ranks to call it too, so it is not left to a drop.
    pub fn close(self) -> Result<()> {
        // SAFETY: `self` owns the communicator, which flushes itself because it is blocking.
        unsafe { self.cuda.destroy(self.comm) }
    }
}
