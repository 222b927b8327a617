# The 18-layer Transformer-XL for WikiText-103.
extends: transformer-xl-wt103
model:
  layers: 18
  width: 1024
  heads: 16
  memory: 384
  adaptive_shrink: 4
  dropout: 0.2
  ffn_dropout: 0.2
  attention_dropout: 0.2
data: {seq_len: 384}
train: {batch: 128, steps: 4M}
optim: {lr: 2.5e-4, warmup_steps: 16000}
eval: {memory: 1600, max_distance: 1000}
