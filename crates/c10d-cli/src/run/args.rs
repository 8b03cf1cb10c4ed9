//! The flags. They are `torchrun`'s where it has one, and `PET_*` variables give them defaults.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;
use std::{env, fmt, thread};

use anyhow::ensure;
use c10d_bootstrap::launch;
use c10d_bootstrap::launch::Master;
use c10d_core::ranks::MAX_WORLD_SIZE;
use clap::builder::BoolishValueParser;
use clap::{CommandFactory, FromArgMatches, ValueEnum, ValueHint};

use super::gpus;
use super::output::Streams;
use super::rdzv_conf::RdzvConf;

#[derive(clap::Parser)]
pub(crate) struct Args {
    /// Ranks on this node: a number, `cpu`, `gpu`, or `auto` for GPUs if there are any
    #[arg(short = 'n', long, alias = "nproc_per_node", env = "PET_NPROC_PER_NODE", value_name = "N", default_value = "1", value_parser = parse_per_node)]
    pub(super) nproc_per_node: usize,

    /// The number of nodes, each with a `c10d run` of its own. With a range, nodes may come and go
    #[arg(long, env = "PET_NNODES", value_name = "N|MIN:MAX", default_value = "1", value_parser = parse_nodes, help_heading = NODES)]
    pub(super) nnodes: Nodes,

    /// This node's index. Node 0 serves the store
    #[arg(long, alias = "node_rank", env = "PET_NODE_RANK", value_name = "INDEX", value_parser = parse_number, help_heading = NODES)]
    pub(super) node_rank: Option<usize>,

    /// Node 0's name or address [default: 127.0.0.1]
    #[arg(long, alias = "master_addr", env = "PET_MASTER_ADDR", value_name = "HOST", value_parser = parse_host, help_heading = NODES)]
    pub(super) master_addr: Option<String>,

    /// The store's port [default: a free one on one node, else 29500]
    #[arg(long, alias = "master_port", env = "PET_MASTER_PORT", value_name = "PORT", value_parser = parse_port, help_heading = NODES)]
    pub(super) master_port: Option<u16>,

    /// The store, instead of the two above. Without --node-rank, nodes are numbered as they come
    #[arg(long, alias = "rdzv_endpoint", env = "PET_RDZV_ENDPOINT", value_name = "HOST[:PORT]", value_parser = parse_endpoint, help_heading = NODES)]
    pub(super) rdzv_endpoint: Option<String>,

    /// Who serves the store at the endpoint [default: static with --node-rank, else c10d]
    #[arg(long, alias = "rdzv_backend", env = "PET_RDZV_BACKEND", value_enum, ignore_case = true, help_heading = NODES)]
    pub(super) rdzv_backend: Option<Rendezvous>,

    /// The job's id, which keeps its nodes and ranks out of other jobs
    #[arg(long, alias = "rdzv_id", env = "PET_RDZV_ID", value_name = "ID", help_heading = NODES)]
    pub(super) rdzv_id: Option<String>,

    /// Of torchrun's settings, `join_timeout` or `timeout`, `last_call_timeout` and `is_host`
    #[arg(long, alias = "rdzv_conf", env = "PET_RDZV_CONF", value_name = "KEY=VALUE,..", default_value = "", hide_default_value = true, help_heading = NODES)]
    pub(super) rdzv_conf: RdzvConf,

    /// One node and a free port, whatever the flags above say of the store
    #[arg(long, env = "PET_STANDALONE", value_parser = BoolishValueParser::new(), help_heading = NODES)]
    pub(super) standalone: bool,

    /// How long to wait for a node that has not come, or has fallen silent [default: 10m]
    #[arg(long, alias = "node_timeout", value_name = "TIME", value_parser = parse_time, help_heading = NODES)]
    node_timeout: Option<Duration>,

    /// With a range of nodes, how long to wait for more once there are enough [default: 5s]
    #[arg(long, alias = "last_call", value_name = "TIME", value_parser = parse_grace, help_heading = NODES)]
    last_call: Option<Duration>,

    /// Start all ranks of all nodes again after a failure, or under `replace` the one that failed, at most this often
    #[arg(long, alias = "max_restarts", env = "PET_MAX_RESTARTS", value_name = "N", default_value = "0", value_parser = parse_number, help_heading = FAILURES)]
    pub(super) max_restarts: usize,

