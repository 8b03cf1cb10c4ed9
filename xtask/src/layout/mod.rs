//! The rules of `docs/architecture.md`: which crate may use which, that modules import each other in
//! no circle, and where `unsafe` and Linux's own calls may stand.

mod modules;

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use crate::shell::metadata;

/// Each crate, and the others of ours that it may depend on outside its tests.
const EDGES: &[(&str, &str)] = &[
    ("c10d", "c10d-bootstrap c10d-control c10d-core c10d-store c10d-sys"),
    ("c10d", "c10d-gloo-like c10d-mpi c10d-nccl shm-transport"),
    ("c10d-bootstrap", "c10d-core c10d-store c10d-sys"),
    ("c10d-cli", "c10d c10d-bootstrap c10d-control c10d-core c10d-nccl c10d-sys shm-transport"),
    ("c10d-control", "c10d-core c10d-sys"),
    ("c10d-core", "c10d-kernels c10d-sys"),
    ("c10d-gloo-like", "c10d-control c10d-core c10d-kernels c10d-sys shm-transport"),
    ("c10d-kernels", ""),
    ("c10d-mpi", "c10d-core c10d-kernels c10d-sys"),
    ("c10d-nccl", "c10d-core c10d-kernels c10d-sys"),
    ("c10d-py", "c10d c10d-bootstrap c10d-core c10d-kernels c10d-sys"),
    ("c10d-store", "c10d-core c10d-sys"),
    ("c10d-sys", ""),
    ("c10d-testkit", "c10d-core"),
    ("shm-transport", "c10d-sys"),
    ("xtask", ""),
];

/// The core knows no socket and no async runtime.
const NOT_IN_CORE: &[&str] = &["mio", "socket2", "tokio"];

/// The only crates that may make Linux's own calls, so that a port has few places to touch.
const NEAR_LINUX: &[&str] = &["c10d-cli", "c10d-sys", "c10d-testkit", "shm-transport", "xtask"];
/// What shows such a call: a dependency, or the start of a path in a string.
const LINUX_CRATES: &[&str] = &["libc", "nix", "rustix"];
const LINUX_PATHS: &[&str] = &["\"/proc", "\"/sys"];

/// Each crate's modules that may allow `unsafe`.
const UNSAFE: &[(&str, &str)] = &[
    ("c10d-cli", "run/children run/supervisor run/worker"),
    ("c10d-core", "backend/posted group/posted group/queue"),
    ("c10d-core", "buffer/arrays buffer/mod buffer/shared buffer/strided buffer/view/mod"),
    ("c10d-gloo-like", "board/lending board/mappings collectives/elementwise collectives/loans"),
    ("c10d-gloo-like", "collectives/lane collectives/simulation/network context"),
    (
        "c10d-gloo-like",
        "messaging/endpoint/flight messaging/endpoint/mod messaging/endpoint/posted",
    ),
    ("c10d-kernels", "copy fold/arithmetic fold/kernel fold/mod"),
    ("c10d-mpi", "native/mod"),
    ("c10d-nccl", "backend buffer communicator/mod cuda/mod gpu resources"),
    ("c10d-py", "tensor"),
    ("c10d-sys", "crew pages/mod pages/registry"),
    (
        "c10d-sys",
        "clock cpus process/environment process/limits process/registry process/threads tcp",
    ),
    ("c10d-testkit", "network/tun process"),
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
    for package in metadata()?["packages"].as_array().into_iter().flatten() {
        let name = package["name"].as_str().context("a package has no name")?;
        check_package(name, package)
            .with_context(|| format!("{name} breaks a rule in {}", file!()))?;
    }
    Ok(())
}

fn is_ours(name: &str) -> bool {
    EDGES.iter().any(|&(known, _)| known == name)
}

fn may_depend(name: &str, used: &str) -> bool {
    if is_ours(used) {
        return listed(EDGES, name).contains(used);
    }
    if LINUX_CRATES.contains(&used) {
        return NEAR_LINUX.contains(&name);
    }
    name != "c10d-core" || !NOT_IN_CORE.contains(&used)
}

fn check_package(name: &str, package: &Value) -> Result<()> {
    ensure!(is_ours(name), "it is not listed");
    let manifest = Path::new(package["manifest_path"].as_str().context("it has no manifest")?);
    let src = manifest.with_file_name("src");
    let files = sources(&manifest.with_file_name(""))?;
    // The files under `src`, by their paths from there.
    let library: Vec<(&Path, &str)> = files
        .iter()
        .filter_map(|(path, text)| Some((path.strip_prefix(&src).ok()?, text.as_str())))
        .collect();

    for dependency in package["dependencies"].as_array().into_iter().flatten() {
        let used = dependency["name"].as_str().context("a dependency has no name")?;
        let is_dev = dependency["kind"] == "dev";
        ensure!(is_dev || may_depend(name, used), "it must not depend on {used}");
        let word = format!("{}::", used.replace('-', "_"));
        let is_named = files
            .iter()
            .any(|(path, text)| (is_dev || path.starts_with(&src)) && text.contains(&word));
        // The facade has every backend's crate, if only to pass features on.
        ensure!(is_named || name == "c10d" && is_ours(used), "it does not use {used}");
    }

    let mut allowing = BTreeSet::new();
    for (path, text) in &library {
        let reads_linux = LINUX_PATHS.iter().any(|start| text.contains(start));
        ensure!(
            !reads_linux || NEAR_LINUX.contains(&name),
            "{} reads /proc or /sys",
            path.display()
        );
        if text.contains(concat!("allow(", "unsafe_code")) {
            allowing.insert(path.with_extension("").display().to_string());
        }
    }
    let expected = listed(UNSAFE, name);
    ensure!(
        allowing.iter().eq(&expected),
        "`unsafe` is allowed in {allowing:?}, but listed for {expected:?}"
    );

    if let Some(circle) = modules::find_circle(&library)? {
        bail!("its modules import each other in a circle: {circle}");
    }
    Ok(())
}
