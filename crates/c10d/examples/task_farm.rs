//! A task farm: rank 0 hands out ranges, and whichever worker is free finds the primes in the next.
//!
//! ```text
//! cargo build --release --example task_farm --bin c10d
//! target/release/c10d run -n 4 target/release/examples/task_farm
//! ```
//!
//! Rank 0 knows neither who will answer next nor how long the answer is. A worker tells work from the
//! order to stop by the tag.

use c10d::{ProcessGroup, Source, Tag};

const WORK: u32 = 0;
const STOP: u32 = 1;
const ANSWER: u32 = 2;

fn primes_in([start, end]: [u64; 2]) -> Vec<u64> {
    let is_prime = |n: &u64| (2..=n.isqrt()).all(|factor| !n.is_multiple_of(factor));
    (start.max(2)..end).filter(is_prime).collect()
}

fn work(pg: &ProcessGroup) -> c10d::Result<()> {
    loop {
        let (ranges, status) = pg.recv_vec::<[u64; 2]>(0, Tag::Any)?;
        if status.tag == STOP {
            return Ok(());
        }
        pg.send(&primes_in(ranges[0]), 0, ANSWER)?;
    }
}

fn direct(pg: &ProcessGroup, mut ranges: impl Iterator<Item = [u64; 2]>) -> c10d::Result<Vec<u64>> {
    let (mut primes, mut busy) = (Vec::new(), 0);
    let mut idle = Vec::from_iter(1..pg.world_size());
    loop {
        for worker in idle.drain(..) {
            match ranges.next() {
                Some(range) => pg.send(&[range], worker, WORK).map(|()| busy += 1)?,
                None => pg.send(&[[0u64; 2]; 0], worker, STOP)?,
            }
        }
        if busy == 0 {
            // With no workers, all is left to this rank.
            primes.extend(ranges.flat_map(primes_in));
            return Ok(primes);
        }
        let (found, status) = pg.recv_vec::<u64>(Source::Any, ANSWER)?;
        primes.extend(found);
        busy -= 1;
        idle.push(status.source);
    }
}

fn main() -> c10d::Result<()> {
    let pg = c10d::init()?;
    if pg.rank() == 0 {
        let primes = direct(&pg, (0..100).map(|task| [1000 * task, 1000 * (task + 1)]))?;
        println!("{} primes, with a sum of {}", primes.len(), primes.iter().sum::<u64>());
    } else {
        work(&pg)?;
    }
    pg.close()
}
