//! Running other programs.

use std::env;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result, ensure};

/// A command from words that need no quoting.
pub(crate) fn command(program: &str, words: &str) -> Command {
    let mut command = Command::new(program);
    command.args(words.split_whitespace());
    command
}

pub(crate) fn cargo(words: &str) -> Command {
    let mut cargo = command(&env::var("CARGO").unwrap_or("cargo".into()), words);
    prepare_for_cargo(&mut cargo);
    cargo
}

static INCREMENTAL: AtomicBool = AtomicBool::new(true);

/// Has every later build do without incremental compilation.
pub(crate) fn stop_incremental_builds() {
    INCREMENTAL.store(false, Ordering::Relaxed);
}

/// Sets the environment of a command that runs cargo.
///
/// `cargo run` describes this package in variables that build scripts would take for their own.
pub(crate) fn prepare_for_cargo(command: &mut Command) {
    for name in env::vars_os().filter_map(|(name, _)| name.into_string().ok()) {
        if name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_") {
            command.env_remove(name);
        }
    }
    if !INCREMENTAL.load(Ordering::Relaxed) {
        command.env("CARGO_INCREMENTAL", "0");
    }
}

fn describe(command: &Command) -> String {
    let program = std::path::Path::new(command.get_program()).file_name().unwrap_or_default();
    [program]
        .into_iter()
        .chain(command.get_args())
        .map(|word| word.to_string_lossy())
        .collect::<Vec<_>>()
        .join(" ")
}

/// Shows the command, runs it, and fails if it does.
pub(crate) fn run(command: &mut Command) -> Result<()> {
    let line = describe(command);
    println!("$ {line}");
    ensure!(
        command.status().with_context(|| format!("cannot run `{line}`"))?.success(),
        "`{line}` failed"
    );
    Ok(())
}

pub(crate) fn output(command: &mut Command) -> Result<String> {
    let line = describe(command);
    let output = command
        .stderr(Stdio::inherit())
        .output()
        .with_context(|| format!("cannot run `{line}`"))?;
    ensure!(output.status.success(), "`{line}` failed");
    Ok(String::from_utf8(output.stdout)?)
}

pub(crate) fn metadata() -> Result<serde_json::Value> {
    Ok(serde_json::from_str(&output(&mut cargo("metadata --no-deps --format-version 1"))?)?)
}

pub(crate) fn target_directory() -> Result<String> {
    Ok(metadata()?["target_directory"]
        .as_str()
        .context("cargo names no target directory")?
        .to_owned())
}
