//! Point-to-point calls: progress, flow control and limits.

use std::time::Duration;

use bytemuck::{CheckedBitPattern, NoUninit, Zeroable};
use c10d::{Buffer, Error, Memory, ProcessGroup, Result};

use crate::support::*;

const MIB: usize = 1 << 20;

fn pattern(salt: usize, len: usize) -> Vec<u8> {
    (0..len).map(|index| (index % 251 + salt) as u8).collect()
}

#[test]
fn posted_transfers_progress_by_themselves() {
    on_every_layout(2, |pg, _| {
        let peer = 1 - pg.rank();
        let send = pg.isend(pattern(pg.rank(), MIB), peer, 0);
        let receive = pg.irecv(vec![0u8; MIB], peer, 0);
        eventually("polling turns true", || receive.is_completed() && send.is_completed());
        assert!(receive.wait().unwrap().0 == pattern(peer, MIB));

        let send = pg.isend(pattern(pg.rank(), 64 * MIB), peer, 1);
        let mut buffer = vec![0u8; 64 * MIB];
        pg.barrier().unwrap();
        pg.recv(&mut buffer, peer, 1).unwrap();
        assert!(buffer == pattern(peer, 64 * MIB));
        send.wait().unwrap();
    });
}

#[test]
fn one_tag_does_not_block_another_and_an_endless_wait_sleeps() {
    for &layout in LAYOUTS {
        job(2, layout).expendable(0).run(|_| {
            let pg = c10d::init().unwrap();
            if pg.rank() == 0 {
                let large = pg.isend(pattern(0, 65 * MIB), 1, 1);
                pg.send(&[42u8], 1, 2).unwrap();
                large.wait().unwrap();
                sleep_ms(1500);
                die();
            }
            let mut small = [0u8];
            let mut large = vec![0u8; 65 * MIB];
            pg.recv(&mut small, 0, 2).unwrap();
            pg.recv(&mut large, 0, 1).unwrap();
            assert!(small == [42] && large == pattern(0, 65 * MIB));

            let before = cpu_time();
            assert_lost(&failure(|| pg.with_timeout(Duration::MAX).recv(&mut small, 0, 3)), 0);
            assert!(cpu_time() - before < Duration::from_millis(150));
        });
    }
}

#[test]
fn early_messages_take_bounded_memory_and_keep_their_order() {
    on_every_layout(2, |pg, _| {
        if pg.rank() == 0 {
            let sends: Vec<_> =
                (0..200).map(|index| pg.isend(vec![index as u8; MIB], 1, 0)).collect();
            pg.send(&[0u8], 1, 1).unwrap();
            for send in sends {
                send.wait().unwrap();
            }
            return;
        }
        let before = memory("VmRSS");
        pg.recv(&mut [0u8], 0, 1).unwrap();
        assert!(memory("VmRSS") < before + 72 * MIB);
        let mut buffer = vec![0u8; MIB];
        for index in 0..200 {
            pg.recv(&mut buffer, 0, 0).unwrap();
            assert!(buffer == vec![index as u8; MIB]);
        }
    });
}

#[test]
fn a_message_that_left_with_its_sender_is_not_replaced_by_the_next() {
    on_every_layout(2, |pg, rank| {
        if pg.rank() == 0 {
            drop(pg.isend(vec![1u8; 65 * MIB], 1, 0));
            pg.send(&[2u8], 1, 0).unwrap();
            drop(pg);
            rank.post("left", true);
            return;
        }
        rank.fetch::<bool>("left");
        sleep_ms(200);
        assert_lost(&failure(|| pg.recv_up_to(&mut vec![0u8; 65 * MIB], 0, 0)), 0);
    });
}

#[test]
fn a_receive_from_anyone_ends_when_everyone_has_left() {
    on_every_layout(3, |pg, _| {
        if pg.rank() == 0 {
            assert!(matches!(failure(|| pg.recv_any(&mut [0u8], 0)), Error::PeerLost { .. }));
        }
    });
}

#[test]
fn threads_share_the_links() {
    on_every_layout(3, |pg, _| {
        let (next, previous) = ((pg.rank() + 1) % 3, (pg.rank() + 2) % 3);
        std::thread::scope(|threads| {
            for tag in 0..4 {
                let pg = &pg;
                threads.spawn(move || {
                    for round in 0..200 {
                        let len = [0, 1, 5000, 300_000][(round + tag) % 4];
                        let mut received = vec![0u8; len];
                        let sent = pattern(tag + round, len);
                        pg.send_recv(&sent, next, &mut received, previous, tag as u32).unwrap();
                        assert!(received == sent);
                    }
                });
            }
        });
    });
}

