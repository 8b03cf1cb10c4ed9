//! `cargo xtask gpu-bundle`.

use std::fs;

use anyhow::{Context, Result, ensure};

use crate::shell::{cargo, command, output, run, target_directory};

const SIZE_LIMIT: u64 = 50 << 20;

/// Builds something, and returns the path of its executable.
fn build(words: &str) -> Result<String> {
    let messages = output(&mut cargo(&format!(
        "{words} --release --features nccl --message-format json-render-diagnostics"
    )))?;
    let executable = |line| {
        Some(
            serde_json::from_str::<serde_json::Value>(line).ok()?["executable"]
                .as_str()?
                .to_owned(),
        )
    };
    messages.lines().rev().find_map(executable).context("cargo built no executable")
}

pub(crate) fn main() -> Result<()> {
    let target = target_directory()?;
    let (directory, archive) =
        (format!("{target}/gpu-bundle"), format!("{target}/gpu-bundle.tar.gz"));
    fs::create_dir_all(&directory)?;
    for (name, words) in [
        ("c10d", "build --package c10d-cli"),
        ("gpu-tests", "test --package c10d --test nccl --no-run"),
    ] {
        run(command("strip", "-o").arg(format!("{directory}/{name}")).arg(build(words)?))?;
    }
    fs::copy("ci/run-on-gpu.sh", format!("{directory}/run.sh"))?;
    run(command("tar", "-czf").args([&archive, "-C", &target, "gpu-bundle"]))?;
    let size = fs::metadata(&archive)?.len();
    ensure!(size < SIZE_LIMIT, "{archive} has grown to {size} bytes");
    println!(
        "{archive} has {:.1} MiB; unpack it and run gpu-bundle/run.sh",
        size as f64 / f64::from(1 << 20)
    );
    Ok(())
}
