//! Passing on a rank's output, logging it, and remembering its last lines.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::Sender;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use parking_lot::Mutex;

use super::supervisor;

/// A line that grows longer than this is passed on in pieces.
const LINE_LIMIT: usize = 1 << 20;
/// How many of a stream's last bytes are kept for a summary.
const TAIL_BYTES: usize = 4096;
/// How many lines of a stream a summary shows.
const TAIL_LINES: usize = 10;

/// Held while writing to either stream: both may lead to one pipe, which would mix long writes.
static CONSOLE: Mutex<()> = Mutex::new(());
static IS_NON_BLOCKING: AtomicBool = AtomicBool::new(false);
static HAS_FAILED: AtomicBool = AtomicBool::new(false);

/// From now on, output that the reader has no room for goes only into the logs.
pub(super) fn stop_blocking() {
    IS_NON_BLOCKING.store(true, Relaxed);
}

/// Whether output was lost, for example to a full disk. The ranks cannot know that themselves.
pub(super) fn has_failed() -> bool {
    HAS_FAILED.load(Relaxed)
}

#[derive(Clone, Copy)]
pub(super) enum Stream {
    Out,
    Err,
}

impl Stream {
    pub(super) fn write(self, mut bytes: &[u8]) -> io::Result<()> {
        let out = io::stdout();
        let err = io::stderr();
        let _console = CONSOLE.lock();
        let target = match self {
            Self::Out => out.as_fd(),
            Self::Err => err.as_fd(),
        };
        while !bytes.is_empty() {
            // A pipe that has any room takes `PIPE_BUF` bytes without blocking.
            match poll(&mut [PollFd::new(target, PollFlags::POLLOUT)], PollTimeout::from(100u8)) {
                Ok(0) if IS_NON_BLOCKING.load(Relaxed) => return Ok(()),
                Ok(0) => continue,
                _ => {}
            }
            match nix::unistd::write(target, &bytes[..bytes.len().min(libc::PIPE_BUF)]) {
                Ok(written) => bytes = &bytes[written..],
                // A rank that shares the terminal may have made it non-blocking.
                Err(nix::Error::EAGAIN | nix::Error::EINTR) => {}
                Err(errno) => return Err(errno.into()),
            }
        }
        Ok(())
    }
}

/// Some streams of some local ranks, as `torchrun` writes them: 1 is standard output, 2 standard error,
/// and 3 both.
#[derive(Clone)]
pub(super) enum Streams {
    OfAll(u8),
    ByRank(BTreeMap<usize, u8>),
}

impl Streams {
    pub(super) fn has(&self, local_rank: usize, stream: Stream) -> bool {
        let bits = match self {
            Self::OfAll(bits) => Some(bits),
            Self::ByRank(ranks) => ranks.get(&local_rank),
        };
        bits.is_some_and(|bits| bits >> stream as u8 & 1 == 1)
    }

    pub(super) fn is_empty(&self) -> bool {
        matches!(self, Self::OfAll(0))
    }
}

impl FromStr for Streams {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let bits = |text: &str| text.trim().parse().ok().filter(|&bits: &u8| bits <= 3);
        let of_rank = |item: &str| {
            let (rank, streams) = item.split_once(':')?;
            Some((rank.trim().parse().ok()?, bits(streams)?))
        };
        let by_rank = || text.split(',').map(of_rank).collect::<Option<_>>().map(Self::ByRank);
        let of_all = if text.trim().is_empty() { Some(0) } else { bits(text) };
        of_all
            .map(Self::OfAll)
            .or_else(by_rank)
            .ok_or("expected 0, 1, 2 or 3, or a list such as 0:1,1:3")
    }
}

/// The last bytes of a stream.
#[derive(Clone, Default)]
pub(super) struct Tail(Arc<Mutex<Vec<u8>>>);

impl Tail {
    fn push(&self, bytes: &[u8]) {
        let mut tail = self.0.lock();
        tail.extend_from_slice(&bytes[bytes.len().saturating_sub(TAIL_BYTES)..]);
        let excess = tail.len().saturating_sub(TAIL_BYTES);
        tail.drain(..excess);
    }

