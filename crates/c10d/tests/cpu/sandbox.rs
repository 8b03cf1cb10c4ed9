//! Containers and other confinement, and what a job asks of the kernel.

#![cfg(feature = "shm")]

use std::collections::BTreeSet;
use std::fs;
use std::time::Duration;

use c10d::{ProcessGroup, ReduceOp};
use c10d_testkit::conformance::{self, Check, Form};
use c10d_testkit::{Job, Rank, can_run};

use crate::support::*;

/// The words that run a command in new namespaces, after a shell command there.
fn unshared<'a>(flags: &'a str, script: &'a str) -> Vec<&'a str> {
    let mut words = vec!["unshare"];
    if !nix::unistd::geteuid().is_root() {
        words.push("-Ur");
    }
    words.extend(flags.split(' '));
    words.extend(["sh", "-c", script]);
    words
}

/// Runs the suite with rank 1 of 3 confined, and checks who ends up sharing memory.
fn with_one_rank(wrapper: &[&str], shares: bool, prepare: impl Fn(&Rank)) {
    if can_run(&[wrapper, &["true"]].concat()) {
        plain_job(3).wrap(1, wrapper).run(|rank| {
            prepare(&rank);
            let pg = c10d::init().unwrap();
            conformance::all(&pg, &[1 << 20]);
            assert_eq!(segments() > 0, shares || pg.rank() != 1);
        });
    }
}

#[test]
fn memory_is_shared_despite_a_tiny_read_only_dev_shm() {
    let script = r#"mount -t tmpfs -o ro,size=4k none /dev/shm && exec "$0" "$@""#;
    with_one_rank(&unshared("-m", script), true, |_| {});
}

#[test]
fn killing_everything_leaves_nothing_behind() {
    // For the ranks, /dev/shm, /run, /var/tmp and TMPDIR are all this one directory.
    let script = r#"for d in /dev/shm /run /var/tmp; do mount --bind "${LEFTOVERS:-$d}" $d; done; TMPDIR=$LEFTOVERS exec "$0" "$@""#;
    let wrapper = unshared("-m", script);
    let leftovers = tempfile::tempdir().unwrap();
    if !can_run(&[&wrapper[..], &["true"]].concat()) {
        return;
    }
    let path = leftovers.path().display().to_string();
    for millis in [5, 10, 15, 20, 30, 45, 70, 100, 200, 400] {
        let job =
            (0..4).fold(plain_job(4).env("LEFTOVERS", &path), |job, rank| job.wrap(rank, &wrapper));
        job.kill_after(Duration::from_millis(millis)).run_and_check(
            |_| {
                loop {
                    let pg = c10d::init().unwrap().split(Some(0), 0).unwrap().unwrap();
                    Check::new(&pg, 100_000).run::<f32>(Form::AllReduce, ReduceOp::Sum);
                }
            },
            |outcome| {
                assert!(!outcome.to_string().contains("SIGBUS"), "{outcome}");
                assert_eq!(files_under(path.as_ref()), 0, "{outcome}");
            },
        );
    }
}

/// Directories do not count: each rank repeats the test's start, and so makes an empty one.
fn files_under(directory: &std::path::Path) -> usize {
    fs::read_dir(directory)
        .unwrap()
        .flatten()
        .map(|entry| if entry.path().is_dir() { files_under(&entry.path()) } else { 1 })
        .sum()
}

