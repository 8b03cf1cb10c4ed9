//! The native MPI libraries that the benchmarks compare with, kept on this host.

use std::process::Command;

use anyhow::Result;

use crate::shell::{command, output, run, target_directory};
use crate::software::{Need, conda, is_installed};

pub(super) const NEEDS: &[Need] = &[
    Need("mpirun.openmpi", "openmpi-bin", "the benchmark"),
    Need("mpicc.openmpi", "libopenmpi-dev", "the benchmark"),
    Need("mpirun.mpich", "mpich libmpich-dev", "the benchmark"),
    Need("libclang", "libclang-dev", "the benchmark"),
];

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Family {
    OpenMpi,
    Mpich,
    Intel,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Mpi {
    pub(super) family: Family,
    /// conda-forge's or PyPI's build, in `target/peers`, and not the system's.
    is_newest: bool,
}

impl Mpi {
    pub(super) const OPEN: Self = Self { family: Family::OpenMpi, is_newest: false };
    pub(super) const MPICH: Self = Self { family: Family::Mpich, is_newest: false };
    pub(super) const INTEL: Self = Self { family: Family::Intel, is_newest: true };

    /// The libraries to compare with: the system's Open MPI, which still wins at some sizes, and
    /// the newest of each family. Without micromamba, the system's MPICH stands in for the newest.
    pub(super) fn all(install: bool) -> Result<Vec<Self>> {
        let mut all = vec![Self::OPEN];
        for family in [Family::OpenMpi, Family::Mpich, Family::Intel] {
            let mpi = Self { family, is_newest: true };
            if std::fs::exists(mpi.program("mpirun"))? || (install && mpi.install()?) {
                all.push(mpi);
                continue;
            }
            let needs = if family == Family::Intel { "x86-64" } else { "micromamba" };
            println!("SKIPPING the newest {}: it needs {needs} and --install", mpi.name());
            all.extend((family == Family::Mpich).then_some(Self::MPICH));
        }
        Ok(all)
    }

    /// Tells whether the library can be installed here.
    fn install(self) -> Result<bool> {
        let home = self.home();
        match self.family {
            Family::Intel if cfg!(target_arch = "x86_64") => {
                run(&mut command("python3", &format!("-m venv {home}")))?;
                run(&mut command(&self.program("pip"), "install --quiet impi-rt impi-devel"))?;
            }
            Family::OpenMpi | Family::Mpich if is_installed("micromamba") => {
                conda(&home, self.package())?
            }
            _ => return Ok(false),
        }
        Ok(true)
    }

    fn name(self) -> &'static str {
        match self.family {
            Family::OpenMpi => "Open MPI",
            Family::Mpich => "MPICH",
            Family::Intel => "Intel MPI",
        }
    }

    fn package(self) -> &'static str {
        match self.family {
            Family::OpenMpi => "openmpi",
            Family::Mpich => "mpich",
            Family::Intel => "impi",
        }
    }

    fn home(self) -> String {
        format!("target/peers/{}", self.package())
    }

    fn program(self, name: &str) -> String {
        match self.is_newest {
            true => format!("{}/bin/{name}", self.home()),
            false => format!("{name}.{}", self.package()),
        }
    }

    fn tool(self, name: &str, words: &str) -> Result<Command> {
        let mut tool = command(&self.program(name), words);
        if self.family == Family::Intel {
            tool.env("I_MPI_ROOT", std::path::absolute(self.home())?);
        }
        Ok(tool)
    }

    /// As in "Open MPI 4.1.4".
    pub(super) fn version(self) -> Result<String> {
        let text = output(&mut self.tool("mpiexec", "--version")?)?;
        let number =
            text.split_whitespace().find(|word| word.starts_with(|c: char| c.is_ascii_digit()));
        Ok(format!("{} {}", self.name(), number.unwrap_or("?")))
    }

    pub(super) fn path(self, name: &str) -> Result<String> {
        let age = if self.is_newest { "-newest" } else { "" };
        Ok(format!("{}/release/{name}.{}{age}", target_directory()?, self.package()))
    }

    /// Compiles a program of `xtask/peers`, and returns its path.
    pub(super) fn build(self, name: &str) -> Result<String> {
        let path = self.path(name)?;
        let mut mpicc = self.tool("mpicc", &format!("-O2 xtask/peers/{name}.c -o"))?;
        mpicc.arg(&path).envs([("OMPI_CC", "cc"), ("MPICH_CC", "cc")]);
        if self.is_newest {
            mpicc.arg(format!("-Wl,-rpath,{}/lib", self.home()));
        }
        run(&mut mpicc)?;
        Ok(path)
    }

    pub(super) fn launcher(self, ranks: usize, tcp: bool) -> Result<Command> {
        let is_oversubscribed = ranks > std::thread::available_parallelism()?.get();
        let flags = match self.family {
            Family::OpenMpi => {
                let transport = match tcp {
                    true => "tcp --mca btl_tcp_if_include lo",
                    false if self.version()?.contains(" 4.") => "vader",
                    false => "sm",
                };
                let slots = if is_oversubscribed { "--oversubscribe" } else { "" };
                // Version 5 refuses loopback for its traffic between hosts, and these jobs have none.
                let launch = if self.is_newest { "" } else { "--mca oob_tcp_if_include lo" };
                format!(
                    "--allow-run-as-root {slots} {launch} --mca pml ob1 --mca btl self,{transport}"
                )
            }
            Family::Mpich => {
                let binding = if is_oversubscribed { "none" } else { "core" };
                format!("-launcher fork -hosts 127.0.0.1 -bind-to {binding} -genv UCX_TLS self,sm")
            }
            Family::Intel => {
                "-launcher fork -localhost 127.0.0.1 -hosts 127.0.0.1 -genv I_MPI_FABRICS shm"
                    .into()
            }
        };
        let mut mpiexec = self.tool("mpiexec", &format!("-n {ranks}"))?;
        mpiexec.args(flags.split_whitespace());
        Ok(mpiexec)
    }
}
