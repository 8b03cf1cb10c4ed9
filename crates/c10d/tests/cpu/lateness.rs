//! Ranks that are late, stopped, cut off or short of CPUs.

#![allow(unsafe_code)]

use std::process::Command;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use c10d::{Error, ProcessGroup, ReduceOp, Result};
use c10d_testkit::conformance::{Check, Form};
use c10d_testkit::{Job, Rank};
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, kill, sigaction};
use nix::unistd::Pid;

use crate::support::*;

const DEADLINE: Duration = Duration::from_millis(700);

/// Rank 2 drops out before call 5; the others' errors must say `how`, and not come early.
fn drops_out(job: Job, how: &str, drop_out: impl Fn()) {
    job.expendable(2).run(|rank| {
        let pg = c10d::init().unwrap();
        for _ in 0..4 {
            pg.barrier().unwrap();
        }
        rank.meet("call-4", 0..4);
        if pg.rank() == 2 {
            drop_out();
            sleep_ms(60_000);
            return;
        }
        let started = Instant::now();
        let timed = pg.with_timeout(if pg.rank() == 0 { DEADLINE } else { Duration::MAX });
        let error = failure(|| timed.all_reduce(&mut [0u8], ReduceOp::Sum));
        assert!(pg.rank() != 0 || started.elapsed() >= DEADLINE);
        assert_late(&error, &[2], how);
        assert_says(&error, "all_reduce (call 5): it timed out after 700ms");
    });
}

#[test]
fn a_receive_from_anyone_keeps_its_deadline_on_an_idle_rank() {
    on_every_layout(2, |pg, rank| {
        if pg.rank() == 0 {
            // Long enough for every thread of the library to fall asleep.
            sleep_ms(400);
            let work = pg.with_timeout(DEADLINE).irecv_any([0u8], 0);
            eventually("the deadline has ended it", || work.is_completed());
            assert_late(work.wait().unwrap_err().error(), &[1], "timed out after 700ms");
        }
        rank.meet("over", 0..2);
    });
}

#[test]
fn a_timeout_names_a_sleeping_rank_and_its_last_call() {
    for &layout in LAYOUTS {
        drops_out(job(4, layout), "rank 2 last entered call 4", || {});
    }
}

#[test]
fn a_timeout_names_a_stopped_rank_as_silent() {
    for &layout in LAYOUTS {
        drops_out(job(4, layout), "rank 2 does not answer", || raise(Signal::SIGSTOP));
    }
}

#[test]
fn a_timeout_names_a_rank_cut_off_the_network_as_silent() {
    drops_out(job_on_hosts(&[0, 0, 1, 2]), "rank 2 does not answer", || {
        let script = "PATH=$PATH:/usr/sbin:/sbin ip link set eth0 down";
        assert!(Command::new("sh").args(["-c", script]).status().unwrap().success());
    });
}

#[test]
fn a_chain_of_receives_is_followed_to_its_end() {
    for &layout in LAYOUTS {
        job(4, layout).expendable(3).run(|_| {
            let pg = c10d::init().unwrap();
            let error = match pg.rank() {
                0 => failure(|| {
                    Ok(pg.with_timeout(Duration::from_secs(2)).irecv([0u8], 1, 0).wait()?)
                }),
                3 => {
                    sleep_ms(60_000);
                    return;
                }
                rank => failure(|| pg.recv(&mut [0u8], rank + 1, 0)),
            };
            assert_late(&error, &[3], "rank 3 has entered no call yet");
        });
    }
}

#[test]
fn a_rank_that_waits_for_the_late_one_in_another_group_is_not_blamed() {
    let calls: [fn(&ProcessGroup) -> Result<()>; 2] =
        [|pg| pg.barrier(), |pg| pg.recv(&mut [0u8], 1, 0).map(drop)];
    for call in calls {
        on_every_layout(3, |pg, rank| {
            let pair = pg.split((pg.rank() > 0).then_some(0), 0).unwrap();
            match pg.rank() {
                0 => {
                    let error = failure(|| call(&pg.with_timeout(Duration::from_secs(1))));
                    assert_late(&error, &[2], "rank 2 last entered call 1");
                }
                1 => {
                    assert_lost(&failure(|| pair.unwrap().barrier()), 1);
                    return;
                }
                _ => {}
            }
            rank.meet("named", [0, 2]);
        });
    }
}

