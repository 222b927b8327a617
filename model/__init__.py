"""Networks and their losses, as single-device PyTorch.

Tensor names end in their shape: B sequences, T queries, S keys, D width, H query heads, G key-value heads,
E head size, F feed-forward width, V vocabulary, N = B x T tokens.
"""

from .attention import Attention
from .context import Batch, Cache, Context
from .feed_forward import FeedForward
from .network import Block, Embedding, Head, Network, State

__all__ = [
    "Attention",
    "Batch",
    "Block",
    "Cache",
    "Context",
    "Embedding",
    "FeedForward",
    "Head",
    "Network",
    "State",
]
