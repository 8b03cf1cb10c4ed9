//! `c10d_rs._native`: the part of the `torch.distributed` backend that checks calls and moves bytes.
//!
//! It knows nothing of PyTorch's C++, and asks each tensor for its address as Python would.
//! `_native.pyi` in the package beside it is the interface. No thread of the library ever takes the
//! GIL, so queued work goes on whatever Python does, and the interpreter can end at any time.
//!
//! Without the `python` feature this crate is empty.

#![cfg(feature = "python")]

mod call;
mod error;
mod group;
mod lists;

mod queue;
mod request;
mod shared;
mod signals;
mod store;
mod tensor;
mod torch;
mod turn;
mod work;

use c10d_bootstrap::launch;
use pyo3::prelude::*;

#[pyfunction]
fn is_plain(tensor: &Bound<'_, PyAny>) -> PyResult<bool> {
    Ok(tensor::Tensor::plain(tensor)?.is_some())
}

#[pyfunction]
fn is_in_callback() -> bool {
    turn::is_any_held()
}

#[pyfunction]
fn is_set(variable: &str) -> PyResult<bool> {
    Ok(launch::flag(variable).map_err(error::raise)? == Some(true))
}

#[pyfunction]
fn finish_for_exit(py: Python<'_>) {
    py.detach(c10d_sys::process::finish_for_exit);
}

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    c10d_sys::process::run_after_sleep(signals::check);
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_function(wrap_pyfunction!(finish_for_exit, module)?)?;
    module.add_function(wrap_pyfunction!(is_in_callback, module)?)?;
    module.add_function(wrap_pyfunction!(is_plain, module)?)?;
    module.add_function(wrap_pyfunction!(is_set, module)?)?;
    module.add_class::<group::Group>()?;
    module.add_class::<queue::Place>()?;
    module.add_class::<shared::SharedMemory>()?;
    module.add_class::<work::Work>()
}
