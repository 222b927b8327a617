# The 18-layer Transformer-XL for One Billion Word, 0.46B parameters.
extends: transformer-xl
model:
  layers: 18
  width: 1024
  memory: 32
  vocab_size: 793470
  adaptive_cutoffs: [60000, 100000, 640000]
  adaptive_shrink: 4
  tie_embeddings: false
  dropout: 0
data: {seq_len: 32}
train: {batch: 224, steps: 500k}
optim: {lr: 2.5e-4, warmup_steps: 20000}
eval: {memory: 128, max_distance: 128}
