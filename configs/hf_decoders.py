"""The decoders of `transformers`, by `model_type`."""

import operator
from collections.abc import Mapping

from .family import LIKE_GPT2, UNGATED, Family, Head, Rope, Setting, blocks, shape, within


def _like_llama(
    vocabulary: int, ffn: int, positions: int, kv_heads: int | None = None, eps: float = 1e-6
) -> dict[str, Setting]:
    return shape(vocabulary, 4096, 32, 32, ffn, positions) | {
        "tie_embeddings": _UNTIED,
        "kv_heads": Setting("num_key_value_heads", kv_heads),
        "head_size": Setting("head_dim", None),
        "norm_eps": Setting("rms_norm_eps", eps),
        "ffn": _SWIGLU,
    }


_SWIGLU = Setting("hidden_act", "silu", {"silu": "swiglu", "swish": "swiglu"})
_UNTIED = Setting("tie_word_embeddings", False)
_ROPE = Rope()
_ATTENTION_BIAS = Setting("attention_bias", False, {False: False, True: "attention"})
_WINDOW = Setting("sliding_window", 4096)
_ATTENTION_DROPOUT = {"attention_dropout": "attention_dropout"}

_LM_HEAD = {"head.weight": "lm_head.weight"}
_LABELS = Head("ForSequenceClassification", {"head.classes.out.weight": "score.weight"})
_UNTAGGED = {"tokens": Head("ForCausalLM", _LM_HEAD), "labels": _LABELS, "reward": _LABELS}
_HEADS = _UNTAGGED | {
    "tags": Head("ForTokenClassification", {"head.classes.out": "score"}, {"token_classification_bias": True})
}
_OLDER_HEADS = _UNTAGGED | {"tags": Head("ForTokenClassification", {"head.classes.out": "classifier"})}

_ATTENTION = within("mixer", "self_attn", {"q": "q_proj", "k": "k_proj", "v": "v_proj", "out": "o_proj"})
_GATED = {"gate": "gate_proj", "up": "up_proj", "down": "down_proj"}
_ALL_BUT_FFN = {
    "embedding.tokens": "model.embed_tokens",
    **blocks("model.layers", {"mixer_norm": "input_layernorm", **_ATTENTION, "ffn_norm": "post_attention_layernorm"}),
    "head.norm.weight": "model.norm.weight",
}
_LLAMA_NAMES = _ALL_BUT_FFN | blocks("model.layers", within("ffn", "mlp", _GATED))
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
_QWEN3_NAMES = _LLAMA_NAMES | blocks(
    "model.layers", {"mixer.q_norm": "self_attn.q_norm", "mixer.k_norm": "self_attn.k_norm"}
)


def _experts(names: Mapping[str, str]) -> dict[str, str]:
    return {ours: f"experts.{{expert}}.{theirs}.weight" for ours, theirs in names.items()}


def _step_rank(key: str) -> Setting:
    return Setting(key, "auto", read=lambda rank: None if rank == "auto" else rank, write=lambda m: m.step_features)


