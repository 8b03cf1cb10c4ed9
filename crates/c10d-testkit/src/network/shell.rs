//! Running `ip` and `ss`.

use std::io;
use std::process::Command;

/// Runs a script that must succeed, and returns its output. `prefix` may say where, as
/// `nsenter` does.
pub(super) fn run(prefix: &[String], script: &str) -> io::Result<String> {
    let script = format!("PATH=$PATH:/usr/sbin:/sbin; {script}");
    let words: Vec<&str> = prefix.iter().map(String::as_str).chain(["sh", "-c", &script]).collect();
    let output = Command::new(words[0]).args(&words[1..]).output()?;
    if !output.status.success() {
        return Err(io::Error::other(String::from_utf8_lossy(&output.stderr)));
    }
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}
