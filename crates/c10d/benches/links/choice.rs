//! The tables' choice on 16 hosts, beside every algorithm that could be forced.

use c10d::{ProcessGroup, ReduceOp};

use crate::support::job_on_hosts;
use crate::{DELAYS_MS, gigabit, row, run, time};

const HOSTS: usize = 16;
const SIZES: [usize; 6] = [8, 1 << 10, 16 << 10, 256 << 10, 2 << 20, 16 << 20];

type Call = fn(&ProcessGroup, &mut [f32], &mut [f32]) -> c10d::Result<()>;

const COLLECTIVES: [(&str, &[&str], Call); 6] = [
    ("all_reduce", &["doubling", "direct", "bruck", "ring"], |pg, a, _| {
        pg.all_reduce(a, ReduceOp::Max)
    }),
    ("broadcast", &["direct", "tree", "chain"], |pg, a, _| pg.broadcast(a, 0)),
    ("reduce", &["direct", "tree", "chain"], |pg, a, _| pg.reduce(a, ReduceOp::Max, 0)),
    ("all_gather", &["direct", "bruck", "ring"], |pg, a, _| pg.all_gather_in_place(a)),
    ("reduce_scatter", &["direct", "bruck", "ring"], |pg, a, _| {
        pg.reduce_scatter_in_place(a, ReduceOp::Max)
    }),
    ("all_to_all", &["bruck", "pairwise"], |pg, a, b| pg.all_to_all(a, b)),
];

#[test]
fn beside_forced_algorithms() {
    for (delay, (name, algorithms, call)) in
        DELAYS_MS.into_iter().flat_map(|delay| COLLECTIVES.map(|it| (delay, it)))
    {
        run(job_on_hosts(&Vec::from_iter(0..HOSTS)).link(gigabit(delay)), |rank| {
            let forced = algorithms.iter().map(|algorithm| format!("{name}={algorithm}"));
            let lists = [String::new()].into_iter().chain(forced);
            let groups: Vec<_> =
                lists.map(|list| c10d::builder().algorithm(list).init().unwrap()).collect();
            let mut cells = vec![format!("`{name}`"), format!("{delay} ms")];
            for bytes in SIZES {
                let has_blocks = !matches!(name, "all_reduce" | "broadcast" | "reduce");
                let len = (bytes / 4).next_multiple_of(if has_blocks { HOSTS } else { 1 });
                let (mut a, mut b) = (vec![1.0; len], vec![0.0; len]);
                // The best of alternating medians, since a connection that has been idle starts slowly.
                let mut times = vec![f64::MAX; groups.len()];
                for _ in 0..2 {
                    for (pg, best) in groups.iter().zip(&mut times) {
                        *best = best.min(time(pg, 3, || call(pg, &mut a, &mut b).unwrap()));
                    }
                }
                let best = times[1..].iter().copied().fold(f64::MAX, f64::min);
                eprintln!(
                    "{name} of {bytes} at {delay} ms, default and {algorithms:?}: {times:.4?}"
                );
                cells.push(format!("{:.1} ({:.2})", times[0] * 1e3, times[0] / best));
            }
            row(&rank, &cells);
        });
    }
}