DECODERS = {
    "llama": Family(
        "Llama",
        "Llama",
        _HEADS,
        _LLAMA_NAMES,
        _like_llama(32_000, 11_008, 2048)
        | {
            "bias": Setting(
                ("attention_bias", "mlp_bias"),
                (False, False),
                {(False, False): False, (True, False): "attention", (False, True): "ffn", (True, True): True},
            )
        },
        {"qk_norm": False},
        dropouts=_ATTENTION_DROPOUT,
        rope=_ROPE,
    ),
    "mistral": Family(
        "Mistral",
        "Mistral",
        _HEADS,
        _LLAMA_NAMES,
        _like_llama(32_000, 14_336, 131_072, kv_heads=8) | {"window": _WINDOW},
        {"qk_norm": False},
        dropouts=_ATTENTION_DROPOUT,
        rope=_ROPE,
        uneven_heads=True,
    ),
    "qwen2": Family(
        "Qwen2",
        "Qwen2",
        _HEADS,
        _LLAMA_NAMES,
        _like_llama(151_936, 22_016, 32_768, kv_heads=32) | {"window": _WINDOW},
        {"qk_norm": False, "bias": "qkv"},
        dropouts=_ATTENTION_DROPOUT,
        rope=_ROPE,
        uneven_heads=True,
    ),
    "qwen3": Family(
        "Qwen3",
        "Qwen3",
        _HEADS,
        _QWEN3_NAMES,
        _like_llama(151_936, 22_016, 32_768, kv_heads=32)
        | {"head_size": Setting("head_dim", 128), "bias": _ATTENTION_BIAS, "window": _WINDOW},
        {},
        dropouts=_ATTENTION_DROPOUT,
        rope=_ROPE,
        uneven_heads=True,
    ),
    "olmo2": Family(
        "OLMo 2",
        "Olmo2",
        _UNTAGGED,
        _QWEN3_NAMES
        | blocks("model.layers", {"mixer_norm": "post_attention_layernorm", "ffn_norm": "post_feedforward_layernorm"}),
        _like_llama(50_304, 11_008, 2048, eps=1e-5) | {"bias": _ATTENTION_BIAS},
        {"qk_norm": "wide", "norm_place": "output"},
        dropouts=_ATTENTION_DROPOUT,
        rope=_ROPE,
        uneven_heads=True,
    ),
    "gpt2": Family(
        "GPT-2",
        "GPT2",
        _OLDER_HEADS | {"tokens": Head("LMHeadModel", _LM_HEAD)},
        {
            "embedding.tokens": "transformer.wte",
            "embedding.positions": "transformer.wpe",
            **blocks(
                "transformer.h",
                {
                    "mixer_norm": "ln_1",
                    **dict.fromkeys(["mixer.q", "mixer.k", "mixer.v"], "attn.c_attn"),
                    "mixer.out": "attn.c_proj",
                    "ffn_norm": "ln_2",
                    "ffn.up": "mlp.c_fc",
                    "ffn.down": "mlp.c_proj",
                },
            ),
            "head.norm": "transformer.ln_f",
        },
        {
            "vocab_size": Setting("vocab_size", 50_257),
            "width": Setting("n_embd", 768),
            "layers": Setting("n_layer", 12),
            "heads": Setting("n_head", 12),
            "ffn_width": Setting("n_inner", None),
            "max_positions": Setting("n_positions", 1024),
            "tie_embeddings": Setting("tie_word_embeddings", True),
            "norm_eps": Setting("layer_norm_epsilon", 1e-5),
            "ffn": Setting("activation_function", "gelu_new", UNGATED),
        },
        LIKE_GPT2,
        only={"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False, "add_cross_attention": False},
        dropouts={"embd_pdrop": "dropout", "resid_pdrop": "dropout", "attn_pdrop": "attention_dropout"},
        base="transformer.",
        transposed=("c_attn", "c_proj", "c_fc"),
    ),
    "gpt_neox": Family(
        "GPT-NeoX",
        "GPTNeoX",
        _OLDER_HEADS | {"tokens": Head("ForCausalLM", {"head.weight": "embed_out.weight"})},
        {
            "embedding.tokens": "gpt_neox.embed_in",
            **blocks(
                "gpt_neox.layers",
                {
                    "mixer_norm": "input_layernorm",
                    **dict.fromkeys(["mixer.q", "mixer.k", "mixer.v"], "attention.query_key_value"),
                    "mixer.out": "attention.dense",
                    "ffn_norm": "post_attention_layernorm",
                    "ffn.up": "mlp.dense_h_to_4h",
                    "ffn.down": "mlp.dense_4h_to_h",
                },
            ),
            "head.norm": "gpt_neox.final_layer_norm",
        },
        shape(50_432, 6144, 44, 64, 24_576, 2048)
        | {
            "tie_embeddings": _UNTIED,
            "norm_eps": Setting("layer_norm_eps", 1e-5),
            "ffn": Setting("hidden_act", "gelu", UNGATED),
            "bias": Setting("attention_bias", True, {True: True, False: "ffn"}),
            "parallel_branches": Setting("use_parallel_residual", True),
        },
        {"norm": "layer", "qk_norm": False},
        dropouts={"hidden_dropout": "dropout", **_ATTENTION_DROPOUT},
        base="gpt_neox.",
        joined_by_head=True,
        in_memory={"embed_out": "lm_head"},
        rope=Rope("rotary_emb_base", "rotary_pct", 0.25),
    ),
    "mixtral": Family(
        "Mixtral",
        "Mixtral",
        _HEADS,
        _ALL_BUT_FFN
        | blocks(
            "model.layers",
            within("ffn", "block_sparse_moe", {"router": "gate", **_experts({"gate": "w1", "up": "w3", "down": "w2"})}),
        ),
        _like_llama(32_000, 14_336, 131_072, kv_heads=8, eps=1e-5)
        | {
            "window": Setting("sliding_window", None),
            "experts": Setting("num_local_experts", 8, write=lambda m: m.experts or m.active_experts),
            "active_experts": Setting("num_experts_per_tok", 2),
        },
        {"qk_norm": False},
        dropouts=_ATTENTION_DROPOUT,
        rope=Rope(base=1e6),
        in_memory={"block_sparse_moe": "mlp"},
        uneven_heads=True,
    ),
    "mamba": Family(
        "Mamba",
        "Mamba",
        {"tokens": _HEADS["tokens"]},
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
            "tie_embeddings": _UNTIED,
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
        _UNTAGGED,
        {
            "embedding.tokens": "model.embed_tokens",
            **blocks("model.layers", {"mixer_norm": "input_layernorm", "ffn_norm": "pre_ff_layernorm"}),
            "head.norm.weight": "model.final_layernorm.weight",
        },
        _like_llama(65_536, 14_336, 262_144, kv_heads=8)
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
        dropouts=_ATTENTION_DROPOUT,
        variants=[
            (lambda m: m.mixer == "attention", blocks("model.layers", _ATTENTION)),
            (lambda m: m.mixer == "mamba", blocks("model.layers", within("mixer", "mamba", _MAMBA | _MAMBA_NORMS))),
            (lambda m: not m.experts, blocks("model.layers", within("ffn", "feed_forward", _GATED))),
            (
                lambda m: m.experts,
                blocks("model.layers", within("ffn", "feed_forward", {"router": "router", **_experts(_GATED)})),
            ),
        ],
        shapes=_CONVOLUTION,
        unadaptable=("dt_proj", "out_proj", "router"),
    ),
}
