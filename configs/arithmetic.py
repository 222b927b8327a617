"""Parameters and FLOPs of a model, layer by layer, without building it.

Layers are numbered as in the network: 0 is the embedding, then come the blocks, and the head is last.
A plugged-in mixer or feed-forward is counted as the built-in one.
"""

import math
from typing import NamedTuple

from .model import GATED, ModelConfig
from .schema import Config

# Each rank's slice of the vocabulary is padded to a multiple of this, which matrix kernels need to be fast.
VOCAB_MULTIPLE = 64
# Logits per chunk of the loss: what stays in a CPU's cache, and what keeps a GPU's matrix units busy.
CPU_CHUNK, GPU_CHUNK = 2**22, 2**28
# Elements that ZeRO reduces at once, and that Muon orthogonalises at once.
ZERO_BUCKET, MUON_BATCH = 2**25, 2**27


class Weights(NamedTuple):
    """Parameters in the blocks' matrices, which Muon takes, and in the rest."""

    matrices: int
    others: int


def slice_size(size: int, parts: int, multiple: int = 1) -> int:
    """The equal, padded share of a dimension that each of `parts` ranks holds."""
    return -(-size // (parts * multiple)) * multiple


def layer_weights(model: ModelConfig, layer: int, tensor: int = 1, padded: bool = True) -> Weights:
    """What one of `tensor` ranks optimises of a layer. A shared weight belongs to the first layer that has it."""
    if not 0 < layer <= model.blocks:
        # Adaptive tables and their projections are not split.
        tables = sum(size * (len(ids) + model.width * (model.adaptive_shrink > 1)) for ids, size in model.clusters)
        rows = slice_size(model.vocab_size, tensor, VOCAB_MULTIPLE if padded else 1)
        table = tables or rows * (model.embedding_width or model.width)
        return Weights(0, _head(model, rows, table) if layer else _embedding(model, table))
    first = layer in (1, model.encoder_blocks + 1)
    weights, block = block_weights(model, layer - 1, tensor), model.at(layer - 1)
    matrices, others = weights if first or not model.share_layers else (0, 0)
    others += _final_norm(block) * (layer == model.encoder_blocks)
    of_positions = {"xl": 2 * block.head_size, "t5": model.position_buckets}.get(model.position, 0)
    return Weights(matrices, others + first * of_positions * block.heads // tensor)


def block_weights(model: ModelConfig, block: int, tensor: int = 1) -> Weights:
    """Those that a block's branches and their norms compute with, whoever owns them."""
    own = model.at(block)
    branches = [_mixer(own, tensor)] + [_feed_forward(own, tensor)] * (model.ffn != "none")
    branches += [_attention(own, tensor)] * (model.translates and block >= model.encoder_blocks)
    matrices, others = map(sum, zip(*branches, strict=True))
    merges = block + 1 in model.merges
    return Weights(matrices + merges * 8 * own.width**2, others + _norm(own) * (len(branches) + 4 * merges))


def _norm(model: ModelConfig, width: int | None = None) -> int:
    return (width or model.width) * (2 if model.norm == "layer" else 1)


def _final_norm(model: ModelConfig) -> int:
    return _norm(model) * (model.norm_place != "post")


def _embedding(model: ModelConfig, table: int) -> int:
    first, size, count = model.at(0), model.embedding_width or model.width, 0
    if model.image_size:
        dual = model.architecture == "dual"
        rows = model.channels * model.patch_size**2 + (not dual) + (not model.patch_window)
        count = first.width * (rows + model.image_tokens() * (model.position == "learned"))
        count += _norm(first) * (dual or model.embedding_norm)
    if not model.reads_text:
        return count
    tables = size * ((model.max_positions + model.position_offset) * (model.position == "learned") + model.token_types)
    norm = _norm(model, size) * model.embedding_norm
    count += table + tables + norm + (size + 1) * model.width * bool(model.embedding_width)
    if model.translates and model.embedding_norm:
        count += tables + norm
    elif model.encoder_blocks and model.head == "replaced":
        count += norm + (size + 1) * first.width
    return count


def _head(model: ModelConfig, rows: int, table: int) -> int:
    last = model.at(model.blocks)
    width, count = last.width, _final_norm(last)
    if model.head == "contrast":
        return count + (width + model.at(0).width) * (model.joint_width or width) + 1
    if model.head != "tokens":
        dense = model.head == "replaced" or (model.pooler and model.head != "tags")
        count += (width + 1) * width * bool(dense) + (
            width + (not model.causal or model.head == "tags")
        ) * model.classes
    if not model.predicts_tokens:
        return count
    if not model.causal:
        size = model.embedding_width or width
        count += (model.at(0).width + 1) * size + _norm(model, size) + rows
    if model.clusters:
        count += model.vocab_size + (len(model.clusters) - 1) * (width + 1)
        count += width * width * (model.tie_embeddings and model.adaptive_shrink > 1)
    return count + table * (not model.tie_embeddings)


def _mixer(model: ModelConfig, tensor: int) -> Weights:
    width, channels = model.width, model.mixer_channels // tensor
    if model.mixer == "rwkv":
        return Weights(4 * width * channels, 2 * channels + 3 * width)
    if model.mixer != "mamba":
        return _attention(model, tensor)
    selected = model.step_features + 2 * model.state_size
    others = channels * (model.conv_size + model.state_size + 3) + selected * bool(model.qk_norm)
    biases = 2 * channels * model.has_bias("qkv") + width * model.has_bias("out")
    return Weights(channels * (3 * width + selected + model.step_features), others + biases)


def _attention(model: ModelConfig, tensor: int) -> Weights:
    queries = model.heads * model.head_size // tensor
    keys = model.kv_heads * model.head_size // (1 if model.kv_heads % tensor else tensor)
    others = {False: 0, True: 2 * model.head_size, "wide": queries + keys}[model.qk_norm]
    others += (queries + 2 * keys) * model.has_bias("qkv") + model.width * model.has_bias("out")
    others += (2 * model.patch_window - 1) ** 2 * model.heads // tensor if model.patch_window else 0
    return Weights(model.width * (2 * (queries + keys) + keys * (model.position == "xl")), others)


def _feed_forward(model: ModelConfig, tensor: int) -> Weights:
    width, hidden, ups = model.width, slice_size(model.ffn_width, tensor), 1 + (model.ffn in GATED)
    if model.ffn == "rwkv":
        return Weights(width * (2 * hidden + width), 2 * width)
    if model.experts:
        return Weights(model.experts * width * (3 * hidden + 1), 0)
    return Weights((ups + 1) * width * hidden, (ups * hidden + width) * model.has_bias("ffn"))


def parameters(model: ModelConfig) -> int:
    return sum(sum(layer_weights(model, layer, padded=False)) for layer in range(model.blocks + 2))


def layer_flops(model: ModelConfig, layer: int, seq_len: int, target_len: int | None = None) -> float:
    """Forward and backward FLOPs in matrix products, over `seq_len`, counting only pairs that attention sees.

    A source of text is `seq_len` long, and by default so is the target. The projection of `xl`'s distances, which a
    micro-batch shares, is left out, and so are scans. Tokens fall into adaptive clusters by Zipf's law.
    """
    if layer == 0:
        return 0
    own, encodes, length = model.at(layer - 1), layer <= model.encoder_blocks, target_len or seq_len
    width, length = own.width, model.image_tokens(layer - 1) or (seq_len if encodes else length)
    if layer > model.blocks:
        if not model.clusters:
            # An encoder scores only what was masked.
            scored = model.predicts_tokens * (1 if model.causal else 0.15) * length / seq_len
            return 6 * (model.embedding_width or width) * model.vocab_size * scored
        shares = [math.log(ids.stop / ids.start, model.vocab_size) if ids.start else 1 for ids, _ in model.clusters]
        return 6 * sum(share * len(ids) * size for share, (ids, size) in zip(shares, model.clusters, strict=True))

    xl, keys = model.position == "xl", own.kv_heads * own.head_size
    before = _mean_keys(model.memory, length, model.window or model.memory + length)
    # An encoder also sees the keys after a token, and a decoder those of the source.
    seen = before + (before - 1 if encodes or not model.causal else seq_len * model.translates)
    seen = {"mamba": 0, "rwkv": 0, "linear": own.head_size}.get(
        own.mixer, min(seen, (model.patch_window or math.inf) ** 2)
    )
    # The memory's keys and values are computed again, and only the weights get their gradient.
    remembered = 4 * 2 * width * keys * model.memory / seq_len
    idle = 3 * width * own.ffn_width * max(0, own.experts - own.active_experts)
    idle += 6 * width**2 * (layer in model.merges) + xl * width * keys
    products = 6 * (block_weights(model, layer - 1).matrices - idle)
    return (products + remembered + 6 * (2 + xl) * own.heads * own.head_size * seen) * (length / seq_len)


def _mean_keys(memory: int, seq_len: int, window: int) -> float:
    """The mean of min(memory + t, window) for t from 1 to seq_len."""
    rising = min(max(window - memory, 0), seq_len)
    return (rising * (memory + (rising + 1) / 2) + (seq_len - rising) * window) / seq_len


def flops_per_token(model: ModelConfig, seq_len: int, target_len: int | None = None) -> float:
    return sum(layer_flops(model, layer, seq_len, target_len) for layer in range(model.blocks + 2))


def worth_compiling(config: Config, workers: int, gpu: bool) -> bool:
    """Compiling takes tens of seconds. It is repaid by a few minutes of work on each core or GPU."""
    tokens = config.train.steps * config.train.batch * config.data.seq_len
    return tokens * flops_per_token(config.model, config.data.seq_len) / workers > (1e16 if gpu else 1.5e13)
