# Swin-T, 28M (Liu et al., 2021), with this project's default optimizer and without stochastic depth.
extends: vit
model:
  width: 96
  heads: 3
  patch_size: 4
  patch_window: 7
  merge_after: [2, 4, 10]
  position: none
  embedding_norm: true
  norm_eps: 1e-5
  image_mean: [0.485, 0.456, 0.406]
  image_std: [0.229, 0.224, 0.225]
