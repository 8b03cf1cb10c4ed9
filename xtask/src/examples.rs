//! Running the examples, and checking what they reach.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use anyhow::{Result, ensure};

use crate::python::PyTorch;
use crate::shell::{cargo, command, output, run, target_directory};

pub(crate) const CANDLE: &str = "--manifest-path crates/c10d/examples/candle/Cargo.toml";

/// Builds the `c10d` program and the examples as the tests do, and returns their directory.
pub(crate) fn build(features: &str) -> Result<String> {
    run(&mut cargo(&format!(
        "build --locked --profile test --workspace --bins --examples {features}"
    )))?;
    Ok(format!("{}/debug", target_directory()?))
}

/// `features` must include `shm-transport/tokio` and `c10d/ndarray`. Returns the directory of the programs.
pub(crate) fn check(features: &str) -> Result<String> {
    let programs = build(features)?;
    survive(&programs)?;
    for name in ["tensor_parallel", "halo", "sample_sort", "task_farm", "service"] {
        let [alone, three, four] = on_ranks(&programs, &format!("{programs}/examples/{name}"))?;
        ensure!(
            !alone.is_empty() && alone == three && alone == four,
            "{name} depends on the ranks"
        );
    }
    rpc(&format!("{programs}/examples/rpc"))?;
    Ok(programs)
}

fn launch(programs: &str, flags: &str, program: &str, arguments: &[&str]) -> Result<String> {
    output(
        command(&format!("{programs}/c10d"), &format!("run {flags}")).arg(program).args(arguments),
    )
    .inspect(|printed| print!("{printed}"))
}

/// What a program prints on one rank, on three and on four.
fn on_ranks(programs: &str, program: &str) -> Result<[String; 3]> {
    let on = |ranks: usize| launch(programs, &format!("-n {ranks}"), program, &[]);
    Ok([on(1)?, on(3)?, on(4)?])
}

/// Lints the candle example, in a target directory of its own.
pub(crate) fn lint_candle() -> Result<()> {
    let target = format!("{}/candle", target_directory()?);
    run(cargo(&format!("clippy --quiet {CANDLE}")).env("CARGO_TARGET_DIR", target))
}

/// GPT-2 in candle must write the same tokens on any number of ranks as it does in transformers.
pub(crate) fn gpt2(programs: &str, install: bool) -> Result<()> {
    const PROMPT: &str = "The meaning of life is";
    let target = format!("{}/candle", target_directory()?);
    run(cargo(&format!("build --quiet --release {CANDLE}")).env("CARGO_TARGET_DIR", &target))?;
    let (folder, program) = (format!("{target}/gpt2"), format!("{target}/release/c10d-candle"));
    let mut reference = Command::new(PyTorch::Newest.require(install)?);
    let expected = output(reference.args(["xtask/peers/gpt2.py", &folder, PROMPT]))?;
    for ranks in [1, 2, 4] {
        let printed = launch(programs, &format!("-n {ranks}"), &program, &[&folder, PROMPT])?;
        ensure!(printed.lines().next() == Some(expected.trim()), "transformers wrote {expected}");
    }
    Ok(())
}

/// Training must reach the same weights whether or not a rank is killed on the way.
fn survive(programs: &str) -> Result<()> {
    let program = format!("{programs}/examples/survive");
    let alone = launch(programs, "-n 1", &program, &[])?;
    for (policy, members) in
        [("continue", "[0, 1, 3]"), ("replace --max-restarts 1", "[0, 1, 3, 4]")]
    {
        let healed = launch(programs, &format!("-n 4 --on-failure {policy}"), &program, &["2"])?;
        ensure!(
            alone.starts_with("after") && healed.contains(members) && healed.ends_with(&alone),
            "one process reached: {alone}"
        );
    }
    Ok(())
}

/// A client must use shared memory in the server's domain, and TCP in any other.
fn rpc(program: &str) -> Result<()> {
    let near = output(&mut command(program, ""))?;
    let mut server = command(program, "serve").stdout(Stdio::piped()).spawn()?;
    let card = server.stdout.take().and_then(|pipe| BufReader::new(pipe).lines().next());
    // One more digit in the namespace's device makes it another's.
    let elsewhere = card.and_then(Result::ok).unwrap_or_default().replacen('_', "_f", 1);
    let far = output(command(program, "call").arg(elsewhere));
    server.kill().and_then(|()| server.wait())?;
    let far = far?;
    print!("{near}{far}");
    ensure!(near.contains(" shm://") && far.contains(" tcp://"), "a client took the wrong way");
    Ok(())
}
