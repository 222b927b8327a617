# GPT-2 xl, 1.56B.
extends: gpt2
model: {layers: 48, width: 1600, heads: 25}
optim: {lr: 2e-4}
