//! Running a test body on several processes.
//!
//! The test binary starts itself once per rank, asking for the current test. In those processes
//! the test runs again up to the same job, which there calls the body and exits. So the code before
//! a job must be repeatable, and what looks at its outcome belongs in the `check` closure.

use std::any::Any;
use std::cell::Cell;
use std::fs::{self, File};
use std::process::{self, Child, Command, ExitStatus, Stdio};
use std::str::FromStr;
use std::time::{Duration, Instant};
use std::{env, fmt, io, thread};

use tempfile::TempDir;

use crate::Variables;
use crate::certificates::Authority;
use crate::network::{self, Hosts, Link, Network};
use crate::rank::{self, Rank};

type Launcher = fn() -> (Box<dyn Any>, Variables);

/// Tells a process its job's number in the test, its rank, and the job's directory.
pub(crate) const ASSIGNMENT: &str = "TESTKIT_ASSIGNMENT";

/// The "rank" of a launcher that has a process of its own.
const LAUNCHER: usize = usize::MAX;

/// Ranks do not inherit the variables that start with one of these.
const CLEARED_PREFIXES: [&str; 7] =
    ["C10D_", "TORCH", "GLOO_", "MASTER_", "LOCAL_", "PET_", "SLURM_"];

/// Some processes that run one test body. Each gets `RANK` and `WORLD_SIZE`, and posts its process
/// id as `pid-<rank>`.
#[derive(Clone, Debug)]
#[must_use]
pub struct Job {
    size: usize,
    deadline: Duration,
    kill_after: Option<Duration>,
    variables: Vec<(Option<usize>, String, String)>,
    wrappers: Vec<(usize, Vec<String>)>,
    expendable: Vec<usize>,
    hosts: Option<Vec<usize>>,
    link: Link,
    launcher: Option<Launcher>,
    launcher_host: Option<usize>,
    mpirun: Option<Vec<String>>,
    has_tls: bool,
}

impl Job {
    /// A job of `size` ranks, which are killed after two minutes.
    pub fn new(size: usize) -> Self {
        Self {
            size,
            deadline: Duration::from_secs(120),
            kill_after: None,
            variables: Vec::new(),
            wrappers: Vec::new(),
            expendable: Vec::new(),
            hosts: None,
            link: Link::default(),
            launcher: None,
            launcher_host: None,
            mpirun: None,
            has_tls: false,
        }
    }

    /// Sets a variable for all ranks.
    pub fn env(mut self, name: &str, value: impl ToString) -> Self {
        self.variables.push((None, name.into(), value.to_string()));
        self
    }

    /// Sets a variable for one rank.
    pub fn rank_env(mut self, rank: usize, name: &str, value: impl ToString) -> Self {
        self.variables.push((Some(rank), name.into(), value.to_string()));
        self
    }

    /// Gives all ranks, and a launcher [on a host](Self::launcher_on_host), the variables of a fresh
    /// certificate.
    pub fn with_tls(self) -> Self {
        Self { has_tls: true, ..self }
    }

    /// Starts a rank through a command such as `taskset -c 0`.
    pub fn wrap(mut self, rank: usize, command: &[&str]) -> Self {
        self.wrappers.push((rank, command.iter().map(|&word| word.into()).collect()));
        self
    }

    /// Gives each rank a mount namespace, as [`Rank::resolve`] needs.
    pub fn with_own_files(self) -> Self {
        (0..self.size).fold(self, |job, rank| job.wrap(rank, &["unshare", "--mount"]))
    }

    /// When to kill all ranks and fail.
    pub fn deadline(self, deadline: Duration) -> Self {
        Self { deadline, ..self }
    }

    /// Kills all ranks after this time, as part of the test.
    pub fn kill_after(self, time: Duration) -> Self {
        Self { kill_after: Some(time), expendable: (0..self.size).collect(), ..self }
    }

