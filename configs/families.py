"""The families of `transformers` that we read and write. Each table serves both directions."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Setting(NamedTuple):
    """One of our model keys, as their config.json holds it."""

    key: str | tuple[str, ...]
    """Several of theirs may make one of ours. Their values then come as a tuple."""
    default: Any
    """Theirs, for a file that lacks the key."""
    values: Mapping[Any, Any] | None = None
    """If they have other words for it: ours by theirs. The first that fits is written, and others are refused."""


class Family(NamedTuple):
    title: str
    architecture: str
    names: Mapping[str, str]
    """Their module by ours, with {} for a block's number. Ours that share one of theirs are joined, in this order."""
    settings: Mapping[str, Setting]
    always: Mapping[str, Any]
    """Our keys on which they have no choice, where that is not our default."""
    only: Mapping[str, Any] = {}
    """Their keys of which we can do only the default."""
    dropouts: Mapping[str, str] = {}
    """Our key by theirs. These are only written: a run chooses its own dropout."""
    base: str = "model."
    """The prefix that the names lack in a model saved without its head."""
    transposed: tuple[str, ...] = ()
    """The last part of the names of their modules that store (in, out) matrices."""
    joined_by_head: bool = False
    """Joined rows go q, k, v of the first head, then of the second, and so on."""
    rope: tuple[str, str, float] | None = ("rope_theta", "partial_rotary_factor", 1)
    """Their older keys for RoPE's base and fraction, and the default fraction. If that is 1, it is the only one."""
    uneven_heads: bool = True
    """Whether the number of heads need not divide the width."""


def _blocks(prefix: str, names: Mapping[str, str]) -> dict[str, str]:
    return {f"blocks.{{}}.{ours}": f"{prefix}.{{}}.{theirs}" for ours, theirs in names.items()}


def _shape(vocabulary: int, width: int, layers: int, heads: int, ffn: int, positions: int) -> dict[str, Setting]:
    return {
        "vocab_size": Setting("vocab_size", vocabulary),
        "width": Setting("hidden_size", width),
        "layers": Setting("num_hidden_layers", layers),
        "heads": Setting("num_attention_heads", heads),
        "ffn_width": Setting("intermediate_size", ffn),
        "max_positions": Setting("max_position_embeddings", positions),
        "tie_embeddings": Setting("tie_word_embeddings", False),
    }


def _like_llama(
    vocabulary: int, ffn: int, positions: int, kv_heads: int | None = None, eps: float = 1e-6
) -> dict[str, Setting]:
    return _shape(vocabulary, 4096, 32, 32, ffn, positions) | {
        "kv_heads": Setting("num_key_value_heads", kv_heads),
        "head_size": Setting("head_dim", None),
        "norm_eps": Setting("rms_norm_eps", eps),
        "ffn": Setting("hidden_act", "silu", {"silu": "swiglu", "swish": "swiglu"}),
    }


_UNGATED = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "relu": "relu",
}
_ATTENTION_BIAS = Setting("attention_bias", False, {False: False, True: "attention"})
_WINDOW = Setting("sliding_window", 4096)
_ATTENTION_DROPOUT = {"attention_dropout": "attention_dropout"}

_LLAMA_NAMES = {
    "embedding.tokens": "model.embed_tokens",
    **_blocks(
        "model.layers",
        {
            "mixer_norm": "input_layernorm",
            "mixer.q": "self_attn.q_proj",
            "mixer.k": "self_attn.k_proj",
            "mixer.v": "self_attn.v_proj",
            "mixer.out": "self_attn.o_proj",
            "ffn_norm": "post_attention_layernorm",
            "ffn.gate": "mlp.gate_proj",
            "ffn.up": "mlp.up_proj",
            "ffn.down": "mlp.down_proj",
        },
    ),
    "head.norm": "model.norm",
    "head": "lm_head",
}
_QWEN3_NAMES = _LLAMA_NAMES | _blocks(
    "model.layers", {"mixer.q_norm": "self_attn.q_norm", "mixer.k_norm": "self_attn.k_norm"}
)

# By `model_type`. A model that fits several is exported as the first.
FAMILIES = {
    "llama": Family(
        "Llama",
        "LlamaForCausalLM",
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
        uneven_heads=False,
    ),
    "mistral": Family(
        "Mistral",
        "MistralForCausalLM",
        _LLAMA_NAMES,
        _like_llama(32_000, 14_336, 131_072, kv_heads=8) | {"window": _WINDOW},
        {"qk_norm": False},
        dropouts=_ATTENTION_DROPOUT,
    ),
    "qwen2": Family(
        "Qwen2",
        "Qwen2ForCausalLM",
        _LLAMA_NAMES,
        _like_llama(151_936, 22_016, 32_768, kv_heads=32) | {"window": _WINDOW},
        {"qk_norm": False, "bias": "qkv"},
        dropouts=_ATTENTION_DROPOUT,
    ),
    "qwen3": Family(
        "Qwen3",
        "Qwen3ForCausalLM",
        _QWEN3_NAMES,
        _like_llama(151_936, 22_016, 32_768, kv_heads=32)
        | {"head_size": Setting("head_dim", 128), "bias": _ATTENTION_BIAS, "window": _WINDOW},
        {},
        dropouts=_ATTENTION_DROPOUT,
    ),
    "olmo2": Family(
        "OLMo 2",
        "Olmo2ForCausalLM",
        _QWEN3_NAMES
        | _blocks("model.layers", {"mixer_norm": "post_attention_layernorm", "ffn_norm": "post_feedforward_layernorm"}),
        _like_llama(50_304, 11_008, 2048, eps=1e-5) | {"bias": _ATTENTION_BIAS},
        {"qk_norm": "wide", "norm_place": "output"},
        dropouts=_ATTENTION_DROPOUT,
    ),
    "gpt2": Family(
        "GPT-2",
        "GPT2LMHeadModel",
        {
            "embedding.tokens": "transformer.wte",
            "embedding.positions": "transformer.wpe",
            **_blocks(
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
            "head": "lm_head",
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
            "ffn": Setting("activation_function", "gelu_new", _UNGATED),
        },
        {"position": "learned", "norm": "layer", "qk_norm": False, "bias": True},
        only={"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False, "add_cross_attention": False},
        dropouts={"embd_pdrop": "dropout", "resid_pdrop": "dropout", "attn_pdrop": "attention_dropout"},
        base="transformer.",
        transposed=("c_attn", "c_proj", "c_fc"),
        rope=None,
        uneven_heads=False,
    ),
    "gpt_neox": Family(
        "GPT-NeoX",
        "GPTNeoXForCausalLM",
        {
            "embedding.tokens": "gpt_neox.embed_in",
            **_blocks(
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
            "head": "embed_out",
        },
        _shape(50_432, 6144, 44, 64, 24_576, 2048)
        | {
            "norm_eps": Setting("layer_norm_eps", 1e-5),
            "ffn": Setting("hidden_act", "gelu", _UNGATED),
            "bias": Setting("attention_bias", True, {True: True, False: "ffn"}),
            "parallel_branches": Setting("use_parallel_residual", True),
        },
        {"norm": "layer", "qk_norm": False},
        dropouts={"hidden_dropout": "dropout", **_ATTENTION_DROPOUT},
        base="gpt_neox.",
        joined_by_head=True,
        rope=("rotary_emb_base", "rotary_pct", 0.25),
        uneven_heads=False,
    ),
}
