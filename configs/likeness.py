"""Which keys make two models different functions of the same weights."""

from typing import Any

from .model import ModelConfig

# These leave the function as it is, or belong to how its inputs are made.
_INCIDENTAL = {"pretrained", "parameters", "init", "prompt_prefix", "adaptive_shrink", "max_positions", "chat"}
_INCIDENTAL |= {"dropout", "attention_dropout", "ffn_dropout", "image_mean", "image_std"}


def differences(model: ModelConfig, other: ModelConfig) -> list[str]:
    """The settings of `model` that matter, and that `other` lacks."""
    values, theirs = model.model_dump(mode="json", exclude=_INCIDENTAL), _essence(other)
    idle, ours = _idle_keys(model), _essence(model)
    return [f"model.{key}={value}" for key, value in values.items() if key not in idle and ours[key] != theirs[key]]


def _essence(model: ModelConfig) -> dict[str, Any]:
    """With one spelling of what can be said in several ways."""
    first = model.at(0)
    return model.model_dump() | {
        "rope_stretch": model.rope_stretch and [float(f"{number:.12g}") for number in model.rope_stretch],
        "adaptive_cutoffs": [ids.start for ids, _ in model.clusters[1:]],
        "encoder_layers": model.encoder_blocks,
        **{f"encoder_{key}": getattr(first, key) for key in ("width", "heads", "ffn_width")},
        "max_distance": model.max_distance or 128,
        "mixer_width": model.mixer_channels,
        "step_rank": model.step_features,
        "experts_every": model.experts_every or (1, 0),
        "merge_after": model.merges,
        "joint_width": model.joint_width or model.width,
    }


def _idle_keys(model: ModelConfig) -> set[str]:
    used = {
        "rope_base rope_fraction rope_stretch": model.position == "rope",
        "position_buckets max_distance": model.position == "t5",
        "position_offset": model.position == "learned",
        "heads kv_heads head_size": model.mixer not in ("mamba", "rwkv") or model.attention_every,
        "mixer_width": model.mixer in ("mamba", "rwkv"),
        "state_size conv_size step_rank": model.mixer == "mamba",
        "ffn_width": model.ffn != "none",
        "active_experts normalize_experts experts_every": model.experts,
        "encoder_layers encoder_width encoder_heads encoder_ffn_width": model.encoder_blocks,
        "vocab_size": model.reads_text,
        "patch_size channels": model.image_size,
        "decoder_start": model.translates,
        "tie_embeddings scale_logits": model.predicts_tokens,
        "labels": model.head in ("labels", "tags"),
        "pooler": model.head in ("labels", "reward"),
        "joint_width": model.head == "contrast",
    }
    return {key for keys, is_used in used.items() if not is_used for key in keys.split()}
