//! The control thread must always be free to answer, so it writes no file and runs no user's code.

#![allow(unsafe_code)]

use std::fs;
use std::path::Path;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::task::{Context, Wake, Waker};

use c10d::{Buffer, BufferMut, Memory, ProcessGroup};

use crate::support::*;

const CONTROL: &str = "c10d-control";

/// What a process or a thread has passed to `write` so far, from its directory in `/proc`.
fn bytes_written(task: &Path) -> u64 {
    let counts = fs::read_to_string(task.join("io")).unwrap();
    counts.lines().find_map(|line| line.strip_prefix("wchar: ")?.parse().ok()).unwrap()
}

#[test]
fn a_death_in_a_thousand_groups_is_named_and_recorded_once() {
    job(3, Layout::Tcp).expendable(2).run(|rank| {
        let directory = rank.directory().join(format!("traces-{}", rank.rank));
        let world = c10d::builder().trace_dir(&directory).init().unwrap();
        let groups: Vec<_> = (0..1000).map(|_| world.split(Some(0), 0).unwrap().unwrap()).collect();
        let is_control = |task: &std::path::PathBuf| {
            fs::read_to_string(task.join("comm")).is_ok_and(|name| name.trim() == CONTROL)
        };
        let mut tasks = fs::read_dir("/proc/self/task").unwrap().map(|task| task.unwrap().path());
        let tasks = ["/proc/self".into(), tasks.find(is_control).unwrap()];
        let written = || tasks.each_ref().map(|task| bytes_written(task));
        let before = written();
        rank.meet("formed", 0..3);
        if rank.rank == 2 {
            die();
        }

        for pg in groups.iter().rev().chain([&world]) {
            let error = failure(|| pg.barrier());
            assert_lost(&error, 2);
            assert_says(&error, "rank 2 died");
        }
        // A second write would come within this pause.
        sleep_ms(300);
        let after = written();
        let files: Vec<_> = fs::read_dir(&directory).unwrap().flatten().collect();
        assert_eq!(files.len(), 1, "{files:?}");
        let record = fs::read_to_string(files[0].path()).unwrap();
        assert!(record.contains("rank 2 died"));
        // The counts include a little that went to sockets and wakers.
        let [by_all, by_control] = [0, 1].map(|task| (after[task] - before[task]) as usize);
        let len = record.len();
        assert!(by_all < 2 * len, "{by_all} bytes were written for a record of {len}");
        assert!(by_control < len / 2, "the control thread wrote {by_control} bytes");
        rank.meet("checked", 0..2);
    });
}

/// A buffer or a waker that reports the thread on which it is woken or dropped.
struct Witness {
    role: &'static str,
    reports: Sender<(String, Option<String>)>,
    bytes: Vec<u8>,
}

impl Witness {
    fn report(&self, event: &str) {
        let thread = std::thread::current().name().map(str::to_owned);
        self.reports.send((format!("{} {event}", self.role), thread)).unwrap();
    }
}

impl Drop for Witness {
    fn drop(&mut self) {
        self.report("dropped");
    }
}

impl Wake for Witness {
    fn wake(self: Arc<Self>) {
        self.report("woken");
    }
}

// SAFETY: the memory is the vector's, which nothing else touches.
unsafe impl Buffer for Witness {
    type Element = u8;

    fn memory(&self) -> Memory<u8> {
        self.bytes.memory()
    }
}

// SAFETY: as above.
unsafe impl BufferMut for Witness {
    fn memory_mut(&mut self) -> Memory<u8> {
        self.bytes.memory_mut()
    }
}

#[test]
fn no_waker_or_drop_of_the_users_runs_on_the_control_thread() {
    let faults: [fn(&ProcessGroup); 2] = [|_| die(), |pg| pg.abort("enough")];
    for fault in faults {
        for &layout in LAYOUTS {
            job(2, layout).expendable(1).run(|rank| {
                let pg = c10d::init().unwrap();
                if rank.rank == 1 {
                    rank.meet("posted", 0..2);
                    fault(&pg);
                    return rank.meet("checked", 0..2);
                }
                let (reports, received) = mpsc::channel();
                let witness =
                    |role, len| Witness { role, reports: reports.clone(), bytes: vec![0; len] };
                // With their handles gone, it falls to the library to drop these.
                drop(pg.irecv(witness("the receive buffer", 1), 1, 0));
                drop(pg.isend(witness("the send buffer", 65 << 20), 1, 0));
                let mut awaited = pg.irecv([0u8], 1, 1);
                let waker = Waker::from(Arc::new(witness("the waker", 0)));
                assert!(Pin::new(&mut awaited).poll(&mut Context::from_waker(&waker)).is_pending());
                drop(waker);
                rank.meet("posted", 0..2);

                // Three drops and a wake, with this thread in no call.
                for _ in 0..4 {
                    let (event, thread) = received.recv_timeout(PROMPTLY).unwrap();
                    assert_ne!(thread.as_deref(), Some(CONTROL), "{event}");
                }
                assert!(awaited.wait().is_err());
                rank.post("checked-0", true);
            });
        }
    }
}