#[test]
fn separate_mount_and_pid_namespaces_still_share_memory() {
    with_one_rank(&unshared("-mpf --mount-proc --kill-child", r#"exec "$0" "$@""#), true, |_| {});
}

#[test]
fn a_cpu_quota_is_seen_by_a_rank_that_is_bound_to_one_cpu() {
    // The files of both versions of cgroups, at each level, with a quota of one CPU.
    let script = r#"mount -t tmpfs none /sys/fs/cgroup && for group in $(cut -d: -f3 /proc/self/cgroup); do
        for d in "/sys/fs/cgroup$group" "/sys/fs/cgroup/cpu$group"; do mkdir -p "$d" && cd "$d" &&
        touch cgroup.controllers && echo "100000 100000" > cpu.max &&
        echo 100000 | tee cpu.cfs_quota_us > cpu.cfs_period_us; done; done; exec taskset -c "$CPU" "$0" "$@""#;
    let wrapper = unshared("-m", script);
    let cpus = c10d_sys::cpus::allowed().unwrap();
    // The rank repeats the start of the test, and is bound by then.
    if cpus.len() < 2 && std::env::var_os("CPU").is_none() {
        return c10d_testkit::skip("with one CPU, a quota of one limits nothing");
    }
    if can_run(&[&unshared("-m", "taskset -V")[..], &["true"]].concat()) {
        plain_job(1).env("CPU", cpus[0]).wrap(0, &wrapper).run(|_| {
            assert_eq!(c10d_sys::cpus::quota(), Some(1));
            assert_eq!(c10d_sys::cpus::allowed().unwrap().len(), 1);
        });
    }
}

#[test]
fn an_unreadable_boot_id_means_tcp() {
    let script = r#"mount --bind /dev/null /proc/sys/kernel/random/boot_id && exec "$0" "$@""#;
    with_one_rank(&unshared("-m", script), false, |_| {});
}

#[test]
fn separate_networks_fall_back_even_when_called_one_host() {
    job_on_hosts(&[0, 1, 0]).env("C10D_HOST_ID", "same").run(|_| {
        let pg = c10d::init().unwrap();
        conformance::all(&pg, &[1 << 20]);
        assert_eq!((pg.topology().host_count(), segments() > 0), (1, pg.rank() != 1));
    });
}

#[test]
fn a_rank_of_another_user_is_refused_shared_memory_and_uses_tcp() {
    if !nix::unistd::geteuid().is_root() {
        return c10d_testkit::skip("only root can change its user");
    }
    // Rank 1 looks able to share memory like the others, until it tries to attach.
    with_one_rank(&["env"], false, |rank| {
        if rank.rank == 1 {
            nix::unistd::seteuid(65_534.into()).unwrap();
        }
        let shm_only = c10d::builder().transport(c10d::Transport::Shm);
        assert_says(&failure(|| shm_only.init()), "uid 65534");
    });
}

#[test]
fn a_job_works_when_system_calls_are_denied() {
    let check = |pg: &ProcessGroup, shares: bool| {
        conformance::all(pg, &[1 << 20]);
        assert_eq!(segments() > 0, shares);
    };
    plain_job(3).run(|_| {
        deny(&[libc::SYS_process_vm_readv, libc::SYS_ptrace]);
        check(&c10d::init().unwrap(), true);
    });
    plain_job(3).run(|_| {
        deny(&[libc::SYS_memfd_create]);
        check(&c10d::init().unwrap(), cfg!(feature = "named-segments"));
        if !cfg!(feature = "named-segments") {
            let shm_only = c10d::builder().transport(c10d::Transport::Shm);
            assert_says(&failure(|| shm_only.init()), "`memfd_create` is denied");
        }
    });
}

#[test]
fn the_kernel_picks_the_addresses_and_small_calls_make_no_system_call() {
    if !can_run(&["strace", "true"]) {
        return;
    }
    const CALLS: usize = 20_000;
    let traced = |job: Job| job.wrap(0, &["strace", "-f", "-qq"]);
    traced(job(2, Layout::Shm)).run_and_check(
        |_| {
            let pg = c10d::init().unwrap();
            let mark = |name: &str| assert!(fs::metadata(format!("/no/such/{name}")).is_err());
            pg.barrier().unwrap();
            mark("begin");
            for _ in 0..CALLS {
                pg.all_reduce(&mut [1f32, 2.0], ReduceOp::Sum).unwrap();
            }
            mark("end");
        },
        |outcome| {
            let trace = outcome.output(0);
            let binds: Vec<&str> = trace.lines().filter(|line| line.contains(" bind(")).collect();
            let is_unnamed_unix = |line: &str| line.contains("{sa_family=AF_UNIX}, 2");
            let kinds: BTreeSet<bool> = binds.iter().map(|line| is_unnamed_unix(line)).collect();
            assert_eq!(kinds.len(), 2, "{trace}");
            assert!(binds.iter().all(|line| is_unnamed_unix(line) || line.contains("htons(0)")));
            // A rank that is kept waiting, as on a busy machine, yields and sleeps. No other
            // system call may show.
            let steady = trace.split("/no/such/").nth(1).unwrap();
            let is_waiting = |line: &&str| {
                ["sched_yield", "futex", "resumed"].iter().any(|call| line.contains(call))
            };
            let (waits, others): (Vec<_>, Vec<_>) = steady.lines().partition(is_waiting);
            println!(
                "{CALLS} all-reduces: {} waits and {} other system calls",
                waits.len(),
                others.len()
            );
            assert!(others.len() < CALLS / 20, "{others:?}");
        },
    );
}