    /// Lets a rank end in any way. If it outlasts the others, it is killed.
    pub fn expendable(mut self, rank: usize) -> Self {
        self.expendable.push(rank);
        self
    }

    /// Puts rank `r` into the network namespace of host `hosts[r]`. The namespaces are joined by a
    /// router, and host `h` has the interface `eth0` with the address [`Job::address`]`(h)`. Ranks
    /// bring about faults through [`Rank::network`].
    pub fn on_hosts(self, hosts: &[usize]) -> Self {
        assert_eq!(hosts.len(), self.size);
        Self { hosts: Some(hosts.into()), ..self }
    }

    /// Sets the rate, delay and queue between the [hosts](Self::on_hosts).
    pub fn link(self, link: Link) -> Self {
        Self { link, ..self }
    }

    /// The address of a host of [`on_hosts`](Self::on_hosts). It means nothing outside the job.
    pub fn address(host: usize) -> String {
        network::address(host).to_string()
    }

    /// Has the test's own process play the launcher. `start` returns a value that is kept alive
    /// while the job runs, and variables for all ranks.
    pub fn launcher(self, start: Launcher) -> Self {
        Self { launcher: Some(start), ..self }
    }

    /// Like [`launcher`](Self::launcher), but in a process on one of the [hosts](Self::on_hosts),
    /// which need have no rank.
    pub fn launcher_on_host(self, host: usize, start: Launcher) -> Self {
        Self { launcher_host: Some(host), ..self.launcher(start) }
    }

    /// Starts the ranks through `mpirun`, which is the first of these words, in a network of their
    /// own. A rank then succeeds by getting to the end of the body, and all share one output.
    pub fn under_mpirun(self, words: &[&str]) -> Self {
        let limit =
            ["timeout", "--kill-after=5", &self.deadline.as_secs().to_string()].map(str::to_owned);
        let words =
            words.iter().map(|&word| word.to_owned()).chain(["-n".into(), self.size.to_string()]);
        Self {
            mpirun: Some(limit.into_iter().chain(words).collect()),
            hosts: Some(vec![0]),
            ..self
        }
    }

    /// Runs `body` on every rank, and panics with all output unless each succeeds in time.
    pub fn run(&self, body: impl FnOnce(Rank)) {
        self.run_and_check(body, |_| {});
    }

    /// Like [`run`](Self::run), and then hands the outcome to `check` in the test's own process.
    pub fn run_and_check(&self, body: impl FnOnce(Rank), check: impl FnOnce(&Outcome)) {
        thread_local!(static JOBS: Cell<usize> = const { Cell::new(0) });
        let number = JOBS.replace(JOBS.get() + 1);
        let Ok(assignment) = env::var(ASSIGNMENT) else {
            match self.host_count().map(|count| Hosts::new(count, self.link)).transpose() {
                Ok(hosts) => check(&self.supervise(number, hosts.as_ref()).unwrap()),
                Err(error) => crate::skip(&format!(
                    "it needs network namespaces, with /dev/net/tun, ip, unshare and nsenter: {error}"
                )),
            }
            return;
        };
        let [job, rank, directory] = assignment.splitn(3, ' ').collect::<Vec<_>>()[..] else {
            panic!("{ASSIGNMENT} is damaged")
        };
        if job == number.to_string() {
            let rank = if self.mpirun.is_some() {
                env::var("OMPI_COMM_WORLD_RANK").or(env::var("PMI_RANK")).unwrap()
            } else {
                // Exit once standard input ends, which it does however the test's process ends.
                thread::spawn(|| {
                    let drained = io::copy(&mut io::stdin(), &mut io::sink());
                    process::exit(if drained.is_ok() { 3 } else { 2 })
                });
                rank.into()
            };
            let rank = Rank {
                rank: rank.parse().unwrap(),
                size: self.size,
                directory: directory.into(),
                network: self.host_count().map(|hosts| Network { hosts }),
            };
            if let (LAUNCHER, Some(start)) = (rank.rank, self.launcher) {
                let (_alive, variables) = start();
                let lines = variables.iter().map(|(name, value)| format!("{name}={value}\n"));
                rank.post("launcher", lines.collect::<String>());
                loop {
                    thread::park();
                }
            }
            rank.post(&format!("pid-{}", rank.rank), process::id());
            body(rank.clone());
            if self.mpirun.is_some() {
                // The first rank to exit may make `mpirun` end the others.
                rank.meet("finished", self.required());
            }
            process::exit(0);
        }
    }