    pub(super) fn lines(&self) -> Vec<String> {
        let text = String::from_utf8_lossy(&self.0.lock()).into_owned();
        let mut lines: Vec<_> = text
            .split(['\n', '\r'])
            .filter(|line| !line.trim().is_empty())
            .map(str::to_owned)
            .collect();
        lines.split_off(lines.len().saturating_sub(TAIL_LINES))
    }
}

/// Holds back a line until it is whole, and puts a prefix before it.
struct Lines {
    prefix: String,
    partial: Vec<u8>,
}

impl Lines {
    /// Takes `bytes`, and returns what is ready to pass on. Empty `bytes` end the stream.
    fn push(&mut self, bytes: &[u8]) -> Vec<u8> {
        let mut ready = Vec::new();
        for &byte in bytes {
            // A progress bar ends its lines with a bare carriage return.
            if self.partial.last() == Some(&b'\r') && byte != b'\n' {
                self.release(&mut ready);
            }
            self.partial.push(byte);
            if byte == b'\n' || self.partial.len() >= LINE_LIMIT {
                self.release(&mut ready);
            }
        }
        if bytes.is_empty() && !self.partial.is_empty() {
            self.release(&mut ready);
        }
        ready
    }

    fn release(&mut self, ready: &mut Vec<u8>) {
        ready.extend(self.prefix.as_bytes());
        ready.append(&mut self.partial);
        if !matches!(ready.last(), Some(b'\n' | b'\r')) {
            ready.push(b'\n');
        }
    }
}

/// Where one stream of one rank goes.
pub(super) struct Sink {
    pub(super) stream: Stream,
    pub(super) is_shown: bool,
    pub(super) prefix: Option<String>,
    pub(super) log: Option<(PathBuf, File)>,
    pub(super) tail: Tail,
    /// Dropped when all of the stream has been passed on.
    pub(super) busy: Sender<()>,
}

impl Sink {
    pub(super) fn start(self, source: impl Read + Send + 'static) -> io::Result<()> {
        supervisor::spawn("output", move || self.pump(source))
    }

    fn pump(mut self, mut source: impl Read) {
        let mut lines = self.prefix.take().map(|prefix| Lines { prefix, partial: Vec::new() });
        let mut buffer = vec![0; 64 << 10];
        loop {
            let bytes = match source.read(&mut buffer) {
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                count => &buffer[..count.unwrap_or(0)],
            };
            self.tail.push(bytes);
            if let Some((path, file)) = &mut self.log
                && let Err(error) = file.write_all(bytes)
            {
                say(format_args!("cannot write to {} any more: {error}", path.display()));
                // Output that has no other place to go is shown after all.
                (self.log, self.is_shown) = (None, true);
            }
            let shown = match &mut lines {
                _ if !self.is_shown => Ok(()),
                Some(lines) => self.stream.write(&lines.push(bytes)),
                None => self.stream.write(bytes),
            };
            if let Err(error) = &shown
                && error.kind() != ErrorKind::BrokenPipe
                && !HAS_FAILED.swap(true, Relaxed)
            {
                say(format_args!("cannot pass on the ranks' output: {error}"));
            }
            // With no reader left the rank gets `SIGPIPE`, as it would without us in between.
            let is_unread = self.log.is_none()
                && shown.is_err_and(|error| error.kind() == ErrorKind::BrokenPipe);
            if bytes.is_empty() || is_unread {
                drop(self.busy);
                return;
            }
        }
    }
}

/// Writes a line from the launcher itself to standard error. A failed write is ignored.
pub(super) fn say(text: impl Display) {
    let _ = Stream::Err.write(format!("c10d: {text}\n").as_bytes());
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_come_out_whole_however_they_are_cut() {
        let text = b"one\n\ntwo\r\n10%\r20%\r\xffend";
        for cut in 1..text.len() {
            let mut lines = Lines { prefix: "> ".into(), partial: Vec::new() };
            let out: Vec<u8> =
                text.chunks(cut).chain([&b""[..]]).flat_map(|bytes| lines.push(bytes)).collect();
            assert_eq!(out, b"> one\n> \n> two\r\n> 10%\r> 20%\r> \xffend\n");
        }
    }
}
