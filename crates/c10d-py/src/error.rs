//! Errors as Python's exceptions.

use c10d::Error;
use pyo3::PyErr;
use pyo3::exceptions::{PyNotImplementedError, PyValueError};

mod torch {
    #![allow(unreachable_pub, missing_debug_implementations)]
    pyo3::import_exception!(torch.distributed, DistBackendError);
}

pub(crate) fn backend_error(message: impl Into<String>) -> PyErr {
    torch::DistBackendError::new_err(message.into())
}

pub(crate) fn raise(error: Error) -> PyErr {
    match error {
        Error::InvalidArgument { message, .. } | Error::Config { message, .. } => {
            PyValueError::new_err(message)
        }
        Error::Unsupported { message, .. } => PyNotImplementedError::new_err(message),
        // PyTorch always passes a timeout, so the variable has no effect.
        error => backend_error(error.to_string().replace("C10D_TIMEOUT", "the group's timeout")),
    }
}
