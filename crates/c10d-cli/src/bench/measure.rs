//! The timing method: the median, over batches, of the slowest rank's mean time per call.

use std::time::{Duration, Instant};

use c10d::{ProcessGroup, ReduceOp};
use serde::Serialize;

use super::Args;
use super::workload::{Number, Workload};

const BATCHES: usize = 7;
const BATCH_TIME: Duration = Duration::from_millis(10);
const MOST_CALLS: u32 = 10_000;

/// The time is in microseconds, and the bandwidths are in decimal gigabytes a second.
#[derive(Clone, Copy, Serialize)]
pub(super) struct Timing {
    pub(super) time_us: f64,
    pub(super) algbw: f64,
    pub(super) busbw: f64,
    pub(super) wrong: u64,
    /// The time of the same call made straight to NCCL.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) nccl_time_us: Option<f64>,
}

impl Timing {
    /// It adds up the `wrong` elements of all ranks.
    pub(super) fn new<T: Number>(
        pg: &ProcessGroup,
        workload: &Workload<'_, T>,
        seconds: f64,
        wrong: u64,
    ) -> c10d::Result<Self> {
        let algbw = workload.bytes() as f64 / seconds / 1e9;
        Ok(Self {
            time_us: seconds * 1e6,
            algbw,
            busbw: algbw * workload.bus_factor(),
            wrong: pg.all_reduce_value(wrong, ReduceOp::Sum)?,
            nccl_time_us: None,
        })
    }
}

/// The seconds that a call takes. `batch` makes a number of calls, and tells how long they took.
pub(super) fn median(
    pg: &ProcessGroup,
    args: &Args,
    mut batch: impl FnMut(u32) -> anyhow::Result<Duration>,
) -> anyhow::Result<f64> {
    let mut mean = |calls: u32| -> anyhow::Result<f64> {
        let own = batch(calls)?.as_secs_f64() / f64::from(calls);
        Ok(pg.all_reduce_value(own, ReduceOp::Max)?)
    };
    if args.warmup_iters > 0 {
        mean(args.warmup_iters)?;
    }
    let calls = match args.iters {
        Some(calls) => calls,
        None => ((BATCH_TIME.as_secs_f64() / mean(2)?) as u32).clamp(2, MOST_CALLS),
    };
    let mut means = (0..BATCHES).map(|_| mean(calls)).collect::<anyhow::Result<Vec<f64>>>()?;
    means.sort_by(f64::total_cmp);
    Ok(means[BATCHES / 2])
}

/// Times a workload in host memory, and checks the last call of each batch.
pub(super) fn timing<T: Number>(
    pg: &ProcessGroup,
    workload: &mut Workload<'_, T>,
    in_place: bool,
    args: &Args,
) -> anyhow::Result<Timing> {
    let mut wrong = 0;
    let seconds = median(pg, args, |calls| {
        workload.erase();
        pg.barrier()?;
        let mut total = Duration::ZERO;
        for _ in 0..calls {
            workload.prepare(in_place);
            let started = Instant::now();
            workload.call(in_place)?;
            total += started.elapsed();
        }
        // Checking would take the CPU from a rank that is still in its last call.
        pg.barrier()?;
        wrong += workload.count_wrong(in_place);
        Ok(total)
    })?;
    Ok(Timing::new(pg, workload, seconds, wrong)?)
}
