"""The decoders of `transformers` that have only attention, by `model_type`."""

from collections.abc import Mapping

from .family import LIKE_GPT2, UNGATED, Family, Head, Rope, Setting, blocks, shape, within


def like_llama(
    vocabulary: int, ffn: int, positions: int, kv_heads: int | None = None, eps: float = 1e-6
) -> dict[str, Setting]:
    return shape(vocabulary, 4096, 32, 32, ffn, positions) | {
        "tie_embeddings": UNTIED,
        "kv_heads": Setting("num_key_value_heads", kv_heads),
        "head_size": Setting("head_dim", None),
        "norm_eps": Setting("rms_norm_eps", eps),
        "ffn": _SWIGLU,
    }


_SWIGLU = Setting("hidden_act", "silu", {"silu": "swiglu", "swish": "swiglu"})
UNTIED = Setting("tie_word_embeddings", False)
_ROPE = Rope()
_ATTENTION_BIAS = Setting("attention_bias", False, {False: False, True: "attention"})
_WINDOW = Setting("sliding_window", 4096)
ATTENTION_DROPOUT = {"attention_dropout": "attention_dropout"}

_LM_HEAD = {"head.weight": "lm_head.weight"}
_LABELS = Head("ForSequenceClassification", {"head.classes.out.weight": "score.weight"})
UNTAGGED = {"tokens": Head("ForCausalLM", _LM_HEAD), "labels": _LABELS, "reward": _LABELS}
_HEADS = UNTAGGED | {
    "tags": Head("ForTokenClassification", {"head.classes.out": "score"}, {"token_classification_bias": True})
}
_OLDER_HEADS = UNTAGGED | {"tags": Head("ForTokenClassification", {"head.classes.out": "classifier"})}

ATTENTION = within("mixer", "self_attn", {"q": "q_proj", "k": "k_proj", "v": "v_proj", "out": "o_proj"})
GATED_FFN = {"gate": "gate_proj", "up": "up_proj", "down": "down_proj"}
_ALL_BUT_FFN = {
    "embedding.tokens": "model.embed_tokens",
    **blocks("model.layers", {"mixer_norm": "input_layernorm", **ATTENTION, "ffn_norm": "post_attention_layernorm"}),
    "head.norm.weight": "model.norm.weight",
}
_LLAMA_NAMES = _ALL_BUT_FFN | blocks("model.layers", within("ffn", "mlp", GATED_FFN))
_QWEN3_NAMES = _LLAMA_NAMES | blocks(
    "model.layers", {"mixer.q_norm": "self_attn.q_norm", "mixer.k_norm": "self_attn.k_norm"}
)


def each_expert(names: Mapping[str, str]) -> dict[str, str]:
    return {ours: f"experts.{{expert}}.{theirs}.weight" for ours, theirs in names.items()}


DECODERS = {
    "llama": Family(
        "Llama",
        "Llama",
        _HEADS,
        _LLAMA_NAMES,
        like_llama(32_000, 11_008, 2048)
        | {
            "bias": Setting(
                ("attention_bias", "mlp_bias"),
                (False, False),
                {(False, False): False, (True, False): "attention", (False, True): "ffn", (True, True): True},
            )
        },
        {"qk_norm": False},
        dropouts=ATTENTION_DROPOUT,
        rope=_ROPE,
    ),
    "mistral": Family(
        "Mistral",
        "Mistral",
        _HEADS,
        _LLAMA_NAMES,
        like_llama(32_000, 14_336, 131_072, kv_heads=8) | {"window": _WINDOW},
        {"qk_norm": False},
        dropouts=ATTENTION_DROPOUT,
        rope=_ROPE,
        uneven_heads=True,
    ),
    "qwen2": Family(
        "Qwen2",
        "Qwen2",
        _HEADS,
        _LLAMA_NAMES,
        like_llama(151_936, 22_016, 32_768, kv_heads=32) | {"window": _WINDOW},
        {"qk_norm": False, "bias": "qkv"},
        dropouts=ATTENTION_DROPOUT,
        rope=_ROPE,
        uneven_heads=True,
    ),
    "qwen3": Family(
        "Qwen3",
        "Qwen3",
        _HEADS,
        _QWEN3_NAMES,
        like_llama(151_936, 22_016, 32_768, kv_heads=32)
        | {"head_size": Setting("head_dim", 128), "bias": _ATTENTION_BIAS, "window": _WINDOW},
        {},
        dropouts=ATTENTION_DROPOUT,
        rope=_ROPE,
        uneven_heads=True,
    ),
    "olmo2": Family(
        "OLMo 2",
        "Olmo2",
        UNTAGGED,
        _QWEN3_NAMES
        | blocks("model.layers", {"mixer_norm": "post_attention_layernorm", "ffn_norm": "post_feedforward_layernorm"}),
        like_llama(50_304, 11_008, 2048, eps=1e-5) | {"bias": _ATTENTION_BIAS},
        {"qk_norm": "wide", "norm_place": "output"},
        dropouts=ATTENTION_DROPOUT,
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
            "tie_embeddings": UNTIED,
            "norm_eps": Setting("layer_norm_eps", 1e-5),
            "ffn": Setting("hidden_act", "gelu", UNGATED),
            "bias": Setting("attention_bias", True, {True: True, False: "ffn"}),
            "parallel_branches": Setting("use_parallel_residual", True),
        },
        {"norm": "layer", "qk_norm": False},
        dropouts={"hidden_dropout": "dropout", **ATTENTION_DROPOUT},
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
            within(
                "ffn", "block_sparse_moe", {"router": "gate", **each_expert({"gate": "w1", "up": "w3", "down": "w2"})}
            ),
        ),
        like_llama(32_000, 14_336, 131_072, kv_heads=8, eps=1e-5)
        | {
            "window": Setting("sliding_window", None),
            "experts": Setting("num_local_experts", 8, write=lambda m: m.experts or m.active_experts),
            "active_experts": Setting("num_experts_per_tok", 2),
        },
        {"qk_norm": False},
        dropouts=ATTENTION_DROPOUT,
        rope=Rope(base=1e6),
        in_memory={"block_sparse_moe": "mlp"},
        uneven_heads=True,
    ),
}
