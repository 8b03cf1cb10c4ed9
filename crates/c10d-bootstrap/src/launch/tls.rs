//! The variables that turn TLS on.

use c10d_core::{Error, Result};
use c10d_sys::tls::Files;

use super::variables::path;

pub const TLS_VARIABLES: [&str; 3] = ["C10D_TLS_CA", "C10D_TLS_CERT", "C10D_TLS_KEY"];

/// The files that three variables name: the authority, the certificate and the key. They must be
/// set together.
pub fn tls_files(variables: [&str; 3]) -> Result<Option<Files>> {
    match variables.map(path) {
        [None, None, None] => Ok(None),
        [Some(authority), Some(certificate), Some(key)] => {
            Ok(Some(Files { authority, certificate, key }))
        }
        paths => {
            let unset = variables.iter().zip(paths).filter(|(_, path)| path.is_none());
            let unset: Vec<&str> = unset.map(|(&name, _)| name).collect();
            Err(Error::config(format!("TLS also needs {}", unset.join(" and "))))
        }
    }
}
