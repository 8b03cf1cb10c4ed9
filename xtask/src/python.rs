//! The Python environments that the tests against PyTorch and NCCL use, under `target`.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Result, ensure};

use crate::shell::{command, prepare_for_cargo, run};
use crate::software::{conda, is_installed};

/// The usual environment, which also has the tools.
pub(crate) const HOME: &str = "target/python";
/// Changes whenever what is installed does, so that an older environment is made anew.
const STAMP: &str = "complete-4";

/// An environment, by its version of PyTorch.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub(crate) enum PyTorch {
    /// 2.8, the oldest that the wheel takes
    Oldest,
    /// 2.13, the first with the store's barrier and the last with no backends in Python
    Usual,
    /// The newest on PyPI, with accelerate, Lightning and transformers
    Newest,
}

pub(crate) fn tool(name: &str, words: &str) -> Command {
    let mut tool = command(&format!("{HOME}/bin/{name}"), words);
    // maturin runs cargo.
    prepare_for_cargo(&mut tool);
    tool
}

/// Makes the usual environment if asked to, and returns a line if it is still missing.
pub(crate) fn provide(install: bool) -> Result<Option<String>> {
    PyTorch::Usual.provide(install)
}

impl PyTorch {
    fn home(self) -> &'static str {
        match self {
            Self::Oldest => "target/python-oldest",
            Self::Usual => HOME,
            Self::Newest => "target/python-newest",
        }
    }

    /// The environment's Python, which must be there unless it is to be `install`ed.
    pub(crate) fn require(self, install: bool) -> Result<PathBuf> {
        let unmet = self.provide(install)?;
        ensure!(unmet.is_none(), "cannot run {}", unmet.unwrap_or_default());
        Ok(PathBuf::from(self.home()).join("bin/python"))
    }

    fn provide(self, install: bool) -> Result<Option<String>> {
        let home = self.home();
        let stamp = format!("{home}/{STAMP}");
        if install && !std::fs::exists(&stamp)? {
            if std::fs::exists(home)? {
                std::fs::remove_dir_all(home)?;
            }
            self.create()?;
            std::fs::write(&stamp, "")?;
        }
        Ok((!std::fs::exists(&stamp)?)
            .then(|| format!("what needs Python: {home} is missing; pass --install")))
    }

    fn create(self) -> Result<()> {
        let home = self.home();
        let pip = |words: &str| {
            run(&mut command(
                &format!("{home}/bin/python"),
                &format!("-m pip install --quiet {words}"),
            ))
        };
        let (version, others) = match self {
            Self::Oldest => ("==2.8.*", "numpy pytest"),
            Self::Usual => ("==2.13.*", "maturin mypy numpy pytest ruff"),
            Self::Newest => ("", "accelerate lightning numpy pytest transformers"),
        };
        // conda-forge's build has no CUDA in it and is a third of the size of PyPI's, but comes later.
        if self != Self::Newest && is_installed("micromamba") {
            conda(home, &format!("pytorch-cpu{version} pip {others}"))?;
        } else {
            run(&mut command("python3", &format!("-m venv {home}")))?;
            pip(&format!("torch{version} {others}"))?;
        }
        if self == Self::Usual {
            pip(&format!("--no-deps --target {home}/nccl nvidia-nccl-cu12"))?;
        }
        Ok(())
    }
}
