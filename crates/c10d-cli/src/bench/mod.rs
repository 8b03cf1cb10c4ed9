//! `c10d bench`: the flags, and the loop over sizes.

#[cfg_attr(not(feature = "nccl"), path = "no_device.rs")]
mod device;
mod measure;
mod report;
#[cfg(feature = "gloo")]
pub(crate) mod tune;
mod workload;

use std::env;
use std::process::ExitCode;

use anyhow::ensure;
use c10d::{ProcessGroup, ReduceOp, bf16, f16};
use c10d_sys::cpus::{self, Cpus};
use clap::ValueEnum;

use self::device::{Device, OnDevice};
use self::report::{Report, Row};
use self::workload::{Number, Workload};
use crate::run;
use c10d_core::size::parse_size;

#[derive(clap::Parser)]
pub(crate) struct Args {
    #[arg(value_enum)]
    collective: Collective,

    /// Start this many ranks. Without it, join the job of the launcher that started this process
    #[arg(short = 'n', long = "nproc-per-node", value_name = "N", value_parser = run::parse_ranks)]
    ranks: Option<usize>,

    /// The smallest size of the full buffer, such as 8, 64K or 16M
    #[arg(short = 'b', long, value_name = "SIZE", default_value = "8", value_parser = parse_size)]
    minbytes: usize,

    /// The largest size
    #[arg(short = 'e', long, value_name = "SIZE", default_value = "128M", value_parser = parse_size)]
    maxbytes: usize,

    /// Multiply the size by this from row to row
    #[arg(short = 'f', long, value_name = "FACTOR", default_value = "2", value_parser = clap::value_parser!(u32).range(2..))]
    stepfactor: u32,

    /// Add this to the size instead
    #[arg(short = 'i', long, value_name = "SIZE", value_parser = parse_size, conflicts_with = "stepfactor")]
    stepbytes: Option<usize>,

    /// Timed calls per batch [default: as many as take about 10 ms]
    #[arg(long, value_name = "CALLS", value_parser = clap::value_parser!(u32).range(1..))]
    iters: Option<u32>,

    /// Untimed calls before the first batch of each row
    #[arg(short = 'w', long, alias = "warmup_iters", value_name = "CALLS", default_value = "2")]
    warmup_iters: u32,

    #[arg(short = 'd', long, value_enum, default_value = "float")]
    datatype: Datatype,

    #[arg(short = 'o', long, value_enum, default_value = "sum")]
    op: Operator,

    /// The root rank [default: each in turn]
    #[arg(short = 'r', long)]
    root: Option<usize>,

    /// Time only this form of a collective that has both
    #[arg(long, value_enum)]
    only: Option<Form>,

    /// Use `SharedBuffer`s instead of ordinary memory
    #[arg(long)]
    shared: bool,

    /// Use buffers on the GPU, with the nccl backend. An all-reduce is also timed on NCCL alone
    #[arg(long, conflicts_with = "shared")]
    device: bool,

    /// Print one JSON document instead of the table
    #[arg(long)]
    json: bool,

