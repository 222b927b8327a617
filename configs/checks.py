"""Refuse combinations of keys that cannot work."""

from collections.abc import Iterator

from .errors import UserError
from .fields import divisors, is_plugin, one_of
from .model import GATED, SCANS, ModelConfig
from .schema import Config

# Pairs of settings that a config makes, in words.
Clashes = Iterator[tuple[str, str]]


def check_model(config: Config) -> None:
    model = config.model
    if model.heads % model.kv_heads:
        raise UserError(
            f"model.kv_heads={model.kv_heads} does not divide model.heads={model.heads}; "
            f"use {one_of(divisors(model.heads))}"
        )
    if model.position == "rope" and (model.rotary_size % 2 or not model.rotary_size):
        share = f" x model.rope_fraction={model.rope_fraction}" * (model.rope_fraction < 1)
        raise UserError(
            f"model.position=rope turns pairs of features, but model.head_size={model.head_size}{share} is odd; "
            "change model.width or model.heads, or set model.head_size"
        )
    if model.rope_stretch and model.rope_stretch[1] >= model.rope_stretch[2]:
        raise UserError(f"model.rope_stretch={list(model.rope_stretch)} is [factor, short, long]; short must be less")
    for key, length in ("seq_len", config.data.seq_len), ("source_len", config.data.source_len):
        reads_text = model.reads_text and not (model.image_size and key == "source_len")
        if model.position == "learned" and length > model.max_positions and reads_text:
            raise UserError(
                f"data.{key}={length} is longer than the learned position table, "
                f"model.max_positions={model.max_positions}"
            )
    if list(model.adaptive_cutoffs) != sorted(set(model.adaptive_cutoffs)):
        raise UserError(f"model.adaptive_cutoffs={list(model.adaptive_cutoffs)} must rise")
    if (first := model.at(0)).width % first.heads and (model.encoder_width or model.encoder_heads):
        raise UserError(f"model.encoder_width={first.width} cannot be divided among model.encoder_heads={first.heads}")
    for key, pattern in ("attention_every", model.attention_every), ("experts_every", model.experts_every):
        if pattern and pattern[1] >= pattern[0]:
            raise UserError(f"model.{key}={list(pattern)} is [period, offset]; the offset must be less")
    if 0 < model.experts < model.active_experts:
        raise UserError(f"model.active_experts={model.active_experts} is more than model.experts={model.experts}")
    if model.position == "t5" and (model.max_distance or 128) <= model.position_buckets // 2:
        raise UserError(f"model.max_distance must be above half of model.position_buckets={model.position_buckets}")
    _refuse(_attention_clashes(config))
    _refuse(_part_clashes(config))
    for part, name, options in (
        ("mixer", model.mixer, model.mixer_options),
        ("ffn", model.ffn, model.ffn_options),
    ):
        if options and not is_plugin(name):
            raise UserError(f"model.{part}_options is for a class of your own, but model.{part}={name}")


def check_images(model: ModelConfig) -> None:
    if not model.image_size:
        return
    if list(model.merge_after) != sorted(set(model.merge_after)):
        raise UserError(f"model.merge_after={list(model.merge_after)} must rise")
    if model.image_size % (side := model.patch_size << len(model.merges)):
        merged = f", merged {len(model.merges)} times into {side} (model.merge_after)" * bool(model.merges)
        raise UserError(
            f"model.image_size={model.image_size} is no multiple of model.patch_size={model.patch_size}{merged}"
        )
    for grid in map(model.grid, [0, *model.merges]):
        if model.patch_window and grid > model.patch_window and grid % model.patch_window:
            raise UserError(f"model.patch_window={model.patch_window} does not tile a grid of {grid} x {grid} patches")
    if model.channels == 2:
        raise UserError("model.channels=2 is neither grey nor colour; use 1 or 3")
    for key, values in ("image_mean", model.image_mean), ("image_std", model.image_std):
        if len(values) not in (1, model.channels):
            raise UserError(f"model.{key}={list(values)} needs one number, or one for each of model.channels")


def _refuse(clashes: Clashes) -> None:
    for first, second in clashes:
        raise UserError(f"{first} cannot be combined with {second}")


def _attention_clashes(config: Config) -> Clashes:
    model, position = config.model, f"model.position={config.model.position}"
    stacks, memory = (
        f"model.architecture={model.architecture}",
        f"a memory of {model.memory} tokens (model.memory, eval.memory)",
    )
    if model.memory and model.position in ("sinusoidal", "learned"):
        yield memory, f"{position}, which restarts in each sequence; use xl"
    if model.memory and model.architecture != "decoder":
        yield memory, "an encoder-decoder or an encoder, whose rows stand alone"
    if model.memory and config.data.mask_documents:
        yield memory, "data.mask_documents, as it does not record documents"
    if model.position == "xl" and model.architecture != "decoder":
        yield position, "an encoder, as it has no distances to later tokens"
    if model.max_distance and model.position not in ("xl", "t5"):
        yield "a max_distance", f"{position}; it is for xl and t5"
    if model.mixer in SCANS or model.ffn == "rwkv":
        scan = "model.ffn=rwkv" if model.ffn == "rwkv" else f"model.mixer={model.mixer}"
        if model.architecture != "decoder":
            yield scan, f"{stacks}, as it reads only from left to right"
        if model.memory or (model.window and not model.attention_every):
            yield scan, "a memory or a window, which are for softmax attention"
        if model.mixer == "linear" and (model.attention_dropout or model.attention_scale):
            yield scan, "model.attention_dropout or model.attention_scale, which are for softmax attention"
        if model.position in ("alibi", "xl", "t5"):
            yield scan, f"{position}, which is a bias on softmax attention"


