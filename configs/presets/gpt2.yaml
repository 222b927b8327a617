# GPT-2 small, 124M (Radford et al., 2019). That paper gives no optimizer settings; these are GPT-3's.
model:
  layers: 12
  width: 768
  heads: 12
  vocab_size: 50257
  position: learned
  norm: layer
  norm_eps: 1e-5
  qk_norm: false
  bias: true
  ffn: gelu_tanh
  tie_embeddings: true
  init: gpt2
data: {seq_len: 1024}
train: {batch: 512, tokens: 10B}
optim: {name: adamw, lr: 6e-4, beta2: 0.95, schedule: cosine, warmup_steps: 700, final_lr_scale: 0.1}