    /// What becomes of the other ranks when one fails
    #[arg(long, alias = "on_failure", value_enum, ignore_case = true, default_value = "stop", help_heading = FAILURES)]
    pub(super) on_failure: OnFailure,

    /// How long ranks get to obey a signal, before SIGKILL
    #[arg(long, alias = "shutdown_timeout", env = "PET_SHUTDOWN_TIMEOUT", value_name = "TIME", default_value = "30s", value_parser = parse_grace, help_heading = FAILURES)]
    pub(super) shutdown_timeout: Duration,

    /// Also keep each rank's output, in a new directory under this one
    #[arg(long, alias = "log_dir", env = "PET_LOG_DIR", value_name = "DIR", value_hint = ValueHint::DirPath)]
    pub(super) log_dir: Option<PathBuf>,

    /// Send these streams only to the logs: 1 is standard output, 2 standard error, 3 both. `0:1,2:3` sets local ranks 0 and 2
    #[arg(short = 'r', long, env = "PET_REDIRECTS", value_name = "STREAMS", default_value = "0")]
    pub(super) redirects: Streams,

    /// Log these streams, and show them with the local rank before each line
    #[arg(short = 't', long, env = "PET_TEE", value_name = "STREAMS", default_value = "0")]
    pub(super) tee: Streams,

    /// The rank that reads standard input, as a debugger must
    #[arg(long, alias = "stdin_rank", value_name = "RANK", default_value = "0", value_parser = parse_number)]
    pub(super) stdin_rank: usize,

    /// Put the rank before each line of output, and keep lines whole
    #[arg(long, alias = "rank_prefix")]
    pub(super) rank_prefix: bool,

    /// Give each rank its own share of the CPUs
    #[arg(long, alias = "bind_to", value_enum, ignore_case = true, default_value = "none")]
    pub(super) bind_to: BindTo,

    /// The program is a Python module
    #[arg(short = 'm', long, env = "PET_MODULE", value_parser = BoolishValueParser::new())]
    module: bool,

    /// Run the program itself even if its name ends in .py
    #[arg(long, alias = "no_python", env = "PET_NO_PYTHON", value_parser = BoolishValueParser::new())]
    no_python: bool,

    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM", value_hint = ValueHint::CommandWithArguments)]
    command: Vec<OsString>,
}

