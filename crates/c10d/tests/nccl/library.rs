//! Loading the real NCCL, and what is said when it or the driver is missing.

use std::fs;
use std::path::Path;
use std::process::Command;

use c10d::{BackendInfo, Error};
use c10d_testkit::{INSTALLED, Job, can_run, skip};

use crate::support::*;

fn nccl() -> BackendInfo {
    c10d::backends().remove(1)
}

#[test]
fn the_wheels_library_loads_with_every_symbol() {
    let directory = format!("{INSTALLED}/nccl/nvidia/nccl");
    let Ok(header) = fs::read_to_string(format!("{directory}/include/nccl.h")) else {
        return skip("NCCL's wheel is missing; run `cargo xtask ci --install`");
    };
    let define = |name| {
        header.lines().find_map(|line| line.strip_prefix(&format!("#define NCCL_{name} "))).unwrap()
    };
    let version = format!("NCCL {}.{}.{} (", define("MAJOR"), define("MINOR"), define("PATCH"));
    assert!(!Path::new(&format!("{directory}/lib/libnccl.so")).exists());
    let variables = [
        ("LD_LIBRARY_PATH", format!("{directory}/lib")),
        ("C10D_NCCL_LIBRARY", format!(" {directory}/lib/libnccl.so.2\r")),
    ];
    for (name, value) in variables {
        Job::new(1).env(name, value).run(|_| {
            assert!(
                nccl().library.is_some_and(|library| library.starts_with(&version)),
                "{:?}",
                nccl()
            )
        });
    }
    // The header has the constants that the backend passes to NCCL.
    let codes = [
        "ncclInProgress = 7",
        "ncclUint8 = 1",
        "ncclUint64 = 5",
        "ncclFloat32 = 7",
        "ncclBfloat16 = 9",
        "ncclMax = 2",
        "ncclAvg = 4",
        "NCCL_UNIQUE_ID_BYTES 128",
        "0xcafebeef",
    ];
    let header = header.split_whitespace().collect::<Vec<_>>().join(" ");
    for code in codes {
        assert!(header.contains(code), "{code}");
    }
}

#[test]
fn what_is_missing_is_unavailable_with_its_remedy() {
    if !can_run(&["cc", "--version"]) {
        return;
    }
    let version = |code| format!("int ncclGetVersion(int *code) {{ *code = {code}; return 0; }}");
    let driver = "int cuMemAllocAsync, cuMemFreeAsync; int cuInit(unsigned flags) { return 100; }
        int cuGetErrorString(int error, const char **text) { *text = \"none is detected\"; return 0; }";
    let cases = [
        ("other.so", String::new(), "cannot load NCCL (", "pip install"),
        ("libnccl.so.2", "int other;".into(), "is not NCCL", "C10D_NCCL_LIBRARY"),
        ("libnccl.so.2", version(2708), "is NCCL 2.7.8, which is too old", "2.23 or later"),
        ("libnccl.so.2", version(22_205), "is NCCL 2.22.5, which is too old", "2.23 or later"),
        ("libnccl.so.2", version(22_300), "lacks ncclGetErrorString", "2.23 or later"),
        ("libcuda.so.1", "int other;".into(), "driver is too old", "11.2"),
        ("libcuda.so.1", driver.replace("100", "34"), "the CUDA toolkit's stub", "LD_LIBRARY_PATH"),
        (
            "libcuda.so.1",
            driver.into(),
            "no usable GPU (CUDA_ERROR_NO_DEVICE: none is detected)",
            "nvidia-smi",
        ),
    ];
    for (name, source, problem, remedy) in cases {
        let directory = tempfile::tempdir().unwrap();
        if !c10d_testkit::is_rank() {
            fs::write(directory.path().join("library.c"), source).unwrap();
            let status = Command::new("cc")
                .args(["-shared", "-fPIC", "library.c", "-o", name])
                .current_dir(&directory)
                .status()
                .unwrap();
            assert!(status.success());
            // cudarc tries this name first.
            std::os::unix::fs::symlink("libcuda.so.1", directory.path().join("libcuda.so"))
                .unwrap();
        }
        let path = directory.path().display();
        let job = Job::new(1)
            .env("LD_LIBRARY_PATH", &path)
            .env("C10D_NCCL_LIBRARY", format!("{path}/libnccl.so.2"))
            .env("C10D_BACKEND", "nccl");
        job.run(|_| {
            let error = failure(c10d::init);
            assert!(matches!(error, Error::Unavailable { .. }), "{error}");
            for part in [problem, remedy] {
                assert_says(&error, part);
            }
            assert_eq!(nccl().problem, Some(error.to_string()));
        });
    }
}

#[test]
fn with_no_driver_there_is_an_error_and_no_panic() {
    let libraries =
        Command::new("sh").args(["-c", "PATH=$PATH:/sbin ldconfig -p"]).output().unwrap().stdout;
    let has_driver = String::from_utf8_lossy(&libraries).contains("libcuda.so.1");
    let says_so = nccl()
        .problem
        .is_some_and(|problem| problem.contains("there is no NVIDIA driver (libcuda.so.1: "));
    assert_eq!(says_so, !has_driver);
}
