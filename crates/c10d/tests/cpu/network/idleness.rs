//! What waiting costs the network.

use super::bed::*;
use crate::support::*;

#[test]
fn idle_receives_open_next_to_no_connections() {
    const SIZE: usize = 32;
    spread_job(SIZE).run(|rank| {
        let pg = c10d::init().unwrap();
        exchange(&pg, 1).unwrap();
        let peers = || (0..SIZE).filter(|&peer| peer != rank.rank);
        let receives: Vec<_> = peers().map(|peer| pg.irecv([u64::MAX], peer, 0)).collect();
        rank.meet("posted", 0..SIZE);
        if rank.rank == 0 {
            // Connections that are made once, at the start of a wait, do not count.
            sleep_ms(1500);
            let before = rank.network().connection_attempts();
            sleep_ms(2000);
            let attempts = rank.network().connection_attempts() - before;
            assert!(attempts < 2 * SIZE as u64, "{attempts} new connections in 2 s");
        }
        pg.barrier().unwrap();
        for peer in peers() {
            pg.send(&[rank.rank as u64], peer, 0).unwrap();
        }
        for (peer, receive) in peers().zip(receives) {
            assert_eq!(receive.wait().unwrap().0, [peer as u64]);
        }
    });
}
