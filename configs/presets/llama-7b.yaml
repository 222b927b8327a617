# The shape of Llama 2 7B.
extends: llama
model:
  layers: 32
  width: 4096
  heads: 32
  kv_heads: 32
  ffn_width: 11008
data: {seq_len: 4096}
train: {batch: 1024, tokens: 2T}
optim: {lr: 3e-4, warmup_steps: 2000}
parallel: {zero: 2}
