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
}

pub(super) fn timing<T: Number>(
    pg: &ProcessGroup,
    workload: &mut Workload<'_, T>,
    in_place: bool,
    args: &Args,
) -> c10d::Result<Timing> {
    let mut wrong = [0];
    let mut batch = |calls: u32| {
        workload.erase();
        pg.barrier()?;
        let mut total = Duration::ZERO;
        for _ in 0..calls {
            workload.prepare(in_place);
            let started = Instant::now();
            workload.call(in_place)?;
            total += started.elapsed();
        }
        let mut mean = [total.as_secs_f64() / f64::from(calls)];
        pg.all_reduce(&mut mean, ReduceOp::Max)?;
        wrong[0] += workload.count_wrong(in_place);
        c10d::Result::Ok(mean[0])
    };

    if args.warmup_iters > 0 {
        batch(args.warmup_iters)?;
    }
    let calls = match args.iters {
        Some(calls) => calls,
        None => ((BATCH_TIME.as_secs_f64() / batch(2)?) as u32).clamp(2, MOST_CALLS),
    };
    let mut means = (0..BATCHES).map(|_| batch(calls)).collect::<c10d::Result<Vec<f64>>>()?;
    means.sort_by(f64::total_cmp);
    let seconds = means[BATCHES / 2];

    pg.all_reduce(&mut wrong, ReduceOp::Sum)?;
    let algbw = workload.bytes() as f64 / seconds / 1e9;
    Ok(Timing {
        time_us: seconds * 1e6,
        algbw,
        busbw: algbw * workload.bus_factor(),
        wrong: wrong[0],
    })
}
