//! The memory of `c10d_rs.empty`.

use c10d::SharedBuffer;
use pyo3::prelude::*;

use crate::error::raise;

#[pyclass(frozen, module = "c10d_rs._native")]
pub(crate) struct SharedMemory {
    /// Never borrowed again, since Python writes to it through `address`.
    _buffer: SharedBuffer<u8>,
    #[pyo3(get)]
    address: usize,
}

#[pymethods]
impl SharedMemory {
    #[new]
    fn new(py: Python<'_>, bytes: usize) -> PyResult<Self> {
        let mut buffer = py.detach(|| SharedBuffer::<u8>::zeroed(bytes)).map_err(raise)?;
        Ok(Self { address: buffer.as_mut_ptr().expose_provenance(), _buffer: buffer })
    }
}
