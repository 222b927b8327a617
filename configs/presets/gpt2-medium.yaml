# GPT-2 medium, 355M.
extends: gpt2
model: {layers: 24, width: 1024, heads: 16}
optim: {lr: 3e-4}
