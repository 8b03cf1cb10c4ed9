//! The Python environment that the tests against PyTorch and NCCL use, in `target/python`.

use std::process::Command;

use anyhow::Result;

use crate::shell::{command, prepare_for_cargo, run};
use crate::software::{conda, is_installed};

pub(crate) const HOME: &str = "target/python";
/// The first with the store's barrier.
const PYTORCH: &str = ">=2.13";
const TOOLS: &str = "maturin mypy numpy pytest ruff";
/// Changes whenever what is installed does, so that an older environment is made anew.
const STAMP: &str = "target/python/complete-3";

pub(crate) fn tool(name: &str, words: &str) -> Command {
    let mut tool = command(&format!("{HOME}/bin/{name}"), words);
    // maturin runs cargo.
    prepare_for_cargo(&mut tool);
    tool
}

/// Makes the environment if asked to, and returns a line if it is still missing.
pub(crate) fn provide(install: bool) -> Result<Option<String>> {
    if install && !std::fs::exists(STAMP)? {
        if std::fs::exists(HOME)? {
            std::fs::remove_dir_all(HOME)?;
        }
        // conda-forge's build has no CUDA in it, and is a third of the size of PyPI's.
        if is_installed("micromamba") {
            conda(HOME, &format!("pytorch-cpu{PYTORCH} pip {TOOLS}"))?;
        } else {
            run(&mut command("python3", &format!("-m venv {HOME}")))?;
            run(&mut tool("python", &format!("-m pip install --quiet torch{PYTORCH} {TOOLS}")))?;
        }
        run(&mut tool(
            "python",
            &format!("-m pip install --quiet --no-deps --target {HOME}/nccl nvidia-nccl-cu12"),
        ))?;
        std::fs::write(STAMP, "")?;
    }
    Ok((!std::fs::exists(STAMP)?)
        .then(|| format!("what needs Python: {HOME} is missing; pass --install")))
}
