//! Running the examples, and checking what they reach.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use anyhow::{Result, ensure};

use crate::shell::{cargo, command, output, run, target_directory};

pub(crate) fn check() -> Result<()> {
    let debug = format!("{}/debug", target_directory()?);
    run(&mut cargo("build --locked --workspace --bins --examples"))?;
    survive(&debug)?;
    run(&mut cargo("build --locked --package shm-transport --features tokio --example rpc"))?;
    rpc(&format!("{debug}/examples/rpc"))
}

/// Training must reach the same weights whether or not a rank is killed on the way.
fn survive(debug: &str) -> Result<()> {
    let train = |launch: &str, victim: &[&str]| {
        output(
            command(&format!("{debug}/c10d"), launch)
                .arg(format!("{debug}/examples/survive"))
                .args(victim),
        )
    };
    let (alone, survivors) =
        (train("run -n 1", &[])?, train("run -n 4 --on-failure continue", &["2"])?);
    print!("{survivors}");
    ensure!(
        alone.starts_with("after")
            && survivors.contains("on 3 ranks")
            && survivors.ends_with(&alone),
        "one process reached: {alone}"
    );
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
