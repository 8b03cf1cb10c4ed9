//! The system packages that some tests and the benchmark need.

use std::env;
use std::os::unix::fs::MetadataExt;

use anyhow::{Result, ensure};

use crate::shell::{command, run};

/// A program, the Debian packages that bring it, and what needs it.
pub(crate) struct Need(pub(crate) &'static str, pub(crate) &'static str, pub(crate) &'static str);

pub(crate) fn is_installed(program: &str) -> bool {
    if program == "libclang" {
        let homes = std::fs::read_dir("/usr/lib")
            .into_iter()
            .flatten()
            .flatten()
            .map(|entry| entry.path().join("lib"));
        return env::var_os("LIBCLANG_PATH").is_some()
            || homes
                .chain(["/usr/lib".into(), "/usr/lib64".into()])
                .any(|home| home.join("libclang.so").exists());
    }
    let path = env::var_os("PATH").unwrap_or_default();
    env::split_paths(&path)
        .chain(["/usr/sbin".into(), "/sbin".into()])
        .any(|directory| directory.join(program).is_file())
}

/// Installs what is missing if asked to, and returns a line for each need that is still unmet.
pub(crate) fn provide(needs: &[Need], install: bool) -> Result<Vec<String>> {
    let missing = || needs.iter().filter(|Need(program, ..)| !is_installed(program));
    let packages: Vec<&str> = missing().map(|&Need(_, package, _)| package).collect();
    if install && !packages.is_empty() {
        ensure!(
            is_installed("apt-get"),
            "there is no apt-get here; install the equivalents of {} yourself",
            packages.join(", ")
        );
        let sudo = if std::fs::metadata("/proc/self")?.uid() == 0 { "env" } else { "sudo" };
        let apt = |words: &str| {
            run(&mut command(
                sudo,
                &format!("DEBIAN_FRONTEND=noninteractive apt-get --quiet {words}"),
            ))
        };
        apt("update")?;
        apt(&format!("install --yes --no-install-recommends {}", packages.join(" ")))?;
    }
    Ok(missing()
        .map(|Need(program, package, user)| {
            format!("{user}: `{program}` is missing; install {package}, or pass --install")
        })
        .collect())
}

/// Makes an environment of conda-forge's packages.
pub(crate) fn conda(home: &str, packages: &str) -> Result<()> {
    let words = format!("create --yes --quiet --channel conda-forge {packages} --prefix");
    run(command("micromamba", &words).arg(std::path::absolute(home)?))
}
