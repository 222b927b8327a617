# Proximal policy optimisation of `model.pretrained` against `rlhf.reward`, with a KL penalty (Ziegler et al., 2019).
extends: finetune
train: {batch: 32, steps: 200}
rlhf: {method: ppo, beta: 0.05}
eval: {every: 20, tokens: 64k}
