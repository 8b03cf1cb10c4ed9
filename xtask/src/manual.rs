//! The README and the pages of `docs`: their snippets work, and their links lead somewhere.

use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Result, bail, ensure};

use crate::shell::{command, prepare_for_cargo, run, target_directory};
use crate::snippet::Snippet;
use crate::{Depth, downstream, python, tutorial};

fn pages() -> Result<Vec<PathBuf>> {
    let mut pages = vec![PathBuf::from("README.md")];
    for entry in fs::read_dir("docs")? {
        pages.extend(Some(entry?.path()).filter(|path| path.extension() == Some("md".as_ref())));
    }
    pages.sort();
    Ok(pages)
}

/// Those that stand by themselves, which the tutorial's do not.
fn snippets() -> Result<Vec<Snippet>> {
    let mut snippets = Vec::new();
    for page in pages()?.iter().filter(|&page| page != tutorial::PAGE) {
        snippets.extend(Snippet::of_page(page)?);
    }
    Ok(snippets)
}

fn check_links(page: &Path) -> Result<()> {
    let anchor = |heading: &str| {
        let kept = heading.chars().filter(|&c| c.is_alphanumeric() || " -_".contains(c));
        kept.collect::<String>().trim().to_lowercase().replace(' ', "-")
    };
    for rest in fs::read_to_string(page)?.split("](").skip(1) {
        let link = rest.split(')').next().unwrap_or_default();
        let (file, section) = link.split_once('#').unwrap_or((link, ""));
        let target = if file.is_empty() { page.into() } else { page.with_file_name(file) };
        let has_section = |text: String| {
            text.lines().any(|line| line.starts_with('#') && anchor(line) == section)
        };
        let is_there = match section {
            "" => link.starts_with("https:") || target.exists(),
            _ => fs::read_to_string(target).is_ok_and(has_section),
        };
        ensure!(is_there, "{} has the broken link {link}", page.display());
    }
    Ok(())
}

/// `site` is where the wheel is installed, unless there is no Python.
///
/// At the usual depth, the `c10d` in `programs` stands in for the release build that the README makes.
pub(crate) fn check(site: Option<&Path>, programs: &str, depth: Depth) -> Result<()> {
    pages()?.iter().try_for_each(|page| check_links(page))?;
    let programs = match depth {
        Depth::Usual => programs.to_owned(),
        // The README comes first, and its first command builds the program there.
        Depth::Full => format!("{}/release", target_directory()?),
    };
    let path = format!("{programs}:{}", env::var("PATH")?);
    for Snippet { name, language, code } in snippets()? {
        let mut snippet = match (&*language, site) {
            ("sh", _) => command("bash", "-ec"),
            ("python", Some(site)) => {
                let mut job = command("c10d", &format!("run -n 2 {}/bin/python -c", python::HOME));
                job.env("PYTHONPATH", site);
                job
            }
            // Those in Rust are the programs of the downstream project.
            ("rust" | "rust,no_run" | "text", _) => continue,
            ("python", None) => {
                println!("SKIPPING the snippet {name}, which needs Python");
                continue;
            }
            _ => bail!("nothing checks the snippet {name}, whose language is `{language}`"),
        };
        let code = match depth {
            Depth::Usual => code.replace("cargo run --release -p c10d-cli --", "c10d"),
            Depth::Full => code,
        };
        let lines = code.lines().filter(|line| !line.starts_with("cargo xtask"));
        prepare_for_cargo(&mut snippet);
        run(snippet.arg(lines.collect::<Vec<_>>().join("\n")).env("PATH", &path))?;
    }
    downstream::check(&snippets()?, &format!("{programs}/c10d"), depth)
}
