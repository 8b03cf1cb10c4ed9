//! The blocks of code in the manual.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};

pub(crate) struct Snippet {
    /// The page, and the snippet's place in it, as in `readme_2`.
    pub(crate) name: String,
    pub(crate) language: String,
    pub(crate) code: String,
}

impl Snippet {
    pub(crate) fn of_page(page: &Path) -> Result<Vec<Self>> {
        let stem = page.file_stem().unwrap_or_default().to_string_lossy().to_lowercase();
        let snippet = |(index, block): (usize, &str)| {
            let (language, code) = block.split_once('\n').context("a snippet is empty")?;
            let name = format!("{stem}_{}", index + 1);
            Ok(Self { name, language: language.into(), code: format!("{code}\n") })
        };
        fs::read_to_string(page)?
            .split("\n```")
            .skip(1)
            .step_by(2)
            .enumerate()
            .map(snippet)
            .collect()
    }
}