#[test]
fn objects_over_the_limit_are_refused_on_either_side() {
    plain_job(2).run(|rank| {
        let pg = c10d::builder().object_limit([1000, 100][rank.rank]).init().unwrap();
        let refusal = failure(|| pg.send_object(&"x".repeat(2000), 0, 0));
        assert!(matches!(refusal, Error::InvalidArgument { .. }));
        assert_says(&refusal, "object_limit");
        let error =
            failure(|| pg.broadcast_object(Some("x".repeat(500)), 0).and_then(|_| pg.barrier()));
        assert!(matches!(error, Error::Aborted { rank: 1, .. }), "{error}");
        assert_says(&error, "over the limit of 100;");
    });
}

#[test]
fn bytes_that_are_no_value_of_the_type_never_reach_the_caller() {
    #[derive(Clone, Copy, Debug, PartialEq, NoUninit, CheckedBitPattern, Zeroable)]
    #[repr(u8)]
    enum Light {
        Off = 0,
        On = 1,
    }

    plain_job(2).run(|_| {
        let pg = c10d::init().unwrap();
        let mut lights = [Light::On; 2];
        if pg.rank() == 0 {
            pg.broadcast(&mut [[1u8], [9]], 0).unwrap();
        } else {
            assert!(matches!(failure(|| pg.broadcast(&mut lights, 0)), Error::InvalidData { .. }));
            assert_eq!(lights, [Light::On, Light::Off]);
        }
        pg.barrier().unwrap();
    });
}

#[test]
#[allow(unsafe_code)]
fn device_memory_is_refused() {
    struct OnDevice;

    // SAFETY: the memory that `OnDevice` describes has no elements, so nothing can be accessed.
    unsafe impl Buffer for OnDevice {
        type Element = f32;

        fn memory(&self) -> Memory<f32> {
            Memory::device(std::ptr::null(), 0, 0, 0)
        }
    }

    plain_job(1).run(|_| {
        let pg = c10d::init().unwrap();
        let error = failure(|| pg.all_gather(&OnDevice, &mut [0.0; 0]));
        assert!(matches!(error, Error::Unsupported { .. }));
        assert!(matches!(failure(|| pg.send(&OnDevice, 0, 0)), Error::Unsupported { .. }));
        pg.close().unwrap();
    });
}

#[test]
fn a_receive_from_anyone_says_when_all_senders_have_left() {
    let receives: [fn(&ProcessGroup) -> Result<()>; 2] = [
        |pg| pg.recv_any(&mut [0u8], 0).map(drop),
        |pg| pg.irecv_any([0u8], 0).wait().map(drop).map_err(Error::from),
    ];
    for receive in receives {
        on_every_layout(3, |pg, _| {
            if pg.rank() != 0 {
                return pg.send(&[1u8], 0, 0).unwrap();
            }
            receive(&pg).and_then(|()| receive(&pg)).unwrap();
            let error = failure(|| receive(&pg));
            assert!(matches!(error, Error::PeerLost { .. }), "{error}");
            assert_says(&error, "all other ranks have");
        });
    }
}

#[test]
fn small_messages_keep_their_order_beside_receives_that_are_posted() {
    on_every_layout(2, |pg, _| {
        let peer = 1 - pg.rank();
        let mut standing = pg.irecv([0u32], peer, 1);
        for round in 0..3000u32 {
            // Now and then an earlier receive has the tag of the blocking one, and so goes first.
            let earlier = match round % 100 {
                0 => Some(pg.irecv([0u32], peer, 0)),
                50 => Some(pg.irecv_any([0u32], 0)),
                _ => None,
            };
            if earlier.is_some() {
                pg.send(&[!round], peer, 0).unwrap();
            }
            pg.send(&[round], peer, 0).unwrap();
            let mut got = [0u32; 9];
            assert_eq!(pg.recv_up_to(&mut got, peer, 0).unwrap().len, 1);
            assert_eq!(got[..2], [round, 0]);
            assert!(earlier.is_none_or(|earlier| earlier.wait().unwrap().0 == [!round]));
            if round % 1000 == 999 {
                pg.send(&[round], peer, 1).unwrap();
                eventually("the standing receive ends by itself", || standing.is_completed());
                let ended = std::mem::replace(&mut standing, pg.irecv([0u32], peer, 1));
                assert_eq!(ended.wait().unwrap().0, [round]);
            }
        }
        assert!(standing.cancel());
        pg.barrier().unwrap();
    });
}

#[test]
fn messages_on_either_side_of_the_express_limits_keep_their_order_while_the_ring_fills() {
    on_every_layout(2, |pg, _| {
        let lens = [24, 25, 2048, 2049, 4072, 4096, 64 << 10, (64 << 10) + 1];
        pg.barrier().unwrap();
        if pg.rank() == 1 {
            sleep_ms(50);
        }
        // Several times what a ring holds.
        for (index, len) in lens.into_iter().cycle().take(400).enumerate() {
            if pg.rank() == 0 {
                pg.send(&pattern(index, len), 1, 0).unwrap();
            } else {
                let mut buffer = vec![0u8; len];
                pg.recv(&mut buffer, 0, 0).unwrap();
                assert!(buffer == pattern(index, len), "message {index}");
            }
        }
    });
}
