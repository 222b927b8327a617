# Transformer-XL (Dai et al., 2019): the 12-layer model for enwik8, 41M parameters.
model:
  layers: 12
  width: 512
  heads: 8
  position: xl
  memory: 512
  norm: layer
  norm_place: post
  norm_eps: 1e-5
  qk_norm: false
  bias: ffn
  ffn: relu
  tie_embeddings: true
  dropout: 0.1
  ffn_dropout: 0.1
  init: normal
  vocab_size: 257
data: {seq_len: 512}
train: {batch: 22, steps: 400k}
optim: {name: adamw, lr: 2.5e-4, schedule: cosine, warmup_steps: 0, beta2: 0.999, weight_decay: 0, clip: 0.25}
eval: {every: 4000, memory: 2100, max_distance: 820, same_length: true}
