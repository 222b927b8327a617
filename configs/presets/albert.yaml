# ALBERT base, 12M (Lan et al., 2019): one block used twelve times, and narrow embeddings. AdamW stands in for LAMB.
extends: bert
model: {vocab_size: 30000, embedding_width: 128, share_layers: true, ffn: gelu_tanh, dropout: 0}
train: {batch: 4096, steps: 125k}
optim: {lr: 4e-4, warmup_steps: 3125, decay_steps: 121875}
