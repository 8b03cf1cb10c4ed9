//! Using the crates from outside the workspace: by a git URL, and as they would be published.
//!
//! The project's programs are the manual's snippets.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};

use crate::manual;
use crate::shell::{cargo, command, metadata, run, target_directory};

const VERSION: &str = env!("CARGO_PKG_VERSION");

struct Outside<'a> {
    /// A temporary directory, above which there is no workspace.
    home: &'a Path,
    /// Kept between runs, for speed.
    target: String,
}

pub(crate) fn check() -> Result<()> {
    let home = tempfile::tempdir()?;
    let outside =
        Outside { home: home.path(), target: format!("{}/downstream", target_directory()?) };
    let url = outside.commit()?;
    outside.unpack()?;
    run(outside.cargo(&format!("install --debug --root . --path c10d-cli-{VERSION}")).args(PATCH))?;
    outside.try_project("packaged", &format!(r#"version = "{VERSION}""#), &PATCH)?;
    outside.try_project("cloned", &format!(r#"git = "{url}""#), &[])
}

/// Makes the unpacked crates stand in for those of the registry.
const PATCH: [&str; 2] = ["--config", "patch.toml"];

impl Outside<'_> {
    fn cargo(&self, words: &str) -> Command {
        let mut cargo = cargo(words);
        cargo.current_dir(self.home).env("CARGO_TARGET_DIR", &self.target);
        cargo.env("CARGO_PROFILE_DEV_DEBUG", "false");
        cargo
    }

    /// Commits the working tree to a repository of its own, and returns that one's URL.
    fn commit(&self) -> Result<String> {
        let repository = format!("{}/repository.git", self.target);
        run(command("git", "init --quiet --bare").arg(&repository))?;
        let author = "-c user.name=xtask -c user.email=xtask@localhost -c commit.gpgsign=false";
        for words in ["add --all", "commit --quiet --no-verify --allow-empty --message tree"] {
            let mut git = command("git", &format!("{author} {words}"));
            run(git.env("GIT_DIR", &repository).env("GIT_WORK_TREE", "."))?;
        }
        Ok(format!("file://{repository}"))
    }

    fn unpack(&self) -> Result<()> {
        run(&mut cargo("package --quiet --workspace --no-verify --allow-dirty"))?;
        let (metadata, mut patch) = (metadata()?, String::from("[patch.crates-io]\n"));
        let packages = metadata["packages"].as_array().into_iter().flatten();
        for name in
            packages.filter(|it| it["publish"].is_null()).filter_map(|it| it["name"].as_str())
        {
            let file = format!("{}/package/{name}-{VERSION}.crate", target_directory()?);
            run(command("tar", "--extract --touch --file").arg(file).current_dir(self.home))?;
            let unpacked = self.home.join(format!("{name}-{VERSION}"));
            ensure!(unpacked.join("LICENSE-MIT").is_file(), "{name} is packed without its licence");
            patch += &format!("{name}.path = {unpacked:?}\n");
        }
        Ok(fs::write(self.home.join(PATCH[1]), patch)?)
    }

    fn try_project(&self, name: &str, source: &str, flags: &[&str]) -> Result<()> {
        let project = self.home.join(name);
        fs::create_dir_all(project.join("src/bin"))?;
        let manifest = format!(
            r#"package = {{ name = "{name}", edition = "2024" }}
            [dependencies]
            c10d = {{ {source}, default-features = false, features = ["gloo", "shm", "nccl"] }}
            shm-transport = {{ {source} }}"#
        );
        fs::write(project.join("Cargo.toml"), manifest)?;
        let mut snippets = manual::snippets()?;
        snippets.retain(|snippet| snippet.language.starts_with("rust"));
        for snippet in &snippets {
            fs::write(project.join(format!("src/bin/{}.rs", snippet.name)), &snippet.code)?;
        }
        run(self.cargo(&format!("build --manifest-path {name}/Cargo.toml")).args(flags))?;

        let launcher = self.home.join("bin/c10d").display().to_string();
        for snippet in snippets.iter().filter(|snippet| snippet.language == "rust") {
            run(command(&launcher, "run -n 2")
                .arg(format!("{}/debug/{}", self.target, snippet.name)))?;
        }
        Ok(())
    }
}
