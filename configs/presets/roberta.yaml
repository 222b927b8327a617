# RoBERTa base, 125M (Liu et al., 2019).
extends: bert
model: {vocab_size: 50265, token_types: 1, position_offset: 2, norm_eps: 1e-5}
train: {batch: 8192, steps: 500k}
optim: {lr: 6e-4, warmup_steps: 24k, decay_steps: 476k, beta2: 0.98, clip: 0}
