//! `SharedBuffer`s: their results, their memory, and peers that wake too late.

#![cfg(feature = "shm")]
#![allow(unsafe_code)]

use std::os::unix::fs::MetadataExt;
use std::time::Duration;
use std::{fs, thread};

use c10d::{Error, ProcessGroup, ReduceOp, Result, SharedBuffer};
use c10d_gloo_like::testing::force_each_algorithm;
use c10d_testkit::conformance;
use nix::sys::resource::{Resource, setrlimit};
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, Pid, fork};

use crate::support::*;

/// How many buffers are mapped here, this process's own included.
fn mapped() -> usize {
    fs::read_to_string("/proc/self/maps").unwrap().matches("memfd:c10d-buffer").count()
}

fn filled(len: usize, value: u32) -> SharedBuffer<u32> {
    let mut buffer = SharedBuffer::zeroed(len).unwrap();
    buffer.fill(value);
    buffer
}

/// Sums ones, and checks the result.
fn sum(pg: &ProcessGroup, buffer: &mut [u32]) {
    buffer.fill(1);
    pg.all_reduce(buffer, ReduceOp::Sum).unwrap();
    assert!(buffer.iter().all(|&sum| sum as usize == pg.world_size()));
}

#[test]
fn every_collective_is_right_at_any_length_with_any_ranks_sharing() {
    let mut lists = force_each_algorithm().into_iter();
    let always = lists.find(|list| list.contains("zero_copy")).unwrap();
    for size in [2, 3, 5] {
        job(size, Layout::Shm).run(|rank| {
            let pg = c10d::builder().algorithm(&always).init().unwrap();
            conformance::shared_buffers(&pg, &[0, 1, 700, 1024, 2100, 70_001], true);
            for odd_one in [0, size - 1] {
                conformance::shared_buffers(&pg, &[3, 70_001], rank.rank != odd_one);
            }
            conformance::shared_buffers(&pg, &[3, 70_001], rank.rank == 1);
        });
    }
}

#[test]
fn the_bits_are_those_of_a_staged_call_and_no_outbox_is_filled() {
    job(4, Layout::Shm).run(|rank| {
        let pg = c10d::init().unwrap();
        let value = |index: usize| [1e8, 1.0, -1e8, 0.3][(rank.rank + index) % 4] + index as f32;
        let mut staged: Vec<f32> = (0..1 << 20).map(value).collect();
        let mut shared = SharedBuffer::zeroed(staged.len()).unwrap();
        for _ in 0..3 {
            shared.copy_from_slice(&staged);
            pg.all_reduce(&mut shared, ReduceOp::Avg).unwrap();
        }
        assert_eq!(mapped(), 4);
        assert!(resident("memfd:shm-transport") < 256 << 10);
        pg.barrier().unwrap();
        pg.all_reduce(&mut staged, ReduceOp::Avg).unwrap();
        assert!(resident("memfd:shm-transport") > 256 << 10);
        assert!(staged.iter().zip(&*shared).all(|(a, b)| a.to_bits() == b.to_bits()));
    });
}

#[test]
fn two_groups_use_parts_of_one_buffer_at_once() {
    job(3, Layout::Shm).run(|_| {
        let world = c10d::init().unwrap();
        let other = world.split(Some(0), 0).unwrap().unwrap();
        let mut buffer = filled(100_000, 0);
        let (head, tail) = buffer.split_at_mut(50_001);
        thread::scope(|threads| {
            threads.spawn(|| (0..50).for_each(|_| sum(&other, head)));
            (0..50).for_each(|_| sum(&world, tail));
        });
    });
}

/// Rank 1 is stopped in the middle of `call`, and woken after rank 0 has timed out and refilled its
/// buffer. The call's two halves of the buffer are an input and an output.
fn with_a_late_peer(call: fn(&ProcessGroup, &mut [u32], &mut [u32]) -> Result<()>) {
    const LEN: usize = 8 << 20;
    job(2, Layout::Shm).run(|rank| {
        let pg = c10d::init().unwrap();
        let pids = pg.all_gather_object(&std::process::id()).unwrap();
        let mut buffer = filled(2 * LEN + 6, 1);
        let run = |pg: &ProcessGroup, buffer: &mut [u32]| {
            let (input, output) = buffer[3..2 * LEN + 3].split_at_mut(LEN);
            call(pg, input, output)
        };
        run(&pg, &mut buffer).unwrap();
        assert_eq!(mapped(), 2);

        if pg.rank() == 1 {
            // It offers its buffers and stops, so that it does all its work after it wakes.
            thread::spawn(|| {
                sleep_ms(300);
                raise(Signal::SIGSTOP);
            });
            let error = run(&pg, &mut buffer).unwrap_err();
            assert!(matches!(error, Error::Timeout { .. }), "{error}");
        } else {
            let peer = Pid::from_raw(pids[1] as i32);
            let state = || c10d_sys::host::stat_field::<char>(pids[1], 3);
            eventually("rank 1 has stopped", || state() == Some('T'));
            let error = failure(|| run(&pg.with_timeout(Duration::from_millis(300)), &mut buffer));
            assert_late(&error, &[1], "rank 1");
            assert_eq!((buffer[2], buffer[2 * LEN + 3]), (1, 1));
            buffer.fill(77);
            kill(peer, Signal::SIGCONT).unwrap();
        }
        rank.meet("woken", 0..2);
        assert!(pg.rank() == 1 || buffer.iter().all(|&element| element == 77));

        // The buffer still works, in a new job.
        sum(&c10d::init().unwrap(), &mut buffer);
    });
}

