//! `cargo xtask python`: building the PyTorch backend, and testing it as a user would have it.

use std::fs;
use std::path::{Path, PathBuf, absolute};

use anyhow::{Context, Result, ensure};

use crate::shell::{command, run, target_directory};
use crate::{examples, python};

const PACKAGE: &str = "crates/c10d-py";

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A Python that has PyTorch and pytest [default: the one that --install makes]
    #[arg(long)]
    with: Option<PathBuf>,
    /// First make the Python environment
    #[arg(long)]
    install: bool,
    /// Arguments for pytest
    #[arg(last = true)]
    rest: Vec<String>,
}

/// Builds the wheel and installs it, alone, into a directory for `PYTHONPATH`.
pub(crate) fn install(profile: &str) -> Result<PathBuf> {
    let home = Path::new(&target_directory()?).join("wheel").join(profile);
    if home.exists() {
        fs::remove_dir_all(&home)?;
    }
    let words = format!("build --locked --profile {profile} --manifest-path {PACKAGE}/Cargo.toml");
    run(python::tool("maturin", &words).arg("--out").arg(&home))?;
    let wheel = fs::read_dir(&home)?.next().context("there is no wheel")?;
    let site = home.join("site");
    let words = "-m pip install --quiet --no-deps --no-index --root-user-action ignore --target";
    run(python::tool("python", words).arg(&site).arg(wheel?.path()))?;
    Ok(site)
}

/// A debug build for the checks, unless there is no Python to make it with.
pub(crate) fn install_if_possible() -> Result<Option<PathBuf>> {
    python::provide(false)?.is_none().then(|| install("dev")).transpose()
}

/// `programs` is the directory of the `c10d` program.
pub(crate) fn test(
    site: &Path,
    programs: &str,
    python: Option<&Path>,
    rest: &[String],
) -> Result<()> {
    let usual = Path::new(python::HOME).join("bin/python");
    let python = absolute(python.unwrap_or(&usual))?.display().to_string();
    run(command(&python, "-m pytest --quiet -rs -p no:cacheprovider")
        .args(rest)
        .current_dir(format!("{PACKAGE}/tests"))
        .env("PYTHONPATH", site)
        .env("TESTKIT_C10D", format!("{programs}/c10d")))
}

pub(crate) fn main(args: &Args) -> Result<()> {
    let unmet = python::provide(args.install)?;
    ensure!(unmet.is_none(), "cannot run {}", unmet.unwrap_or_default());
    test(&install("dev")?, &examples::build("")?, args.with.as_deref(), &args.rest)
}
