"""Score validation splits: every token exactly once, whatever the layout."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from ..checkpoint import store
from ..checkpoint.load import load_weights, weight_files
from ..configs import Config, UserError
from ..data import Corpus, Validation
from ..parallel.part import build_part
from ..parallel.passes import Passes, make_passes
from .machine import open_machine
from .task import CausalTask, share


def score(
    passes: Passes, task: CausalTask, corpus: Corpus, config: Config, beat: Callable[[], None] = lambda: None
) -> dict[str, Any]:
    """For a mixture, the sources' scores weighted as in training, and each under `sources`. Empty without data."""
    scores = {}
    with ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        stack.callback(passes.part.network.train, passes.part.network.training)
        passes.part.network.eval()
        if passes.mesh.device.type == "cpu" and passes.part.network.compiled:
            # A second graph, without gradients, would take longer to compile than it saves.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        for dataset in corpus.datasets:
            if len(split := Validation(dataset, seq_len=config.data.seq_len, limit_tokens=config.eval.tokens)):
                scores[dataset.path] = _score_split(passes, task, split, beat)
    if not scores:
        return {}

    def mean(name: str) -> float | None:
        if any(score[name] is None for score in scores.values()):
            return None
        weights = {path: config.data.sources[path] for path in scores}
        return sum(weight / sum(weights.values()) * scores[path][name] for path, weight in weights.items())

    result = _figures(mean("loss") or 0, mean("bits_per_byte"), sum(score["tokens"] for score in scores.values()))
    return result | ({"sources": scores} if len(corpus.datasets) > 1 else {})


def score_checkpoint(folder: Path, manifest: store.Manifest, config: Config, corpus: Corpus) -> dict[str, Any]:
    with open_machine(config) as (mesh, layout, dtype, *_):
        names = list(weight_files(manifest))[mesh.rank :: mesh.world.size]
        mesh.on_all(lambda: store.verify(folder, manifest, names))
        layers = layout.layers(mesh.pipeline.rank)
        part = build_part(config, mesh.device, dtype, layers=layers, tensor=mesh.tensor, fresh=False)
        load_weights(folder, manifest, part)
        task = CausalTask(config, corpus.eos_id, mesh.device)
        result = score(make_passes(part, layout, mesh, config, dtype), task, corpus, config)
    if not result:
        raise UserError(f"{', '.join(config.data.sources)} has no validation split; prepare it with --valid")
    return result


def _score_split(passes: Passes, task: CausalTask, split: Validation, beat: Callable[[], None]) -> dict[str, Any]:
    mesh, size = passes.mesh, passes.evaluation_rows
    totals = torch.zeros(2, dtype=torch.float64, device=mesh.device)
    for first in range(0, len(split), size * mesh.data.size):
        rows = share(range(first, min(first + size * mesh.data.size, len(split))), mesh.data)
        batch, count = task.to_device(task.batch(split.rows(rows), size))
        totals[0] += passes.evaluate(batch)
        totals[1] += count
        beat()
    dist.all_reduce(totals, group=mesh.world.group)
    nats, tokens = float(totals[0]) / mesh.tensor.size, int(totals[1]) // mesh.model.size
    return _figures(nats / tokens, nats / math.log(2) / split.bytes if split.bytes else None, tokens)


def _figures(loss: float, bits_per_byte: float | None, tokens: int) -> dict[str, Any]:
    perplexity = math.exp(loss) if loss < 700 else math.inf
    return {"loss": loss, "perplexity": perplexity, "bits_per_byte": bits_per_byte, "tokens": tokens}
