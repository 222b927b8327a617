# The Llama architecture and its AdamW recipe, at 134M parameters.
model:
  layers: 12
  width: 768
  heads: 12
  vocab_size: 32000
  norm_eps: 1e-5
  qk_norm: false
  init: gpt2
data: {seq_len: 2048}
train: {batch: 256, tokens: 10B}
optim: {name: adamw, beta2: 0.95, schedule: cosine, final_lr_scale: 0.1}
