"""Parameters and FLOPs of a model, layer by layer, without building it.

Layers are numbered as in the network: 0 is the embedding, then come the blocks, and the head is last.
A plugged-in mixer or feed-forward is counted as the built-in one.
"""

from typing import NamedTuple

from .schema import ModelConfig

# Each rank's slice of the vocabulary is padded to a multiple of this, which matrix kernels need to be fast.
VOCAB_MULTIPLE = 64


class Weights(NamedTuple):
    """Parameters in the blocks' matrices, which Muon takes, and in the rest."""

    matrices: int
    others: int


def slice_size(size: int, parts: int, multiple: int = 1) -> int:
    """The equal, padded share of a dimension that each of `parts` ranks holds."""
    return -(-size // (parts * multiple)) * multiple


def layer_weights(model: ModelConfig, layer: int, tensor: int = 1, padded: bool = True) -> Weights:
    """What one of `tensor` ranks optimises of a layer. A tied head's matrix belongs to the embedding."""
    width = model.width
    norm = width * (2 if model.norm == "layer" else 1)
    table = width * slice_size(model.vocab_size, tensor, VOCAB_MULTIPLE if padded else 1)
    if layer == 0:
        return Weights(0, table + (model.max_positions * width if model.position == "learned" else 0))
    if layer > model.layers:
        return Weights(0, (0 if model.tie_embeddings else table) + (norm if model.norm_place == "pre" else 0))

    queries = model.heads * model.head_size // tensor
    keys = model.kv_heads * model.head_size // (1 if model.kv_heads % tensor else tensor)
    hidden = slice_size(model.ffn_width, tensor)
    ups = 2 if model.ffn == "swiglu" else 1
    matrices = width * (2 * queries + 2 * keys + (ups + 1) * hidden)
    biases = queries + 2 * keys + ups * hidden + 2 * width if model.bias else 0
    return Weights(matrices, 2 * norm + biases + (2 * model.head_size if model.qk_norm else 0))


def parameters(model: ModelConfig) -> int:
    return sum(sum(layer_weights(model, layer, padded=False)) for layer in range(model.layers + 2))


def layer_flops(model: ModelConfig, layer: int, seq_len: int) -> float:
    """Forward and backward FLOPs per token in matrix products, counting only pairs that attention sees."""
    if layer == 0:
        return 0
    if layer > model.layers:
        return 6 * model.width * model.vocab_size
    window = min(model.window or seq_len, seq_len)
    keys_per_query = window - window * (window - 1) / (2 * seq_len)
    return 6 * layer_weights(model, layer).matrices + 12 * model.heads * model.head_size * keys_per_query


def flops_per_token(model: ModelConfig, seq_len: int) -> float:
    return sum(layer_flops(model, layer, seq_len) for layer in range(model.layers + 2))
