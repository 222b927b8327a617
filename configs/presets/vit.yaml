# ViT-B/16, 86M (Dosovitskiy et al., 2020), with this project's default optimizer.
model:
  architecture: encoder
  head: labels
  layers: 12
  width: 768
  heads: 12
  image_size: 224
  patch_size: 16
  position: learned
  norm: layer
  norm_eps: 1e-12
  qk_norm: false
  bias: true
  ffn: gelu
data: {augment: [crop, flip]}
train: {batch: 1024, epochs: 90, label_smoothing: 0.1}
