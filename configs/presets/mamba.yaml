# Mamba, 130M (Gu and Dao, 2023), with this project's default optimizer.
model:
  layers: 24
  width: 768
  vocab_size: 50280
  mixer: mamba
  ffn: none
  position: none
  norm_eps: 1e-5
  qk_norm: false
  tie_embeddings: true
  init: gpt2
data: {seq_len: 2048}
train: {batch: 256, tokens: 10B}
