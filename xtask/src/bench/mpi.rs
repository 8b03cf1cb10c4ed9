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
pub(super) struct Mpi {
    pub(super) is_open_mpi: bool,
    /// conda-forge's build, in `target/peers`, and not the system's.
    is_newest: bool,
}

impl Mpi {
    pub(super) const OPEN: Self = Self { is_open_mpi: true, is_newest: false };
    pub(super) const MPICH: Self = Self { is_open_mpi: false, is_newest: false };

    /// The libraries to compare with: the system's Open MPI, which still wins at some sizes, and
    /// the newest Open MPI and MPICH. Without micromamba, the system's Open MPI and MPICH.
    pub(super) fn all(install: bool) -> Result<Vec<Self>> {
        let newest = [true, false].map(|is_open_mpi| Self { is_open_mpi, is_newest: true });
        let is_there = |mpi: &Self| std::path::Path::new(&mpi.program("mpirun")).exists();
        for mpi in newest.iter().filter(|mpi| !is_there(mpi)) {
            if !install || !is_installed("micromamba") {
                println!("SKIPPING the newest MPI libraries: they need micromamba and --install");
                return Ok(vec![Self::OPEN, Self::MPICH]);
            }
            conda(&format!("target/peers/{}", mpi.package()), mpi.package())?;
        }
        Ok([Self::OPEN].into_iter().chain(newest).collect())
    }

    fn package(self) -> &'static str {
        if self.is_open_mpi { "openmpi" } else { "mpich" }
    }

    fn program(self, name: &str) -> String {
        match self.is_newest {
            true => format!("target/peers/{}/bin/{name}", self.package()),
            false => format!("{name}.{}", self.package()),
        }
    }

    /// As in "Open MPI 4.1.4".
    pub(super) fn version(self) -> Result<String> {
        let text = output(&mut command(&self.program("mpirun"), "--version"))?;
        let number =
            text.split_whitespace().find(|word| word.starts_with(|c: char| c.is_ascii_digit()));
        Ok(format!(
            "{} {}",
            if self.is_open_mpi { "Open MPI" } else { "MPICH" },
            number.unwrap_or("?")
        ))
    }

    pub(super) fn path(self, name: &str) -> Result<String> {
        let age = if self.is_newest { "-newest" } else { "" };
        Ok(format!("{}/release/{name}.{}{age}", target_directory()?, self.package()))
    }

    /// Compiles a program of `xtask/peers`, and returns its path.
    pub(super) fn build(self, name: &str) -> Result<String> {
        let path = self.path(name)?;
        let mut mpicc = command(&self.program("mpicc"), &format!("-O2 xtask/peers/{name}.c -o"));
        mpicc.arg(&path).envs([("OMPI_CC", "cc"), ("MPICH_CC", "cc")]);
        if self.is_newest {
            mpicc.arg(format!("-Wl,-rpath,target/peers/{}/lib", self.package()));
        }
        run(&mut mpicc)?;
        Ok(path)
    }

    pub(super) fn launcher(self, ranks: usize, tcp: bool) -> Result<Command> {
        let is_oversubscribed = ranks > std::thread::available_parallelism()?.get();
        let mut mpirun = command(&self.program("mpirun"), &format!("-n {ranks}"));
        let flags = if self.is_open_mpi {
            let transport = match tcp {
                true => "tcp --mca btl_tcp_if_include lo",
                false if self.version()?.contains(" 4.") => "vader",
                false => "sm",
            };
            let slots = if is_oversubscribed { "--oversubscribe" } else { "" };
            // Version 5 refuses loopback for its traffic between hosts, and these jobs have none.
            let launch = if self.is_newest { "" } else { "--mca oob_tcp_if_include lo" };
            format!("--allow-run-as-root {slots} {launch} --mca pml ob1 --mca btl self,{transport}")
        } else {
            let binding = if is_oversubscribed { "none" } else { "core" };
            format!("-launcher fork -hosts 127.0.0.1 -bind-to {binding} -genv UCX_TLS self,sm")
        };
        mpirun.args(flags.split_whitespace());
        Ok(mpirun)
    }
}
