# The shape of Llama 3.2 1B.
extends: llama
model:
  layers: 16
  width: 2048
  heads: 32
  kv_heads: 8
  ffn_width: 8192
  vocab_size: 128256
  rope_base: 500000
  tie_embeddings: true
data: {seq_len: 8192}
train: {batch: 128, tokens: 100B}
optim: {lr: 4e-4, warmup_steps: 2000}
