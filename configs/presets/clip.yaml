# CLIP ViT-B/32, 151M (Radford et al., 2021). The first stack reads the image, and the second its caption.
model:
  architecture: dual
  head: contrast
  layers: 12
  width: 512
  heads: 8
  encoder_width: 768
  encoder_heads: 12
  vocab_size: 49408
  image_size: 224
  patch_size: 32
  image_mean: [0.48145466, 0.4578275, 0.40821073]
  image_std: [0.26862954, 0.26130258, 0.27577711]
  position: learned
  norm: layer
  norm_eps: 1e-5
  qk_norm: false
  bias: true
  ffn: quick_gelu
  init: gpt2
  prompt_prefix: tokenizer
data: {seq_len: 77, augment: [crop]}
train: {batch: 32768, epochs: 32}
optim: {name: adamw, lr: 5e-4, schedule: cosine, beta2: 0.98, eps: 1e-6, weight_decay: 0.2}
