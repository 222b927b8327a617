"""The models of images in `transformers`, by `model_type`."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise

from .family import LIKE_GPT2, UNGATED, Family, Head, Setting, blocks, shape, within
from .hf_encoders import BERT_DROPOUTS, BERT_LAYERS, QKV
from .hf_translators import PROJECTIONS

_HEADS = {"labels": Head("ForImageClassification", {"head.classes.out": "classifier"})}
_BLOCK = BERT_LAYERS | {"mixer_norm": "layernorm_before", "ffn_norm": "layernorm_after"}
_PATCHES = -1, "channels", "patch_size", "patch_size"
_SHAPES = {"projection.weight": _PATCHES, "cls_token": (1, 1, -1), "position_embeddings": (1, -1, "width")}
_GELU = Setting("hidden_act", "gelu", UNGATED)
_IN_MEMORY = {f"{module}.{theirs}": f"{ours}_proj" for module in ("attention", "self") for ours, theirs in QKV.items()}
_IN_MEMORY |= {"attention.output.dense": "attention.o_proj", "intermediate.dense": "mlp.fc1", "output.dense": "mlp.fc2"}
_DEPTHS = 2, 2, 6, 2

_CLIP_BLOCK = {"mixer_norm": "layer_norm1", **within("mixer", "self_attn", PROJECTIONS)}
_CLIP_BLOCK |= {"ffn_norm": "layer_norm2", "ffn.up": "mlp.fc1", "ffn.down": "mlp.fc2"}


def _image(patch: int) -> dict[str, Setting]:
    return {
        "image_size": Setting("image_size", 224, write=lambda m: m.image_size or m.patch_size),
        "patch_size": Setting("patch_size", patch),
        "channels": Setting("num_channels", 3),
    }


def _section(name: str, settings: Mapping[str, Setting]) -> dict[str, Setting]:
    return {ours: setting._replace(key=f"{name}.{setting.key}") for ours, setting in settings.items()}


def _first_heads(heads: Sequence[int]) -> int:
    if any(later != 2 * earlier for earlier, later in pairwise(heads)):
        raise ValueError(f"its num_heads={heads} is not supported; it must double with each stage")
    return heads[0]


VISION = {
    "vit": Family(
        "ViT",
        "ViT",
        _HEADS,
        {
            "embedding.images.projection": "vit.embeddings.patch_embeddings.projection",
            "embedding.images.class_token.weight": "vit.embeddings.cls_token",
            "embedding.images.positions.weight": "vit.embeddings.position_embeddings",
            **blocks("vit.encoder.layer", _BLOCK | within("mixer", "attention.attention", QKV)),
            "head.norm": "vit.layernorm",
        },
        shape(0, 768, 12, 12, 3072, 0) | _image(16) | {"ffn": _GELU, "norm_eps": Setting("layer_norm_eps", 1e-12)},
        LIKE_GPT2 | {"architecture": "encoder"},
        {"qkv_bias": True},
        BERT_DROPOUTS,
        unused=("pooler.",),
        base="vit.",
        in_memory=_IN_MEMORY | {"encoder.layer.": "layers."},
        shapes=_SHAPES,
        unadaptable=("patch_embeddings.projection",),
    ),
    "swin": Family(
        "Swin",
        "Swin",
        _HEADS,
        {
            "embedding.images.projection": "swin.embeddings.patch_embeddings.projection",
            "embedding.images.norm": "swin.embeddings.norm",
            **within(
                "blocks.{}",
                "swin.encoder.layers.{stage}.blocks.{within}",
                _BLOCK | within("mixer", "attention.self", QKV | {"distance_bias": "relative_position_bias_table"}),
            ),
            **within(
                "blocks.{}.merge", "swin.encoder.layers.{stage}.downsample", {"norm": "norm", "reduce": "reduction"}
            ),
            "head.norm": "swin.layernorm",
        },
        _image(4)
        | {
            "width": Setting("embed_dim", 96),
            "layers": Setting("depths", _DEPTHS, read=sum),
            "merge_after": Setting(
                "depths",
                _DEPTHS,
                read=lambda depths: list(accumulate(depths[:-1])),
                write=lambda m: [end - start for start, end in pairwise([0, *m.merges, m.layers])],
            ),
            "heads": Setting(
                "num_heads",
                (3, 6, 12, 24),
                read=_first_heads,
                write=lambda m: [m.heads << stage for stage in range(len(m.merges) + 1)],
            ),
            "ffn_width": Setting(
                ("mlp_ratio", "embed_dim"),
                (4, 96),
                read=lambda ratio, width: int(ratio * width),
                write=lambda m: (m.ffn_width / m.width, m.width),
            ),
            "ffn": _GELU,
            # Theirs fails on a grid that is smaller than its window.
            "patch_window": Setting("window_size", 7, write=lambda m: min(m.patch_window or 1, m.grid(m.blocks) or 1)),
            "position": Setting("use_absolute_embeddings", False, {False: "none", True: "learned"}),
        },
        {"architecture": "encoder", "norm": "layer", "norm_eps": 1e-5, "embedding_norm": True}
        | {"qk_norm": False, "bias": True},
        # Some of their norms ignore layer_norm_eps.
        {"qkv_bias": True, "layer_norm_eps": 1e-5},
        BERT_DROPOUTS,
        written={"drop_path_rate": 0.0},
        variants=[
            (
                lambda m: m.position == "learned",
                {"embedding.images.positions.weight": "swin.embeddings.position_embeddings"},
            )
        ],
        base="swin.",
        in_memory=_IN_MEMORY,
        shapes=_SHAPES,
        unadaptable=("patch_embeddings.projection",),
    ),
    "clip": Family(
        "CLIP",
        "CLIP",
        {
            "contrast": Head(
                "Model",
                {"head.image.weight": "visual_projection.weight", "head.text.weight": "text_projection.weight"}
                | {"head.logit_scale": "logit_scale"},
            )
        },
        {
            "embedding.images.projection": "vision_model.embeddings.patch_embedding",
            "embedding.images.class_token.weight": "vision_model.embeddings.class_embedding",
            "embedding.images.positions": "vision_model.embeddings.position_embedding",
            "embedding.images.norm": "vision_model.pre_layrnorm",
            **blocks("vision_model.encoder.layers", _CLIP_BLOCK, "encoder"),
            "encoder.{}.final_norm": "vision_model.post_layernorm",
            "embedding.tokens": "text_model.embeddings.token_embedding",
            "embedding.positions": "text_model.embeddings.position_embedding",
            **blocks("text_model.encoder.layers", _CLIP_BLOCK),
            "head.norm": "text_model.final_layer_norm",
        },
        _section("text_config", shape(49_408, 512, 12, 8, 2048, 77))
        | _section(
            "vision_config",
            _image(32)
            | {
                "encoder_layers": Setting("num_hidden_layers", 12, write=lambda m: m.encoder_blocks or m.layers),
                "encoder_width": Setting("hidden_size", 768, write=lambda m: m.at(0).width),
                "encoder_heads": Setting("num_attention_heads", 12, write=lambda m: m.at(0).heads),
                "encoder_ffn_width": Setting("intermediate_size", 3072, write=lambda m: m.at(0).ffn_width),
                "ffn": Setting("hidden_act", "quick_gelu", UNGATED, twin="text_config.hidden_act"),
                "norm_eps": Setting("layer_norm_eps", 1e-5, twin="text_config.layer_norm_eps"),
            },
        )
        | {"joint_width": Setting("projection_dim", 512, write=lambda m: m.joint_width or m.width)},
        LIKE_GPT2 | {"architecture": "dual"},
        dropouts={f"{side}_config.attention_dropout": "attention_dropout" for side in ("text", "vision")},
        base="",
        shapes={"patch_embedding.weight": _PATCHES, "class_embedding": (-1,), "logit_scale": ()},
        unadaptable=("patch_embedding",),
    ),
}
