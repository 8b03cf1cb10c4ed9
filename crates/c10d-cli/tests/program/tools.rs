//! The small commands, and bad input to any.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use c10d_testkit::Job;
use nix::sys::signal::Signal;

use crate::support::*;

#[test]
fn bad_input_gets_a_clear_error() {
    let cases = [
        ("bench all_reduce -b 1X", "64K"),
        ("bench all_reduce -b 2M -e 1M", "above the largest"),
        ("bench all_reduce -f 1", "2.."),
        ("bench broadcast -r 1", "less than 1"),
        ("bench ping_pong", "an even number"),
        ("run -n 0 true", "from 1 to 65536"),
        ("run -n 2 /no/such/program", "cannot start /no/such/program: "),
        ("run -n 2 no-such-program", "cannot start no-such-program from PATH: "),
        ("run --local_addr=a true", "torchrun's --local_addr is not supported; set C10D_"),
        ("run --tee 4 true", "0, 1, 2 or 3"),
        ("run -r 0:1,2 true", "a list such as"),
        ("run --rdzv-conf timeout true", "KEY=VALUE"),
        ("run --rdzv-conf join_timeout=1m true", "seconds for join_timeout"),
        ("run -n 2 --stdin-rank 2 true", "less than the number of ranks"),
        ("run -m --no-python true", "cannot be used with --no-python"),
        ("run --nnodes 4:1 true", "MIN no more than MAX"),
        ("run --nnodes 2 --node-rank 2 true", "less than --nnodes"),
        ("run --nnodes 2 --standalone true", "for one node"),
        ("run --nnodes 2 --rdzv-endpoint localhost:0 true", "name a port"),
        ("run --rdzv-endpoint localhost:port true", "HOST:PORT"),
        ("run --rdzv-backend etcd true", "static, c10d"),
        ("run --log-dir /dev/null/logs true", "cannot make a directory in /dev/null/logs"),
        ("store --bind nowhere", "IPv4 or IPv6"),
        ("trace /no/such/directory", "cannot read /no/such/directory"),
    ];
    for (words, message) in cases {
        let (code, _, err) = run(&mut c10d(words));
        assert_ne!(code, 0, "{words}");
        assert_has(&err, &[message]);
    }
}

#[test]
fn completions_offer_the_flags() {
    for shell in ["bash", "zsh", "fish"] {
        assert_has(
            &succeed(&mut c10d(&format!("completions {shell}"))),
            &["nproc-per-node", "doctor"],
        );
    }
    let complete = r#"eval "$("$0" completions bash)"; COMP_WORDS=(c10d run --max); COMP_CWORD=2; _c10d c10d --max run; echo "${COMPREPLY[@]}""#;
    assert_eq!(succeed(Command::new("bash").args(["-c", complete, C10D])), "--max-restarts\n");
}

#[test]
fn a_store_of_its_own_serves_several_jobs_at_once() {
    let mut store = c10d("store --port 0").stdout(Stdio::piped()).spawn().unwrap();
    let address = BufReader::new(store.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    let nodes = ["a", "b", "a", "b"].map(|job| {
        let mut node = c10d(&format!(
            "run --nnodes 2 --rdzv-endpoint {address} --rdzv-id {job} --node-timeout 60"
        ));
        node.args([C10D, "doctor"]).stdout(Stdio::piped()).spawn().unwrap()
    });
    let outputs = nodes.map(|node| node.wait_with_output().unwrap());
    signal(&store, Signal::SIGTERM);
    assert!(
        store.wait().unwrap().success() && outputs.iter().all(|output| output.status.success())
    );
    let reports = outputs
        .iter()
        .filter(|output| String::from_utf8_lossy(&output.stdout).contains("ranks: 2"));
    assert_eq!(reports.count(), 2);
}

#[test]
fn doctor_gives_each_problem_with_its_remedy() {
    assert_has(
        &succeed(&mut c10d("doctor")),
        &["gloo: built in", "lo: 127.0.0.1", "open files", "Problems: 0"],
    );

    let script = r#"ulimit -Sn 100; C10D_TRANSPORT=udp exec "$0" doctor"#;
    let (code, out, _) = run(Command::new("sh").args(["-c", script, C10D]));
    assert_eq!(code, 1);
    assert_has(&out, &["100 open files", "ulimit -n", "auto, shm or tcp", "Problems: 2"]);

    Job::new(1).on_hosts(&[0]).run(|_| {
        let (code, out, _) = run(Command::new("unshare").args(["--net", C10D, "doctor"]));
        assert_eq!(code, 1);
        assert_has(&out, &["ip link set lo up", "no interface leads to other hosts"]);
    });
}
