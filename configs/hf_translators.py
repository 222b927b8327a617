"""The encoder-decoders of `transformers`, by `model_type`."""

from .family import LIKE_GPT2, UNGATED, Family, Head, Names, Setting, blocks, within

PROJECTIONS = {"q": "q_proj", "k": "k_proj", "v": "v_proj", "out": "out_proj"}

_HEADS = {"tokens": Head("ForConditionalGeneration", {"head.weight": "lm_head.weight"})}
_STACKS = "encoder", "decoder"

_T5_ATTENTION = {"q": "q", "k": "k", "v": "v", "out": "o"}
_T5_MIXER = {"mixer_norm": "layer.0.layer_norm", **within("mixer", "layer.0.SelfAttention", _T5_ATTENTION)}
_T5_CROSS = {"cross_norm": "layer.1.layer_norm", **within("cross", "layer.1.EncDecAttention", _T5_ATTENTION)}
_T5_DISTANCES = "block.0.layer.0.SelfAttention.relative_attention_bias.weight"
_T5_FFNS = {(name, name): ours for name, ours in UNGATED.items()}
_T5_FFNS |= {("gated-gelu", "gelu_new"): "geglu", ("gated-silu", "silu"): "swiglu"}
# Whether the head is tied and scaled. Newer files say that all are tied, and hold a head that differs.
_T5_TIED = Setting(
    ("tie_word_embeddings", "scale_decoder_outputs"),
    (True, None),
    {(True, True): True, (False, False): False, (True, None): True, (False, None): False, (True, False): False},
)

_BART_BLOCK = {"mixer_norm": "self_attn_layer_norm", **within("mixer", "self_attn", PROJECTIONS)}
_BART_BLOCK |= {"ffn_norm": "final_layer_norm", "ffn.up": "fc1", "ffn.down": "fc2"}
_BART_CROSS = {"cross_norm": "encoder_attn_layer_norm", **within("cross", "encoder_attn", PROJECTIONS)}
_BART_EMBEDDING = {"positions": "embed_positions", "norm": "layernorm_embedding"}


def _t5_ffn(inputs: Names) -> dict[str, str]:
    names = {"ffn_norm": "layer_norm", **within("ffn", "DenseReluDense", {**inputs, "down": "wo"})}
    encoder, decoder = ({ours: f"layer.{place}.{theirs}" for ours, theirs in names.items()} for place in (1, 2))
    return blocks("encoder.block", encoder, "encoder") | blocks("decoder.block", decoder)


TRANSLATORS = {
    "t5": Family(
        "T5",
        "T5",
        _HEADS,
        {
            "embedding.tokens": "shared",
            **blocks("encoder.block", _T5_MIXER, "encoder"),
            "encoder.0.mixer.distance_bias": f"encoder.{_T5_DISTANCES}",
            "encoder.{}.final_norm": "encoder.final_layer_norm",
            **blocks("decoder.block", _T5_MIXER | _T5_CROSS),
            "blocks.0.mixer.distance_bias": f"decoder.{_T5_DISTANCES}",
            "head.norm.weight": "decoder.final_layer_norm.weight",
        },
        {
            "vocab_size": Setting("vocab_size", 32_128),
            "width": Setting("d_model", 512),
            "encoder_layers": Setting("num_layers", 6, write=lambda m: m.encoder_blocks or m.layers),
            "layers": Setting(
                ("num_decoder_layers", "num_layers"),
                (None, 6),
                read=lambda decoder, encoder: decoder or encoder,
                write=lambda m: (m.layers, m.encoder_blocks or m.layers),
            ),
            "heads": Setting("num_heads", 8),
            "head_size": Setting("d_kv", 64),
            "ffn_width": Setting("d_ff", 2048),
            "ffn": Setting(
                ("feed_forward_proj", "dense_act_fn"),
                ("relu", None),
                _T5_FFNS | {(name, None): ours for (name, _), ours in _T5_FFNS.items()},
            ),
            "max_positions": Setting("n_positions", 512),
            "position_buckets": Setting("relative_attention_num_buckets", 32),
            "max_distance": Setting("relative_attention_max_distance", 128, write=lambda m: m.max_distance or 128),
            "norm_eps": Setting("layer_norm_epsilon", 1e-6),
            "scale_logits": _T5_TIED,
            "tie_embeddings": _T5_TIED,
            "decoder_start": Setting("decoder_start_token_id", 0),
        },
        {"architecture": "encoder-decoder", "position": "t5", "attention_scale": 1, "qk_norm": False},
        dropouts={"dropout_rate": "dropout"},
        uneven_heads=True,
        variants=[
            (lambda m: not m.ffn.endswith("glu"), _t5_ffn({"up": "wi"})),
            (lambda m: m.ffn.endswith("glu"), _t5_ffn({"gate": "wi_0", "up": "wi_1"})),
        ],
        unused=("decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.",),
        copies={f"{stack}.embed_tokens.weight": "shared.weight" for stack in _STACKS},
        base="",
    ),
    "bart": Family(
        "BART",
        "Bart",
        _HEADS,
        {
            "embedding.tokens": "model.shared",
            **within("embedding.source", "model.encoder", _BART_EMBEDDING),
            **blocks("model.encoder.layers", _BART_BLOCK, "encoder"),
            **within("embedding", "model.decoder", _BART_EMBEDDING),
            **blocks("model.decoder.layers", _BART_BLOCK | _BART_CROSS),
        },
        {
            "vocab_size": Setting("vocab_size", 50_265),
            "width": Setting("d_model", 1024),
            "encoder_layers": Setting("encoder_layers", 12, write=lambda m: m.encoder_blocks or m.layers),
            "layers": Setting("decoder_layers", 12),
            "heads": Setting("decoder_attention_heads", 16, twin="encoder_attention_heads"),
            "encoder_ffn_width": Setting("encoder_ffn_dim", 4096, write=lambda m: m.at(0).ffn_width),
            "ffn_width": Setting("decoder_ffn_dim", 4096),
            "ffn": Setting("activation_function", "gelu", UNGATED),
            "max_positions": Setting("max_position_embeddings", 1024),
            "decoder_start": Setting("decoder_start_token_id", 2),
        },
        LIKE_GPT2
        | {"architecture": "encoder-decoder", "norm_place": "post", "norm_eps": 1e-5}
        | {"embedding_norm": True, "position_offset": 2, "tie_embeddings": True},
        only={"scale_embedding": False, "tie_word_embeddings": True},
        dropouts={"dropout": "dropout", "attention_dropout": "attention_dropout", "activation_dropout": "ffn_dropout"},
        written={"forced_eos_token_id": None},
        copies={f"model.{stack}.embed_tokens.weight": "model.shared.weight" for stack in _STACKS},
        zeros=("final_logits_bias",),
    ),
}
