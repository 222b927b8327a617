"""The encoders of text in `transformers`, by `model_type`."""

from .family import LIKE_GPT2, UNGATED, Family, Head, Names, Setting, blocks, shape, within

QKV = {"q": "query", "k": "key", "v": "value"}
BERT_LAYERS = {"mixer.out": "attention.output.dense", "ffn.up": "intermediate.dense", "ffn.down": "output.dense"}
BERT_DROPOUTS = {"hidden_dropout_prob": "dropout", "attention_probs_dropout_prob": "attention_dropout"}

_EMBEDDINGS = {
    "tokens": "word_embeddings",
    "positions": "position_embeddings",
    "types": "token_type_embeddings",
    "norm": "LayerNorm",
}
_BLOCK = BERT_LAYERS | within("mixer", "attention.self", QKV)
_BLOCK |= {"mixer_norm": "attention.output.LayerNorm", "ffn_norm": "output.LayerNorm"}
_ALWAYS = LIKE_GPT2 | {"architecture": "encoder", "norm_place": "post", "embedding_norm": True, "tie_embeddings": True}
_TANH = _ALWAYS | {"pooler": "tanh"}
_ONLY = {"is_decoder": False, "position_embedding_type": "absolute", "tie_word_embeddings": True}
_TWO_LAYERS = within("head.classes", "classifier", {"dense": "dense", "out": "out_proj"})
_BERT_POOLER, _ALBERT_POOLER = ({"head.classes.dense": name} for name in ("bert.pooler.dense", "albert.pooler"))
_OUT = {"head.classes.out": "classifier"}


def _names(base: str) -> dict[str, str]:
    return within("embedding", f"{base}.embeddings", _EMBEDDINGS) | blocks(f"{base}.encoder.layer", _BLOCK)


def _settings(vocabulary: int, width: int, heads: int, activation: str = "gelu") -> dict[str, Setting]:
    return shape(vocabulary, width, 12, heads, 4 * width, 512) | {
        "token_types": Setting("type_vocab_size", 2, write=lambda m: m.token_types or 1),
        "norm_eps": Setting("layer_norm_eps", 1e-12),
        "ffn": Setting("hidden_act", activation, UNGATED),
    }


def _heads(dense: str, norm: str, output: str, bias: str, classes: Names, **only: str) -> dict[str, Head]:
    """The first four are the parts of the head of tokens."""
    tokens = {"head.transform": dense, "head.transform_norm": norm, "head.weight": f"{output}.weight"}
    labels = Head("ForSequenceClassification", classes)
    return {
        "tokens": Head("ForMaskedLM", tokens | {"head.bias": f"{bias}.bias"}, only),
        "labels": labels,
        "reward": labels,
        "tags": Head("ForTokenClassification", _OUT),
    }


ENCODERS = {
    "bert": Family(
        "BERT",
        "Bert",
        _heads(
            *(f"cls.predictions{part}" for part in (".transform.dense", ".transform.LayerNorm", ".decoder", "")),
            classes=_BERT_POOLER | _OUT,
        ),
        _names("bert"),
        _settings(30_522, 768, 12),
        _TANH,
        _ONLY,
        BERT_DROPOUTS,
        spare=_BERT_POOLER,
        unused=("cls.",),
        copies={"cls.predictions.decoder.bias": "cls.predictions.bias"},
        base="bert.",
    ),
    "roberta": Family(
        "RoBERTa",
        "Roberta",
        _heads("lm_head.dense", "lm_head.layer_norm", "lm_head.decoder", "lm_head", _TWO_LAYERS, hidden_act="gelu"),
        _names("roberta"),
        _settings(50_265, 768, 12)
        | {
            # They count positions from one past the id of padding.
            "position_offset": Setting(
                "pad_token_id", 1, read=lambda pad: pad + 1, write=lambda m: max(0, m.position_offset - 1)
            ),
            "max_positions": Setting(
                ("max_position_embeddings", "pad_token_id"),
                (512, 1),
                read=lambda rows, pad: rows - pad - 1,
                write=lambda m: (m.max_positions + m.position_offset, max(0, m.position_offset - 1)),
            ),
        },
        _TANH,
        _ONLY,
        BERT_DROPOUTS,
        unused=("pooler.", "lm_head."),
        copies={"lm_head.decoder.bias": "lm_head.bias"},
        base="roberta.",
    ),
    "albert": Family(
        "ALBERT",
        "Albert",
        _heads(
            "predictions.dense", "predictions.LayerNorm", "predictions.decoder", "predictions", _ALBERT_POOLER | _OUT
        ),
        {
            **within("embedding", "albert.embeddings", _EMBEDDINGS),
            "embedding.projection": "albert.encoder.embedding_hidden_mapping_in",
            **within(
                "blocks.0",
                "albert.encoder.albert_layer_groups.0.albert_layers.0",
                within("mixer", "attention", QKV | {"out": "dense"})
                | {"mixer_norm": "attention.LayerNorm", "ffn_norm": "full_layer_layer_norm"}
                | {"ffn.up": "ffn", "ffn.down": "ffn_output"},
            ),
        },
        _settings(30_000, 4096, 64, "gelu_new")
        | {"embedding_width": Setting("embedding_size", 128, write=lambda m: m.embedding_width or m.width)},
        _TANH | {"share_layers": True},
        _ONLY | {"num_hidden_groups": 1, "inner_group_num": 1},
        BERT_DROPOUTS,
        spare=_ALBERT_POOLER,
        unused=("sop_classifier.", "predictions."),
        copies={"predictions.decoder.bias": "predictions.bias"},
        base="albert.",
    ),
    "electra": Family(
        "ELECTRA",
        "Electra",
        _heads(
            *("generator_predictions.dense", "generator_predictions.LayerNorm", *["generator_lm_head"] * 2),
            classes=_TWO_LAYERS,
            hidden_act="gelu",
        )
        | {
            "replaced": Head(
                "ForPreTraining",
                within("head.classes", "discriminator_predictions", {"dense": "dense", "out": "dense_prediction"}),
            )
        },
        _names("electra"),
        _settings(30_522, 256, 4)
        | {
            "embedding_width": Setting(
                ("embedding_size", "hidden_size"),
                (128, 256),
                read=lambda size, width: None if size == width else size,
                write=lambda m: (m.embedding_width or m.width, m.width),
            )
        },
        _ALWAYS | {"pooler": "gelu"},
        _ONLY,
        BERT_DROPOUTS,
        variants=[(lambda m: m.embedding_width, {"embedding.projection": "electra.embeddings_project"})],
        # Converted files have both heads, and a projection even where the sizes are equal.
        unused=("embeddings_project.", "generator_", "discriminator_predictions."),
        base="electra.",
    ),
}
