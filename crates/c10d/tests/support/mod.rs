//! Jobs on each kind of layout, and looking at a process from the inside.

use std::any::Any;
use std::fmt::Debug;
use std::net::{Ipv4Addr, SocketAddr};
use std::time::{Duration, Instant};
use std::{fs, thread};

use c10d::store::{TcpStore, TcpStoreOptions, TcpStoreServer};
use c10d::{Builder, Error, ProcessGroup, Result};
pub(crate) use c10d_testkit::process::*;
use c10d_testkit::{Job, Rank, Variables};

/// How long a test lets a failure take to show. The guarantee is one second, but tests share their
/// cores; `cargo xtask soak` measures the real times.
pub(crate) const PROMPTLY: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Layout {
    Shm,
    Tcp,
    /// Two hosts with the ranks dealt round-robin, told apart by `C10D_HOST_ID`.
    Mixed,
}

/// The layouts to test. Without the `shm` feature all three would use TCP.
pub(crate) const LAYOUTS: &[Layout] =
    if cfg!(feature = "shm") { &[Layout::Shm, Layout::Tcp, Layout::Mixed] } else { &[Layout::Tcp] };

pub(crate) fn serve_store() -> TcpStoreServer {
    TcpStoreServer::bind((Ipv4Addr::LOCALHOST, 0).into(), &TcpStoreOptions::default()).unwrap()
}

/// Options with the job's certificate, if it is [`with_tls`](Job::with_tls).
pub(crate) fn store_options() -> TcpStoreOptions {
    let files = c10d_bootstrap::launch::tls_files(c10d_bootstrap::launch::TLS_VARIABLES);
    TcpStoreOptions::default().tls_files(files.unwrap())
}

/// How ranks are joined over TCP.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Wiring {
    pub(crate) sockets: usize,
    /// It has an effect only with the `tls` feature.
    pub(crate) tls: bool,
}

impl Wiring {
    pub(crate) const PLAIN: Self = Self { sockets: 1, tls: false };
    pub(crate) const ALL: [Self; 4] = [
        Self::PLAIN,
        Self { sockets: 3, tls: false },
        Self { sockets: 1, tls: true },
        Self { sockets: 2, tls: true },
    ];

    pub(crate) fn apply(self, job: Job) -> Job {
        let job = job.env("C10D_SOCKETS", self.sockets);
        if self.tls && cfg!(feature = "tls") { job.with_tls() } else { job }
    }
}

fn launcher() -> (Box<dyn Any>, Variables) {
    let server = serve_store();
    let variables = [
        ("MASTER_ADDR", "127.0.0.1".into()),
        ("MASTER_PORT", server.local_addr().port().to_string()),
        ("TORCHELASTIC_USE_AGENT_STORE", "True".into()),
    ];
    (Box::new(server), variables.map(|(name, value)| (name.to_owned(), value)).into())
}

/// A client of the store that a [`plain_job`]'s launcher serves.
pub(crate) fn launchers_store() -> TcpStore {
    let port: u16 = std::env::var("MASTER_PORT").unwrap().parse().unwrap();
    TcpStore::connect((Ipv4Addr::LOCALHOST, port), &TcpStoreOptions::default()).unwrap()
}

/// A job whose launcher serves the store, with every setting at its default.
pub(crate) fn plain_job(size: usize) -> Job {
    Job::new(size).launcher(launcher)
}

pub(crate) fn job(size: usize, layout: Layout) -> Job {
    match layout {
        Layout::Shm => plain_job(size).env("C10D_TRANSPORT", "shm"),
        Layout::Tcp => plain_job(size).env("C10D_TRANSPORT", "tcp"),
        Layout::Mixed => (0..size)
            .fold(plain_job(size), |job, rank| job.rank_env(rank, "C10D_HOST_ID", rank % 2)),
    }
}

/// A job in network namespaces. Rank 0 serves the store, on a port that is free in its own.
pub(crate) fn job_on_hosts(hosts: &[usize]) -> Job {
    Job::new(hosts.len())
        .on_hosts(hosts)
        .env("MASTER_ADDR", Job::address(hosts[0]))
        .env("MASTER_PORT", 29500)
}

/// Runs `body` with a fresh group on each layout.
pub(crate) fn on_every_layout(size: usize, body: impl Fn(ProcessGroup, Rank)) {
    for &layout in LAYOUTS {
        job(size, layout).run(|rank| {
            let pg = c10d::init().unwrap();
            // Otherwise a fault in `body` could fail a slower rank's `init`.
            rank.meet("init", 0..size);
            body(pg, rank);
        });
    }
}