#[test]
fn the_checked_wrapper_names_all_missing_ranks() {
    // There are more ranks than a plain timeout would question.
    job(70, Layout::Tcp).env("C10D_DEBUG", "detail").run(|rank| {
        let pg = c10d::init().unwrap();
        rank.meet("formed", 0..70);
        if [5, 33, 69].contains(&pg.rank()) {
            rank.fetch::<bool>("named");
        }
        let pg =
            pg.with_timeout(if pg.rank() == 0 { Duration::from_secs(3) } else { Duration::MAX });
        let error = pg.broadcast(&mut [0u8], 0).unwrap_err();
        assert_late(&error, &[5, 33, 69], "rank 33 has entered no call yet");
        rank.post("named", true);
    });
}

#[test]
fn a_late_peer_fails_a_call_only_past_its_deadline() {
    type Call = Box<dyn Fn(&ProcessGroup) -> Result<()> + Sync>;
    // In each of these rank 0 needs something from rank 1.
    let collective = |form: Form| -> Call {
        let root = usize::from(matches!(form, Form::Broadcast | Form::Scatter | Form::ScatterV));
        Box::new(move |pg| {
            Check::new(pg, 10).counts(&[3, 4]).root(root).try_run::<i32>(form, ReduceOp::Sum)
        })
    };
    let others: [Call; 5] = [
        Box::new(|pg| {
            if pg.rank() == 0 {
                pg.recv_any(&mut [0u8], 0).map(drop)
            } else {
                pg.send(&[0u8], 0, 0)
            }
        }),
        Box::new(|pg| {
            if pg.rank() == 0 {
                pg.isend(vec![0u8; 65 << 20], 1, 0).wait().map(drop).map_err(Error::from)
            } else {
                pg.recv(&mut vec![0u8; 65 << 20], 0, 0).map(drop)
            }
        }),
        Box::new(|pg| pg.all_gather_object(&pg.rank()).map(drop)),
        Box::new(|pg| pg.split(Some(0), 0).map(drop)),
        Box::new(|pg| pg.new_group(&[0, 1]).map(drop)),
    ];
    let calls: Vec<Call> = Form::ALL.into_iter().map(collective).chain(others).collect();

    on_every_layout(2, |world, rank| {
        let groups: Vec<_> = calls
            .iter()
            .map(|call| (call, [0; 2].map(|_| world.split(Some(0), 0).unwrap().unwrap())))
            .collect();
        std::thread::scope(|threads| {
            for (index, (call, [expiring, lasting])) in groups.iter().enumerate() {
                let rank = &rank;
                let expired = format!("expired-{index}");
                threads.spawn(move || {
                    if rank.rank == 1 {
                        sleep_ms(2000);
                    }
                    call(&lasting.with_timeout(Duration::from_secs(30))).unwrap();
                });
                threads.spawn(move || {
                    if rank.rank == 1 {
                        rank.fetch::<bool>(&expired);
                    }
                    let error = failure(|| {
                        call(&expiring.with_timeout(Duration::from_millis(500)))
                            .and_then(|()| expiring.barrier())
                    });
                    assert!(
                        matches!(&error, Error::Timeout { ranks, .. } if ranks == &[1]),
                        "{error}"
                    );
                    rank.post(&expired, true);
                });
            }
        });
    });
}

fn confine_to(cpus: usize) {
    let allowed = sched_getaffinity(Pid::from_raw(0)).unwrap();
    let mut set = CpuSet::new();
    let usable = (0..CpuSet::count()).filter(|&cpu| allowed.is_set(cpu).unwrap());
    for cpu in usable.take(cpus) {
        set.set(cpu).unwrap();
    }
    sched_setaffinity(Pid::from_raw(0), &set).unwrap();
}

/// A rank that spun through its time slices would use a millisecond or more per call. The test
/// checks CPU time, which other load does not change; `--nocapture` shows the time by the clock.
#[test]
fn ranks_that_outnumber_the_cpus_do_not_spin() {
    const CALLS: u32 = 1000;
    for &layout in LAYOUTS {
        for (size, cpus, has_hog) in [(8, 2, false), (2, 1, false), (2, 1, true)] {
            let body = |rank: Rank| {
                confine_to(cpus);
                let pg = c10d::init().unwrap();
                // The busy process ends with this one at the latest.
                let hog = (has_hog && pg.rank() == 0).then(|| {
                    let script = "while [ -d /proc/$PPID ]; do :; done";
                    Command::new("sh").args(["-c", script]).spawn().unwrap()
                });
                pg.barrier().unwrap();
                let started = Instant::now();
                let before = cpu_time();
                for _ in 0..CALLS {
                    pg.barrier().unwrap();
                }
                let used = (cpu_time() - before) / CALLS;
                let took = started.elapsed() / CALLS;
                if let Some(mut hog) = hog {
                    let _ = hog.kill().and_then(|()| hog.wait());
                }
                rank.post("took", format_args!("{took:?}"));
                assert!(used < Duration::from_micros(600), "{used:?} of CPU for each barrier");
            };
            job(size, layout).run_and_check(body, |outcome| {
                println!(
                    "{layout:?}, {size} ranks on {cpus} CPUs, busy process {has_hog}: {} a barrier",
                    outcome.posted::<String>("took").unwrap()
                );
            });
        }
    }
}

