//! What schedulers, and scripts that were written for `torchrun`, expect of `c10d run`.

use std::fs;
use std::process::Command;

use c10d_testkit::Job;
use serde_json::Value;
use tempfile::tempdir;

use crate::support::*;

/// What the launcher leaves in its error file, which must be the only file that it leaves.
fn error_file(flags: &str, script: &str) -> Option<Value> {
    let directory = tempdir().unwrap();
    let path = directory.path().join("error.json");
    let mut launcher = c10d(&format!("run {flags} sh -c"));
    run(launcher.arg(script).env("TORCHELASTIC_ERROR_FILE", &path).env("TMPDIR", directory.path()));
    let text = fs::read(&path).ok();
    assert_eq!(fs::read_dir(&directory).unwrap().count(), text.iter().count());
    text.map(|text| serde_json::from_slice::<Value>(&text).unwrap()["message"].take())
}

#[test]
fn the_error_file_has_the_first_failure() {
    let record = r#"echo '{"message": {"message": "the cause"}}' > "$TORCHELASTIC_ERROR_FILE""#;
    let own = error_file("-n 2", &format!("[ $RANK = 0 ] && exit; {record}; exit 7")).unwrap();
    assert_eq!((&own["message"], &own["errorCode"]), (&"the cause".into(), &7.into()));

    // The last attempt has written none, and the one before is no longer the cause.
    let script = format!("[ $TORCHELASTIC_RESTART_COUNT = 0 ] && {record}; echo panic >&2; exit 3");
    let ours = error_file("--max-restarts 1", &script).unwrap();
    assert_eq!(ours["message"], "rank 0 exited with code 3");
    assert_eq!(ours["extraInfo"]["py_callstack"], "panic");
    assert!(ours["extraInfo"]["timestamp"].as_str().unwrap().parse::<u64>().is_ok());

    let launchers = error_file("--nnodes 2 --standalone", "true").unwrap();
    assert_has(launchers["message"].as_str().unwrap(), &["--standalone is for one node"]);
    assert_eq!(error_file("--max-restarts 1", "[ $TORCHELASTIC_RESTART_COUNT = 1 ]"), None);
}

#[test]
fn the_error_file_needs_no_temporary_directory() {
    let directory = tempdir().unwrap();
    let mut launcher = c10d("run false");
    run(launcher
        .env("TORCHELASTIC_ERROR_FILE", directory.path().join("error"))
        .env("TMPDIR", "/proc"));
    assert_has(&read(directory.path(), "error"), &["rank 0 exited with code 1"]);
}

#[test]
fn redirected_streams_go_to_the_logs_and_teed_ones_show_too() {
    let directory = tempdir().unwrap();
    let mut launcher = c10d("run -n 3 --redirects 0:3,1:1 sh -c");
    launcher.arg("echo out $RANK; echo err $RANK >&2").env("PET_TEE", "0:1");
    let (_, out, err) = run(launcher.env("TMPDIR", directory.path()));
    assert_eq!(sorted_lines(&out), ["[default0]:out 0", "out 2"]);
    let [notice, "err 1", "err 2"] = sorted_lines(&err)[..] else { panic!("{err}") };
    let logs = notice.strip_prefix("c10d: the logs are in ").unwrap().as_ref();
    assert_eq!(read(logs, "attempt_0/0/stderr.log"), "err 0\n");
    assert_eq!(read(logs, "attempt_0/1/stdout.log"), "out 1\n");
}

#[test]
fn the_chosen_rank_reads_standard_input() {
    let script = r#"echo input | "$0" run -n 3 --stdin-rank 1 --rank-prefix cat"#;
    assert_eq!(succeed(Command::new("sh").args(["-c", script, C10D])), "[rank 1] input\n");
}

#[test]
fn settings_that_have_no_effect_are_named() {
    let variables = [
        ("PET_LOCAL_ADDR", "a"),
        ("PET_NNODE", "2"),
        ("PET_NO_PYTHON", "1"),
        ("PET_MODULE", "0"),
        ("PET_RDZV_CONF", "read_timeout=5, protocol=https"),
    ];
    let (code, _, err) = run(c10d("run true").envs(variables));
    let expected = [
        "c10d: PET_LOCAL_ADDR is ignored; set C10D_SOCKET_IFNAME",
        "c10d: PET_NNODE is ignored; no flag reads it",
        "c10d: protocol=https in --rdzv-conf is ignored",
    ];
    assert_eq!((code, sorted_lines(&err)), (0, expected.into()));
}

#[test]
fn rdzv_conf_sets_the_wait_and_who_serves() {
    Job::new(1).on_hosts(&[0]).run(|_| {
        let words =
            "run --nnodes 2 --rdzv-endpoint localhost --rdzv_conf=join_timeout=1,is_host=0 true";
        let (code, _, err) = run(&mut c10d(words));
        assert_eq!(code, 1);
        assert_has(&err, &["cannot reach a store at localhost:29400"]);
    });
}

#[test]
fn an_endpoint_whose_name_resolves_late_is_served() {
    Job::new(2).on_hosts(&[0, 1]).with_own_files().run(|rank| {
        rank.resolve("");
        let flags = "--nnodes 2 --node-timeout 15 --rdzv-id a --rdzv-endpoint leader.test";
        let alone = "--node-timeout 15 --rdzv-endpoint leader.test:29401";
        let mut launchers = vec![c10d(&format!("run {flags} true")).spawn().unwrap()];
        launchers
            .extend((rank.rank == 1).then(|| c10d(&format!("run {alone} true")).spawn().unwrap()));
        std::thread::sleep(std::time::Duration::from_secs(1));
        rank.resolve(&format!("{} leader.test\n", Job::address(1)));
        assert!(launchers.iter_mut().all(|launcher| exit_code(launcher) == Some(0)));
    });
}
