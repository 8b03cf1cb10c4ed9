//! Which launcher started this process, and as which rank.

use c10d_core::ranks::check_world_size;
use c10d_core::{Error, Result};

use super::variables::{number, text};
use super::{Master, slurm};

const A_RANK: &str = "a rank, counted from 0";
const A_SIZE: &str = "a number of ranks";

/// A launcher and the variables that it sets.
#[derive(Debug, PartialEq, Eq)]
pub struct Launcher {
    pub name: &'static str,
    pub(super) rank: &'static str,
    size: &'static str,
    local_size: Option<&'static str>,
    /// A variable that only this launcher sets. The rank and the size would not tell: Slurm's batch
    /// scripts have those too, and its tasks may have PMI's.
    marker: &'static str,
}

const OPEN_MPI: Launcher = Launcher {
    name: "Open MPI's mpirun",
    rank: "OMPI_COMM_WORLD_RANK",
    size: "OMPI_COMM_WORLD_SIZE",
    local_size: Some("OMPI_COMM_WORLD_LOCAL_SIZE"),
    marker: "OMPI_COMM_WORLD_RANK",
};
const HYDRA: Launcher = Launcher {
    name: "MPICH's mpirun",
    rank: "PMI_RANK",
    size: "PMI_SIZE",
    local_size: Some("MPI_LOCALNRANKS"),
    marker: "MPI_LOCALNRANKS",
};
pub(super) const SLURM: Launcher = Launcher {
    name: "srun",
    rank: "SLURM_PROCID",
    size: "SLURM_STEP_NUM_TASKS",
    local_size: None,
    marker: "SLURM_STEP_NUM_TASKS",
};
const PMI: Launcher = Launcher {
    name: "a PMI launcher",
    rank: "PMI_RANK",
    size: "PMI_SIZE",
    local_size: None,
    marker: "PMI_RANK",
};

/// Innermost first: `mpirun` may run under Slurm, and its workers inherit Slurm's variables.
const LAUNCHERS: [&Launcher; 4] = [&OPEN_MPI, &HYDRA, &SLURM, &PMI];

/// This process's place in its job.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Launch {
    pub rank: usize,
    pub world_size: usize,
    /// Whether all ranks are known to be on this host.
    pub one_host: bool,
    /// What sets the job apart from others, if it has a name.
    pub job_id: Option<String>,
    /// The launcher, if it is one that says nothing of a store.
    pub launcher: Option<&'static Launcher>,
}

/// A launcher, with the rank and the size that it gave this process.
#[derive(Clone, Copy)]
struct Assignment {
    launcher: &'static Launcher,
    rank: usize,
    size: usize,
}

/// What the innermost launcher gave this process.
fn innermost() -> Result<Option<Assignment>> {
    for launcher in LAUNCHERS {
        if text(launcher.marker)?.is_some()
            && let Some(rank) = number(launcher.rank, A_RANK)?
            && let Some(size) = number(launcher.size, A_SIZE)?
        {
            return Ok(Some(Assignment { launcher, rank, size }));
        }
    }
    Ok(None)
}

/// Whether a process to which nothing gives a rank is a job of one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Alone {
    Never,
    /// Unless the environment shows that it is one of several, each of which would do all the work.
    IfNoOthersShow,
    /// For a backend that finds the ranks itself.
    Always,
}

/// Fails if a launcher that gives no usable rank has started this process as one of several.
fn check_no_others_show() -> Result<()> {
    // The variables are not ours, so a value that is no number shows nothing.
    let last_number = |name| text(name).ok()??.rsplit(':').next()?.trim().parse::<usize>().ok();
    let problem = if let Some(nodes @ 2..) = last_number("PET_NNODES") {
        format!(
            "PET_NNODES shows a job of {nodes} nodes, but gives no rank; start the program with \
             `c10d run` or `torchrun`, which read that variable"
        )
    } else if last_number("PMIX_RANK") > Some(0) || last_number("PMIX_SIZE") > Some(1) {
        "PMIx shows a job of several ranks, but its variables are not enough to form it; set RANK, \
         WORLD_SIZE, MASTER_ADDR and MASTER_PORT, or use the mpi backend"
            .to_owned()
    } else {
        return Ok(());
    };
    Err(Error::config(format!("{problem}. To run alone, set WORLD_SIZE=1")))
}

