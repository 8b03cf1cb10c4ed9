//! Starting one rank: its variables, its session, its CPUs and its output.

#![allow(unsafe_code)]

use std::env;
use std::fs::{self, File};
use std::io::{self, IsTerminal};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::mpsc::Sender;

use anyhow::Context;
use nix::sched::{CpuSet, sched_setaffinity};
use nix::sys::prctl;
use nix::sys::resource::{Resource, setrlimit};
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::{Pid, setsid};

use super::args::Args;
use super::cluster::Roll;
use super::output::{Sink, Stream, Tail};
use crate::limits::Descriptors;

/// What the ranks of this node have in common.
pub(super) struct Site<'a> {
    pub(super) args: &'a Args,
    pub(super) cpus: Vec<CpuSet>,
    pub(super) logs: Option<PathBuf>,
    /// The limit that the launcher was started with.
    pub(super) descriptors: Descriptors,
}

pub(super) struct Worker {
    pub(super) rank: usize,
    pub(super) pid: Pid,
    /// Those of its standard output and error.
    pub(super) tails: [Tail; 2],
    pub(super) logs: Option<PathBuf>,
}

impl Site<'_> {
    fn variables(&self, roll: &Roll, local_rank: usize, logs: Option<&Path>) -> Command {
        let words = self.args.words();
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]);
        let rank = roll.first_rank + local_rank;
        let numbers = [
            ("RANK", rank),
            ("WORLD_SIZE", roll.world_size),
            ("LOCAL_RANK", local_rank),
            ("LOCAL_WORLD_SIZE", self.args.nproc_per_node),
            ("GROUP_RANK", roll.node),
            ("GROUP_WORLD_SIZE", self.args.nnodes),
            ("ROLE_RANK", rank),
            ("ROLE_WORLD_SIZE", roll.world_size),
            ("MASTER_PORT", roll.master.port.into()),
            ("TORCHELASTIC_RESTART_COUNT", roll.restarts),
            ("TORCHELASTIC_MAX_RESTARTS", self.args.max_restarts),
        ];
        command.envs(numbers.map(|(name, number)| (name, number.to_string()))).envs([
            ("ROLE_NAME", "default"),
            ("MASTER_ADDR", &roll.master.host),
            ("TORCHELASTIC_USE_AGENT_STORE", "True"),
            ("TORCHELASTIC_RUN_ID", &roll.run_id),
            ("TORCHELASTIC_SIGNALS_TO_HANDLE", "SIGTERM,SIGINT,SIGHUP,SIGQUIT"),
        ]);
        command.env(
            "TORCHELASTIC_ERROR_FILE",
            logs.map(|logs| logs.join("error.json")).unwrap_or_default(),
        );
        // It is in the run id by now, unless a flag has overridden it.
        command.env_remove("C10D_JOB_ID");
        let threads = (self.args.nproc_per_node > 1).then_some("OMP_NUM_THREADS");
        let defaults = threads.into_iter().chain(["TORCH_NCCL_ASYNC_ERROR_HANDLING"]);
        command.envs(defaults.filter(|name| env::var_os(name).is_none()).map(|name| (name, "1")));
        command
    }

    /// Call it on the main thread: the rank is killed when the calling thread ends.
    pub(super) fn start(
        &self,
        roll: &Roll,
        local_rank: usize,
        busy: &Sender<()>,
    ) -> anyhow::Result<Worker> {
        let rank = roll.first_rank + local_rank;
        let logs =
            self.logs.as_ref().map(|logs| logs.join(format!("attempt_{}/{rank}", roll.restarts)));
        let tails = <[Tail; 2]>::default();
        let sink = |stream: Stream, name: &str| {
            let open = |logs: &PathBuf| {
                let path = logs.join(name);
                let file = fs::create_dir_all(logs).and_then(|()| File::create(&path));
                file.with_context(|| format!("cannot write {}", path.display()))
                    .map(|file| (path, file))
            };
            anyhow::Ok(Sink {
                stream,
                prefix: self.args.rank_prefix.then(|| format!("[rank {rank}] ")),
                log: logs.as_ref().map(open).transpose()?,
                tail: tails[stream as usize].clone(),
                busy: busy.clone(),
            })
        };
        let (out, err) = (sink(Stream::Out, "stdout.log")?, sink(Stream::Err, "stderr.log")?);

        let mut command = self.variables(roll, local_rank, logs.as_deref());
        command
            .stdin(if rank == 0 { Stdio::inherit() } else { Stdio::null() })
            .stderr(Stdio::piped());
        // Most programs would hold their output back if a pipe took the terminal's place.
        if logs.is_some() || self.args.rank_prefix || !io::stdout().is_terminal() {
            command.stdout(Stdio::piped());
        }
        let (cpus, Descriptors { soft, hard }) =
            (self.cpus.get(local_rank).copied(), self.descriptors);
        let prepare = move || {
            // In a session of its own, a rank gets each signal once, from us, and so do its children.
            setsid()?;
            prctl::set_pdeathsig(Signal::SIGKILL)?;
            setrlimit(Resource::RLIMIT_NOFILE, soft, hard)?;
            cpus.map_or(Ok(()), |cpus| sched_setaffinity(Pid::from_raw(0), &cpus))?;
            Ok(SigSet::empty().thread_set_mask()?)
        };
        // SAFETY: those are plain system calls, which are safe between `fork` and `exec`.
        let child = unsafe { command.pre_exec(prepare) }.spawn();
        let context = format!("cannot start {}", command.get_program().display());
        let mut child = child.map_err(|error| c10d::Error::io(context, error))?;

        child.stdout.take().map_or(Ok(()), |source| out.start(source))?;
        child.stderr.take().map_or(Ok(()), |source| err.start(source))?;
        Ok(Worker { rank, pid: Pid::from_raw(child.id() as i32), tails, logs })
    }
}
