# BART base, 139M (Lewis et al., 2019), trained on text infilling.
model:
  architecture: encoder-decoder
  layers: 6
  width: 768
  heads: 12
  vocab_size: 50265
  position: learned
  position_offset: 2
  embedding_norm: true
  norm: layer
  norm_place: post
  norm_eps: 1e-5
  qk_norm: false
  bias: true
  ffn: gelu
  tie_embeddings: true
  dropout: 0.1
  attention_dropout: 0.1
  init: normal
  prompt_prefix: tokenizer
data: {seq_len: 512, noise: infilling}
train: {batch: 8000, steps: 500k}
optim: {name: adamw, beta2: 0.98, eps: 1e-6, weight_decay: 0.01}
eval: {every: 5000}
