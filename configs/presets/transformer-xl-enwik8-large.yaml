# The 24-layer Transformer-XL for enwik8, 277M parameters.
extends: transformer-xl
model: {layers: 24, width: 1024, ffn_width: 3072, memory: 768, dropout: 0.15, ffn_dropout: 0.15, attention_dropout: 0.15}
data: {seq_len: 768}
train: {batch: 64}
optim: {lr: 2.5e-4, warmup_steps: 4000}
eval: {memory: 3800, max_distance: 1000}
