//! How other processes of the same user find a rank on their host.
//!
//! A nameplate is a file in memory that the rank holds open. `/proc` shows it to that user alone, even
//! while the rank is stopped, and nothing of it is left when the rank is killed. It names a door: a
//! socket for those on the host.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::UnixListener;

use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::resource::{Resource, getrlimit};
use socket2::{Domain, SockAddr, Socket, Type};
use tokio::net::UnixStream;

use crate::host;
use crate::process::CloseOnFork;

const NAME: &str = "c10d-nameplate";

/// Shows `text` for as long as the file is open.
pub fn hang(text: &[u8]) -> io::Result<CloseOnFork<File>> {
    // A write past this limit would raise a signal that ends the process.
    if getrlimit(Resource::RLIMIT_FSIZE)?.0 < text.len() as u64 {
        return Err(io::ErrorKind::FileTooLarge.into());
    }
    let mut file = CloseOnFork::new(File::from(memfd_create(NAME, MFdFlags::MFD_CLOEXEC)?));
    file.write_all(text)?;
    Ok(file)
}

/// The texts of a process's nameplates. There are none if it cannot be looked at.
pub fn read(pid: u32) -> Vec<Vec<u8>> {
    let shown = format!("/memfd:{NAME} (deleted)");
    let descriptors = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
    descriptors
        .map(|entry| entry.path())
        .filter(|path| fs::read_link(path).is_ok_and(|target| target.as_os_str() == &*shown))
        .filter_map(|path| fs::read(path).ok())
        .collect()
}

fn socket() -> io::Result<Socket> {
    Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)
}

/// A non-blocking listener, and the abstract name that the kernel has picked for it.
pub fn open_door() -> io::Result<(CloseOnFork<UnixListener>, String)> {
    let socket = socket()?;
    socket.bind(&SockAddr::unix("")?)?;
    socket.listen(16)?;
    let listener = CloseOnFork::new(UnixListener::from(socket));
    let name =
        String::from_utf8_lossy(listener.local_addr()?.as_abstract_name().unwrap_or_default())
            .into_owned();
    Ok((listener, name))
}

/// Connects to a door of this user's, without waiting.
pub fn knock(name: &str) -> io::Result<UnixStream> {
    let socket = socket()?;
    socket.connect(&SockAddr::unix(format!("\0{name}"))?)?;
    let stream = UnixStream::from_std(socket.into())?;
    check_user(&stream).map(|()| stream)
}

/// Abstract sockets have no permissions, so both ends must check.
pub fn check_user(stream: &UnixStream) -> io::Result<()> {
    if stream.peer_cred()?.uid() != host::user() {
        return Err(io::Error::new(io::ErrorKind::PermissionDenied, "the peer is another user"));
    }
    Ok(())
}
