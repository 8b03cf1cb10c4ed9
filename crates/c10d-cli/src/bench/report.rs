//! The table, in nccl-tests' columns, or its JSON form. Only rank 0 prints.

use std::io::{self, Write};

use c10d::ProcessGroup;
use serde::Serialize;

use super::measure::Timing;
use super::{Args, Collective, name};

#[derive(Serialize)]
pub(super) struct Row {
    pub(super) size: usize,
    pub(super) count: usize,
    pub(super) out_of_place: Option<Timing>,
    pub(super) in_place: Option<Timing>,
}

#[derive(Serialize)]
pub(super) struct Report {
    collective: String,
    backend: &'static str,
    ranks: usize,
    hosts: usize,
    #[serde(rename = "type")]
    datatype: String,
    redop: Option<String>,
    root: Option<usize>,
    results: Vec<Row>,
    #[serde(skip)]
    style: Style,
}

#[derive(PartialEq, Eq)]
enum Style {
    Silent,
    Table,
    Json,
}

impl Report {
    pub(super) fn begin(pg: &ProcessGroup, args: &Args) -> io::Result<Self> {
        let reduces = matches!(
            args.collective,
            Collective::AllReduce | Collective::Reduce | Collective::ReduceScatter
        );
        let report = Self {
            collective: name(&args.collective),
            backend: pg.backend(),
            ranks: pg.world_size(),
            hosts: pg.topology().host_count(),
            datatype: name(&args.datatype),
            redop: reduces.then(|| name(&args.op)),
            root: args.root,
            results: Vec::new(),
            style: match (pg.rank(), args.json) {
                (0, true) => Style::Json,
                (0, false) => Style::Table,
                _ => Style::Silent,
            },
        };
        if report.style == Style::Table {
            let Self { collective, backend, ranks, hosts, .. } = &report;
            let mut out = io::stdout().lock();
            let columns = |names: [&str; 4]| {
                format!("{:>11} {:>7} {:>7} {:>6}", names[0], names[1], names[2], names[3])
            };
            writeln!(out, "# {collective} on {backend}; ranks: {ranks}, hosts: {hosts}\n#")?;
            writeln!(out, "#{:47}{:^35}{:^34}", "", "out-of-place", "in-place")?;
            let names = columns(["time", "algbw", "busbw", "#wrong"]);
            writeln!(
                out,
                "#{:>11} {:>12} {:>9} {:>6} {:>5}{names} {names}",
                "size", "count", "type", "redop", "root"
            )?;
            let units = columns(["(us)", "(GB/s)", "(GB/s)", ""]);
            writeln!(
                out,
                "#{:>11} {:>12} {:22}{units} {}",
                "(B)",
                "(elements)",
                "",
                units.trim_end()
            )?;
        }
        Ok(report)
    }

    pub(super) fn add(&mut self, row: Row) -> io::Result<()> {
        if self.style == Style::Table {
            let cells = |timing: Option<Timing>| match timing {
                Some(Timing { time_us, algbw, busbw, wrong, .. }) => {
                    format!("{time_us:>11.2} {algbw:>7.2} {busbw:>7.2} {wrong:>6}")
                }
                None => format!("{0:>11} {0:>7} {0:>7} {0:>6}", "N/A"),
            };
            let redop = self.redop.as_deref().unwrap_or("none");
            let root = self.root.map_or(-1, |root| root as i64);
            let out_of_place = cells(row.out_of_place);
            let in_place = cells(row.in_place);
            writeln!(
                io::stdout(),
                "{:>12} {:>12} {:>9} {redop:>6} {root:>5}{out_of_place} {in_place}",
                row.size,
                row.count,
                self.datatype
            )?;
        }
        self.results.push(row);
        Ok(())
    }

    /// Prints a second table, of the rows that were also timed on NCCL alone.
    fn compare_with_nccl(&self) -> io::Result<()> {
        let mut has_heading = false;
        for row in &self.results {
            let Some(Timing { time_us, nccl_time_us: Some(alone), .. }) =
                row.out_of_place.or(row.in_place)
            else {
                continue;
            };
            let mut out = io::stdout().lock();
            if !std::mem::replace(&mut has_heading, true) {
                writeln!(
                    out,
                    "#\n#{:>11} {:>11} {:>11} {:>9}",
                    "size (B)", "c10d (us)", "NCCL (us)", "overhead"
                )?;
            }
            let overhead = (time_us / alone - 1.0) * 100.0;
            writeln!(out, "#{:>11} {time_us:>11.2} {alone:>11.2} {overhead:>+8.1}%", row.size)?;
        }
        Ok(())
    }

    /// Returns the number of wrong elements.
    pub(super) fn end(self) -> io::Result<u64> {
        let timings: Vec<Timing> = self
            .results
            .iter()
            .flat_map(|row| [row.out_of_place, row.in_place])
            .flatten()
            .collect();
        let wrong = timings.iter().map(|timing| timing.wrong).sum();
        let busbw = timings.iter().map(|timing| timing.busbw).sum::<f64>() / timings.len() as f64;
        match self.style {
            Style::Silent => {}
            Style::Table => {
                writeln!(
                    io::stdout(),
                    "# Wrong elements    : {wrong}\n# Avg bus bandwidth : {busbw:.2}"
                )?;
                self.compare_with_nccl()?;
            }
            Style::Json => writeln!(io::stdout(), "{}", serde_json::to_string_pretty(&self)?)?,
        }
        Ok(wrong)
    }
}
