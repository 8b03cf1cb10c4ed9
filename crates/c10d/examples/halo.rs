//! Heat spreading over a plate, of which each rank has some columns.
//!
//! ```text
//! cargo build --release --features c10d/ndarray --example halo --bin c10d
//! target/release/c10d run -n 4 target/release/examples/halo
//! ```
//!
//! A strip has an extra column on each side, its halo. Before each step one `batch` fills those with
//! the neighbours' edge columns. The result is the same to the last bit on any number of ranks.

use c10d::{ProcessGroup, ReduceOp, Transfer};
use ndarray::{Array2, Zip, s};

const ROWS: usize = 20;
const COLUMNS: usize = 30;
/// The iteration stops once no cell changes by more than this.
const TOLERANCE: f64 = 1e-3;

fn exchange_halos(pg: &ProcessGroup, strip: &mut Array2<f64>) -> c10d::Result<()> {
    // At the plate's edge there is no neighbour, and the halo keeps its value.
    let left = pg.rank().checked_sub(1);
    let right = Some(pg.rank() + 1).filter(|&rank| rank < pg.world_size());
    let last = strip.ncols() - 1;
    let (mut left_halo, own, mut right_halo) =
        strip.multi_slice_mut((s![.., 0], s![.., 1..last], s![.., last]));
    pg.batch([
        Transfer::send(&own.slice(s![.., 0]), left, 0),
        Transfer::send(&own.slice(s![.., -1]), right, 0),
        Transfer::recv(&mut left_halo, left, 0),
        Transfer::recv(&mut right_halo, right, 0),
    ])?;
    Ok(())
}

/// Makes each cell the mean of its neighbours, and returns the largest change.
fn relax(old: &Array2<f64>, new: &mut Array2<f64>) -> f64 {
    let inner = new.slice_mut(s![1..ROWS - 1, 1..old.ncols() - 1]);
    Zip::from(inner).and(old.windows((3, 3))).fold(0.0, |change, new, old| {
        *new = (old[(0, 1)] + old[(2, 1)] + old[(1, 0)] + old[(1, 2)]) / 4.0;
        change.max((*new - old[(1, 1)]).abs())
    })
}

fn main() -> c10d::Result<()> {
    let pg = c10d::init()?;
    let size = pg.world_size();
    assert!(size <= COLUMNS, "each rank needs a column");
    let width = |rank| COLUMNS * (rank + 1) / size - COLUMNS * rank / size;
    let columns = width(pg.rank());

    // The left edge is held at 100 degrees, and the other three at 0.
    let mut strip = Array2::zeros((ROWS, columns + 2));
    if pg.rank() == 0 {
        strip.column_mut(0).fill(100.0);
    }
    let mut next = strip.clone();
    let (mut change, mut steps) = (f64::MAX, 0);
    while change > TOLERANCE {
        exchange_halos(&pg, &mut strip)?;
        change = pg.all_reduce_value(relax(&strip, &mut next), ReduceOp::Max)?;
        std::mem::swap(&mut strip, &mut next);
        steps += 1;
    }

    // Transposed, a strip is one block of the plate.
    let mut plate = Array2::zeros((ROWS, COLUMNS));
    let counts = Vec::from_iter((0..size).map(|rank| ROWS * width(rank)));
    let own = strip.slice(s![.., 1..=columns]);
    pg.gather_v(&own.t(), &mut plate.view_mut().reversed_axes(), &counts, 0)?;
    if pg.rank() == 0 {
        let (mean, centre) = (plate.sum() / plate.len() as f64, plate[(ROWS / 2, COLUMNS / 2)]);
        println!("after {steps} steps the mean is {mean} degrees, and the centre {centre}");
    }
    pg.close()
}
