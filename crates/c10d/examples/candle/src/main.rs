//! Data-parallel training with candle.
//!
//! ```text
//! cd crates/c10d/examples/candle && cargo build --release
//! c10d run -n 4 target/release/c10d-candle
//! ```
//!
//! Every rank has the whole model and a share of each batch. Gradients are packed into flat buckets,
//! and each bucket is reduced in the background while the rank packs the next ones, loads the next
//! batch, and applies those that are ready. The losses are those of one process on whole batches.

use anyhow::{Context, Result};
use c10d::{ProcessGroup, ReduceOp, Work};
use candle_core::backprop::GradStore;
use candle_core::{Device, Tensor, Var};

const WIDTHS: [usize; 4] = [8, 32, 32, 1];
const BATCH: usize = 48;
const STEPS: usize = 150;
const RATE: f64 = 0.05;
/// A bucket is sent once it has this many gradients. A large model wants a million or so.
const BUCKET: usize = 512;

/// Between -1 and 1, and the same on every rank.
fn noise(index: usize) -> f32 {
    let bits = (index as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    ((bits ^ bits >> 31).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 40) as f32 / (1 << 23) as f32 - 1.0
}

/// The weight and the bias of each layer.
fn new_model() -> Result<Vec<Var>> {
    let mut model = Vec::new();
    for &[from, to] in WIDTHS.array_windows() {
        let weights = (0..from * to).map(|at| noise(model.len() << 20 | at) / (from as f32).sqrt());
        model.push(Var::from_vec(weights.collect(), (from, to), &Device::Cpu)?);
        model.push(Var::from_vec(vec![0f32; to], to, &Device::Cpu)?);
    }
    Ok(model)
}

/// This rank's share of a batch: inputs, and the values of a function to learn.
fn load(pg: &ProcessGroup, step: usize) -> Result<(Tensor, Tensor)> {
    let samples = (step * BATCH..(step + 1) * BATCH).skip(pg.rank()).step_by(pg.world_size());
    let features =
        |sample| (0..WIDTHS[0]).map(move |at| noise(1 << 30 | (sample * WIDTHS[0] + at)));
    let inputs = Tensor::from_iter(samples.flat_map(features), &Device::Cpu)?;
    let inputs = inputs.reshape(((), WIDTHS[0]))?;
    let targets = (inputs.sum_keepdim(1)? / 2.0)?.sin()?;
    Ok((inputs, targets))
}

/// This rank's part of the batch's mean squared error. The parts add up, even if shares differ.
fn loss(model: &[Var], (inputs, targets): &(Tensor, Tensor)) -> Result<Tensor> {
    let mut values = inputs.clone();
    for (index, [weight, bias]) in model.as_chunks().0.iter().enumerate() {
        let active = if index == 0 { values } else { values.tanh()? };
        values = active.matmul(weight)?.broadcast_add(bias)?;
    }
    Ok(((values - targets)?.sqr()?.sum_all()? / BATCH as f64)?)
}

/// Some parameters, and their gradients on the way to being summed.
struct Bucket<'a>(&'a [Var], Work<Vec<f32>>);

fn start_buckets<'a>(
    pg: &ProcessGroup,
    model: &'a [Var],
    gradients: &GradStore,
) -> Result<Vec<Bucket<'a>>> {
    let mut buckets = Vec::new();
    let mut flat = Vec::new();
    let mut first = 0;
    for (index, parameter) in model.iter().enumerate() {
        let gradient = gradients.get(parameter).context("a parameter has no gradient")?;
        flat.extend(gradient.flatten_all()?.to_vec1::<f32>()?);
        if flat.len() >= BUCKET || index + 1 == model.len() {
            let mut flat = std::mem::take(&mut flat);
            let work = pg.enqueue(|pg| pg.all_reduce(&mut flat, ReduceOp::Sum).map(|()| flat));
            buckets.push(Bucket(&model[first..=index], work));
            first = index + 1;
        }
    }
    Ok(buckets)
}

fn apply(Bucket(parameters, work): Bucket<'_>) -> Result<()> {
    let flat = Tensor::new(work.wait()?, &Device::Cpu)?;
    let mut at = 0;
    for parameter in parameters {
        let gradient = flat.narrow(0, at, parameter.elem_count())?.reshape(parameter.shape())?;
        parameter.set(&parameter.sub(&(gradient * RATE)?)?)?;
        at += parameter.elem_count();
    }
    Ok(())
}

fn main() -> Result<()> {
    let pg = c10d::init()?;
    let model = new_model()?;
    let mut batch = load(&pg, 0)?;
    for step in 0..=STEPS {
        let _step = c10d::label("step", step);
        let loss = loss(&model, &batch)?;
        let buckets = start_buckets(&pg, &model, &loss.backward()?)?;
        batch = load(&pg, step + 1)?;
        buckets.into_iter().try_for_each(apply)?;

        if step % 50 == 0 {
            let mut total = [loss.to_scalar::<f32>()?];
            pg.reduce(&mut total, ReduceOp::Sum, 0)?;
            if pg.rank() == 0 {
                println!("step {step}: the loss is {}", total[0]);
            }
        }
    }
    Ok(pg.close()?)
}
