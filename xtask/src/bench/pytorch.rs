//! `torch.distributed`, called from Python.

use anyhow::Result;

use super::report::Size;
use crate::python;
use crate::shell::{command, output};

/// As in "PyTorch 2.14.1".
pub(super) fn version() -> Result<String> {
    let script = "import importlib.metadata as m; print(m.version('torch'))";
    Ok(format!("PyTorch {}", output(python::tool("python", "-c").arg(script))?.trim()))
}

/// The figures that the script prints on two ranks.
fn figures(launcher: &str, words: &str) -> Result<Vec<f64>> {
    let words = format!("run -n 2 {}/bin/python xtask/peers/distributed.py {words}", python::HOME);
    let printed = output(command(launcher, &words).env("GLOO_SOCKET_IFNAME", "lo"))?;
    printed.split_whitespace().map(|word| Ok(word.parse()?)).collect()
}

/// Microseconds for each size.
pub(super) fn all_reduce(launcher: &str, backend: &str, sizes: &[Size]) -> Result<Vec<f64>> {
    let sizes: Vec<_> = sizes.iter().map(|(_, size)| size.to_string()).collect();
    figures(launcher, &format!("{backend} {}", sizes.join(" ")))
}
