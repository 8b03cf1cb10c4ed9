//! The launcher's own error file, from which a scheduler reads why the job failed.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use c10d_bootstrap::launch;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::children::ExitStatus;
use super::messages::culprit;
use super::outcome::Failure;
use super::output::Stream;
use super::timed::say_with_timeout;
use super::worker::{ERROR_FILE, Worker};

pub(super) struct ErrorFile {
    path: PathBuf,
    /// `None` on a read-only file system. The launcher's own words must do then.
    scratch: Option<TempDir>,
}

impl ErrorFile {
    /// `None` if nobody has asked for one.
    pub(super) fn open() -> Option<Self> {
        Some(Self {
            path: launch::path(ERROR_FILE)?,
            scratch: TempDir::with_prefix("c10d-errors-").ok(),
        })
    }

    /// A directory for the ranks' own error files.
    pub(super) fn scratch(&self) -> Option<&Path> {
        self.scratch.as_ref().map(TempDir::path)
    }

    pub(super) fn write(&self, Report(report): &Report) {
        let made = self.path.parent().map_or(Ok(()), fs::create_dir_all);
        if let Err(error) = made.and_then(|()| fs::write(&self.path, report.to_string())) {
            say_with_timeout(format!("cannot write {}: {error}", self.path.display()));
        }
    }
}

/// A failure in the form of `torch.distributed.elastic`'s error files.
#[derive(Clone)]
pub(super) struct Report(Value);

impl Report {
    pub(super) fn new(message: &str, code: u8) -> Self {
        let timestamp = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        let extra = json!({ "py_callstack": "", "timestamp": timestamp.to_string() });
        Self(json!({ "message": { "message": message, "extraInfo": extra, "errorCode": code } }))
    }

    /// The culprit's own error file if it was on this node and has written one. Otherwise the
    /// launcher's words, with the last lines of the culprit's standard error.
    pub(super) fn of(first: &Failure, failed: &[(Worker, ExitStatus)]) -> Self {
        let Self(mut report) = Self::new(&first.text, first.code);
        let Some(worker) = culprit(first, failed) else { return Self(report) };
        let bytes = worker.error_file.as_ref().and_then(|path| fs::read(path).ok());
        match bytes.and_then(|bytes| serde_json::from_slice::<Value>(&bytes).ok()) {
            Some(own) => report = own,
            None => {
                let lines = worker.tails[Stream::Err as usize].lines();
                report["message"]["extraInfo"]["py_callstack"] = lines.join("\n").into();
            }
        }
        if let Some(Value::Object(message)) = report.get_mut("message") {
            message.insert("errorCode".into(), first.code.into());
        }
        Self(report)
    }
}
