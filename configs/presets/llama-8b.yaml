# The shape of Llama 3 8B.
extends: llama
model:
  layers: 32
  width: 4096
  heads: 32
  kv_heads: 8
  ffn_width: 14336
  vocab_size: 128256
  rope_base: 500000
data: {seq_len: 8192}
train: {batch: 512, tokens: 1T, recompute: selective}
optim: {lr: 3e-4, warmup_steps: 2000}
parallel: {zero: 3}
