"""AdamW and Muon on one flat partition of the weights, with the gradient norm, clipping and skipping."""

import math
from collections.abc import Callable
from functools import partial
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw
from torch.profiler import record_function

from ..checkpoint.boxes import Boxes, boxes_of
from ..configs import Config
from ..model.experts import Experts
from ..model.init import is_table
from ..parallel.exchange import Exchange
from ..parallel.mesh import Mesh
from ..parallel.norms import LayerNorms
from ..parallel.part import Part
from ..parallel.partition import Partition
from ..parallel.splits import Shard
from .muon import momentum_at, orthogonalise, update_scale


class Rule(NamedTuple):
    """How a weight is updated. Weights with the same rule lie side by side and are updated together."""

    muon: bool
    lr_scale: float
    weight_decay: float
    matrix: tuple[int, ...] = ()
    """Muon stacks only matrices of one whole shape and split dimension."""


class _Group(NamedTuple):
    rule: Rule
    weights: range
    span: slice
    second_moment: Tensor | None
    exchange: Exchange | None


def rule_for(shard: Shard, part: Part, config: Config) -> Rule:
    optim, name = config.optim, shard.name
    if is_table(name):
        makes_logits = name.startswith("embedding.tokens.") and name in part.network.shared.values()
        return Rule(False, optim.embedding_lr_scale, optim.weight_decay if makes_logits else 0)
    module = part.network.get_submodule(name.rpartition(".")[0])
    in_block = not name.startswith(("embedding.", "head."))
    if optim.name == "muon" and in_block and isinstance(module, nn.Linear | Experts) and len(shard.whole) > 1:
        return Rule(True, 1, optim.weight_decay, (*shard.whole, -1 if shard.dim is None else shard.dim))
    spared = name.endswith(("mixer.decay", "mixer.distance_bias")) or (
        isinstance(module, nn.Embedding) and not in_block
    )
    return Rule(False, 1, 0 if spared or len(shard.whole) < 2 else optim.weight_decay)


class Optimizer(torch.optim.Optimizer):
    """ZeRO flattens the weights in our order, and calls `step` with the gradient in `master.grad`."""

    def __init__(self, part: Part, config: Config, mesh: Mesh, dtype: torch.dtype) -> None:
        self._optim, self._mesh, self._dtype = config.optim, mesh, dtype
        self._rules = {shard: rule_for(shard, part, config) for shard in part.weights}
        shards = sorted(part.weights, key=self._rules.__getitem__)
        super().__init__([part.weights[shard] for shard in shards], {"lr": 0.0})
        self._partition = Partition(shards, config.parallel.zero, mesh.data.rank, mesh.data.size)
        self._norms = LayerNorms(self._partition, part.network, mesh)
        self.lr = 0.0
        self.updates = 0
        self.gradient_norms: dict[str, float] = {}
        """By layer, before clipping, as of the last call of `step`."""

    def attach(self, master: Tensor) -> None:
        assert master.numel() == self._partition.size, "ZeRO no longer partitions the weights as we expect"
        self._master, self._first_moment = master, torch.zeros_like(master)
        self._groups: list[_Group] = []
        start = 0
        for rule, shards in groupby(self._partition.shards, self._rules.__getitem__):
            weights = range(start, start := start + len(list(shards)))
            span = self._partition.span(weights)
            if rule.muon:
                self._groups.append(_Group(rule, weights, span, None, Exchange(self._partition, weights, self._mesh)))
            else:
                self._groups.append(_Group(rule, weights, span, torch.zeros_like(master.detach()[span]), None))

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> None:  # pyright: ignore[reportIncompatibleMethodOverride]
        gradient = self._master.grad
        assert gradient is not None
        with record_function("gradient norm"):
            self.gradient_norms = self._norms(gradient)
        norm = math.hypot(*self.gradient_norms.values())
        if math.isfinite(norm):
            self.update(gradient.mul_(self._optim.clip / norm) if 0 < self._optim.clip < norm else gradient)

    @torch.no_grad()
    def update(self, gradient: Tensor) -> None:
        self.updates += 1
        for group in self._groups:
            update = self._muon if group.rule.muon else self._adamw
            with record_function("Muon" if group.rule.muon else "AdamW"):
                update(group, self._master[group.span], gradient[group.span], self._first_moment[group.span])

    def _adamw(self, group: _Group, weights: Tensor, gradient: Tensor, first_moment: Tensor) -> None:
        assert group.second_moment is not None
        if len(weights):
            adamw(
                [weights],
                [gradient],
                [first_moment],
                [group.second_moment],
                [],
                [torch.full((), self.updates - 1.0, device=weights.device)],
                fused=True,
                amsgrad=False,
                beta1=self._optim.beta1,
                beta2=self._optim.beta2,
                lr=self.lr * group.rule.lr_scale,
                weight_decay=group.rule.weight_decay,
                eps=self._optim.eps,
                maximize=False,
            )

    def _muon(self, group: _Group, weights: Tensor, gradient: Tensor, momentum: Tensor) -> None:
        assert group.exchange
        decay = momentum_at(self.updates, self._optim.momentum)
        momentum.lerp_(gradient, 1 - decay)
        # fp16 has too little range for a gradient that is not yet normalised.
        wire = torch.float32 if self._dtype == torch.float32 else torch.bfloat16
        nesterov = gradient.lerp_(momentum, decay).to(self._mesh.device, wire)
        update = group.exchange.apply(partial(orthogonalise, dtype=self._dtype, rows=self._optim.muon_rows), nesterov)
        scale = update_scale(self._partition.shards[group.weights.start].whole, self._optim.muon_rows)
        weights.mul_(1 - self.lr * group.rule.weight_decay).sub_(gradient.copy_(update), alpha=self.lr * scale)

    def weight_norms(self) -> dict[str, float]:
        return self._norms(self._master.detach())

    def boxes(self, replicas: bool) -> Boxes:
        """Views of all that this rank holds. Without `replicas`, only one tensor rank has a replicated weight."""
        boxes: Boxes = {"weights": [], "first_moments": [], "second_moments": []}
        for group in self._groups:
            flats = self._master.detach()[group.span], self._first_moment[group.span], group.second_moment
            for fragment in map(self._partition.fragment, group.weights):
                if replicas or fragment.shard.dim is not None or self._mesh.tensor.rank == 0:
                    for kind, flat in zip(boxes, flats, strict=True):
                        if flat is not None:
                            held = flat.narrow(0, fragment.offset - group.span.start, fragment.size)
                            boxes[kind] += boxes_of(fragment.shard, held, fragment.start)
        return boxes
