//! Training that carries on when a rank is killed.
//!
//! ```text
//! cargo build --release --example survive --bin c10d
//! target/release/c10d run -n 4 --on-failure continue target/release/examples/survive 2
//! ```
//!
//! The ranks fit a line by gradient descent, each on its share of the data. The rank named by the
//! argument is killed part of the way. The others shrink the group, go back to the last step that
//! all of them completed, and share the data out again.

use std::collections::VecDeque;
use std::process::{self, Command};

use c10d::{Error, ProcessGroup, ReduceOp};

const SAMPLES: usize = 1000;
const STEPS: usize = 400;
const FATAL_STEP: usize = 150;

#[derive(Clone, Copy, Default)]
struct Model {
    steps: usize,
    /// Slope and intercept.
    weights: [f64; 2],
}

/// One step on all the data, which is y = 3x - 2.
fn step(pg: &ProcessGroup, model: Model) -> c10d::Result<Model> {
    let _step = c10d::label("step", model.steps);
    let [slope, intercept] = model.weights;
    let mut gradient = [0.0; 2];
    for sample in (pg.rank()..SAMPLES).step_by(pg.world_size()) {
        let x = 2.0 * sample as f64 / SAMPLES as f64 - 1.0;
        let residual = slope * x + intercept - (3.0 * x - 2.0);
        gradient = [gradient[0] + residual * x, gradient[1] + residual];
    }
    pg.all_reduce(&mut gradient, ReduceOp::Sum)?;
    let weights =
        [0, 1].map(|index| model.weights[index] - 0.01 * gradient[index] / SAMPLES as f64);
    Ok(Model { steps: model.steps + 1, weights })
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let victim: Option<usize> = std::env::args().nth(1).map(|rank| rank.parse()).transpose()?;
    let mut pg = c10d::init()?;
    let is_victim = victim == Some(pg.rank());

    // The latest models, each with the number of the call that made it. A step completes only once
    // every rank has begun it, so no survivor is more than one step behind.
    let mut model = Model::default();
    let mut checkpoints = VecDeque::from([(0, model)]);
    while model.steps < STEPS {
        if is_victim && model.steps == FATAL_STEP {
            Command::new("sh").args(["-c", &format!("kill -KILL {}", process::id())]).status()?;
        }
        match step(&pg, model) {
            Ok(next) => {
                model = next;
                checkpoints.truncate(1);
                checkpoints.push_front((pg.last_completed_call(), model));
            }
            Err(error @ (Error::PeerLost { .. } | Error::Timeout { .. })) => {
                pg = pg.shrink()?;
                let common = pg.last_common_call().unwrap_or(0);
                let checkpoint = checkpoints.iter().find(|&&(call, _)| call <= common);
                model = checkpoint.ok_or("no checkpoint is old enough")?.1;
                checkpoints = [(0, model)].into();
                if pg.rank() == 0 {
                    println!(
                        "{error}\nresuming from step {} on {} ranks",
                        model.steps,
                        pg.world_size()
                    );
                }
            }
            Err(error) => return Err(error.into()),
        }
    }
    if pg.rank() == 0 {
        println!(
            "after {STEPS} steps: slope {:.9}, intercept {:.9}",
            model.weights[0], model.weights[1]
        );
    }
    Ok(pg.close()?)
}
