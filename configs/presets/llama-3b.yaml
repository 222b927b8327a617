# The shape of Llama 3.2 3B.
extends: llama
model:
  layers: 28
  width: 3072
  heads: 24
  kv_heads: 8
  ffn_width: 8192
  vocab_size: 128256
  rope_base: 500000
  tie_embeddings: true
data: {seq_len: 8192}
train: {batch: 256, tokens: 300B}
optim: {lr: 3e-4, warmup_steps: 2000}
