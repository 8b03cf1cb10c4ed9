//! Training that carries on when a rank is killed, and takes in its replacement.
//!
//! ```text
//! cargo build --release --example survive --bin c10d
//! target/release/c10d run -n 4 --on-failure replace --max-restarts 1 target/release/examples/survive 2
//! ```
//!
//! The ranks fit a line by gradient descent, each on its share of the data. The rank named by the
//! argument is killed part of the way. The others share the data out again, and once more when the
//! launcher has started its replacement. With `--on-failure shrink` they finish as three.

use std::process::{self, Command};
use std::thread;
use std::time::Duration;

use c10d::{ProcessGroup, ReduceOp};
use serde::{Deserialize, Serialize};

const SAMPLES: usize = 1000;
const STEPS: usize = 400;
const FATAL_STEP: usize = 150;

#[derive(Default, Serialize, Deserialize)]
struct Model {
    steps: usize,
    /// Slope and intercept.
    weights: [f64; 2],
}

impl Model {
    /// The gradient over all the data, which is y = 3x - 2.
    fn gradient(&self, pg: &ProcessGroup) -> c10d::Result<[f64; 2]> {
        let _step = c10d::label("step", self.steps);
        let [slope, intercept] = self.weights;
        let mut gradient = [0.0; 2];
        for sample in (pg.rank()..SAMPLES).step_by(pg.world_size()) {
            let x = 2.0 * sample as f64 / SAMPLES as f64 - 1.0;
            let residual = slope * x + intercept - (3.0 * x - 2.0);
            gradient = [gradient[0] + residual * x, gradient[1] + residual];
        }
        // A real model would take a while.
        thread::sleep(Duration::from_millis(2));
        pg.all_reduce(&mut gradient, ReduceOp::Sum)?;
        Ok(gradient)
    }

    fn descend(&mut self, gradient: [f64; 2]) {
        for (weight, gradient) in self.weights.iter_mut().zip(gradient) {
            *weight -= 0.01 * gradient / SAMPLES as f64;
        }
        self.steps += 1;
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let victim: Option<usize> = std::env::args().nth(1).map(|rank| rank.parse()).transpose()?;
    let mut job = c10d::builder().elastic(Model::default())?;
    let mut members = job.group().job_ranks().to_vec();
    // A replacement has a number of its own, and so is spared.
    let is_victim = victim == Some(members[job.group().rank()]);

    while job.state().steps < STEPS {
        if is_victim && job.state().steps == FATAL_STEP {
            Command::new("sh").args(["-c", &format!("kill -KILL {}", process::id())]).status()?;
        }
        job.step(|pg, model| model.gradient(pg), Model::descend)?;

        let pg = job.group();
        if pg.job_ranks() != members {
            members = pg.job_ranks().to_vec();
            if pg.rank() == 0 {
                println!("from step {} on {} ranks: {members:?}", job.state().steps, members.len());
            }
        }
    }

    let (Model { weights: [slope, intercept], .. }, pg) = job.finish()?;
    if pg.rank() == 0 {
        println!("after {STEPS} steps: slope {slope:.9}, intercept {intercept:.9}");
    }
    Ok(pg.close()?)
}
