# The 16-layer Transformer-XL for WikiText-103, 151M parameters.
extends: transformer-xl
model:
  layers: 16
  width: 410
  heads: 10
  ffn_width: 2100
  memory: 150
  vocab_size: 267735
  adaptive_cutoffs: [20000, 40000, 200000]
data: {seq_len: 150}
train: {batch: 60, steps: 200k}
optim: {lr: 2.5e-4, warmup_steps: 0}
eval: {memory: 640, max_distance: 400}