def _part_clashes(config: Config) -> Clashes:
    model, noise, stacks = config.model, config.data.noise, f"model.architecture={config.model.architecture}"
    dual = model.architecture == "dual"
    heads = {
        "decoder": ("tokens", "labels", "tags", "reward"),
        "encoder": ("labels",) if model.image_size else ("tokens", "labels", "tags", "reward", "replaced"),
        "encoder-decoder": ("tokens",),
        "dual": ("contrast",) if model.image_size else ("replaced",),
    }[model.architecture]
    if model.image_size and model.causal and not dual:
        yield "model.image_size", f"{stacks}; images need an encoder or a dual model"
    if model.head not in heads:
        yield f"model.head={model.head}", f"{stacks}, which takes {one_of(heads)}"
    if model.image_size and model.position not in ("learned", "none"):
        yield "model.image_size", f"model.position={model.position}; use learned or none"
    if (model.patch_window and model.reads_text) or (model.merge_after and not model.patch_window):
        yield "model.patch_window or model.merge_after", "anything but an encoder of images with windows"
    if (model.encoder_width or model.encoder_heads) and not dual:
        yield "model.encoder_width or model.encoder_heads", stacks
    if (model.encoder_layers or model.encoder_ffn_width) and not model.encoder_blocks:
        yield "model.encoder_layers or model.encoder_ffn_width", stacks
    if model.share_layers and not model.is_uniform:
        yield "model.share_layers", "blocks that differ"
    if model.parallel_branches and model.norm_place != "pre":
        yield "model.parallel_branches", "anything but model.norm_place=pre"
    if model.experts and model.ffn not in GATED:
        yield "model.experts", f"model.ffn={model.ffn}; use {one_of(GATED)}"
    if model.embedding_width and model.causal:
        yield "model.embedding_width", f"{stacks}; it is for encoders"
    if model.adaptive_cutoffs and (model.head != "tokens" or not model.causal or model.scale_logits):
        yield "model.adaptive_cutoffs", "anything but a decoder's plain head of tokens"
    if model.adaptive_cutoffs and config.train.label_smoothing:
        yield "train.label_smoothing", "model.adaptive_cutoffs, which scores only the target's cluster"
    if noise and (model.causal if noise == "masks" else not model.translates):
        yield f"data.noise={noise}", stacks


def _tuning_clashes(config: Config) -> Clashes:
    parallel, model, method = config.parallel, config.model, config.rlhf.method
    if method == "ppo" and (parallel.tensor > 1 or parallel.pipeline > 1 or parallel.zero == 3):
        sharding = "parallel.tensor, parallel.pipeline or parallel.zero=3"
        yield "rlhf.method=ppo", f"{sharding}, as each rank samples from the whole model"
    if method == "ppo" and config.rlhf.max_tokens >= config.data.seq_len:
        yield (
            f"rlhf.max_tokens={config.rlhf.max_tokens}",
            f"data.seq_len={config.data.seq_len}, which must hold the prompt too",
        )
    if method in ("dpo", "ppo") and (model.architecture != "decoder" or model.adaptive_cutoffs):
        yield f"rlhf.method={method}", "anything but a decoder without model.adaptive_cutoffs"
    if config.rlhf.reward and method != "ppo":
        yield "rlhf.reward", "anything but rlhf.method=ppo"
    if config.eval.prompt and not (model.causal and model.head == "tokens" and method != "reward"):
        yield "eval.prompt", "a model that writes no text"
    if config.lora.targets and not config.lora.rank:
        yield "lora.targets", "lora.rank=0, which would train all the weights"
    if config.lora.rank and config.train.freeze:
        yield "lora.rank", "train.freeze, as it freezes all but the adapters; choose those with lora.targets"


def check_run(config: Config) -> None:
    parallel = config.parallel
    _refuse(_tuning_clashes(config))
    if config.optim.decay_steps > config.train.steps and not config.train.epochs:
        raise UserError(
            f"optim.decay_steps={config.optim.decay_steps} is longer than the run, train.steps={config.train.steps}"
        )
    if parallel.pipeline > 1 and parallel.zero > 1:
        raise UserError(
            f"parallel.zero={parallel.zero} cannot be combined with parallel.pipeline={parallel.pipeline}, as a "
            "pipeline keeps whole gradients between micro-batches; use parallel.zero=1 or parallel.pipeline=1"
        )
