//! Using the crates and the wheel from outside the workspace: by a git URL, and as they would be published.
//!
//! The project's programs are the manual's snippets, and a second project follows the tutorial.

use std::path::{Path, absolute};
use std::process::Command;
use std::{env, fs};

use anyhow::{Result, ensure};

use crate::shell::{cargo, command, metadata, prepare_for_cargo, run, target_directory};
use crate::snippet::Snippet;
use crate::{Depth, python, tutorial};

const VERSION: &str = env!("CARGO_PKG_VERSION");

struct Outside<'a> {
    /// A temporary directory, above which there is no workspace.
    home: &'a Path,
    /// Kept between runs, for speed.
    target: String,
    snippets: &'a [Snippet],
}

/// Builds the snippets from a git URL and runs them under `launcher`. At full depth it does so
/// again from the packaged crates, under the packaged launcher, and with the wheel from that URL.
pub(crate) fn check(snippets: &[Snippet], launcher: &str, depth: Depth) -> Result<()> {
    let home = tempfile::tempdir()?;
    let target = format!("{}/downstream", target_directory()?);
    let outside = Outside { home: home.path(), target, snippets };
    let url = outside.commit()?;
    outside.try_project("cloned", &format!(r#"git = "{url}""#), &[], launcher)?;
    outside.follow_tutorial(&url, launcher, depth)?;
    outside.unpack()?;
    if depth == Depth::Full {
        let install = format!("install --debug --root . --path c10d-cli-{VERSION}");
        run(outside.cargo(&install).args(PATCH))?;
        let launcher = home.path().join("bin/c10d").display().to_string();
        outside.try_project("packaged", &format!(r#"version = "{VERSION}""#), &PATCH, &launcher)?;
        outside.try_wheel(&url, &launcher)?;
    }
    Ok(())
}

/// Makes the unpacked crates stand in for those of the registry.
const PATCH: [&str; 2] = ["--config", "patch.toml"];

impl Outside<'_> {
    fn cargo(&self, words: &str) -> Command {
        self.confine(cargo(words))
    }

    fn confine(&self, mut command: Command) -> Command {
        command.current_dir(self.home).env("CARGO_TARGET_DIR", &self.target);
        command.env("CARGO_PROFILE_DEV_DEBUG", "false");
        // Our own configuration sets this, and a user's does not.
        command.env_remove("CUDARC_CUDA_VERSION");
        command
    }

    /// At full depth the tutorial installs its own launcher, which comes first on the path.
    fn follow_tutorial(&self, url: &str, launcher: &str, depth: Depth) -> Result<()> {
        let root = self.home.join("installed");
        let programs = Path::new(launcher).parent().unwrap_or(self.home);
        let path = format!("{}/bin:{}:{}", root.display(), programs.display(), env::var("PATH")?);
        tutorial::follow(self.home, &self.target, depth, || {
            let mut shell = self.confine(Command::new("bash"));
            prepare_for_cargo(&mut shell);
            shell.env("REPO", url).env("CARGO_INSTALL_ROOT", &root).env("PATH", &path);
            shell
        })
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
        let metadata = metadata()?;
        let mut patch = String::from("[patch.crates-io]\n");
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

    fn try_wheel(&self, url: &str, launcher: &str) -> Result<()> {
        if let Some(unmet) = python::provide(false)? {
            println!("SKIPPING {unmet}");
            return Ok(());
        }
        let python = absolute(python::HOME)?.join("bin/python").display().to_string();
        let words = "-m pip install --quiet --no-deps --root-user-action ignore --target site";
        let mut pip = self.confine(command(&python, words));
        prepare_for_cargo(&mut pip);
        pip.env("MATURIN_PEP517_ARGS", "--profile dev");
        run(pip.arg(format!("git+{url}#subdirectory=crates/c10d-py")))?;
        for snippet in self.snippets.iter().filter(|snippet| snippet.language == "python") {
            let mut job = self.confine(command(launcher, "run -n 2"));
            run(job
                .args([&python, "-c", &snippet.code])
                .env("PYTHONPATH", self.home.join("site")))?;
        }
        Ok(())
    }

    fn try_project(&self, name: &str, source: &str, flags: &[&str], launcher: &str) -> Result<()> {
        let project = self.home.join(name);
        fs::create_dir_all(project.join("src/bin"))?;
        let manifest = format!(
            r#"package = {{ name = "{name}", edition = "2024" }}
            [dependencies]
            c10d = {{ {source}, default-features = false, features = ["gloo", "shm", "nccl"] }}
            shm-transport = {{ {source} }}"#
        );
        fs::write(project.join("Cargo.toml"), manifest)?;
        for snippet in self.snippets.iter().filter(|it| it.language.starts_with("rust")) {
            fs::write(project.join(format!("src/bin/{}.rs", snippet.name)), &snippet.code)?;
        }
        run(self.cargo(&format!("build --manifest-path {name}/Cargo.toml")).args(flags))?;

        for snippet in self.snippets.iter().filter(|snippet| snippet.language == "rust") {
            run(command(launcher, "run -n 2")
                .arg(format!("{}/debug/{}", self.target, snippet.name)))?;
        }
        Ok(())
    }
}
