# Learn a reward model from preference pairs.
extends: finetune
data: {seq_len: 1024}
train: {epochs: 1}
rlhf: {method: reward}