impl Launch {
    /// For a process that joins a running job, and so has no rank yet.
    pub fn of_newcomer() -> Result<Self> {
        let size: Option<usize> = number("WORLD_SIZE", A_SIZE)?;
        let one_host = size.is_some() && size == number("LOCAL_WORLD_SIZE", A_SIZE)?;
        let job_id = text("TORCHELASTIC_RUN_ID")?.filter(|id| id != Master::NO_ID);
        // All that follows from these two numbers is that it has peers, and serves no store.
        Ok(Self { rank: 1, world_size: 2, one_host, job_id, launcher: None })
    }

    /// Whether this is the place that `RANK` and `WORLD_SIZE` give, and not one in some other job.
    pub fn is_launchers_job(&self) -> bool {
        let is = |name, own| number(name, "").is_ok_and(|exported| exported == Some(own));
        is("RANK", self.rank) && is("WORLD_SIZE", self.world_size)
    }

    /// What is given wins over `RANK` and `WORLD_SIZE`, and those over a launcher's own variables.
    pub fn detect(rank: Option<usize>, world_size: Option<usize>, alone: Alone) -> Result<Self> {
        let rank = if rank.is_some() { rank } else { number("RANK", A_RANK)? };
        let exported = number("WORLD_SIZE", A_SIZE);
        let size = if world_size.is_some() { world_size } else { exported.clone()? };
        // Under `torchrun`, the variables of any other launcher describe `torchrun` itself.
        let run_id = text("TORCHELASTIC_RUN_ID")?;
        let outer = if run_id.is_some() { None } else { innermost()? };
        let unset = |what: &str, name: &str| {
            Error::config(format!(
                "the {what} is not set; set {name}, or start the job with `c10d run`, `torchrun`, `mpirun` or `srun`"
            ))
        };
        let (rank, world_size) = match (rank, size, outer) {
            (Some(rank), Some(size), _) => (rank, size),
            (None, Some(1), _) if world_size.is_some() || outer.is_none() => (0, 1),
            (None, Some(size), Some(Assignment { launcher, size: started, .. }))
                if size != started =>
            {
                return Err(Error::config(format!(
                    "WORLD_SIZE is {size}, but {} started {started} ranks; unset it, or set RANK too",
                    launcher.name
                )));
            }
            (rank, _, Some(outer)) => (rank.unwrap_or(outer.rank), outer.size),
            (None, None, None) if alone == Alone::Always => (0, 1),
            (None, None, None) if alone == Alone::IfNoOthersShow => {
                check_no_others_show()?;
                (0, 1)
            }
            (None, _, None) => return Err(unset("rank", "RANK")),
            (Some(_), None, None) => return Err(unset("world size", "WORLD_SIZE")),
        };
        check_world_size("WORLD_SIZE", world_size)?;
        if rank >= world_size {
            return Err(Error::config(format!(
                "RANK is {rank}, but must be less than WORLD_SIZE, which is {world_size}"
            )));
        }

        // A launcher of another number of processes has started some other job around this one.
        let launcher = outer.filter(|outer| outer.size == world_size).map(|outer| outer.launcher);
        // If the exported `WORLD_SIZE` differs from this group's, `LOCAL_WORLD_SIZE` describes some
        // other job too: this group's ranks may be one on each host.
        let is_whole = exported.ok().flatten().is_none_or(|size| size == world_size);
        let local_size = number("LOCAL_WORLD_SIZE", A_SIZE)?.filter(|_| is_whole);
        let local_size = match (local_size, launcher) {
            (None, Some(&SLURM)) => slurm::local_size()?,
            (None, Some(Launcher { local_size: Some(name), .. })) => number(name, A_SIZE)?,
            (size, _) => size,
        };
        let job_id = match launcher {
            Some(&SLURM) => slurm::job_id()?,
            Some(&OPEN_MPI) => text("PMIX_NAMESPACE")?,
            _ => run_id.filter(|id| id != Master::NO_ID),
        };
        Ok(Self {
            rank,
            world_size,
            one_host: world_size == 1 || local_size == Some(world_size),
            job_id,
            launcher,
        })
    }
}
