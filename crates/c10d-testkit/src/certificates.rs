//! Certificates for tests of TLS, made by `openssl`.

use std::path::{Path, PathBuf};
use std::process::Command;

use crate::Variables;

/// An authority, whose files are in a directory of the test's.
#[derive(Clone, Debug)]
pub struct Authority {
    directory: PathBuf,
    name: String,
}

impl Authority {
    /// Makes one that is valid for so many `days`. With -1 it has expired.
    pub fn new(directory: &Path, name: &str, days: i32) -> Self {
        let authority = Self { directory: directory.into(), name: name.into() };
        authority.sign(name, days, "CA:TRUE", &format!("-key {name}.key"));
        authority
    }

    /// Issues a certificate likewise, and returns the variables with which a rank uses it.
    pub fn issue(&self, name: &str, days: i32) -> Variables {
        self.sign(name, days, "CA:FALSE", &format!("-CA {0}.pem -CAkey {0}.key", self.name));
        let files = [("CA", &*self.name, "pem"), ("CERT", name, "pem"), ("KEY", name, "key")];
        let variable = |(kind, name, ending)| {
            (format!("C10D_TLS_{kind}"), format!("{}/{name}.{ending}", self.directory.display()))
        };
        files.map(variable).into()
    }

    fn sign(&self, name: &str, days: i32, constraint: &str, signer: &str) {
        // Version 3.0 takes a negative number of days only from `x509`.
        let script = format!(
            "openssl req -newkey ed25519 -noenc -keyout {name}.key -subj /CN={name} \
               -addext basicConstraints={constraint} -out {name}.csr && \
             openssl x509 -req -in {name}.csr -copy_extensions copy -days {days} {signer} -out {name}.pem"
        );
        let output = Command::new("sh").args(["-c", &script]).current_dir(&self.directory).output();
        let output = output.unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    }
}
