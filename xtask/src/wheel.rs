//! `cargo xtask python` and `wheel`: building the PyTorch backend, and testing it as a user would have it.

use std::fs;
use std::path::{Path, PathBuf, absolute};

use anyhow::{Context, Result};

use crate::python::PyTorch;
use crate::shell::{command, output, run, target_directory};
use crate::{examples, python};

const PACKAGE: &str = "crates/c10d-py";

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The version of PyTorch
    #[arg(long, value_enum, default_value = "usual")]
    pytorch: PyTorch,
    /// A Python of your own that has PyTorch, NumPy and pytest
    #[arg(long, conflicts_with = "pytorch")]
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
    build(profile, &format!("--profile {profile}"), &[])
}

/// Like [`install`], but the wheel is for any Linux with glibc 2.17 or later. Zig links it against
/// that version, whichever this machine has.
pub(crate) fn install_portable(install_tools: bool) -> Result<PathBuf> {
    PyTorch::Usual.require(install_tools)?;
    if install_tools {
        run(&mut python::tool(
            "python",
            "-m pip install --quiet --root-user-action ignore ziglang",
        ))?;
    }
    // Python ends a daemon thread with `pthread_exit`, which unwinds with libgcc_s. Zig would link in
    // LLVM's unwinder instead, which crashes on libgcc's state as soon as it meets a frame of ours.
    let unwinder = output(&mut command("cc", "-print-file-name=libgcc_s.so.1"))?;
    let link = format!("-Clink-arg={}", unwinder.trim());
    build("manylinux", "--release --strip --zig --compatibility manylinux2014", &[&link])
}

/// The wheel stays in `target/wheel/<name>`.
fn build(name: &str, flags: &str, for_rustc: &[&str]) -> Result<PathBuf> {
    let home = Path::new(&target_directory()?).join("wheel").join(name);
    if home.exists() {
        fs::remove_dir_all(&home)?;
    }
    let words = format!("build --locked {flags} --manifest-path {PACKAGE}/Cargo.toml");
    let with_zig = absolute(format!("{}/bin/python", python::HOME))?;
    let mut maturin = python::tool("maturin", &words);
    maturin.env("CARGO_ZIGBUILD_PYTHON_PATH", with_zig).arg("--out").arg(&home);
    run(maturin.arg("--").args(for_rustc))?;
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

/// Tests the wheel that is released on the versions of PyTorch at which its code differs.
pub(crate) fn test_portable(programs: &str, install: bool) -> Result<()> {
    let site = install_portable(install)?;
    for version in [PyTorch::Oldest, PyTorch::Usual, PyTorch::Newest] {
        test(&site, programs, Some(&version.require(install)?), &[])?;
    }
    Ok(())
}

pub(crate) fn main(args: &Args) -> Result<()> {
    PyTorch::Usual.require(args.install)?;
    let python = args.with.clone().map_or_else(|| args.pytorch.require(args.install), Ok)?;
    test(&install("dev")?, &examples::build("")?, Some(&python), &args.rest)
}
