//! Other projects' launchers across two hosts. `cargo xtask ci --full` installs them and runs these.

use std::os::unix::fs::PermissionsExt;
use std::process::{Child, Command};
use std::{env, fs};

use c10d_testkit::{Job, Rank, can_run, python};
use nix::sys::signal::Signal;

use crate::support::*;

/// Runs `body` once on each of two hosts, which have names of their own.
fn on_two_hosts(body: impl FnOnce(&Rank)) {
    let job = Job::new(2).on_hosts(&[0, 1]).with_own_files();
    (0..2).fold(job, |job, rank| job.wrap(rank, &["unshare", "--uts"])).run(|rank| {
        succeed(&mut command("hostname", &format!("node{}", rank.rank)));
        let line = |host| format!("{} node{host}\n", Job::address(host));
        rank.resolve(&format!("127.0.0.1 localhost\n{}{}", line(0), line(1)));
        rank.meet("named", 0..2);
        body(&rank);
        rank.meet("over", 0..2);
    });
}

struct Daemon(Child);

impl Drop for Daemon {
    fn drop(&mut self) {
        signal(&self.0, Signal::SIGTERM);
        let _ = self.0.wait();
    }
}

#[test]
#[ignore = "needs Slurm"]
fn slurm_starts_jobs_on_one_node_and_on_two() {
    if !can_run(&["/usr/sbin/slurmd", "-V"]) {
        return;
    }
    on_two_hosts(|rank| {
        let home = rank.directory().join(format!("slurm-{}", rank.rank));
        fs::create_dir(&home).unwrap();
        let settings = include_str!("slurm.conf").replace("HOME", home.to_str().unwrap());
        fs::write(home.join("slurm.conf"), settings).unwrap();
        let slurm = |program: &str, words: &str| {
            let mut command = command(program, words);
            command
                .env("SLURM_CONF", home.join("slurm.conf"))
                .env("TMPDIR", &home)
                .current_dir(&home);
            command
        };
        let start = |name| Daemon(slurm(&format!("/usr/sbin/{name}"), "-D").spawn().unwrap());
        let _daemons = ((rank.rank == 0).then(|| start("slurmctld")), start("slurmd"));
        if rank.rank == 0 {
            eventually("both nodes are up", || {
                run(&mut slurm("sinfo", "-h -t idle -o %D")).1 == "2\n"
            });
            let srun = |words: &str| succeed(slurm("srun", words).args([C10D, "doctor"]));
            for (flags, layout) in
                [("-N 1 -n 2", "ranks: 2, hosts: 1"), ("-N 2 -n 3", "ranks: 3, hosts: 2")]
            {
                assert_has(&srun(flags), &["started by srun", layout, "Problems: 0"]);
            }
            let launchers =
                format!("-N 2 {C10D} run --nnodes 2 -n 2 --rdzv-endpoint node0 --rdzv-id a");
            assert_has(&srun(&launchers), &["ranks: 4, hosts: 2", "Problems: 0"]);

            succeed(
                slurm("sbatch", "-N 2 -n 4 --wait -o batch --wrap").arg(format!("{C10D} doctor")),
            );
            assert_has(&read(&home, "batch"), &["a group of one forms"]);
        }
        rank.meet("done", 0..2);
    });
}

/// Has rank 0 run `mpirun`, with a script in the place of `ssh` that enters the other host.
fn under_mpirun(program: &str, flags: &str, backend: &str) {
    if !can_run(&[program, "--version"]) {
        return;
    }
    on_two_hosts(|rank| {
        if rank.rank == 0 {
            let shell = rank.directory().join("enter");
            let other: u32 = rank.fetch("pid-1");
            let script =
                format!("#!/bin/sh\nshift\nexec nsenter -t {other} -n -u -m sh -c \"$*\"\n");
            fs::write(&shell, script).unwrap();
            fs::set_permissions(&shell, fs::Permissions::from_mode(0o700)).unwrap();
            let mut mpirun = command(program, &flags.replace("SHELL", shell.to_str().unwrap()));
            mpirun.env("TMPDIR", rank.directory()).env("C10D_BACKEND", backend);
            let report = succeed(mpirun.args([C10D, "doctor"]));
            assert_has(
                &report,
                &["ranks: 4, hosts: 2", &format!("backend: {backend}"), "Problems: 0"],
            );
        }
    });
}

const OPEN_MPI: &str = "--allow-run-as-root --bind-to none --mca plm_rsh_agent SHELL \
                        --host node0:2,node1:2 -x C10D_BACKEND";

#[test]
#[ignore = "slow: starts another project's daemons"]
fn open_mpi_starts_a_job_on_two_hosts() {
    under_mpirun("mpirun.openmpi", &format!("{OPEN_MPI} -x MASTER_ADDR=node0"), "gloo");
    #[cfg(feature = "mpi")]
    under_mpirun("mpirun.openmpi", &format!("{OPEN_MPI} --mca mpi_yield_when_idle 1"), "mpi");
}

#[test]
#[ignore = "slow: starts another project's daemons"]
fn mpich_starts_a_job_on_two_hosts() {
    let flags = "-launcher rsh -launcher-exec SHELL -hosts node0:2,node1:2 -genv MASTER_ADDR node0";
    under_mpirun("mpirun.mpich", flags, "gloo");
}

#[test]
#[ignore = "needs the wheel, in the directory that TESTKIT_WHEEL names"]
fn pytorch_trains_on_two_hosts_and_status_finds_its_late_rank() {
    let Some(python) = python() else { return };
    let Some(wheel) = env::var_os("TESTKIT_WHEEL") else {
        return c10d_testkit::skip("TESTKIT_WHEEL is not set");
    };
    on_two_hosts(|rank| {
        let flags =
            format!("--nnodes 2 --nproc-per-node 2 --node-rank {} --master-addr node0", rank.rank);
        let mut torchrun: Command = command(&python, &format!("-m torch.distributed.run {flags}"));
        torchrun.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/program/ddp.py"));
        torchrun.env("PYTHONPATH", wheel).env("C10D_REPLACE_GLOO", "1");
        let mut torchrun = torchrun.current_dir(rank.directory()).spawn().unwrap();
        if rank.rank == 0 {
            rank.fetch::<String>("trained");
            eventually("the late rank is named", || {
                let (_, out, _) = run(&mut c10d(&format!("status {}", torchrun.id())));
                out.contains("wait for rank 3 (pid ") && out.contains("on node1)")
            });
            rank.post("found", true);
        }
        assert!(torchrun.wait().unwrap().success());
    });
}