    fn host_count(&self) -> Option<usize> {
        Some(self.hosts.as_ref()?.iter().chain(&self.launcher_host).max()? + 1)
    }

    fn host_of(&self, rank: usize) -> Option<usize> {
        if rank == LAUNCHER { self.launcher_host } else { Some(self.hosts.as_ref()?[rank]) }
    }

    /// Returns what keeps the launcher alive, and its variables.
    fn start_launcher(
        &self,
        number: usize,
        hosts: Option<&Hosts>,
        outcome: &Outcome,
        common: &Variables,
    ) -> io::Result<(Box<dyn Any>, Variables)> {
        struct Process(Child);
        impl Drop for Process {
            fn drop(&mut self) {
                let _ = self.0.kill().and_then(|()| self.0.wait());
            }
        }

        if self.launcher_host.is_none() {
            return Ok(self.launcher.map_or((Box::new(()), Vec::new()), |start| start()));
        }
        assert!(hosts.is_some(), "only a job on hosts can put its launcher on one");
        let mut process = Process(self.start(number, LAUNCHER, hosts, outcome, common)?);
        let started = Instant::now();
        loop {
            if let Some(lines) = outcome.posted::<String>("launcher") {
                let pairs = lines.lines().filter_map(|line| line.split_once('='));
                let variables = pairs.map(|(name, value)| (name.into(), value.into())).collect();
                return Ok((Box::new(process), variables));
            }
            let is_starting = process.0.try_wait()?.is_none() && started.elapsed() < self.deadline;
            assert!(is_starting, "the launcher did not start:\n{}", outcome.output(LAUNCHER));
            thread::sleep(Duration::from_millis(2));
        }
    }

    fn start(
        &self,
        number: usize,
        rank: usize,
        hosts: Option<&Hosts>,
        outcome: &Outcome,
        common: &Variables,
    ) -> io::Result<Child> {
        let test = thread::current().name().expect("the test runner names its threads").to_owned();
        let mut words = match (hosts, self.host_of(rank)) {
            (Some(hosts), Some(host)) => hosts.enter(host),
            _ => Vec::new(),
        };
        for (wrapped, wrapper) in &self.wrappers {
            if *wrapped == rank {
                words.extend_from_slice(wrapper);
            }
        }
        if let Some(mpirun) = &self.mpirun {
            words.extend_from_slice(mpirun);
        }
        words.push(env::current_exe()?.display().to_string());

        let mut command = Command::new(&words[0]);
        command.args(&words[1..]);
        command.args([&test, "--exact", "--include-ignored", "--nocapture", "--quiet"]);
        let inherited = env::vars_os().filter_map(|(name, _)| name.into_string().ok());
        for name in inherited {
            if CLEARED_PREFIXES.iter().any(|prefix| name.starts_with(prefix)) {
                command.env_remove(name);
            }
        }
        command
            .env(ASSIGNMENT, format!("{number} {rank} {}", outcome.directory().display()))
            .env("RUST_BACKTRACE", "0");
        match self.mpirun {
            Some(_) => command.env("TMPDIR", outcome.directory()),
            None => command.env("RANK", rank.to_string()).env("WORLD_SIZE", self.size.to_string()),
        };
        command.envs(common.iter().cloned());
        for (only, name, value) in &self.variables {
            if only.is_none_or(|only| only == rank) {
                command.env(name, value);
            }
        }
        let output = File::create(outcome.directory().join(format!("output-{rank}")))?;
        command.stdin(Stdio::piped()).stdout(output.try_clone()?).stderr(output).spawn()
    }

