"""Greedy generation by a Llama of Hugging Face's under tensor parallelism, on whatever is "gloo".

The model has the layers of SmolLM2-135M, with heads that two ranks can share, and seeded random
weights. Prints the tokens a second, and then the tokens.
"""

import os
import tempfile
import time

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, LlamaConfig
from transformers.distributed import DistributedConfig
from transformers.utils import logging

PROMPT = 16
TOKENS = 64
CONFIG = LlamaConfig(
    vocab_size=49152,
    hidden_size=576,
    intermediate_size=1536,
    num_hidden_layers=30,
    num_attention_heads=12,
    num_key_value_heads=4,
)


def main() -> None:
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group("gloo")
    with tempfile.TemporaryDirectory() as own:
        AutoModelForCausalLM.from_config(CONFIG).save_pretrained(own)
        # Only rank 0 has written.
        dist.broadcast_object_list(home := [own])
        parallel = DistributedConfig(tp_size=dist.get_world_size())
        model = AutoModelForCausalLM.from_pretrained(home[0], distributed_config=parallel)
        dist.barrier()
    prompt = torch.arange(3, 3 + PROMPT).unsqueeze(0)
    for count in (4, TOKENS):
        dist.barrier()
        started = time.perf_counter()
        tokens = model.generate(prompt, min_new_tokens=count, max_new_tokens=count, do_sample=False)
    if dist.get_rank() == 0:
        print(TOKENS / (time.perf_counter() - started), *tokens[0, PROMPT:].tolist(), flush=True)
    dist.barrier()
    dist.destroy_process_group()
    # Gloo's threads now and then abort the process as the interpreter ends.
    os._exit(0)


if __name__ == "__main__":
    main()
