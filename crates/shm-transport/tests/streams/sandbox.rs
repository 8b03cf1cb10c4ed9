//! Other users, denied system calls, and shortages.

use std::fs::{self, File};
use std::io::{ErrorKind, Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};

use c10d_testkit::Job;
use c10d_testkit::process::{deny, limit_descriptors};
use shm_transport::{Address, Listener, Stream};

use crate::{MOMENT, kind, rest};

#[test]
fn another_user_is_refused_by_both_ends() {
    if !nix::unistd::geteuid().is_root() {
        return c10d_testkit::skip("only root can change its user");
    }
    Job::new(1).run(|_| {
        let listener = Listener::bind().unwrap();
        let address: &Address = listener.local_addr();
        nix::unistd::seteuid(65_534.into()).unwrap();
        assert_eq!(kind(Stream::connect(address)), ErrorKind::PermissionDenied);
        let name = SocketAddr::from_abstract_name(&address.to_string()["shm://".len()..]);
        let unchecked = UnixStream::connect_addr(&name.unwrap()).unwrap();
        nix::unistd::seteuid(0.into()).unwrap();
        Stream::connect(address).unwrap().write_all(b"root").unwrap();
        assert_eq!(rest(listener.accept().unwrap()), b"root");
        assert_eq!(rest(unchecked), b"");
    });
}

#[test]
fn callers_wait_at_a_full_backlog_before_the_kernel_refuses_their_descriptors() {
    Job::new(1).run(|_| {
        limit_descriptors(1024);
        // Root has no limit on descriptors in flight. For any other user this call just fails.
        let _ = nix::unistd::setuid(65_533.into());
        let listener = Listener::bind().unwrap();
        let call = || Stream::connect_timeout(listener.local_addr(), MOMENT).err();
        let refusal = std::iter::repeat_with(call).flatten().next().unwrap();
        assert_eq!(refusal.kind(), ErrorKind::TimedOut, "{refusal}");
        listener.accept_timeout(std::time::Duration::ZERO).unwrap();
        assert!(call().is_none());
    });
}

#[test]
fn a_listener_outlasts_a_shortage_of_descriptors() {
    Job::new(1).run(|_| {
        limit_descriptors(64);
        let listener = Listener::bind().unwrap();
        assert_eq!(kind(listener.accept_timeout(MOMENT)), ErrorKind::TimedOut);
        let open = || fs::read_dir("/proc/self/fd").unwrap().count();
        let before = open();
        // Room for the caller's socket and none, or only one, of the descriptors that it brings.
        for room in [1, 2] {
            let mut caller = Stream::connect(listener.local_addr()).unwrap();
            let mut files: Vec<_> = std::iter::from_fn(|| File::open("/dev/null").ok()).collect();
            files.truncate(files.len() - room);
            assert_eq!(listener.accept().unwrap_err().raw_os_error(), Some(libc::EMFILE));
            let refusal = caller.read(&mut [0]).unwrap_err();
            assert_eq!(refusal.kind(), ErrorKind::ConnectionRefused);
            assert!(refusal.to_string().contains("Too many open files"), "{refusal}");
        }
        assert_eq!(open(), before);
        Stream::connect(listener.local_addr()).unwrap().write_all(b"again").unwrap();
        assert_eq!(rest(listener.accept().unwrap()), b"again");
    });
}

#[cfg(not(feature = "named-segments"))]
#[test]
fn without_memfd_the_error_names_the_feature() {
    Job::new(1).run(|_| {
        deny(&[libc::SYS_memfd_create]);
        let error = Stream::connect(Listener::bind().unwrap().local_addr()).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::PermissionDenied);
        assert!(error.to_string().contains("`named-segments`"), "{error}");
    });
}

#[cfg(feature = "named-segments")]
#[test]
fn without_memfd_a_named_segment_serves_and_leaves_no_file() {
    use crate::{LONG, across, noise};

    Job::new(2).run(|rank| {
        deny(&[libc::SYS_memfd_create]);
        let mut stream = across(&rank);
        let maps = fs::read_to_string("/proc/self/maps").unwrap();
        let named: Vec<_> = maps.lines().filter(|line| line.contains("/dev/shm/")).collect();
        assert!(matches!(named[..], [line] if line.ends_with("(deleted)")), "{maps}");
        assert!(!maps.contains("memfd:"), "{maps}");
        match rank.rank {
            0 => stream.write_all(&noise(0, LONG)).unwrap(),
            _ => assert!(rest(stream) == noise(0, LONG)),
        }
    });
}
