# ELECTRA base, 110M (Clark et al., 2020), beside a generator that is a third as wide.
extends: bert
model: {architecture: dual, head: replaced, encoder_width: 256, encoder_heads: 4, pooler: gelu}
train: {steps: 766k}
optim: {lr: 2e-4, warmup_steps: 10k, decay_steps: 756k}
