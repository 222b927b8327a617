# GPT-2 large, 774M.
extends: gpt2
model: {layers: 36, width: 1280, heads: 20}
optim: {lr: 2.5e-4}