#[test]
fn a_waiting_rank_sleeps() {
    let body = |rank: Rank| {
        let pg = c10d::init().unwrap();
        pg.barrier().unwrap();
        let before = cpu_time();
        if pg.rank() == 1 {
            sleep_ms(3000);
        }
        pg.barrier().unwrap();
        let share = (cpu_time() - before).as_secs_f64() / 3.0;
        rank.post(&format!("share-{}", rank.rank), share);
        assert!(share < 0.02, "{share}");
    };
    for &layout in LAYOUTS.iter().take(2) {
        job(2, layout).run_and_check(body, |outcome| {
            let percent = 100.0 * outcome.posted::<f64>("share-0").unwrap();
            println!("{layout:?}: a waiter uses {percent:.2}% of a CPU");
        });
    }
}

#[test]
fn signals_neither_fail_a_call_nor_move_its_deadline() {
    static SIGNALS: AtomicUsize = AtomicUsize::new(0);
    static DONE: AtomicBool = AtomicBool::new(false);
    extern "C" fn count(_: i32) {
        SIGNALS.fetch_add(1, Ordering::Relaxed);
    }

    let body = |rank: Rank| {
        // Without `SA_RESTART`, system calls see `EINTR`.
        let action = SigAction::new(SigHandler::Handler(count), SaFlags::empty(), SigSet::empty());
        // SAFETY: the handler only adds to an atomic.
        unsafe { sigaction(Signal::SIGUSR1, &action) }.unwrap();
        std::thread::spawn(|| {
            while !DONE.load(Ordering::Relaxed) {
                let tasks = std::fs::read_dir("/proc/self/task")
                    .unwrap()
                    .flatten()
                    .filter_map(|task| task.file_name().to_str()?.parse::<i32>().ok());
                for task in tasks {
                    // SAFETY: `tgkill` takes no pointer, and signals only a thread of this process.
                    unsafe {
                        libc::syscall(libc::SYS_tgkill, std::process::id(), task, libc::SIGUSR1)
                    };
                }
                sleep_ms(1);
            }
        });
        sleep_ms(200 * rank.rank as u64);
        let pg = c10d::init().unwrap();
        for form in Form::ALL {
            sleep_ms(5 * rank.rank as u64);
            pg.enqueue(move |pg| Check::new(pg, 100_000).try_run::<f32>(form, ReduceOp::Sum))
                .wait()
                .unwrap();
        }
        if pg.rank() == 0 {
            let started = Instant::now();
            let error = failure(|| pg.with_timeout(DEADLINE).barrier());
            assert!(matches!(error, Error::Timeout { .. }));
            assert!(started.elapsed() >= DEADLINE);
        }
        rank.meet("done", 0..3);
        DONE.store(true, Ordering::Relaxed);
        assert!(SIGNALS.load(Ordering::Relaxed) > 100);
    };
    for &layout in LAYOUTS {
        job(3, layout).run(body);
    }
}

#[test]
fn a_job_that_was_suspended_past_its_deadline_goes_on() {
    for &layout in LAYOUTS {
        // The last process is no part of the job, and suspends it as a scheduler would.
        job(4, layout).env("WORLD_SIZE", 3).run(|rank| {
            if rank.rank == 3 {
                rank.meet("formed", 0..4);
                for (pause, signal) in [(200, Signal::SIGSTOP), (2000, Signal::SIGCONT)] {
                    sleep_ms(pause);
                    for other in 0..3 {
                        kill(Pid::from_raw(rank.fetch(&format!("pid-{other}"))), signal).unwrap();
                    }
                }
                sleep_ms(200);
                return rank.post("resumed", true);
            }
            let pg = c10d::init().unwrap().with_timeout(Duration::from_millis(1800));
            rank.meet("formed", 0..4);
            // The others wait for rank 2 throughout, in a posted call and in a blocking one.
            if rank.rank == 2 {
                rank.fetch::<bool>("resumed");
            }
            let posted = pg.irecv([0u8], (rank.rank + 1) % 3, 0);
            pg.barrier().unwrap();
            pg.send(&[7u8], (rank.rank + 2) % 3, 0).unwrap();
            assert_eq!(posted.wait().unwrap().0, [7]);
        });
    }
}
