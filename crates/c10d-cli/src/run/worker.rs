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
use c10d_bootstrap::launch::Desk;
use c10d_sys::cpus::Cpus;
use nix::sys::prctl;
use nix::sys::resource::{Resource, setrlimit};
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::{Pid, setsid};

use super::args::Args;
use super::cluster::Round;
use super::outcome::Placement;
use super::output::{Sink, Stream, Tail};
use crate::limits::Descriptors;

/// Names the file in which a process may leave the cause of its failure.
pub(super) const ERROR_FILE: &str = "TORCHELASTIC_ERROR_FILE";

/// What the ranks of this node have in common.
pub(super) struct WorkerSpec<'a> {
    pub(super) args: &'a Args,
    pub(super) cpus: Vec<Cpus>,
    pub(super) logs: Option<PathBuf>,
    /// Where ranks that have no logs leave their error files, if the launcher has use for those.
    pub(super) scratch: Option<&'a Path>,
    /// The limit that the launcher was started with.
    pub(super) descriptors: Descriptors,
}

pub(super) struct Worker {
    pub(super) placement: Placement,
    pub(super) pid: Pid,
    /// The last bytes of its standard output, and of its standard error.
    pub(super) tails: [Tail; 2],
    pub(super) logs: Option<PathBuf>,
    pub(super) error_file: Option<PathBuf>,
}

impl WorkerSpec<'_> {
    fn command(&self, round: &Round, placement: Placement, error_file: Option<&Path>) -> Command {
        let words = self.args.command_line();
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]);
        let Placement { serial, rank, world_size, local_rank, node, nodes, restarts, .. } =
            placement;
        let numbers = [
            ("RANK", rank),
            ("WORLD_SIZE", world_size),
            ("LOCAL_RANK", local_rank),
            ("LOCAL_WORLD_SIZE", self.args.nproc_per_node),
            ("GROUP_RANK", node),
            ("GROUP_WORLD_SIZE", nodes),
            ("ROLE_RANK", rank),
            ("ROLE_WORLD_SIZE", world_size),
            ("MASTER_PORT", round.master.port.into()),
            ("TORCHELASTIC_RESTART_COUNT", restarts),
            ("TORCHELASTIC_MAX_RESTARTS", self.args.max_restarts),
        ];
        command.envs(numbers.map(|(name, number)| (name, number.to_string()))).envs([
            ("ROLE_NAME", "default"),
            ("MASTER_ADDR", &round.master.host),
            ("TORCHELASTIC_USE_AGENT_STORE", "True"),
            ("TORCHELASTIC_RUN_ID", &round.run_id),
            ("TORCHELASTIC_SIGNALS_TO_HANDLE", "SIGTERM,SIGINT,SIGHUP,SIGQUIT"),
        ]);
        command.env(ERROR_FILE, error_file.unwrap_or(Path::new("")));
        // The job id has become the run id, unless a flag has overridden it.
        command.env_remove("C10D_JOB_ID");
        match &round.entrance {
            Some(entrance) => command.env(Desk::VARIABLE, entrance.office.address_for(serial)),
            None => command.env_remove(Desk::VARIABLE),
        };
        match placement.is_newcomer {
            true => command.env("C10D_JOIN", "1"),
            false => command.env_remove("C10D_JOIN"),
        };
        if self.args.nproc_per_node > 1 && env::var_os("OMP_NUM_THREADS").is_none() {
            command.env("OMP_NUM_THREADS", "1");
        }
        if env::var_os("TORCH_NCCL_ASYNC_ERROR_HANDLING").is_none() {
            command.env("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1");
        }
        command
    }

    /// Call this on the main thread: the rank is killed when the calling thread ends.
    pub(super) fn start(
        &self,
        round: &Round,
        placement: Placement,
        busy: &Sender<()>,
    ) -> anyhow::Result<Worker> {
        let Placement { rank, local_rank, restarts, .. } = placement;
        let logs = self.logs.as_ref().map(|logs| logs.join(format!("attempt_{restarts}/{rank}")));
        let tails = <[Tail; 2]>::default();
        let sink = |stream: Stream, name: &str| {
            let open = |logs: &PathBuf| {
                let path = logs.join(name);
                let file = fs::create_dir_all(logs).and_then(|()| File::create(&path));
                file.with_context(|| format!("cannot write {}", path.display()))
                    .map(|file| (path, file))
            };
            let is_teed = self.args.tee.has(local_rank, stream);
            let prefix = self.args.rank_prefix.then(|| format!("[rank {rank}] "));
            anyhow::Ok(Sink {
                stream,
                is_shown: is_teed || !self.args.redirects.has(local_rank, stream),
                prefix: prefix.or_else(|| is_teed.then(|| format!("[default{local_rank}]:"))),
                log: logs.as_ref().map(open).transpose()?,
                tail: tails[stream as usize].clone(),
                busy: busy.clone(),
            })
        };
        let out = sink(Stream::Out, "stdout.log")?;
        let err = sink(Stream::Err, "stderr.log")?;

        let in_scratch = || Some(self.scratch?.join(format!("{rank}.json")));
        let error_file = logs.as_ref().map(|logs| logs.join("error.json")).or_else(in_scratch);
        // An earlier process with this rank may have left one.
        error_file.iter().for_each(|path| drop(fs::remove_file(path)));

        let mut command = self.command(round, placement, error_file.as_deref());
        command
            .stdin(if rank == self.args.stdin_rank { Stdio::inherit() } else { Stdio::null() })
            .stderr(Stdio::piped());
        // Most programs would hold their output back if a pipe took the terminal's place.
        if logs.is_some() || self.args.rank_prefix || !io::stdout().is_terminal() {
            command.stdout(Stdio::piped());
        }
        let cpus = self.cpus.get(local_rank).copied();
        let Descriptors { soft, hard } = self.descriptors;
        let prepare = move || {
            // In a session of its own, a rank gets each signal once, from us, and so do its children.
            setsid()?;
            prctl::set_pdeathsig(Signal::SIGKILL)?;
            setrlimit(Resource::RLIMIT_NOFILE, soft, hard)?;
            if let Some(cpus) = &cpus {
                cpus.bind()?;
            }
            Ok(SigSet::empty().thread_set_mask()?)
        };
        // SAFETY: `prepare` makes only system calls, which are safe between `fork` and `exec`.
        let child = unsafe { command.pre_exec(prepare) }.spawn();
        let program = command.get_program();
        let place = if program.as_encoded_bytes().contains(&b'/') { "" } else { " from PATH" };
        let context = format!("cannot start {}{place}", program.display());
        let mut child = child.map_err(|error| c10d::Error::io(context, error))?;

        if let Some(source) = child.stdout.take() {
            out.start(source)?;
        }
        if let Some(source) = child.stderr.take() {
            err.start(source)?;
        }
        Ok(Worker { placement, pid: Pid::from_raw(child.id() as i32), tails, logs, error_file })
    }
}
