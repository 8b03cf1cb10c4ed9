//! Sorting keys that are spread over the ranks.
//!
//! ```text
//! cargo build --release --example sample_sort --bin c10d
//! target/release/c10d run -n 4 target/release/examples/sample_sort
//! ```
//!
//! From a sample of every rank's keys, all ranks pick the same splitters. One `all_to_all_v` then
//! takes each key to the rank whose range holds it.

use c10d::{ProcessGroup, ReduceOp};

const KEYS: u64 = 1_000_000;
/// From each rank. More make the ranges more even.
const SAMPLES: usize = 64;

/// Scrambled, and skewed so that equal ranges would be unequally full.
fn key(index: u64) -> u64 {
    (index.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 44).pow(3)
}

/// Returns this rank's keys in order. None is less than any of a lower rank's.
fn sort(pg: &ProcessGroup, mut keys: Vec<u64>) -> c10d::Result<Vec<u64>> {
    let size = pg.world_size();
    keys.sort_unstable();
    let own: Vec<u64> = (0..SAMPLES).map(|at| keys[keys.len() * at / SAMPLES]).collect();
    let mut samples = vec![0; SAMPLES * size];
    pg.all_gather(&own, &mut samples)?;
    samples.sort_unstable();

    let splitters = samples.iter().step_by(SAMPLES).skip(1);
    let cuts = splitters.map(|splitter| keys.partition_point(|key| key < splitter));
    let cuts: Vec<usize> = [0].into_iter().chain(cuts).chain([keys.len()]).collect();
    let send_counts: Vec<usize> = cuts.array_windows().map(|[start, end]| end - start).collect();
    let mut recv_counts = vec![0; size];
    pg.all_to_all(&send_counts, &mut recv_counts)?;

    let mut sorted = vec![0; recv_counts.iter().sum()];
    pg.all_to_all_v(&keys, &mut sorted, &send_counts, &recv_counts)?;
    // This sort merges the runs that it finds.
    sorted.sort();
    Ok(sorted)
}

fn main() -> c10d::Result<()> {
    let pg = c10d::init()?;
    let keys = (pg.rank() as u64..KEYS).step_by(pg.world_size()).map(key).collect();
    let sorted = sort(&pg, keys)?;

    // Each key counts by its place among all keys, so the checksum tells a wrong order too.
    let mut lens = vec![sorted.len() as u64; pg.world_size()];
    pg.all_gather_in_place(&mut lens)?;
    let places = 1 + lens[..pg.rank()].iter().sum::<u64>()..;
    let weighted = sorted.iter().zip(places).map(|(key, place)| key.wrapping_mul(place));
    let mut checksum = [weighted.fold(0, u64::wrapping_add)];
    pg.reduce(&mut checksum, ReduceOp::Sum, 0)?;
    if pg.rank() == 0 {
        println!("sorted {} keys, with the checksum {:x}", lens.iter().sum::<u64>(), checksum[0]);
    }
    pg.close()
}
