//! `torch.distributed`, called from Python.

use std::path::Path;

use anyhow::Result;

use super::Args;
use super::report::{SIZES, Series, Table, figure};
use crate::shell::{command, output};
use crate::{python, wheel};

/// As in "PyTorch 2.14.1".
pub(super) fn version() -> Result<String> {
    let script = "import importlib.metadata as m; print(m.version('torch'))";
    Ok(format!("PyTorch {}", output(python::tool("python", "-c").arg(script))?.trim()))
}

/// Microseconds for each of the script's works, on two ranks. `site` is where our wheel is.
fn figures(launcher: &str, site: Option<&Path>, works: &str) -> Result<Vec<f64>> {
    let backend = if site.is_some() { "c10d_rs" } else { "gloo" };
    let script = format!("{}/bin/python xtask/peers/distributed.py", python::HOME);
    let mut job = command(launcher, &format!("run -n 2 {script} {backend} {works}"));
    job.env("GLOO_SOCKET_IFNAME", "lo");
    if let Some(site) = site {
        job.env("PYTHONPATH", site);
    }
    output(&mut job)?.split_whitespace().map(|word| Ok(word.parse()?)).collect()
}

fn all_sizes() -> String {
    SIZES.map(|(_, size)| format!("all_reduce:{size}")).join(" ")
}

/// Microseconds for an all-reduce of each size.
pub(super) fn gloo(launcher: &str) -> Result<Vec<f64>> {
    figures(launcher, None, &all_sizes())
}

pub(super) fn main(launcher: &str, args: &Args) -> Result<Table> {
    let site = wheel::install("release")?;
    let works = format!("{} ddp", all_sizes());
    let (mut ours, mut theirs) = (Vec::new(), Vec::new());
    for _ in 0..args.rounds {
        ours.push(figures(launcher, Some(&site), &works)?);
        theirs.push(figures(launcher, None, &works)?);
    }
    let ours = Series::of_rounds("`c10d_rs`".into(), &ours);
    let theirs = Series::of_rounds(format!("Gloo, {}", version()?), &theirs);
    let mut table = Table::new(&["Work", &ours.name, &theirs.name, "Ratio"]);
    let works = SIZES.iter().map(|(name, _)| format!("All-reduce of {name}"));
    let times = ours.times.into_iter().zip(theirs.times);
    for (work, (ours, theirs)) in works.chain(["A step of DDP".into()]).zip(times) {
        table.row(&[work, figure(ours), figure(theirs), format!("**{}**", figure(theirs / ours))]);
    }
    Ok(table)
}
