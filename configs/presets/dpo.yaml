# Direct preference optimisation (Rafailov et al., 2023) of `model.pretrained`.
extends: reward
rlhf: {method: dpo}