    fn required(&self) -> impl Iterator<Item = usize> {
        (0..self.size).filter(|rank| !self.expendable.contains(rank))
    }

    fn supervise(&self, number: usize, hosts: Option<&Hosts>) -> io::Result<Outcome> {
        let mut outcome = Outcome { directory: TempDir::new()?, statuses: vec![None; self.size] };
        let certify = || Authority::new(outcome.directory(), "authority", 1).issue("rank", 1);
        let mut common = self.has_tls.then(certify).unwrap_or_default();
        let (_launcher, variables) = self.start_launcher(number, hosts, &outcome, &common)?;
        common.extend(variables);
        if self.mpirun.is_some() {
            let status = self.start(number, 0, hosts, &outcome, &common)?.wait()?;
            outcome.statuses = vec![Some(status)];
            let has_finished = |rank| outcome.posted::<bool>(&format!("finished-{rank}")).is_some();
            assert!(self.required().all(has_finished), "a rank failed in {self:?}\n{outcome}");
            return Ok(outcome);
        }
        let mut children = (0..self.size)
            .map(|rank| self.start(number, rank, hosts, &outcome, &common))
            .collect::<io::Result<Vec<_>>>()?;

        let started = Instant::now();
        let mut limit = self.kill_after.unwrap_or(self.deadline);
        let is_running =
            |outcome: &Outcome| self.required().any(|rank| outcome.statuses[rank].is_none());
        while started.elapsed() < limit && (self.kill_after.is_some() || is_running(&outcome)) {
            thread::sleep(Duration::from_millis(2));
            for (status, child) in outcome.statuses.iter_mut().zip(&mut children) {
                *status = child.try_wait()?;
            }
            // After a failure the others get a moment to say what they saw.
            let has_failed =
                |rank: usize| outcome.statuses[rank].is_some() && !outcome.has_succeeded(rank);
            if self.required().any(has_failed) {
                limit = limit.min(started.elapsed() + Duration::from_secs(3));
            }
        }
        for child in &mut children {
            child.kill()?;
        }
        for child in &mut children {
            child.wait()?;
        }

        assert!(
            self.required().all(|rank| outcome.has_succeeded(rank)),
            "a rank failed in {self:?}\n{outcome}"
        );
        Ok(outcome)
    }
}

/// How a job ended. It prints as every rank's status and output.
#[derive(Debug)]
pub struct Outcome {
    directory: TempDir,
    /// `None` for a rank that had to be killed.
    statuses: Vec<Option<ExitStatus>>,
}

impl Outcome {
    /// Whether a rank got to the body and then exited with success.
    fn has_succeeded(&self, rank: usize) -> bool {
        self.statuses[rank].is_some_and(|status| status.success())
            && self.posted::<u32>(&format!("pid-{rank}")).is_some()
    }

    /// The exit code of a rank. Under `mpirun`, rank 0 stands for `mpirun` itself.
    pub fn code(&self, rank: usize) -> Option<i32> {
        self.statuses[rank]?.code()
    }

    /// The job's [directory](Rank::directory).
    pub fn directory(&self) -> &std::path::Path {
        self.directory.path()
    }

    /// What a rank wrote to its standard output and error.
    pub fn output(&self, rank: usize) -> String {
        let path = self.directory().join(format!("output-{rank}"));
        String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
    }

    /// A value that a rank [posted](Rank::post).
    pub fn posted<T: FromStr>(&self, name: &str) -> Option<T> {
        rank::read(self.directory(), name)
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (rank, status) in self.statuses.iter().enumerate() {
            let status = status.map_or("still running, killed".into(), |status| status.to_string());
            let output = self.output(rank).replace("running 1 test", "");
            writeln!(f, "--- rank {rank}: {status}\n{}", output.trim())?;
        }
        Ok(())
    }
}
