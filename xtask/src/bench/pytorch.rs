//! `torch.distributed`, called from Python.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::report::{SIZES, Series, Table, figure};
use super::{Args, median};
use crate::python::PyTorch;
use crate::shell::{command, output};
use crate::{python, wheel};

/// As in "PyTorch 2.14.1".
pub(super) fn version() -> Result<String> {
    version_in(&PyTorch::Usual.require(false)?)
}

fn version_in(python: &Path) -> Result<String> {
    let script = "import importlib.metadata as m; print(m.version('torch'))";
    Ok(format!("PyTorch {}", output(Command::new(python).args(["-c", script]))?.trim()))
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
    let works = format!("{} shared:{} ddp", all_sizes(), 16 << 20);
    let (mut ours, mut theirs) = (Vec::new(), Vec::new());
    for _ in 0..args.rounds {
        ours.push(figures(launcher, Some(&site), &works)?);
        theirs.push(figures(launcher, None, &works)?);
    }
    let ours = Series::of_rounds("`c10d_rs`".into(), &ours);
    let theirs = Series::of_rounds(format!("Gloo, {}", version()?), &theirs);
    let mut table = Table::new(&["Work", &ours.name, &theirs.name, "Ratio"]);
    let works = SIZES.iter().map(|(name, _)| format!("All-reduce of {name}"));
    let others =
        ["All-reduce of 16 MiB, ours from `c10d_rs.empty`", "A step of DDP"].map(String::from);
    let times = ours.times.into_iter().zip(theirs.times);
    for (work, (ours, theirs)) in works.chain(others).zip(times) {
        table.row(&[work, figure(ours), figure(theirs), format!("**{}**", figure(theirs / ours))]);
    }
    Ok(table)
}

/// One program, unedited, with `C10D_REPLACE_GLOO` and without.
pub(super) fn generation(launcher: &str, args: &Args) -> Result<Table> {
    let python = PyTorch::Newest.require(args.install)?;
    let site = wheel::install("release")?;
    let mut first_tokens = None;
    let mut rates = [Vec::new(), Vec::new()];
    for _ in 0..args.rounds {
        for (replace, rates) in ["1", "0"].into_iter().zip(&mut rates) {
            let mut job = command(launcher, "run -n 2");
            job.arg(&python).arg("xtask/peers/generate.py").env("PYTHONPATH", &site);
            let printed =
                output(job.env("GLOO_SOCKET_IFNAME", "lo").env("C10D_REPLACE_GLOO", replace))?;
            let (rate, tokens) = printed.split_once(' ').context("the job printed no tokens")?;
            ensure!(first_tokens.get_or_insert(tokens.to_owned()) == tokens, "the tokens differ");
            rates.push(rate.parse()?);
        }
    }
    let [ours, theirs] = rates.map(median);
    let mut table =
        Table::new(&["Work", "`c10d_rs`", &format!("Gloo, {}", version_in(&python)?), "Ratio"]);
    let ratio = format!("**{}**", figure(ours / theirs));
    table.row(&["Tokens a second".into(), figure(ours), figure(theirs), ratio]);
    Ok(table)
}
