//! `cargo xtask aarch64`: building for aarch64, and running what an emulator can.
//!
//! The emulator has the host's memory order, so loom is what checks the protocols against a weaker.

use std::path::absolute;

use anyhow::{Result, ensure};

use crate::shell::{command, prepare_for_cargo, run};
use crate::software::{self, Need, conda};

const TRIPLE: &str = "aarch64-unknown-linux-gnu";
const HOME: &str = "target/rust-aarch64";
/// Lets Rust 1.94 use what 1.95 made stable and our dependencies need.
const AS_OF_NEXT_VERSION: [(&str, &str); 2] = [
    ("RUSTC_BOOTSTRAP", "1"),
    (
        "RUSTFLAGS",
        "-Zcrate-attr=feature(atomic_try_update,cfg_select,cold_path,ptr_as_ref_unchecked) -Awarnings",
    ),
];
const NEEDS: &[Need] = &[
    Need("qemu-aarch64", "qemu-user", "the tests"),
    Need("aarch64-linux-gnu-gcc", "gcc-aarch64-linux-gnu libc6-dev-arm64-cross", "the build"),
];

pub(crate) fn main(install: bool) -> Result<()> {
    let unmet = software::provide(NEEDS, install)?;
    ensure!(unmet.is_empty(), "cannot run {}", unmet.join("\n"));
    let bin = absolute(HOME)?.join("bin");
    if !bin.exists() {
        ensure!(install, "{HOME} is missing; pass --install, which needs micromamba");
        // The newest pair that there is, which may be a version behind the workspace's.
        conda(HOME, &format!("rust>=1.94 rust-std-{TRIPLE}>=1.94"))?;
    }
    for words in [
        "build --package c10d-cli --features nccl,named-segments",
        "test --package c10d-core --package c10d-kernels --package c10d-sys --package shm-transport --lib",
    ] {
        let words = format!(
            "{words} --locked --ignore-rust-version --target {TRIPLE} --target-dir target/aarch64"
        );
        let mut cargo = command(&bin.join("cargo").display().to_string(), &words);
        prepare_for_cargo(&mut cargo);
        let setting = |name| format!("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_{name}");
        run(cargo
            .envs(AS_OF_NEXT_VERSION)
            .env("RUSTC", bin.join("rustc"))
            .env("CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_LINKER", "cc")
            .env(setting("LINKER"), "aarch64-linux-gnu-gcc")
            .env(setting("RUNNER"), "qemu-aarch64 -L /usr/aarch64-linux-gnu"))?;
    }
    Ok(())
}