    /// Set for the ranks that `-n` starts.
    #[arg(long, hide = true)]
    launched: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
#[value(rename_all = "snake_case")]
enum Collective {
    AllReduce,
    Broadcast,
    Reduce,
    AllGather,
    ReduceScatter,
    #[value(alias = "alltoall")]
    AllToAll,
    Gather,
    Scatter,
    /// Every rank sends to the next
    #[value(alias = "sendrecv")]
    SendRecv,
    /// Every even rank sends to the next, which then answers
    PingPong,
    Barrier,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Form {
    InPlace,
    OutOfPlace,
}

#[derive(Clone, Copy, ValueEnum)]
enum Datatype {
    #[value(alias = "i8")]
    Int8,
    #[value(alias = "u8")]
    Uint8,
    #[value(alias = "i32")]
    Int32,
    #[value(alias = "u32")]
    Uint32,
    #[value(alias = "i64")]
    Int64,
    #[value(alias = "u64")]
    Uint64,
    #[value(alias = "f16")]
    Half,
    #[value(alias = "bf16")]
    Bfloat16,
    #[value(alias = "f32")]
    Float,
    #[value(alias = "f64")]
    Double,
}

#[derive(Clone, Copy, ValueEnum)]
enum Operator {
    Sum,
    Prod,
    Min,
    Max,
    Avg,
}

impl From<Operator> for ReduceOp {
    fn from(operator: Operator) -> Self {
        match operator {
            Operator::Sum => Self::Sum,
            Operator::Prod => Self::Product,
            Operator::Min => Self::Min,
            Operator::Max => Self::Max,
            Operator::Avg => Self::Avg,
        }
    }
}

fn name(value: &impl ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}

pub(crate) fn main(args: &Args) -> anyhow::Result<ExitCode> {
    ensure!(args.minbytes <= args.maxbytes, "the smallest size (-b) is above the largest (-e)");
    ensure!(args.stepbytes != Some(0), "the step (-i) must not be 0");
    if let Some(ranks) = args.ranks.filter(|_| !args.launched) {
        return launch(ranks);
    }
    let pg = c10d::init()?;
    ensure!(
        args.root.is_none_or(|root| root < pg.world_size()),
        "the root (-r) must be less than {}",
        pg.world_size()
    );
    ensure!(
        args.collective != Collective::PingPong || pg.world_size() % 2 == 0,
        "ping_pong needs an even number of ranks"
    );
    // NCCL's threads need CPUs of their own.
    if args.launched && !args.device {
        pin(&pg)?;
    }
    let wrong = match args.datatype {
        Datatype::Int8 => sweep::<i8>(&pg, args),
        Datatype::Uint8 => sweep::<u8>(&pg, args),
        Datatype::Int32 => sweep::<i32>(&pg, args),
        Datatype::Uint32 => sweep::<u32>(&pg, args),
        Datatype::Int64 => sweep::<i64>(&pg, args),
        Datatype::Uint64 => sweep::<u64>(&pg, args),
        Datatype::Half => sweep::<f16>(&pg, args),
        Datatype::Bfloat16 => sweep::<bf16>(&pg, args),
        Datatype::Float => sweep::<f32>(&pg, args),
        Datatype::Double => sweep::<f64>(&pg, args),
    }?;
    pg.close()?;
    ensure!(wrong == 0, "{wrong} elements were wrong");
    Ok(ExitCode::SUCCESS)
}

/// Runs this same command as a job of `ranks` on this host.
fn launch(ranks: usize) -> anyhow::Result<ExitCode> {
    let mut command = vec![env::current_exe()?.into_os_string()];
    command.extend(env::args_os().skip(1));
    command.push("--launched".into());
    run::main(run::Args::local(ranks, command.into_iter()))
}

/// Gives each rank a CPU of its own if there are enough, as `mpirun` does.
fn pin(pg: &ProcessGroup) -> std::io::Result<()> {
    let cpus = cpus::allowed()?;
    if cpus.len() < pg.world_size() { Ok(()) } else { Cpus::from_iter([cpus[pg.rank()]]).bind() }
}

/// Measures every size, and returns the number of wrong elements.
fn sweep<T: Number + OnDevice>(pg: &ProcessGroup, args: &Args) -> anyhow::Result<u64> {
    let next = |&size: &usize| {
        let next = match args.stepbytes {
            Some(step) => size.checked_add(step)?,
            None => size.checked_mul(args.stepfactor as usize)?,
        };
        Some(next.max(size + 1))
    };
    let sizes =
        std::iter::successors(Some(args.minbytes), next).take_while(|&size| size <= args.maxbytes);
    let most_rows = if args.collective == Collective::Barrier { 1 } else { usize::MAX };
    let mut device = args.device.then(|| Device::open(pg, args)).transpose()?;
    let mut report = Report::begin(pg, args)?;
    for size in sizes.take(most_rows) {
        let mut workload = Workload::<T>::new(pg, args, size)?;
        let mut time = |in_place: bool| {
            let is_wanted = args.only.is_none_or(|form| {
                (form == Form::InPlace) == in_place || !workload.has_form(!in_place)
            });
            if !is_wanted || !workload.has_form(in_place) {
                return Ok(None);
            }
            match &mut device {
                Some(device) => device.timing(pg, &mut workload, in_place, args).map(Some),
                None => measure::timing(pg, &mut workload, in_place, args).map(Some),
            }
        };
        let out_of_place = time(false)?;
        let in_place = time(true)?;
        report.add(Row {
            size: workload.bytes(),
            count: workload.block(),
            out_of_place,
            in_place,
        })?;
    }
    device.map_or(Ok(()), Device::close)?;
    Ok(report.end()?)
}
