//! One program under each launcher, and PyTorch under ours. Other projects' launchers listen on
//! every address, so each test has a network of its own.

use std::collections::BTreeMap;
use std::fs;
use std::process::Command;

use c10d_testkit::{Job, Rank, can_run, python};
use nix::sys::signal::Signal;

use crate::support::*;

fn isolated(body: impl FnOnce(Rank)) {
    Job::new(1).on_hosts(&[0]).env("GLOO_SOCKET_IFNAME", "lo").run(body);
}

/// Runs two jobs at once, one through a wrapper script, and neither with `MASTER_ADDR`.
fn under_mpirun(program: &str, flags: &str, name: &str) {
    if !can_run(&[program, "--version"]) {
        return;
    }
    isolated(|rank| {
        // Open MPI's launchers race to create their session directory if they share one.
        let start = |ranks: usize, words: &[&str]| {
            let scratch = rank.directory().join(ranks.to_string());
            fs::create_dir(&scratch).unwrap();
            let mut mpirun = command(program, &format!("{flags} -n {ranks}"));
            mpirun
                .env("TMPDIR", rank.directory())
                .env("OMPI_MCA_orte_tmpdir_base", &scratch)
                .env("PRTE_MCA_prte_tmpdir_base", &scratch);
            let report = succeed(mpirun.args(words));
            assert_has(&report, &[name, &format!("ranks: {ranks}, hosts: 1"), "Problems: 0"]);
        };
        std::thread::scope(|threads| {
            threads.spawn(|| start(2, &[C10D, "doctor"]));
            start(3, &["sh", "-c", r#""$0" doctor; true"#, C10D]);
        });
        let ours = fs::read_dir(rank.directory())
            .unwrap()
            .flatten()
            .find(|entry| entry.file_name().to_string_lossy().starts_with("c10d-"));
        assert_eq!(fs::read_dir(ours.unwrap().path()).unwrap().count(), 0);
    });
}

#[test]
fn two_jobs_start_at_once_under_open_mpi() {
    under_mpirun(
        "mpirun.openmpi",
        "--allow-run-as-root --oversubscribe",
        "started by Open MPI's mpirun",
    );
}

#[test]
fn two_jobs_start_at_once_under_mpich() {
    under_mpirun("mpirun.mpich", "-launcher fork -hosts 127.0.0.1", "started by MPICH's mpirun");
}

/// Starts two ranks that run until they are stopped, and looks at them by their launcher's process id.
fn assert_status_shows_the_job(launcher: &mut Command) {
    let endless = "bench barrier --iters 4000000000".split(' ');
    let mut launcher = launcher.arg(C10D).args(endless).spawn().unwrap();
    eventually("both ranks answer", || {
        let (_, out, _) = run(&mut c10d(&format!("status --json {}", launcher.id())));
        out.matches(r#""state":"running""#).count() == 2
    });
    signal(&launcher, Signal::SIGTERM);
    launcher.wait().unwrap();
}

#[test]
fn status_finds_a_job_under_mpirun() {
    if can_run(&["mpirun.openmpi", "--version"]) {
        isolated(|rank| {
            let mut mpirun = command("mpirun.openmpi", "--allow-run-as-root --oversubscribe -n 2");
            assert_status_shows_the_job(mpirun.env("TMPDIR", rank.directory()));
        });
    }
}

#[test]
fn status_finds_a_job_under_pytorch_launcher() {
    let Some(python) = python() else { return };
    isolated(|_| {
        assert_status_shows_the_job(&mut torchrun(&python, "--nproc-per-node 2 --standalone"))
    });
}

fn torchrun(python: &str, flags: &str) -> Command {
    command(python, &format!("-m torch.distributed.run --no-python --local-addr 127.0.0.1 {flags}"))
}

#[test]
fn pytorch_launcher_restarts_on_a_store_that_keeps_its_keys() {
    let Some(python) = python() else { return };
    isolated(|_| {
        // The first time, rank 0 is killed in mid-init, with its announcement in the store.
        let script = r#"case $TORCHELASTIC_RESTART_COUNT$RANK in 01) sleep 1; exit 1;; 10) sleep 0.5;; esac; exec "$0" doctor"#;
        for store in ["--master-port 29500", "--standalone"] {
            let mut torchrun =
                torchrun(&python, &format!("--nproc-per-node 2 --max-restarts 1 {store} sh -c"));
            assert_has(&succeed(torchrun.args([script, C10D])), &["ranks: 2", "Problems: 0"]);
        }
    });
}

#[test]
fn pytorch_launcher_has_no_variable_or_flag_that_ours_ignores() {
    let Some(python) = python() else { return };
    isolated(|_| {
        let flags = "--nproc-per-node 2 --master-port 29500 --rdzv-id x --max-restarts 2 sh -c";
        let variables = |launcher: &mut Command| -> BTreeMap<String, String> {
            let out = succeed(launcher.arg("[ $RANK = 0 ] || env").env_remove("OMP_NUM_THREADS"));
            out.lines()
                .filter_map(|line| line.split_once('='))
                .map(|(name, value)| (name.into(), value.into()))
                .collect()
        };
        let ours = variables(&mut c10d(&format!("run {flags}")));
        let theirs = variables(&mut torchrun(&python, flags));
        assert_eq!(theirs["ROLE_RANK"], "1");
        let is_set_for_workers = |name: &str| {
            [
                "TORCHELASTIC",
                "TORCH_NCCL",
                "ROLE",
                "GROUP",
                "LOCAL",
                "MASTER",
                "RANK",
                "WORLD",
                "OMP",
            ]
            .iter()
            .any(|start| name.starts_with(start))
        };
        for (name, value) in theirs.iter().filter(|(name, _)| is_set_for_workers(name)) {
            assert!(
                ours.get(name).is_some_and(|own| own == value || name.ends_with("ERROR_FILE")),
                "{name}={value} in {ours:?}"
            );
        }

        let list = "import torch.distributed.run as r; print(*(f for a in r.get_args_parser()._actions for f in a.option_strings))";
        for flag in succeed(Command::new(&python).args(["-c", list])).split_whitespace() {
            let (_, _, err) = run(&mut c10d(&format!("run {flag}")));
            assert!(!err.contains("unexpected argument"), "{err}");
        }
    });
}

#[test]
fn pytorch_script_runs_and_restarts_under_ours() {
    let Some(python) = python() else { return };
    isolated(|_| {
        let mut launcher = c10d("run --standalone --nproc_per_node=2 --max-restarts 1");
        launcher.args([concat!(env!("CARGO_MANIFEST_DIR"), "/tests/program/train.py"), "--sum"]);
        let out = succeed(launcher.env("PYTHON_EXEC", python));
        assert_eq!(out.matches("--sum 3\n").count(), 2, "{out}");
    });
}

#[test]
#[cfg(feature = "mpi")]
fn bench_and_doctor_run_on_the_mpi_backend() {
    isolated(|rank| {
        let mpirun = |words: &str| {
            let mut mpirun = command("mpirun.openmpi", "--allow-run-as-root --oversubscribe -n 2");
            succeed(
                mpirun
                    .arg(C10D)
                    .args(words.split(' '))
                    .env("C10D_BACKEND", "mpi")
                    .env("TMPDIR", rank.directory()),
            )
        };
        assert_has(&mpirun("doctor"), &["mpi: Open MPI v", "backend: mpi", "within host 0: MPI"]);
        assert_has(
            &mpirun("bench reduce_scatter -b 1K -e 1K --iters 1 -d bf16"),
            &["mpi", "bfloat16"],
        );
        let (code, _, err) = run(c10d("bench barrier -n 2")
            .env("C10D_BACKEND", "mpi")
            .env("OMPI_MCA_ess_singleton_isolated", "1"));
        assert_ne!(code, 0);
        assert_has(&err, &["start the job with the mpirun of Open MPI"]);
    });
}

#[test]
#[cfg(feature = "tls")]
fn with_tls_our_store_refuses_pytorch_and_jobs_start_under_either_launcher() {
    let Some(python) = python() else { return };
    Job::new(1).on_hosts(&[0]).with_tls().run(|_| {
        let (code, report, errors) = run(c10d("run -n 2").args([C10D, "doctor"]));
        assert_eq!((code, &*errors), (0, ""), "{report}");

        let mut torchrun = torchrun(&python, "--nproc-per-node 2 --standalone");
        let (code, report, errors) = run(torchrun.args([C10D, "doctor"]).env("C10D_TRANSPORT", "tcp"));
        assert_eq!(code, 0, "{report}\n{errors}");
        assert_eq!(errors.matches("is PyTorch's, so TLS does not protect it").count(), 1, "{errors}");

        let script = "import datetime, os, torch.distributed as dist; \
            dist.TCPStore('127.0.0.1', int(os.environ['MASTER_PORT']), timeout=datetime.timedelta(seconds=1))";
        let (code, _, errors) = run(c10d("run -n 1").args(["--no-python", &python, "-c", script]));
        assert!(code != 0 && errors.contains("Ping failed"), "{errors}");
    });
}
