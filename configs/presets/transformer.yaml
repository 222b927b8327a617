# The base model of "Attention Is All You Need" (Vaswani et al., 2017).
model:
  architecture: encoder-decoder
  layers: 6
  width: 512
  heads: 8
  vocab_size: 37000
  position: sinusoidal
  norm: layer
  norm_place: post
  qk_norm: false
  bias: ffn
  ffn: relu
  tie_embeddings: true
  dropout: 0.1
  init: xavier
# About 25,000 tokens of each side.
data: {seq_len: 256}
train: {batch: 100, steps: 100k, label_smoothing: 0.1}
# width^-0.5 x min(step^-0.5, step x 4000^-1.5) peaks at (4000 x width)^-0.5.
optim: {name: adamw, lr: 6.988e-4, schedule: inverse_sqrt, warmup_steps: 4000, beta2: 0.98, eps: 1e-9, weight_decay: 0, clip: 0}
# The paper averages the last 5 checkpoints, written 10 minutes apart.
checkpoint: {every: 1500, keep: 5}
eval: {every: 5000}
