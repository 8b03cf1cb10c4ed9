//! Confining, measuring and ending the current process.

use std::time::Duration;

use nix::sys::resource::{Resource, UsageWho, getrlimit, getrusage, setrlimit};
use nix::sys::signal::{Signal, kill};
use nix::sys::time::TimeValLike;

/// Sends this process a signal.
pub fn raise(signal: Signal) {
    kill(nix::unistd::getpid(), signal).unwrap();
}

/// Ends this process with `SIGKILL`.
pub fn die() -> ! {
    raise(Signal::SIGKILL);
    loop {
        std::thread::park();
    }
}

/// The CPU time of all threads so far.
pub fn cpu_time() -> Duration {
    let usage = getrusage(UsageWho::RUSAGE_SELF).unwrap();
    Duration::from_micros((usage.user_time() + usage.system_time()).num_microseconds() as u64)
}

/// Sets the limit on open files, as far as the hard limit allows.
pub fn limit_descriptors(limit: u64) {
    let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, limit.min(hard), hard).unwrap();
}

/// Has a seccomp filter fail some system calls with `EPERM`, in this thread and those it starts.
pub fn deny(calls: &[libc::c_long]) {
    fail_with(calls, libc::EPERM);
}

/// [`deny`] with another error.
#[allow(unsafe_code)]
pub fn fail_with(calls: &[libc::c_long], errno: libc::c_int) {
    let instruction = |code: u32, jf, k| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let refuse = |&call: &libc::c_long| {
        [
            instruction(libc::BPF_JMP | libc::BPF_JEQ, 1, call as u32),
            instruction(libc::BPF_RET, 0, libc::SECCOMP_RET_ERRNO | errno as u32),
        ]
    };
    let mut filter = vec![instruction(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0)];
    filter.extend(calls.iter().flat_map(refuse));
    filter.push(instruction(libc::BPF_RET, 0, libc::SECCOMP_RET_ALLOW));
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    nix::sys::prctl::set_no_new_privs().unwrap();
    // SAFETY: `program` and the filter that it points to outlive the call, which copies both.
    let status =
        unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &raw const program) };
    assert_eq!(status, 0);
}
