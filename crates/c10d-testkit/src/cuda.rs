//! A stand-in for NVIDIA's driver and NCCL, built from `cuda.c`.

use std::fs;
use std::process::Command;

use tempfile::TempDir;

use crate::{Variables, can_run, is_rank};

/// The built library. It is deleted when this is dropped.
#[derive(Debug)]
pub struct StandIn(TempDir);

impl StandIn {
    /// Builds it, unless this is a job's rank. Without a compiler the test is [skipped](crate::skip).
    pub fn build() -> Option<Self> {
        can_run(&["cc", "--version"]).then_some(())?;
        let directory = tempfile::tempdir().unwrap();
        if !is_rank() {
            fs::write(directory.path().join("cuda.c"), include_str!("cuda.c")).unwrap();
            let mut cc = Command::new("cc");
            cc.args("-shared -fPIC -pthread cuda.c -o libcuda.so.1".split(' '));
            assert!(cc.current_dir(&directory).status().unwrap().success());
            std::os::unix::fs::symlink("libcuda.so.1", directory.path().join("libcuda.so"))
                .unwrap();
        }
        Some(Self(directory))
    }

    /// What makes a process use it.
    pub fn variables(&self) -> Variables {
        let directory = self.0.path().display();
        vec![
            ("LD_LIBRARY_PATH".into(), directory.to_string()),
            ("C10D_NCCL_LIBRARY".into(), format!("{directory}/libcuda.so.1")),
            ("C10D_BACKEND".into(), "nccl".into()),
        ]
    }
}
