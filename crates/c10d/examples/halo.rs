//! Heat spreading over a plate, of which each rank has a strip.
//!
//! ```text
//! cargo build --release --example halo --bin c10d
//! target/release/c10d run -n 4 target/release/examples/halo
//! ```
//!
//! A strip has an extra row on each side, its halo. Before each step one `batch` fills those with
//! the neighbours' edge rows. The result is the same to the last bit on any number of ranks.

use c10d::{ProcessGroup, ReduceOp, Transfer};

const ROWS: usize = 50;
const COLUMNS: usize = 40;
/// The iteration stops once no cell changes by more than this.
const TOLERANCE: f64 = 1e-3;

type Row = [f64; COLUMNS];

fn exchange_halos(pg: &ProcessGroup, strip: &mut [Row]) -> c10d::Result<()> {
    // At the plate's edge there is no neighbour, and the halo keeps its value.
    let above = pg.rank().checked_sub(1);
    let below = Some(pg.rank() + 1).filter(|&rank| rank < pg.world_size());
    let [top, own @ .., bottom] = strip else { unreachable!("a strip has two halos") };
    pg.batch([
        Transfer::send(&own[0], above, 0),
        Transfer::send(&own[own.len() - 1], below, 0),
        Transfer::recv(top, above, 0),
        Transfer::recv(bottom, below, 0),
    ])?;
    Ok(())
}

/// Makes each cell the mean of its neighbours, and returns the largest change.
fn relax(old: &[Row], new: &mut [Row]) -> f64 {
    let mut change = 0f64;
    for ([above, row, below], new) in old.array_windows().zip(&mut new[1..]) {
        for at in 1..COLUMNS - 1 {
            new[at] = (above[at] + below[at] + row[at - 1] + row[at + 1]) / 4.0;
            change = change.max((new[at] - row[at]).abs());
        }
    }
    change
}

fn main() -> c10d::Result<()> {
    let pg = c10d::init()?;
    let size = pg.world_size();
    assert!(size <= ROWS, "each rank needs a row");
    let counts: Vec<_> = (0..size).map(|it| ROWS * (it + 1) / size - ROWS * it / size).collect();
    let rows = counts[pg.rank()];

    // The top edge is held at 100 degrees, and the other three at 0.
    let mut strip = vec![[0.0; COLUMNS]; rows + 2];
    if pg.rank() == 0 {
        strip[0] = [100.0; COLUMNS];
    }
    let mut next = strip.clone();
    let mut change = [f64::MAX];
    let mut steps = 0;
    while change[0] > TOLERANCE {
        exchange_halos(&pg, &mut strip)?;
        change = [relax(&strip, &mut next)];
        pg.all_reduce(&mut change, ReduceOp::Max)?;
        std::mem::swap(&mut strip, &mut next);
        steps += 1;
    }

    // A row is plain data, so it can be the element.
    let mut plate = vec![[0.0; COLUMNS]; if pg.rank() == 0 { ROWS } else { 0 }];
    pg.gather_v(&strip[1..=rows], &mut plate, &counts, 0)?;
    if pg.rank() == 0 {
        let mean = plate.as_flattened().iter().sum::<f64>() / (ROWS * COLUMNS) as f64;
        let centre = plate[ROWS / 2][COLUMNS / 2];
        println!("after {steps} steps the mean is {mean} degrees, and the centre {centre}");
    }
    pg.close()
}
