//! GPT-2 in candle, with each layer divided among the ranks.
//!
//! ```text
//! hf download openai-community/gpt2 config.json model.safetensors tokenizer.json --local-dir gpt2
//! cd crates/c10d/examples/candle && cargo build --release
//! c10d run -n 4 target/release/c10d-candle PATH/TO/gpt2 "The meaning of life is"
//! ```
//!
//! A rank has some of the attention heads, and some of the columns of each feed-forward layer. So it
//! computes a part of each layer's output, and an all-reduce adds the parts up in the tensor's own
//! memory. The text is the same on any number of ranks that divides the heads.

mod model;

use std::path::PathBuf;
use std::{env, fs};

use anyhow::{Error, Result, bail};
use c10d::{ProcessGroup, ReduceOp};
use candle_core::{CpuStorage, InplaceOp1, Layout, Tensor};
use tokenizers::Tokenizer;

use crate::model::Gpt2;

const NEW_TOKENS: usize = 24;

/// Sums a tensor over all ranks, with no copy.
struct AllReduce<'a>(&'a ProcessGroup);

impl InplaceOp1 for AllReduce<'_> {
    fn name(&self) -> &'static str {
        "all_reduce"
    }

    fn cpu_fwd(&self, storage: &mut CpuStorage, layout: &Layout) -> candle_core::Result<()> {
        let (CpuStorage::F32(values), Some((start, end))) = (storage, layout.contiguous_offsets())
        else {
            candle_core::bail!("all_reduce needs a contiguous tensor of f32")
        };
        self.0.all_reduce(&mut values[start..end], ReduceOp::Sum).map_err(candle_core::Error::wrap)
    }
}

fn sum_over_ranks(pg: &ProcessGroup, part: Tensor) -> candle_core::Result<Tensor> {
    part.inplace_op1(&AllReduce(pg)).map(|()| part)
}

fn main() -> Result<()> {
    let arguments: Vec<String> = env::args().skip(1).collect();
    let [folder, prompt] = &arguments[..] else { bail!("give the model's folder, and a prompt") };
    let folder = PathBuf::from(folder);
    let pg = c10d::init()?;
    let tokenizer = Tokenizer::from_file(folder.join("tokenizer.json")).map_err(Error::msg)?;
    let config = serde_json::from_slice(&fs::read(folder.join("config.json"))?)?;
    let mut model = Gpt2::load(&pg, &config, &folder.join("model.safetensors"))?;

    let mut tokens = tokenizer.encode(&**prompt, false).map_err(Error::msg)?.get_ids().to_vec();
    let mut known = 0;
    for step in 0..NEW_TOKENS {
        let _step = c10d::label("token", step);
        let next = model.likeliest_after(&tokens[known..], known)?;
        known = tokens.len();
        tokens.push(next);
    }
    if pg.rank() == 0 {
        println!("{tokens:?}\n{}", tokenizer.decode(&tokens, true).map_err(Error::msg)?);
    }
    Ok(pg.close()?)
}
