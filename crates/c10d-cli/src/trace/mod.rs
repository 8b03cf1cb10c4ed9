//! `c10d trace`: reading the flight records in a directory.

mod analysis;
mod chrome;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufWriter, Read, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, ensure};
use c10d_core::log::record::FlightRecord;
use c10d_sys::wait_notice::printable;

/// Far above what 2,000 calls take, so that a stray large file is not loaded.
const SIZE_LIMIT: u64 = 256 << 20;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The directory that C10D_TRACE_DIR named, with the files of all hosts copied into it
    directory: PathBuf,

    /// Also write a timeline for Perfetto or chrome://tracing
    #[arg(long, value_name = "FILE")]
    chrome: Option<PathBuf>,
}

/// The latest record of each rank of one job.
type Job = BTreeMap<usize, FlightRecord>;

pub(crate) fn main(args: &Args) -> anyhow::Result<ExitCode> {
    let jobs = load(&args.directory)
        .with_context(|| format!("cannot read {}", args.directory.display()))?;
    ensure!(
        !jobs.is_empty(),
        "there is no flight record in {}; run the job with C10D_TRACE_DIR set",
        args.directory.display()
    );
    let report =
        |job| Vec::from_iter(analysis::report(job).iter().map(|line| printable(line))).join("\n");
    let reports = Vec::from_iter(jobs.iter().map(report));
    writeln!(io::stdout(), "{}", reports.join("\n\n"))?;

    if let Some(path) = &args.chrome {
        ensure!(
            read(path).is_err(),
            "{} is a flight record; choose another file for the timeline",
            path.display()
        );
        let write = || {
            let mut file = BufWriter::new(File::create(path)?);
            serde_json::to_writer(&mut file, &chrome::timeline(&jobs))?;
            file.flush()
        };
        write().with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(ExitCode::SUCCESS)
}

/// The jobs that left records, oldest first. Any other file is named and skipped.
fn load(directory: &Path) -> io::Result<Vec<Job>> {
    let mut paths =
        fs::read_dir(directory)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    paths.sort();
    let mut jobs = BTreeMap::<String, Job>::new();
    for path in paths {
        match read(&path) {
            Ok(record) => {
                let job = jobs.entry(record.job.clone()).or_default();
                if job.get(&record.rank).is_none_or(|known| known.written_ns < record.written_ns) {
                    job.insert(record.rank, record);
                }
            }
            Err(reason) => eprintln!("c10d: skipping {}: {reason}", path.display()),
        }
    }
    let mut jobs: Vec<Job> = jobs.into_values().collect();
    jobs.sort_by_key(|job| job.values().map(|record| record.written_ns).max());
    Ok(jobs)
}

fn read(path: &Path) -> Result<FlightRecord, String> {
    let metadata = fs::metadata(path).map_err(|error| error.to_string())?;
    if !metadata.is_file() || metadata.len() > SIZE_LIMIT {
        return Err("it is not a c10d flight record".into());
    }
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(SIZE_LIMIT).read_to_end(&mut bytes))
        .map_err(|error| error.to_string())?;
    FlightRecord::parse(&bytes)
}
