//! `--device`: buffers on a GPU, timed as nccl-tests does. A batch queues all its calls, and then waits
//! once for the stream.

use std::sync::Arc;
use std::time::Instant;

use anyhow::ensure;
use c10d::ProcessGroup;
use c10d::nccl::cudarc::driver::{CudaContext, CudaSlice, CudaStream, DeviceRepr};
use c10d::nccl::{device, device_ref};
use c10d_bootstrap::launch;
use c10d_nccl::Bare;

use super::measure::{Timing, median};
use super::workload::{Number, Workload};
use super::{Args, Collective};

pub(super) trait OnDevice: DeviceRepr + bytemuck::AnyBitPattern {}

impl<T: DeviceRepr + bytemuck::AnyBitPattern> OnDevice for T {}

pub(super) struct Device {
    stream: Arc<CudaStream>,
    /// Only an all-reduce is compared with it. What the backend adds is the same for every call.
    bare: Option<Bare>,
}

impl Device {
    pub(super) fn open(pg: &ProcessGroup, args: &Args) -> anyhow::Result<Self> {
        ensure!(pg.backend() == "nccl", "--device needs C10D_BACKEND=nccl");
        let ordinal = pg.topology().ranks()[pg.rank()].devices[0].ordinal;
        let library = launch::path("C10D_NCCL_LIBRARY");
        let bare =
            (args.collective == Collective::AllReduce).then(|| Bare::open(pg, library.as_deref()));
        Ok(Self { stream: CudaContext::new(ordinal)?.new_stream()?, bare: bare.transpose()? })
    }

    pub(super) fn timing<T: Number + OnDevice>(
        &mut self,
        pg: &ProcessGroup,
        workload: &mut Workload<'_, T>,
        in_place: bool,
        args: &Args,
    ) -> anyhow::Result<Timing> {
        let stream = &self.stream;
        workload.erase();
        workload.prepare(in_place);
        let (read, written) = workload.lengths(in_place);
        let input: CudaSlice<T> = stream.clone_htod(&workload.input[..read])?;
        let mut output: CudaSlice<T> = stream.clone_htod(&workload.output[..written])?;
        let call = workload.next_call(in_place);

        // Only the first call is checked, since the later ones in place work on its result.
        call.make(&device_ref(&input), &mut device(&mut output))?;
        stream.memcpy_dtoh(&output, &mut workload.output[..written])?;
        stream.synchronize()?;
        let wrong = workload.count_wrong(in_place);

        let (input, mut output) = (device_ref(&input), device(&mut output));
        let time = |queue: &mut dyn FnMut(u32) -> c10d::Result<()>| {
            median(pg, args, |calls| {
                pg.barrier()?;
                let started = Instant::now();
                queue(calls)?;
                stream.synchronize()?;
                Ok(started.elapsed())
            })
        };
        let seconds =
            time(&mut |calls| (0..calls).try_for_each(|_| call.make(&input, &mut output)))?;
        let mut timing = Timing::new(pg, workload, seconds, wrong)?;
        if let Some(bare) = &mut self.bare {
            let input = (!in_place).then_some(&input);
            let seconds =
                time(&mut |calls| bare.all_reduce(input, &mut output, args.op.into(), calls))?;
            timing.nccl_time_us = Some(seconds * 1e6);
        }
        Ok(timing)
    }

    pub(super) fn close(self) -> c10d::Result<()> {
        self.bare.map_or(Ok(()), Bare::close)
    }
}
