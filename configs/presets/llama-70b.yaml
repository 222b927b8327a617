# The shape of Llama 3 70B.
extends: llama
model:
  layers: 80
  width: 8192
  heads: 64
  kv_heads: 8
  ffn_width: 28672
  vocab_size: 128256
  rope_base: 500000
data: {seq_len: 8192}
train: {batch: 512, tokens: 2T, recompute: selective}
optim: {lr: 1.5e-4, warmup_steps: 2000}
parallel: {tensor: 8, pipeline: 4}
