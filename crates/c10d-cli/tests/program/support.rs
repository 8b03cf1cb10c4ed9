//! Running the program, and watching what it starts.

use std::path::Path;
use std::process::{Child, Command};
use std::time::{Duration, Instant};
use std::{fs, thread};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

pub(crate) const C10D: &str = env!("CARGO_BIN_EXE_c10d");

pub(crate) fn c10d(words: &str) -> Command {
    command(C10D, words)
}

/// A command that does not inherit this process's `RANK` and `WORLD_SIZE`.
pub(crate) fn command(program: &str, words: &str) -> Command {
    let mut command = Command::new(program);
    command.args(words.split_whitespace()).env_remove("RANK").env_remove("WORLD_SIZE");
    command
}

/// The exit code, standard output and standard error.
pub(crate) fn run(command: &mut Command) -> (i32, String, String) {
    let output = command.output().unwrap();
    (
        output.status.code().unwrap(),
        String::from_utf8(output.stdout).unwrap(),
        String::from_utf8(output.stderr).unwrap(),
    )
}

#[track_caller]
pub(crate) fn assert_has(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "expected {part:?} in:\n{text}");
    }
}

/// The standard output of a command that must succeed.
#[track_caller]
pub(crate) fn succeed(command: &mut Command) -> String {
    let (code, out, err) = run(command);
    assert_eq!(code, 0, "{command:?}\n{out}\n{err}");
    out
}

pub(crate) fn sorted_lines(text: &str) -> Vec<&str> {
    let mut lines: Vec<_> = text.lines().collect();
    lines.sort_unstable();
    lines
}

pub(crate) fn signal(child: &Child, signal: Signal) {
    kill(Pid::from_raw(child.id() as i32), signal).unwrap();
}

/// `c10d run` of a shell script, in `directory`. Its standard error goes to the file `errors`.
pub(crate) fn launch(flags: &str, script: &str, directory: &Path, errors: &str) -> Child {
    let errors = fs::File::create(directory.join(errors)).unwrap();
    c10d(&format!("run {flags} sh -c"))
        .args([script, C10D])
        .current_dir(directory)
        .stderr(errors)
        .spawn()
        .unwrap()
}

pub(crate) fn read(directory: &Path, name: &str) -> String {
    fs::read_to_string(directory.join(name)).unwrap_or_default()
}

#[track_caller]
pub(crate) fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let started = Instant::now();
    while !holds() {
        assert!(started.elapsed() < Duration::from_secs(20), "it never came true that {what}");
        thread::sleep(Duration::from_millis(5));
    }
}

/// The exit code of a launcher that must end well within the default `--shutdown-timeout`.
#[track_caller]
pub(crate) fn exit_code(launcher: &mut Child) -> Option<i32> {
    eventually("the launcher ends", || launcher.try_wait().unwrap().is_some());
    launcher.wait().unwrap().code()
}
