"""Downloads GPT-2 into a folder, and prints a prompt's tokens with the 24 likeliest after them."""

import sys

from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

folder, prompt = sys.argv[1:]
files = ["config.json", "model.safetensors", "tokenizer.json"]
snapshot_download("openai-community/gpt2", local_dir=folder, allow_patterns=files)
inputs = AutoTokenizer.from_pretrained(folder)(prompt, return_tensors="pt")
model = AutoModelForCausalLM.from_pretrained(folder)
print(model.generate(**inputs, max_new_tokens=24, do_sample=False)[0].tolist())
