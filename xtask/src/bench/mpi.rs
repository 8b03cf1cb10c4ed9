//! The native MPI libraries that the benchmarks compare with, kept on this host.

use std::process::Command;

use anyhow::Result;

use crate::shell::{command, output, run, target_directory};
use crate::software::Need;

pub(super) const NEEDS: &[Need] = &[
    Need("mpirun.openmpi", "openmpi-bin", "the benchmark"),
    Need("mpicc.openmpi", "libopenmpi-dev", "the benchmark"),
    Need("mpirun.mpich", "mpich libmpich-dev", "the benchmark"),
    Need("libclang", "libclang-dev", "the benchmark"),
];

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Mpi {
    Open,
    Mpich,
}

impl Mpi {
    fn program(self, name: &str) -> String {
        format!("{name}.{}", if self == Self::Open { "openmpi" } else { "mpich" })
    }

    /// As in "Open MPI 4.1.4".
    pub(super) fn version(self) -> Result<String> {
        let text = output(&mut command(&self.program("mpirun"), "--version"))?;
        let number =
            text.split_whitespace().find(|word| word.starts_with(|c: char| c.is_ascii_digit()));
        Ok(format!(
            "{} {}",
            if self == Self::Open { "Open MPI" } else { "MPICH" },
            number.unwrap_or("?")
        ))
    }

    pub(super) fn path(self, name: &str) -> Result<String> {
        Ok(format!("{}/release/{}", target_directory()?, self.program(name)))
    }

    /// Compiles a program of `xtask/peers`, and returns its path.
    pub(super) fn build(self, name: &str) -> Result<String> {
        let path = self.path(name)?;
        run(command(&self.program("mpicc"), &format!("-O2 xtask/peers/{name}.c -o")).arg(&path))?;
        Ok(path)
    }

    pub(super) fn launcher(self, ranks: usize, tcp: bool) -> Result<Command> {
        let is_crowded = ranks > std::thread::available_parallelism()?.get();
        let mut mpirun = command(&self.program("mpirun"), &format!("-n {ranks}"));
        let flags = match self {
            Self::Open => {
                let transport = match tcp {
                    true => "tcp --mca btl_tcp_if_include lo",
                    false if self.version()?.contains(" 4.") => "vader",
                    false => "sm",
                };
                let crowded = if is_crowded { "--oversubscribe" } else { "" };
                format!(
                    "--allow-run-as-root {crowded} --mca oob_tcp_if_include lo --mca pml ob1 --mca btl self,{transport}"
                )
            }
            Self::Mpich => {
                let binding = if is_crowded { "none" } else { "core" };
                format!("-launcher fork -hosts 127.0.0.1 -bind-to {binding} -genv UCX_TLS self,sm")
            }
        };
        mpirun.args(flags.split_whitespace());
        Ok(mpirun)
    }
}
