//! The rules of `docs/architecture.md` on which crate may use which, and where `unsafe` may stand.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::shell::metadata;

/// Each crate, and the others of ours that it may depend on outside its tests.
const EDGES: &[(&str, &str)] = &[
    ("c10d", "c10d-control c10d-core c10d-gloo-like c10d-mpi c10d-nccl c10d-store shm-transport"),
    ("c10d-cli", "c10d c10d-core c10d-store shm-transport"),
    ("c10d-control", "c10d-core"),
    ("c10d-core", "c10d-kernels"),
    ("c10d-gloo-like", "c10d-control c10d-core c10d-kernels shm-transport"),
    ("c10d-kernels", ""),
    ("c10d-mpi", "c10d-core c10d-kernels"),
    ("c10d-nccl", "c10d-core c10d-kernels"),
    ("c10d-py", "c10d c10d-core c10d-kernels"),
    ("c10d-store", "c10d-core"),
    ("c10d-testkit", "c10d-core"),
    ("shm-transport", ""),
    ("xtask", ""),
];

/// The core knows no socket and no async runtime.
const NOT_IN_CORE: &[&str] = &["mio", "nix", "rustix", "socket2", "tokio"];

/// Each crate's modules that may allow `unsafe`.
const UNSAFE: &[(&str, &str)] = &[
    ("c10d-cli", "run/children run/supervisor run/worker"),
    (
        "c10d-core",
        "buffer clock group/posted group/queue process/limits process/registry process/threads view",
    ),
    ("c10d-kernels", "copy fold/arithmetic fold/kernel fold/mod"),
    ("c10d-gloo-like", "net/endpoint"),
    ("c10d-mpi", "native/mod stall"),
    ("c10d-nccl", "backend buffer communicator cuda/mod gpu resources"),
    ("c10d-py", "tensor"),
    ("c10d-testkit", "process"),
    ("shm-transport", "board/mod lifeline prefetch ring/mod segment stream/tokio sync"),
];

fn listed(table: &[(&str, &'static str)], name: &str) -> BTreeSet<&'static str> {
    let rows = table.iter().filter(|&&(key, _)| key == name);
    rows.flat_map(|&(_, words)| words.split_whitespace()).collect()
}

/// The Rust files below `directory`, with their text.
fn sources(directory: &Path) -> Result<Vec<(PathBuf, String)>> {
    let mut found = Vec::new();
    for entry in fs::read_dir(directory)? {
        let path = entry?.path();
        if path.is_dir() && !path.ends_with("target") {
            found.extend(sources(&path)?);
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            found.push((path.clone(), fs::read_to_string(path)?));
        }
    }
    Ok(found)
}

pub(crate) fn check() -> Result<()> {
    let metadata = metadata()?;
    metadata["packages"].as_array().into_iter().flatten().try_for_each(|package| {
        let name = package["name"].as_str().context("a package has no name")?;
        check_package(name, package).with_context(|| format!("{name} breaks a rule in {}", file!()))
    })
}

fn check_package(name: &str, package: &Value) -> Result<()> {
    let is_ours = |name: &str| EDGES.iter().any(|&(known, _)| known == name);
    ensure!(is_ours(name), "it is not listed");
    let manifest = Path::new(package["manifest_path"].as_str().context("it has no manifest")?);
    let src = manifest.with_file_name("src");
    let files = sources(&manifest.with_file_name(""))?;

    for dependency in package["dependencies"].as_array().into_iter().flatten() {
        let (used, is_dev) =
            (dependency["name"].as_str().unwrap_or(""), dependency["kind"] == "dev");
        let is_allowed = match is_ours(used) {
            true => listed(EDGES, name).contains(used),
            false => name != "c10d-core" || !NOT_IN_CORE.contains(&used),
        };
        ensure!(is_dev || is_allowed, "it must not depend on {used}");
        let word = format!("{}::", used.replace('-', "_"));
        let is_named = (files.iter())
            .any(|(path, text)| (is_dev || path.starts_with(&src)) && text.contains(&word));
        // The facade has every backend's crate, if only to pass features on.
        ensure!(is_named || name == "c10d" && is_ours(used), "it does not use {used}");
    }

    let allowing = files.iter().filter(|(_, text)| text.contains(concat!("allow(", "unsafe_code")));
    let modules: Vec<_> = allowing
        .filter_map(|(path, _)| Some(path.strip_prefix(&src).ok()?.with_extension("")))
        .collect();
    let modules: BTreeSet<_> = modules.iter().filter_map(|module| module.to_str()).collect();
    let expected = listed(UNSAFE, name);
    ensure!(modules == expected, "`unsafe` is allowed in {modules:?}, but listed for {expected:?}");
    Ok(())
}