/// A builder whose store rank 0 serves, on a port of the kernel's choice.
pub(crate) fn store_on_rank_zero(rank: &Rank) -> (Builder, Option<TcpStoreServer>) {
    let server = (rank.rank == 0).then(serve_store);
    if let Some(server) = &server {
        rank.post("store", server.local_addr());
    }
    let address: SocketAddr = rank.fetch("store");
    let store = TcpStore::connect(address, &TcpStoreOptions::default()).unwrap();
    (c10d::builder().store(store), server)
}

/// The error of a call that must fail, and promptly.
pub(crate) fn failure<T: Debug>(call: impl FnOnce() -> Result<T>) -> Error {
    let started = Instant::now();
    let error = call().unwrap_err();
    assert!(started.elapsed() < PROMPTLY, "it took {:?} to get: {error}", started.elapsed());
    error
}

/// Repeats a call until it fails.
pub(crate) fn until_failure(mut call: impl FnMut() -> Result<()>) -> Error {
    loop {
        if let Err(error) = call() {
            return error;
        }
    }
}

#[track_caller]
pub(crate) fn assert_lost(error: &Error, culprit: usize) {
    assert!(matches!(error, Error::PeerLost { rank, .. } if *rank == culprit), "{error}");
    assert_says(error, &format!("rank {culprit} "));
}

#[track_caller]
pub(crate) fn assert_late(error: &Error, culprits: &[usize], how: &str) {
    assert!(matches!(error, Error::Timeout { ranks, .. } if ranks == culprits), "{error}");
    assert_says(error, how);
}

#[track_caller]
pub(crate) fn assert_says(error: &Error, text: &str) {
    assert!(error.to_string().contains(text), "expected {text:?} in: {error}");
}

pub(crate) fn sleep_ms(millis: u64) {
    thread::sleep(Duration::from_millis(millis));
}

/// Waits for something that other threads bring about.
#[track_caller]
pub(crate) fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let started = Instant::now();
    while !holds() {
        assert!(started.elapsed() < PROMPTLY, "it never came true that {what}");
        sleep_ms(5);
    }
}

pub(crate) fn entries(directory: &str) -> usize {
    fs::read_dir(directory).unwrap().count()
}

/// A line of `/proc/self/status`, such as `VmRSS`, in bytes.
pub(crate) fn memory(name: &str) -> usize {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find(|line| line.starts_with(name)).unwrap();
    line.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap() << 10
}

/// How many shared segments and buffers are mapped.
pub(crate) fn segments() -> usize {
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let names = ["memfd:shm-transport", "memfd:c10d-buffer", "/dev/shm/shmem_"];
    names.iter().map(|name| maps.matches(name).count()).sum()
}

pub(crate) fn thread_names() -> Vec<String> {
    let name = |task: fs::DirEntry| {
        Some(fs::read_to_string(task.path().join("comm")).ok()?.trim().to_owned())
    };
    fs::read_dir("/proc/self/task").unwrap().flatten().filter_map(name).collect()
}

/// A time that means the same in all processes.
pub(crate) fn now_us() -> u64 {
    std::time::SystemTime::UNIX_EPOCH.elapsed().unwrap().as_micros() as u64
}

/// Kills this process after a delay, which lets the caller get into its next calls first.
pub(crate) fn die_soon() {
    die_after(Duration::from_millis(150));
}

/// Returns at once, and kills this process when `delay` has passed.
pub(crate) fn die_after(delay: Duration) {
    thread::spawn(move || {
        thread::sleep(delay);
        die();
    });
}

/// How far a call raises the peak of resident memory. The call's buffers must be touched already.
pub(crate) fn peak_growth(call: impl FnOnce()) -> usize {
    fs::write("/proc/self/clear_refs", "5").unwrap();
    let before = memory("VmRSS");
    call();
    memory("VmHWM").saturating_sub(before)
}

/// The bytes that this process has touched in the mappings with this `name`.
#[cfg(feature = "shm")]
pub(crate) fn resident(name: &str) -> usize {
    let maps = fs::read_to_string("/proc/self/smaps").unwrap();
    let kibibytes = |after: &str| {
        let (_, rest) = after.split_once("Rss:").unwrap();
        rest.split_whitespace().next().unwrap().parse::<usize>().unwrap()
    };
    maps.split(name).skip(1).map(kibibytes).sum::<usize>() << 10
}
