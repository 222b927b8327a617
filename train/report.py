"""Turn a step's outcome into its row of metrics, and tell the person watching."""

import logging
import math
from typing import Any

import torch

from ..configs import Config
from ..configs.arithmetic import flops_per_token
from ..data import Batches
from ..parallel.devices import peak_flops
from .checkpoints import is_multiple
from .evaluation import COUNTS
from .metrics import Metrics
from .progress import Progress
from .state import RunState
from .trainer import Outcome, Trainer

log = logging.getLogger("manyheads")


class Report:
    def __init__(
        self, config: Config, batches: Batches, trainer: Trainer, outputs: tuple[Metrics, Progress] | None
    ) -> None:
        """All ranks take part, and the one with `outputs` writes."""
        self._config, self._batches, self._trainer, self._outputs = config, batches, trainer, outputs
        peak = peak_flops(trainer.mesh.device)
        flops = (
            config.train.batch
            * config.data.seq_len
            * flops_per_token(config.model, config.data.seq_len, config.target_len)
        )
        # Adapters need fewer FLOPs than that, and a reference or sampling more.
        self._ideal_seconds = peak and not config.keeps_pretrained and flops / peak / trainer.mesh.world.size

    def __call__(self, state: RunState, outcome: Outcome, seconds: float) -> None:
        optimizer, extra = self._trainer.optimizer, {}
        if state.step == 1 or is_multiple(state.step, self._config.log.layers_every):
            extra = {
                "layer_weight_norm": optimizer.weight_norms(),
                "layer_grad_norm": optimizer.gradient_norms,
                "expert_load": {
                    block: {str(n): x for n, x in enumerate(shares)}
                    for block, shares in self._trainer.balance.shares.items()
                },
            }
        if not self._outputs:
            return
        row: dict[str, Any] = {
            "step": state.step,
            "tokens": state.tokens,
            "loss": outcome.loss,
            "grad_norm": outcome.grad_norm,
            "lr": outcome.lr,
            "seconds": seconds,
            "tokens_per_s": outcome.tokens / seconds,
        }
        row |= outcome.figures
        if shares := self._trainer.balance.shares:
            row["busiest_expert"] = max(map(max, shares.values())) * self._config.model.experts
        if self._ideal_seconds:
            row["mfu"] = self._ideal_seconds / seconds
        if self._trainer.mesh.device.type == "cuda":
            row["memory_gib"] = torch.cuda.max_memory_allocated() / 2**30
        if self._trainer.zero.scaler_state:
            row["loss_scale"] = self._trainer.zero.loss_scale
        if not math.isfinite(outcome.grad_norm):
            row["skipped"] = state.skipped
            log.warning("step %d is skipped, as its gradients are not finite (%d so far)", state.step, state.skipped)
        if state.validation:
            row |= valid_figures(state.validation)
            if self._config.data.mix:
                row["sources"] = sources(state, self._batches)
        metrics, progress = self._outputs
        metrics.write(row, extra)
        progress.update(row)


def valid_figures(scores: dict[str, Any]) -> dict[str, Any]:
    return {f"valid_{name}": value for name, value in scores.items() if name not in (*COUNTS, "sources")}


def sources(state: RunState, batches: Batches) -> dict[str, dict[str, Any]]:
    """Each dataset's tokens and epochs so far, and its validation loss."""
    scores = state.validation.get("sources", {})
    return {
        path: {**progress, **({"valid_loss": scores[path]["loss"]} if path in scores else {})}
        for path, progress in batches.progress(state.batch_index(state.step + 1)).items()
    }
