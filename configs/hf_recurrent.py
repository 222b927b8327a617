"""The decoders of `transformers` that have recurrent mixers, by `model_type`."""

import operator

from .family import Family, Head, Setting, blocks, within
from .hf_decoders import ATTENTION, ATTENTION_DROPOUT, GATED_FFN, UNTAGGED, UNTIED, each_expert, like_llama

_MAMBA = {
    **dict.fromkeys(["up", "gate"], "in_proj"),
    "taps": "conv1d.weight",
    "taps_bias": "conv1d.bias",
    "select": "x_proj",
    "step": "dt_proj",
    "decay": "A_log",
    "skip": "D",
    "out": "out_proj",
}
_MAMBA_NORMS = {"step_norm": "dt_layernorm", "b_norm": "b_layernorm", "c_norm": "c_layernorm"}
_CONVOLUTION = {"conv1d.weight": (-1, 1, "conv_size")}
_RWKV_SHIFT = {"mix_k": "time_mix_key", "mix_r": "time_mix_receptance", "r": "receptance"}


def _step_rank(key: str) -> Setting:
    return Setting(key, "auto", read=lambda rank: None if rank == "auto" else rank, write=lambda m: m.step_features)


RECURRENT = {
    "mamba": Family(
        "Mamba",
        "Mamba",
        {"tokens": UNTAGGED["tokens"]},
        {
            "embedding.tokens": "backbone.embeddings",
            **blocks("backbone.layers", {"mixer_norm": "norm", **within("mixer", "mixer", _MAMBA)}),
            "head.norm.weight": "backbone.norm_f.weight",
        },
        {
            "vocab_size": Setting("vocab_size", 50_280),
            "width": Setting("hidden_size", 768),
            "layers": Setting("num_hidden_layers", 32),
            # They have no such key. This is the published models' context.
            "max_positions": Setting("max_position_embeddings", 2048),
            "tie_embeddings": Setting("tie_word_embeddings", True),
            "norm_eps": Setting("layer_norm_epsilon", 1e-5),
            "bias": Setting("use_bias", False, {False: False, True: "attention"}),
            "mixer_width": Setting(
                ("intermediate_size", "expand", "hidden_size"),
                (None, 2, 768),
                read=lambda channels, expand, width: channels or int(expand * width),
                write=lambda m: (m.mixer_channels, m.mixer_channels // m.width, m.width),
            ),
            "state_size": Setting("state_size", 16),
            "conv_size": Setting("conv_kernel", 4),
            "step_rank": _step_rank("time_step_rank"),
        },
        {"mixer": "mamba", "ffn": "none", "position": "none", "qk_norm": False},
        only={"hidden_act": "silu", "use_conv_bias": True},
        base="backbone.",
        shapes=_CONVOLUTION,
        copies={"backbone.embedding.weight": "backbone.embeddings.weight"},
        unadaptable=("dt_proj", "out_proj"),
    ),
    "rwkv": Family(
        "RWKV-4",
        "Rwkv",
        {"tokens": Head("ForCausalLM", {"head.weight": "head.weight"})},
        {
            "embedding.tokens": "rwkv.embeddings",
            "embedding.norm": "rwkv.blocks.0.pre_ln",
            **blocks(
                "rwkv.blocks",
                {
                    "mixer_norm": "ln1",
                    **within("mixer", "attention", _RWKV_SHIFT | {"k": "key", "v": "value", "out": "output"}),
                    **within("mixer", "attention", {"mix_v": "time_mix_value", "decay": "time_decay"}),
                    "mixer.bonus": "attention.time_first",
                    "ffn_norm": "ln2",
                    **within("ffn", "feed_forward", _RWKV_SHIFT | {"up": "key", "down": "value"}),
                },
            ),
            "head.norm": "rwkv.ln_out",
        },
        {
            "vocab_size": Setting("vocab_size", 50_277),
            "width": Setting("hidden_size", 4096),
            "layers": Setting("num_hidden_layers", 32),
            "ffn_width": Setting("intermediate_size", None),
            "mixer_width": Setting("attention_hidden_size", None),
            "max_positions": Setting("context_length", 1024),
            "tie_embeddings": UNTIED,
        },
        {"mixer": "rwkv", "ffn": "rwkv", "position": "none", "qk_norm": False}
        | {"norm": "layer", "norm_eps": 1e-5, "embedding_norm": True},
        # Their last norm ignores this key.
        only={"layer_norm_epsilon": 1e-5},
        # Halving the residual stream every few blocks would change what the norms' eps does.
        written={"rescale_every": 0},
        base="rwkv.",
        shapes=dict.fromkeys(["time_mix_key", "time_mix_value", "time_mix_receptance"], (1, 1, -1)),
        unadaptable=("attention.output", "feed_forward.value"),
    ),
    "jamba": Family(
        "Jamba",
        "Jamba",
        UNTAGGED,
        {
            "embedding.tokens": "model.embed_tokens",
            **blocks("model.layers", {"mixer_norm": "input_layernorm", "ffn_norm": "pre_ff_layernorm"}),
            "head.norm.weight": "model.final_layernorm.weight",
        },
        like_llama(65_536, 14_336, 262_144, kv_heads=8)
        | {
            "attention_every": Setting(("attn_layer_period", "attn_layer_offset"), (8, 4)),
            "experts": Setting("num_experts", 16, read=lambda n: n * (n > 1), write=lambda m: m.experts or 1),
            "experts_every": Setting(
                ("expert_layer_period", "expert_layer_offset"), (2, 1), write=lambda m: m.experts_every or (1, 0)
            ),
            "active_experts": Setting("num_experts_per_tok", 2),
            "mixer_width": Setting(
                ("mamba_expand", "hidden_size"),
                (2, 4096),
                read=operator.mul,
                write=lambda m: (max(1, m.mixer_channels // m.width), m.width),
            ),
            "state_size": Setting("mamba_d_state", 16),
            "conv_size": Setting("mamba_d_conv", 4),
            "step_rank": _step_rank("mamba_dt_rank"),
        },
        {"mixer": "mamba", "position": "none", "normalize_experts": False},
        only={"mamba_conv_bias": True, "mamba_proj_bias": False},
        dropouts=ATTENTION_DROPOUT,
        variants=[
            (lambda m: m.mixer == "attention", blocks("model.layers", ATTENTION)),
            (lambda m: m.mixer == "mamba", blocks("model.layers", within("mixer", "mamba", _MAMBA | _MAMBA_NORMS))),
            (lambda m: not m.experts, blocks("model.layers", within("ffn", "feed_forward", GATED_FFN))),
            (
                lambda m: m.experts,
                blocks("model.layers", within("ffn", "feed_forward", {"router": "router", **each_expert(GATED_FFN)})),
            ),
        ],
        shapes=_CONVOLUTION,
        unadaptable=("dt_proj", "out_proj", "router"),
    ),
}
