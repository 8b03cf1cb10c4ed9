//! Following the tutorial, as a reader would.
//!
//! A block of Rust becomes `src/main.rs`, and a block of shell runs in the project. A block of text
//! after it is what that must print: each line in any order, with `...` for any text.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};

use crate::Depth;
use crate::snippet::Snippet;

pub(crate) const PAGE: &str = "docs/tutorial.md";
const PROJECT: &str = "pi";

fn matches(pattern: &str, line: &str) -> bool {
    let mut rest = Some(line);
    for part in pattern.split("...") {
        rest = rest.and_then(|rest| rest.split_once(part)).map(|(_, after)| after);
    }
    rest.is_some()
}

/// `shell` makes a `bash` that has `REPO` set, and whose cargo builds into `target`.
pub(crate) fn follow(
    home: &Path,
    target: &str,
    depth: Depth,
    shell: impl Fn() -> Command,
) -> Result<()> {
    let snippets = Snippet::of_page(PAGE.as_ref())?;
    let project = home.join(PROJECT);
    for (index, Snippet { name, language, code }) in snippets.iter().enumerate() {
        if language == "rust" {
            fs::write(project.join("src/main.rs"), code)?;
        }
        if language != "sh" {
            continue;
        }
        let expected = snippets.get(index + 1).filter(|next| next.language == "text");
        let expected = expected.map_or("", |next| &next.code);
        let is_run = |line: &&str| depth == Depth::Full || !line.starts_with("cargo install");
        let script = code.lines().filter(is_run).collect::<Vec<_>>().join("\n");
        println!("$ {script}");
        let is_first = !project.exists();
        let directory = if is_first { home } else { &project };
        let output = shell()
            .arg("-ec")
            .arg(format!("exec 2>&1\n{script}"))
            .current_dir(directory)
            .output()?;
        let printed = String::from_utf8_lossy(&output.stdout);
        print!("{printed}");
        let should_fail = expected.contains("the job failed");
        ensure!(output.status.success() != should_fail, "{name} ended with {}", output.status);
        for pattern in expected.lines() {
            ensure!(printed.lines().any(|line| matches(pattern, line)), "{name} lacks: {pattern}");
        }
        if is_first {
            std::os::unix::fs::symlink(target, project.join("target"))?;
        }
    }
    Ok(())
}
