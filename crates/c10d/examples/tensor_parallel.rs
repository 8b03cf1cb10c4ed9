//! Two matrix products whose weights are divided among the ranks, as in a transformer's MLP.
//!
//! ```text
//! cargo build --release --example tensor_parallel --bin c10d
//! target/release/c10d run -n 4 target/release/examples/tensor_parallel
//! ```
//!
//! It computes `relu(X A) B`. Each rank holds some columns of `A` and the same rows of `B`, so the
//! hidden layer never leaves its rank, and one all-reduce adds up the partial outputs.

use std::ops::Range;

use c10d::ReduceOp;

const TOKENS: usize = 64;
const WIDTH: usize = 96;
const HIDDEN: usize = 385;

/// In rows.
struct Matrix {
    columns: usize,
    values: Vec<f32>,
}

impl Matrix {
    /// A part of the matrix `seed`. Its values are small whole numbers, so every sum is exact.
    fn load(seed: usize, rows: Range<usize>, columns: Range<usize>) -> Self {
        let value = |row: usize, column: usize| ((seed + row) * (seed + column) % 61 % 5) as f32;
        let row = |row| columns.clone().map(move |column| value(row, column) - 2.0);
        Self { columns: columns.len(), values: rows.flat_map(row).collect() }
    }

    fn times(&self, right: &Self) -> Self {
        let mut values = vec![0.0; self.values.len() / self.columns * right.columns];
        for (sums, left) in values.chunks_mut(right.columns).zip(self.values.chunks(self.columns)) {
            for (factor, row) in left.iter().zip(right.values.chunks(right.columns)) {
                for (sum, value) in sums.iter_mut().zip(row) {
                    *sum += factor * value;
                }
            }
        }
        Self { columns: right.columns, values }
    }
}

/// What these units of the hidden layer add to the output.
fn forward(input: &Matrix, units: Range<usize>) -> Matrix {
    let mut hidden = input.times(&Matrix::load(2, 0..WIDTH, units.clone()));
    for value in &mut hidden.values {
        *value = value.max(0.0);
    }
    hidden.times(&Matrix::load(3, units, 0..WIDTH))
}

fn main() -> c10d::Result<()> {
    let pg = c10d::init()?;
    let (rank, size) = (pg.rank(), pg.world_size());
    assert!(size <= HIDDEN, "each rank needs a unit of the hidden layer");

    let mut input = match rank {
        0 => Matrix::load(1, 0..TOKENS, 0..WIDTH),
        _ => Matrix { columns: WIDTH, values: vec![0.0; TOKENS * WIDTH] },
    };
    pg.broadcast(&mut input.values, 0)?;
    let mut output = forward(&input, HIDDEN * rank / size..HIDDEN * (rank + 1) / size);
    pg.all_reduce(&mut output.values, ReduceOp::Sum)?;

    assert!(output.values == forward(&input, 0..HIDDEN).values, "one process gets another result");
    if rank == 0 {
        let norm = output.values.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt();
        println!("the output's norm is {norm:.3}");
    }
    pg.close()
}
