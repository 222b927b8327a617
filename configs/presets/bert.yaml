# BERT base, 110M (Devlin et al., 2018), trained on masked tokens alone.
model:
  architecture: encoder
  layers: 12
  width: 768
  heads: 12
  vocab_size: 30522
  position: learned
  token_types: 2
  embedding_norm: true
  norm: layer
  norm_place: post
  norm_eps: 1e-12
  qk_norm: false
  bias: true
  ffn: gelu
  pooler: tanh
  tie_embeddings: true
  dropout: 0.1
  attention_dropout: 0.1
  init: normal
  prompt_prefix: tokenizer
data: {seq_len: 512}
train: {batch: 256, steps: 1M}
optim: {name: adamw, lr: 1e-4, warmup_steps: 10k, decay_steps: 990k, beta2: 0.999, eps: 1e-6, weight_decay: 0.01}
eval: {every: 5000}
