//! One rank's share of GPT-2.

use std::path::Path;

use anyhow::{Result, ensure};
use c10d::ProcessGroup;
use candle_core::safetensors::MmapedSafetensors;
use candle_core::{D, Device, Tensor};
use serde::Deserialize;

use crate::sum_over_ranks;

#[derive(Deserialize)]
pub struct Config {
    n_head: usize,
    n_layer: usize,
    layer_norm_epsilon: f64,
}

/// A weight and a bias.
struct Affine(Tensor, Tensor);

impl Affine {
    fn project(&self, x: &Tensor) -> Result<Tensor> {
        Ok(x.matmul(&self.0)?.broadcast_add(&self.1)?)
    }

    /// For a weight of which this rank has some rows, and an `x` with the matching columns.
    fn project_together(&self, pg: &ProcessGroup, x: &Tensor) -> Result<Tensor> {
        Ok(sum_over_ranks(pg, x.matmul(&self.0)?)?.broadcast_add(&self.1)?)
    }

    fn normalise(&self, x: &Tensor, epsilon: f64) -> Result<Tensor> {
        let centred = x.broadcast_sub(&x.mean_keepdim(D::Minus1)?)?;
        let deviation = (centred.sqr()?.mean_keepdim(D::Minus1)? + epsilon)?.sqrt()?;
        Ok(centred.broadcast_div(&deviation)?.broadcast_mul(&self.0)?.broadcast_add(&self.1)?)
    }
}

struct Layer {
    norms: [Affine; 2],
    /// To this rank's heads' queries, keys and values.
    attention_in: Affine,
    attention_out: Affine,
    feed_in: Affine,
    feed_out: Affine,
    /// The keys and values of the tokens so far, as (2, heads, tokens, width).
    cache: Option<Tensor>,
}

impl Layer {
    fn attend(&mut self, x: &Tensor, heads: usize) -> Result<Tensor> {
        let new = x.dim(0)?;
        let all =
            self.attention_in.project(x)?.reshape((new, 3, heads, ()))?.permute((1, 2, 0, 3))?;
        let cache = Vec::from_iter(self.cache.take().into_iter().chain([all.narrow(0, 1, 2)?]));
        let cache = self.cache.insert(Tensor::cat(&cache, 2)?.contiguous()?);
        let (queries, keys, values) = (all.get(0)?.contiguous()?, cache.get(0)?, cache.get(1)?);
        let (_, known, width) = keys.dims3()?;

        let is_later = |at: usize| at % known > known - new + at / known;
        let mask = (0..new * known).map(|at| if is_later(at) { f32::NEG_INFINITY } else { 0.0 });
        let mask = Tensor::from_vec(mask.collect(), (new, known), &Device::Cpu)?;
        let scores = (queries.matmul(&keys.t()?)? / (width as f64).sqrt())?.broadcast_add(&mask)?;
        let weights = scores.broadcast_sub(&scores.log_sum_exp(2)?.unsqueeze(2)?)?.exp()?;
        Ok(weights.matmul(&values)?.transpose(0, 1)?.reshape((new, ()))?)
    }
}

pub struct Gpt2 {
    pg: ProcessGroup,
    heads: usize,
    epsilon: f64,
    tokens: Tensor,
    positions: Tensor,
    layers: Vec<Layer>,
    norm: Affine,
}

impl Gpt2 {
    pub fn load(pg: &ProcessGroup, config: &Config, weights: &Path) -> Result<Self> {
        let (rank, size) = (pg.rank(), pg.world_size());
        ensure!(
            config.n_head.is_multiple_of(size),
            "{size} ranks cannot share {} heads",
            config.n_head
        );
        // SAFETY: nothing changes the file while it is read.
        let file = unsafe { MmapedSafetensors::new(weights)? };
        let load = |name: &str| file.load(name, &Device::Cpu);
        let whole = |name: &str| {
            anyhow::Ok(Affine(load(&format!("{name}.weight"))?, load(&format!("{name}.bias"))?))
        };
        // This rank's part of each of some `sections` of an axis.
        let share = |tensor: &Tensor, axis: usize, sections: usize| {
            let parts = tensor.chunk(sections * size, axis)?;
            let own = Vec::from_iter(parts.iter().skip(rank).step_by(size));
            Tensor::cat(&own, axis)?.force_contiguous()
        };
        let columns = |name: &str, sections| {
            let Affine(weight, bias) = whole(name)?;
            anyhow::Ok(Affine(share(&weight, 1, sections)?, share(&bias, 0, sections)?))
        };
        let rows = |name: &str| {
            let Affine(weight, bias) = whole(name)?;
            anyhow::Ok(Affine(share(&weight, 0, 1)?, bias))
        };
        let layer = |index: usize| {
            Ok(Layer {
                norms: [whole(&format!("h.{index}.ln_1"))?, whole(&format!("h.{index}.ln_2"))?],
                attention_in: columns(&format!("h.{index}.attn.c_attn"), 3)?,
                attention_out: rows(&format!("h.{index}.attn.c_proj"))?,
                feed_in: columns(&format!("h.{index}.mlp.c_fc"), 1)?,
                feed_out: rows(&format!("h.{index}.mlp.c_proj"))?,
                cache: None,
            })
        };
        Ok(Self {
            pg: pg.clone(),
            heads: config.n_head / size,
            epsilon: config.layer_norm_epsilon,
            tokens: load("wte.weight")?,
            positions: load("wpe.weight")?,
            layers: (0..config.n_layer).map(layer).collect::<Result<_>>()?,
            norm: whole("ln_f")?,
        })
    }

    /// The next token, given those that have come since the first `known`. An all-reduce gives every
    /// rank the same bits, so all pick the same one.
    pub fn likeliest_after(&mut self, new: &[u32], known: usize) -> Result<u32> {
        ensure!(!new.is_empty(), "the prompt is empty");
        let embedded = self.tokens.index_select(&Tensor::new(new, &Device::Cpu)?, 0)?;
        let mut x = (embedded + self.positions.narrow(0, known, new.len())?)?;
        for layer in &mut self.layers {
            let attended =
                layer.attend(&layer.norms[0].normalise(&x, self.epsilon)?, self.heads)?;
            x = (&x + layer.attention_out.project_together(&self.pg, &attended)?)?;
            let hidden = layer.feed_in.project(&layer.norms[1].normalise(&x, self.epsilon)?)?;
            x = (&x + layer.feed_out.project_together(&self.pg, &hidden.gelu()?)?)?;
        }
        let last = self.norm.normalise(&x.narrow(0, new.len() - 1, 1)?, self.epsilon)?;
        Ok(last.matmul(&self.tokens.t()?)?.squeeze(0)?.argmax(0)?.to_scalar()?)
    }
}
