"""Parameters and FLOPs of a model, layer by layer, without building it.

Layers are numbered as in the network: 0 is the embedding, then come the blocks, and the head is last.
A plugged-in mixer or feed-forward is counted as the built-in one.
"""

import math
from typing import NamedTuple

from .schema import Config, ModelConfig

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
    width = model.width
    norm = width * (2 if model.norm == "layer" else 1)
    final_norm = norm * (model.norm_place != "post")
    # Adaptive tables and their projections are not split.
    tables = sum(len(ids) * size + (width * size) * (model.adaptive_shrink > 1) for ids, size in model.clusters)
    table = tables or width * slice_size(model.vocab_size, tensor, VOCAB_MULTIPLE if padded else 1)
    if layer == 0:
        return Weights(0, table + (model.max_positions * width if model.position == "learned" else 0))
    if layer > model.blocks:
        own = 0 if model.tie_embeddings else table
        if model.clusters:
            own += model.vocab_size + (len(model.clusters) - 1) * (width + 1)
            own += width * width * (model.tie_embeddings and model.adaptive_shrink > 1)
        return Weights(0, own + final_norm)

    queries = model.heads * model.head_size // tensor
    keys = model.kv_heads * model.head_size // (1 if model.kv_heads % tensor else tensor)
    hidden = slice_size(model.ffn_width, tensor)
    ups, xl = 2 if model.ffn == "swiglu" else 1, model.position == "xl"
    attentions = 2 if 0 < model.encoder_blocks < layer else 1
    matrices = width * (attentions * 2 * (queries + keys) + xl * keys + (ups + 1) * hidden)
    vectors = norm + {False: 0, True: 2 * model.head_size, "wide": queries + keys}[model.qk_norm]
    vectors += (queries + 2 * keys) * model.has_bias("qkv") + width * model.has_bias("out")
    vectors = attentions * vectors + norm + (ups * hidden + width) * model.has_bias("ffn")
    return Weights(matrices, vectors + 2 * queries * (xl and layer == 1) + final_norm * (layer == model.encoder_blocks))


def parameters(model: ModelConfig) -> int:
    return sum(sum(layer_weights(model, layer, padded=False)) for layer in range(model.blocks + 2))


def layer_flops(model: ModelConfig, layer: int, seq_len: int) -> float:
    """Forward and backward FLOPs per token in matrix products, counting only pairs that attention sees.

    A source counts as long as its target. The projection of `xl`'s distances, which a micro-batch shares, is left
    out. Tokens fall into adaptive clusters by Zipf's law.
    """
    width = model.width
    if layer == 0:
        return 0
    if layer > model.blocks:
        if not model.clusters:
            return 6 * width * model.vocab_size
        shares = [math.log(ids.stop / ids.start, model.vocab_size) if ids.start else 1 for ids, _ in model.clusters]
        return 6 * sum(share * len(ids) * size for share, (ids, size) in zip(shares, model.clusters, strict=True))

    xl, keys = model.position == "xl", model.kv_heads * model.head_size
    window = model.window or model.memory + seq_len
    before = _mean_keys(model.memory, seq_len, window)
    # An encoder also sees the keys after a token, and a decoder those of the source.
    seen = before + (before - 1 if layer <= model.encoder_blocks else seq_len * (model.encoder_blocks > 0))
    # The memory's keys and values are computed again, and only the weights get their gradient.
    remembered = 4 * 2 * width * keys * model.memory / seq_len
    products = 6 * (layer_weights(model, layer).matrices - xl * width * keys)
    return products + remembered + 6 * (2 + xl) * model.heads * model.head_size * seen


def _mean_keys(memory: int, seq_len: int, window: int) -> float:
    """The mean of min(memory + t, window) for t from 1 to seq_len."""
    rising = min(max(window - memory, 0), seq_len)
    return (rising * (memory + (rising + 1) / 2) + (seq_len - rising) * window) / seq_len


def flops_per_token(model: ModelConfig, seq_len: int) -> float:
    return sum(layer_flops(model, layer, seq_len) for layer in range(model.blocks + 2))


def worth_compiling(config: Config, workers: int, gpu: bool) -> bool:
    """Compiling takes tens of seconds. It is repaid by a few minutes of work on each core or GPU."""
    tokens = config.train.steps * config.train.batch * config.data.seq_len
    return tokens * flops_per_token(config.model, config.data.seq_len) / workers > (1e16 if gpu else 1.5e13)
