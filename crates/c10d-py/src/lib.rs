//! `c10d_rs._native`: the part of the `torch.distributed` backend that moves bytes.
//!
//! It knows nothing of PyTorch's C++. The Python package beside it describes each tensor by its
//! address, and `_native.pyi` there is the interface. No thread of the library ever takes the GIL,
//! so queued work goes on whatever Python does, and the interpreter can end at any time.
//!
//! Without the `python` feature this crate is empty.

#![cfg(feature = "python")]

mod call;
mod error;
mod group;
mod lists;
mod signals;
mod store;
mod tensor;
mod work;

use pyo3::prelude::*;

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    c10d_sys::process::run_after_sleep(signals::check);
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<group::Group>()?;
    module.add_class::<work::Work>()
}