const NODES: &str = "Several nodes";
const FAILURES: &str = "Failures";

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(super) enum Rendezvous {
    /// Node 0
    Static,
    /// The first node on the endpoint's host, unless a store is running there
    C10d,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(super) enum OnFailure {
    /// Stop them, and exit with the first failure's code
    Stop,
    /// Let them shrink the group; the job succeeds if the last rank to end does
    Continue,
    /// Let them go on without it, and end it; any other rank's failure fails the job
    Shrink,
    /// The same, and start it again as a newcomer
    Replace,
}

impl OnFailure {
    /// Whether the launcher follows who is in the job.
    pub(super) fn heals(self) -> bool {
        matches!(self, Self::Shrink | Self::Replace)
    }
}

#[derive(Clone, Copy)]
pub(super) struct Nodes {
    pub(super) least: usize,
    pub(super) most: usize,
}

impl Nodes {
    pub(super) fn is_range(self) -> bool {
        self.least < self.most
    }
}

impl fmt::Display for Nodes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { least, most } = self;
        if self.is_range() { write!(f, "{least}:{most}") } else { write!(f, "{most}") }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(super) enum BindTo {
    /// An equal share of the physical cores
    Core,
    /// The CPUs of one NUMA node
    Numa,
    /// Leave it to the kernel
    None,
}

impl Args {
    /// A job of `ranks` on this host, whatever `PET_*` variables say.
    pub(crate) fn local(ranks: usize, command: impl Iterator<Item = OsString>) -> Self {
        let flags = ["run", "--standalone", "-n", &ranks.to_string(), "--"].map(OsString::from);
        let parser = Self::command().mut_args(|argument| argument.env(None));
        let matches = parser.get_matches_from(flags.into_iter().chain(command));
        Self::from_arg_matches(&matches).expect("the parser is this type's own")
    }

    /// Checks the flags that only make sense together.
    pub(super) fn check(&self) -> anyhow::Result<()> {
        ensure!(!(self.module && self.no_python), "--module cannot be used with --no-python");
        ensure!(
            self.nnodes.most > 1 || self.stdin_rank < self.nproc_per_node,
            "--stdin-rank is {}, but must be less than the number of ranks, which is {}",
            self.stdin_rank,
            self.nproc_per_node
        );
        Ok(())
    }

    pub(super) fn node_timeout(&self) -> Duration {
        self.node_timeout.or(self.rdzv_conf.join_timeout).unwrap_or(Duration::from_mins(10))
    }

    pub(super) fn last_call(&self) -> Duration {
        self.last_call.or(self.rdzv_conf.last_call_timeout).unwrap_or(Duration::from_secs(5))
    }

    /// The flags that must be the same on all nodes.
    pub(super) fn policy(&self) -> String {
        let on_failure = self.on_failure.to_possible_value().expect("every policy has a name");
        let range = if self.nnodes.is_range() {
            format!(" --nnodes {}", self.nnodes)
        } else {
            String::new()
        };
        format!(
            "--max-restarts {} --on-failure {}{range}",
            self.max_restarts,
            on_failure.get_name()
        )
    }

    /// The command line that starts a rank.
    pub(super) fn command_line(&self) -> Vec<OsString> {
        let is_script = !self.no_python && self.command[0].as_encoded_bytes().ends_with(b".py");
        let mut words = Vec::new();
        if is_script || self.module {
            let python = env::var_os("PYTHON_EXEC").filter(|python| !python.is_empty());
            words.extend([python.unwrap_or("python3".into()), "-u".into()]);
            if self.module {
                words.push("-m".into());
            }
        }
        words.extend_from_slice(&self.command);
        words
    }
}

pub(crate) fn parse_ranks(text: &str) -> Result<usize, String> {
    let ranks = text.trim().parse().ok().filter(|ranks| (1..=MAX_WORLD_SIZE).contains(ranks));
    ranks.ok_or_else(|| format!("expected a number from 1 to {MAX_WORLD_SIZE}"))
}

fn parse_per_node(text: &str) -> Result<usize, String> {
    match &*text.trim().to_ascii_lowercase() {
        "gpu" | "auto" if gpus::count() > 0 => Ok(gpus::count()),
        "gpu" => Err("no NVIDIA GPU is visible".into()),
        "cpu" | "auto" => {
            thread::available_parallelism().map(usize::from).map_err(|error| error.to_string())
        }
        _ => parse_ranks(text).map_err(|expected| format!("{expected}, cpu, gpu or auto")),
    }
}

fn parse_nodes(text: &str) -> Result<Nodes, String> {
    let (least, most) = text.split_once(':').unwrap_or((text, text));
    let nodes = Nodes { least: parse_ranks(least)?, most: parse_ranks(most)? };
    (nodes.least <= nodes.most)
        .then_some(nodes)
        .ok_or("expected MIN:MAX, with MIN no more than MAX".into())
}

fn parse_number(text: &str) -> Result<usize, &'static str> {
    text.trim().parse().map_err(|_| "expected a number from 0 up")
}

fn parse_port(text: &str) -> Result<u16, &'static str> {
    text.trim().parse().map_err(|_| "expected a port, up to 65535")
}

fn parse_host(text: &str) -> Result<String, &'static str> {
    Master::parse_host(text).ok_or("expected a host name or an address, without a port")
}

fn parse_endpoint(text: &str) -> Result<String, &'static str> {
    let endpoint = text.trim();
    if endpoint.is_empty() || Master::parse(text, Some(0)).is_some() {
        Ok(endpoint.to_owned())
    } else {
        Err("expected HOST, HOST:PORT or [IPV6]:PORT")
    }
}

fn parse_time(text: &str) -> Result<Duration, String> {
    launch::parse_time(text).ok_or_else(|| format!("expected {}", launch::TIMES))
}

fn parse_grace(text: &str) -> Result<Duration, String> {
    if text.trim() == "0" { Ok(Duration::ZERO) } else { parse_time(text) }
}
