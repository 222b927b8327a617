"""Networks and their losses, as single-device PyTorch.

Tensor names end in their shape: B sequences, T queries, S keys, D width, H query heads, G key-value heads,
E head size, F feed-forward width, V vocabulary, M remembered tokens, N = B x T tokens, or some of them.
"""

from .adaptive import AdaptiveSoftmax
from .attention import Attention
from .block import Block
from .context import Batch, Context
from .embedding import Embedding
from .feed_forward import FeedForward
from .heads import Head, Reader
from .network import Network
from .parts import State
from .recall import Cache, Memory

__all__ = [
    "AdaptiveSoftmax",
    "Attention",
    "Batch",
    "Block",
    "Cache",
    "Context",
    "Embedding",
    "FeedForward",
    "Head",
    "Memory",
    "Network",
    "Reader",
    "State",
]
