//! Tables, and their places in `docs/performance.md`.

use std::fs;

use anyhow::{Context, Result};

use super::median;

const PAGE: &str = "docs/performance.md";

pub(super) type Size = (&'static str, usize);

pub(super) const SIZES: [Size; 6] = [
    ("8 B", 8),
    ("1 KiB", 1 << 10),
    ("64 KiB", 64 << 10),
    ("1 MiB", 1 << 20),
    ("16 MiB", 16 << 20),
    ("128 MiB", 128 << 20),
];

/// A contestant's microseconds at each size.
pub(super) struct Series {
    pub(super) name: String,
    pub(super) times: Vec<f64>,
}

impl Series {
    /// The medians of rounds that each have a time for every size.
    pub(super) fn of_rounds(name: String, rounds: &[Vec<f64>]) -> Self {
        let column = |index: usize| median(rounds.iter().map(|times| times[index]).collect());
        Self { name, times: (0..rounds[0].len()).map(column).collect() }
    }

    /// At each size, the fastest peer's time over this one's.
    pub(super) fn lead_over(&self, peers: &[Self]) -> Vec<f64> {
        let best =
            |index: usize| peers.iter().map(|peer| peer.times[index]).fold(f64::MAX, f64::min);
        self.times.iter().enumerate().map(|(index, time)| best(index) / time).collect()
    }
}

/// Markdown, which is printed as it grows.
#[derive(Default)]
pub(super) struct Table {
    text: String,
    columns: usize,
    /// The file name and the SVG of the plot that goes with the table.
    pub(super) plot: Option<(&'static str, String)>,
}

impl Table {
    pub(super) fn new(headings: &[&str]) -> Self {
        let mut table = Self { columns: headings.len(), ..Self::default() };
        println!();
        table.row(headings);
        table.line(&format!("{}|", "|---".repeat(headings.len())));
        table
    }

    pub(super) fn of_sizes(sizes: &[Size]) -> Self {
        let names = sizes.iter().map(|&(name, _)| name);
        Self::new(&["Work", ""].into_iter().chain(names).chain(["Mean"]).collect::<Vec<_>>())
    }

    /// A table of the rows that a benchmark program has printed.
    pub(super) fn printed(output: &str, headings: &[&str]) -> Self {
        let mut table = Self::new(headings);
        for line in output.lines().filter(|line| line.starts_with('|')) {
            table.line(line);
        }
        table
    }

    fn line(&mut self, line: &str) {
        println!("{line}");
        self.text += &format!("{line}\n");
    }

    pub(super) fn row(&mut self, cells: &[impl AsRef<str>]) {
        let cell = |index: usize| cells.get(index).map_or("", AsRef::as_ref);
        self.line(&format!("| {} |", (0..self.columns).map(cell).collect::<Vec<_>>().join(" | ")));
    }

    /// A row for each series, and for each list of ratios one that ends in their geometric mean.
    pub(super) fn add(&mut self, work: &str, series: &[Series], ratios: &[(&str, Vec<f64>)]) {
        for (index, Series { name, times }) in series.iter().enumerate() {
            let label = if index == 0 { work } else { "" };
            let mut cells = vec![label.to_owned(), name.clone()];
            cells.extend(times.iter().copied().map(figure));
            self.row(&cells);
        }
        for (name, ratios) in ratios {
            let mean = ratios.iter().product::<f64>().powf(1.0 / ratios.len() as f64);
            let mut cells = vec![String::new(), format!("**{name}**")];
            cells.extend(ratios.iter().map(|&ratio| format!("**{}**", figure(ratio))));
            cells.resize(self.columns - 1, String::new());
            cells.push(format!("**{}**", figure(mean)));
            self.row(&cells);
        }
    }

    /// Replaces what stands between the page's two markers for `suite`.
    pub(super) fn publish(&self, suite: &str) -> Result<()> {
        let page = fs::read_to_string(PAGE)?;
        let marker = format!("<!-- {suite} -->\n");
        let (before, after) = (page.split_once(&marker))
            .and_then(|(before, rest)| Some((before, rest.split_once(&marker)?.1)))
            .with_context(|| format!("{PAGE} lacks a pair of {marker}"))?;
        fs::write(PAGE, format!("{before}{marker}\n{}\n{marker}{after}", self.text))?;
        if let Some((name, plot)) = &self.plot {
            fs::write(format!("docs/{name}"), plot)?;
        }
        Ok(())
    }
}

/// Three significant digits, or all that stand before the point.
pub(super) fn figure(value: f64) -> String {
    let decimals = if value < 10.0 { 2 } else { usize::from(value < 100.0) };
    format!("{value:.decimals$}")
}