#[test]
fn a_peer_that_wakes_late_cannot_write_to_a_buffer() {
    with_a_late_peer(|pg, _, output| pg.all_reduce(output, ReduceOp::Max));
    with_a_late_peer(|pg, _, output| pg.broadcast(output, 1));
    with_a_late_peer(|pg, input, output| pg.gather(&input[..input.len() / 2], output, 0));
}

#[test]
fn a_peer_that_wakes_late_fails_on_an_input_that_has_changed() {
    with_a_late_peer(|pg, input, output| pg.all_to_all(input, output));
}

#[test]
fn a_dropped_buffer_is_freed_at_once_and_unmapped_by_the_peers_later() {
    job(2, Layout::Shm).run(|_| {
        let pg = c10d::init().unwrap();
        for _ in 0..20 {
            let mut buffer = filled(1 << 20, 0);
            sum(&pg, &mut buffer);
            assert_eq!(mapped(), 2);
            let is_buffer = |entry: &fs::DirEntry| {
                fs::read_link(entry.path())
                    .is_ok_and(|it| it.to_string_lossy().contains("c10d-buffer"))
            };
            // The control thread may still have a neighbour's descriptor open.
            let open = || fs::read_dir("/proc/self/fd").unwrap().flatten().filter(is_buffer);
            eventually("only the buffer's own descriptor is open", || open().count() == 1);
            let file = fs::File::open(open().next().unwrap().path()).unwrap();
            assert!(file.metadata().unwrap().blocks() * 512 >= 4 << 20);
            pg.barrier().unwrap();
            drop(buffer);
            assert!(file.metadata().unwrap().blocks() * 512 <= 64 << 10);
            pg.barrier().unwrap();
        }
        pg.close().unwrap();
        assert_eq!(mapped(), 0);
    });
}

#[test]
fn a_forked_child_reads_a_buffer_and_can_neither_change_nor_free_it() {
    job(2, Layout::Shm).run(|_| {
        let pg = c10d::init().unwrap();
        let mut buffer = filled(100_000, 0);
        sum(&pg, &mut buffer);
        // SAFETY: the child only uses its own memory, and exits.
        match unsafe { fork() }.unwrap() {
            ForkResult::Child => {
                let has_sums = buffer.iter().all(|&sum| sum == 2);
                buffer.fill(9);
                drop(buffer);
                c10d_sys::process::exit_at_once(i32::from(!has_sums));
            }
            ForkResult::Parent { child } => {
                assert_eq!(waitpid(child, None).unwrap(), WaitStatus::Exited(child, 0));
                assert!(buffer.iter().all(|&sum| sum == 2));
                sum(&pg, &mut buffer);
            }
        }
    });
}

#[test]
fn too_much_memory_is_an_error() {
    let refusal = |len| SharedBuffer::<u64>::zeroed(len).unwrap_err();
    assert!(matches!(refusal(usize::MAX / 4), Error::InvalidArgument { .. }));
    assert!(matches!(refusal(1 << 55), Error::Io { .. }));
    plain_job(1).run(|_| {
        fail_with(&[libc::SYS_fallocate], libc::ENOSPC);
        assert_says(&refusal(1 << 20), "cannot allocate a SharedBuffer of 8388608 bytes");
        assert_eq!(mapped(), 0);
    });
}

#[test]
fn a_buffer_that_cannot_be_shared_or_mapped_is_staged() {
    job(3, Layout::Shm).run(|rank| {
        let pg = c10d::init().unwrap();
        let (mut early, mut unmappable) = (filled(100_000, 0), filled(4 << 20, 0));
        sum(&pg, &mut early);
        let before = mapped();
        if rank.rank == 1 {
            // No room is left in its address space for the others' buffers.
            let limit = (memory("VmSize") + (4 << 20)) as u64;
            setrlimit(Resource::RLIMIT_AS, limit, limit).unwrap();
            deny(&[libc::SYS_memfd_create]);
        }
        for _ in 0..2 {
            sum(&pg, &mut unmappable[..100_000]);
            sum(&pg, &mut early);
        }
        assert_eq!(mapped(), before);
        let mut late = filled(100_000, 0);
        assert_eq!(mapped(), before + usize::from(rank.rank != 1));
        sum(&pg, &mut late);
    });
}

#[test]
fn buffers_leave_half_of_the_descriptors_to_the_program() {
    plain_job(1).run(|_| {
        let before = entries("/proc/self/fd");
        limit_descriptors(2 * before as u64 + 64);
        let buffers: Vec<_> = (0..100).map(|index| filled(2000, index)).collect();
        let taken = entries("/proc/self/fd") - before;
        assert!((16..=34).contains(&taken), "{taken}");
        assert!(buffers.iter().zip(0..).all(|(buffer, index)| buffer[1999] == index));
    });
}
