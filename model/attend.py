"""softmax(q k / sqrt(E) + bias) v over the keys that each query sees, by the fastest kernel for each case."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .context import Context
from .dropout import dropout as drop

# Up to this length, plain bf16 matrix products beat a CPU's fused attention two to five times over. Past it,
# the scores that they keep take too much memory.
_CPU_LONGEST = 1024


class Bias(NamedTuple):
    """What the distance from a query back to a key adds to their score."""

    slopes_H: Tensor | None = None
    """ALiBi: -slope x distance."""
    relative: tuple[Tensor, Tensor] | None = None
    """Transformer-XL: queries (B, H, T, E) times a key for the distance (G, falling distances and a spare, E)."""
    dense_HTS: Tensor | None = None
    """T5 and Swin: learned for each class of distance."""


def attend(
    q_BHTE: Tensor,
    k_BGSE: Tensor,
    v_BGSE: Tensor,
    context: Context,
    bias: Bias,
    dropout: float = 0,
    record: Callable[[Tensor], None] | None = None,
) -> Tensor:
    """`record` is given the weights."""
    if context.mask is not None and not isinstance(context.mask, Tensor):
        return _by_flex(q_BHTE, k_BGSE, v_BGSE, context, bias.slopes_H)
    short = q_BHTE.dtype == torch.bfloat16 and q_BHTE.shape[2] <= _CPU_LONGEST
    if record or (q_BHTE.is_cpu and (short or bias.relative)):
        return by_products(q_BHTE, k_BGSE, v_BGSE, context, bias, dropout, record)
    return by_fused_kernel(q_BHTE, k_BGSE, v_BGSE, context, bias, dropout)


def _by_flex(q_BHTE: Tensor, k_BGSE: Tensor, v_BGSE: Tensor, context: Context, slopes_H: Tensor | None) -> Tensor:
    from torch.nn.attention.flex_attention import flex_attention

    def alibi(score: Tensor, _row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        assert slopes_H is not None
        return score - slopes_H[head] * (query - key).abs()

    score_mod, grouped = None if slopes_H is None else alibi, q_BHTE.shape[1] != k_BGSE.shape[1]
    y_BHTE = flex_attention(q_BHTE, k_BGSE, v_BGSE, score_mod, context.mask, enable_gqa=grouped)
    assert isinstance(y_BHTE, Tensor)
    return y_BHTE


def by_fused_kernel(
    q_BHTE: Tensor, k_BGSE: Tensor, v_BGSE: Tensor, context: Context, bias: Bias, dropout: float = 0
) -> Tensor:
    (_, heads, length, size), (_, groups, keys, _) = q_BHTE.shape, k_BGSE.shape
    mask, causal = None if context.mask is None else context.mask.to(q_BHTE.dtype), context.causal and length > 1
    if (added_GBRTS := _scores_of_distances(bias, groups, slice(0, length), keys)) is not None:
        added = added_GBRTS.transpose(0, 1).flatten(1, 2).to(q_BHTE.dtype)
        mask = added + (mask if mask is not None else _causal_mask(length, keys, added) if causal else 0)
    # A GPU's kernels that take a mask need heads of a multiple of 8.
    q, k, v = (F.pad(x, (0, -size % 8)) if size % 8 else x for x in (q_BHTE, k_BGSE, v_BGSE))
    causal, grouped = causal and mask is None, heads != groups
    if grouped and length == 1 and context.cache:
        # As queries of one head, a group's heads read their keys only once.
        q, grouped = q.reshape(len(q), groups, -1, q.shape[3]), False
        mask = mask if mask is None or mask.shape[1] == 1 else mask.reshape(len(mask), groups, -1, keys)
    y_BHTE = F.scaled_dot_product_attention(q, k, v, mask, dropout, causal, scale=size**-0.5, enable_gqa=grouped)
    y_BHTE = y_BHTE if y_BHTE.shape[1] == heads else y_BHTE.reshape(len(q), heads, 1, -1)
    return y_BHTE[..., :size] if size % 8 else y_BHTE


def by_products(
    q_BHTE: Tensor,
    k_BGSE: Tensor,
    v_BGSE: Tensor,
    context: Context,
    bias: Bias,
    dropout: float = 0,
    record: Callable[[Tensor], None] | None = None,
) -> Tensor:
    """In runs of queries, each of which leaves out the keys after it and those before its window.

    The R heads of a group share their keys, so their queries go into one product.
    """
    (rows, _, length, size), (_, groups, keys, _) = q_BHTE.shape, k_BGSE.shape
    k_GBSE, v_GBSE = k_BGSE.transpose(0, 1), v_BGSE.transpose(0, 1)
    if length > 1:
        k_GBSE, v_GBSE = k_GBSE.contiguous(), v_GBSE.contiguous()
    in_runs, parts = context.causal and not record, []
    run = min(256, max(128, -(-length // 4))) if in_runs else length
    for start in range(0, length, run):
        queries, seen = slice(start, min(start + run, length)), slice(0, keys)
        if in_runs:
            first = keys - length + start + 1 - context.window if context.window else 0
            seen = slice(max(0, first), keys - length + queries.stop)
        t, s = queries.stop - start, seen.stop - seen.start
        q = _by_group(q_BHTE[:, :, queries] * size**-0.5, groups).flatten(2, 3)
        scores_GBRTS = (q @ k_GBSE[:, :, seen].mT).view(groups, rows, -1, t, s)
        if (added_GBRTS := _scores_of_distances(bias, groups, queries, s)) is not None:
            scores_GBRTS = scores_GBRTS + added_GBRTS
        if context.mask is not None:
            scores_GBRTS = scores_GBRTS + context.mask[..., queries, seen]
        elif context.causal:
            scores_GBRTS = scores_GBRTS + _causal_mask(t, s, q)
        weights_GBRTS = drop(scores_GBRTS.softmax(-1), dropout).to(q.dtype)
        if record:
            record(weights_GBRTS.transpose(0, 1).flatten(1, 2))
        y_GBRTE = (weights_GBRTS.flatten(2, 3) @ v_GBSE[:, :, seen]).unflatten(2, (-1, t))
        parts.append(y_GBRTE.permute(1, 3, 0, 2, 4))
    return torch.cat(parts, 1).flatten(2, 3).transpose(1, 2)


def _by_group(q_BHTE: Tensor, groups: int) -> Tensor:
    """To (G, B, R, T, E)."""
    return q_BHTE.unflatten(1, (groups, -1)).transpose(0, 1)


def _causal_mask(queries: int, keys: int, like: Tensor) -> Tensor:
    return like.new_full((queries, keys), -torch.inf).triu(keys - queries + 1)


def _scores_of_distances(bias: Bias, groups: int, queries: slice, keys: int) -> Tensor | None:
    """As (G, B, R, T, S), for queries the last of which stands at the last key. Later keys get any value."""
    t = queries.stop - queries.start
    if bias.slopes_H is not None:
        key = torch.arange(keys, device=bias.slopes_H.device)
        return -bias.slopes_H.view(groups, 1, -1, 1, 1) * (key[-t:, None] - key).abs()
    if bias.dense_HTS is not None:
        last = bias.dense_HTS.shape[2] - bias.dense_HTS.shape[1] + queries.stop
        return bias.dense_HTS[:, queries, last - keys : last].unflatten(0, (groups, 1, -1))
    if bias.relative is None:
        return None
    q_BHTE, r_GSE = bias.relative
    q_GBRTE = _by_group(q_BHTE[:, :, queries] * q_BHTE.shape[-1] ** -0.5, groups)
    by_distance = (q_GBRTE.flatten(1, 3) @ r_GSE[:, -keys - 1 :].mT).view(*q_GBRTE.shape[:3], -1)
    # Query i and key j need column t - 1 - i + j. Read in rows one shorter, each row starts a column earlier.
    return by_distance[..., t - 1 : t - 1 + t * keys].unflatten(-1, (t, keys))
