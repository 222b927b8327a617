# The shape of Llama 2 13B.
extends: llama
model:
  layers: 40
  width: 5120
  heads: 40
  kv_heads: 40
  ffn_width: 13824
data: {seq_len: 4096}
train: {batch: 1024, tokens: 2T}
optim: {lr: 3e-4, warmup_steps: 2000}
parallel: {zero: 3}
