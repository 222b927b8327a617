# The big model of the same paper. For English-French it used a dropout of 0.1.
extends: transformer
model: {width: 1024, heads: 16, dropout: 0.3}
train: {steps: 300k}
optim: {lr: 4.941e-4, warmup_steps: 4000}
checkpoint: {every: 600, keep: 20}
