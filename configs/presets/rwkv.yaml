# RWKV-4, 169M (Peng et al., 2023), with this project's default optimizer.
model:
  layers: 12
  width: 768
  vocab_size: 50277
  mixer: rwkv
  ffn: rwkv
  position: none
  embedding_norm: true
  norm: layer
  norm_eps: 1e-5
  qk_norm: false
data: {seq_len: 1024}
train: {batch: 256, tokens: 10B}
