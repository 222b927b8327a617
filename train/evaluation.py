"""Score validation splits: every token exactly once, whatever the layout."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist

from ..checkpoint.source import Native, Source, verify_base
from ..checkpoint.weights import load_weights
from ..configs import Config, UserError
from ..configs.derive import for_evaluation
from ..data import Corpus, Validation
from ..infer import load
from ..model import Memory
from ..parallel.part import build_part
from ..parallel.passes import Passes, make_passes
from .bleu import bleu
from .machine import open_machine
from .records import form_of, report_overlong
from .task import Task, share
from .tasks import make_task

# The scores that add up over datasets.
COUNTS = "tokens", "examples"


def score(
    passes: Passes, task: Task, corpus: Corpus, config: Config, beat: Callable[[], None] = lambda: None
) -> dict[str, Any]:
    """For a mixture, the sources' scores weighted as in training, and each under `sources`. Empty without data."""
    config, scores = for_evaluation(config), {}
    lengths = {
        "seq_len": config.data.seq_len,
        "limit_tokens": config.eval.tokens,
        "streams": config.eval.streams if config.model.memory else None,
        "source_len": config.data.source_len,
        "form": form_of(config, corpus),
    }
    with _evaluating(passes, config):
        for dataset in corpus.datasets:
            if len(split := Validation(dataset, **lengths)):
                scores[dataset.path] = _score_split(passes, task, split, lengths["streams"] or len(split), beat)
    if not scores:
        return {}

    def combined(name: str) -> float | None:
        if any(score[name] is None for score in scores.values()):
            return None
        if name in COUNTS:
            return sum(score[name] for score in scores.values())
        weights = {path: config.data.sources[path] for path in scores}
        return sum(weight / sum(weights.values()) * scores[path][name] for path, weight in weights.items())

    result = {name: combined(name) for name in next(iter(scores.values()))}
    if "perplexity" in result:
        result["perplexity"] = _perplexity(result["loss"] or 0)
    return result | ({"sources": scores} if len(corpus.datasets) > 1 else {})


def score_model(source: Source, corpus: Corpus, config: Config) -> dict[str, Any]:
    """A policy's reference is the model that DPO or PPO started from, or else itself."""
    with open_machine(config) as machine:
        (mesh, layout, dtype, *_), base = machine, source
        mesh.on_all(lambda: source.verify(mesh.rank, mesh.world.size))
        if config.keeps_pretrained and isinstance(source, Native) and source.run_config.rlhf.method in ("dpo", "ppo"):
            base = source.base
            mesh.on_all(lambda: verify_base(source.base, source.manifest, mesh.rank, mesh.world.size))
        layers = layout.layers(mesh.pipeline.rank)
        part = build_part(
            config.replace({"rlhf.method": None}), mesh.device, dtype, layers=layers, tensor=mesh.tensor, fresh=False
        )
        load_weights(source, part)
        task = make_task(config, corpus, machine, base)
        task.equip(part.network)
        result = score(make_passes(part, layout, mesh, config, dtype), task, corpus, config)
        if result and corpus.kind == "pairs" and config.eval.beams:
            model = load(source, trust_code=True, device=mesh.device)
            model.network.config = config.model
            result |= bleu(model, corpus, config, mesh)
        overlong = mesh.on_first(lambda: report_overlong(config, corpus, ["valid"]))
    if not result:
        problem = (
            f"{'pair' if corpus.kind == 'pairs' else 'record'} that fits a row; raise data.seq_len"
            if overlong
            else "split; prepare it with --valid"
        )
        raise UserError(f"{', '.join(config.data.sources)} has no validation {problem}")
    return result | ({"overlong": overlong} if overlong else {})


@contextmanager
def _evaluating(passes: Passes, config: Config) -> Iterator[None]:
    """Training gets its own lengths and memory back afterwards."""
    network = passes.part.network
    before = network.config, network.memory, network.training
    # On a CPU a second graph, without gradients, would take longer to compile than it saves.
    eager = passes.mesh.device.type == "cpu" and network.compiled
    with torch.no_grad(), torch.compiler.set_stance("force_eager") if eager else nullcontext():
        network.config, network.memory = config.model, None
        network.eval()
        yield
    network.config, network.memory = before[:2]
    network.train(before[2])


def _score_split(
    passes: Passes, task: Task, split: Validation, streams: int, beat: Callable[[], None]
) -> dict[str, Any]:
    """The split's rows are the streams' first sequences, then their second ones, and so on."""
    mesh, size, network = passes.mesh, passes.evaluation_rows, passes.part.network
    abreast = size * mesh.data.size
    if task.whole_batches:
        abreast, size = task.config.train.batch, passes.layout.micro_batch * passes.layout.micro_batches
    totals = torch.zeros(3, dtype=torch.float64, device=mesh.device)
    for first in range(0, streams, abreast):
        own = share(range(first, min(first + abreast, streams)), mesh.data)
        if network.config.memory:
            network.memory = Memory(network.config, network.layers, size, passes.dtype, mesh.device)
        for offset in range(0, len(split), streams):
            batch = task.batch(split.rows(range(offset + own.start, offset + own.stop)), size)
            totals += torch.stack([total.double() for total in task.evaluate(batch, passes)])
            if network.memory:
                network.memory.advance(batch.inputs_BT.shape[1])
            beat()
    dist.all_reduce(totals, group=mesh.world.group)
    nats, (count, tokens) = float(totals[0]) / mesh.tensor.size, (int(total) // mesh.model.size for total in totals[1:])
    if task.objective:
        return {"loss": nats / count, **task.means(), "examples": count, "tokens": tokens}
    bits_per_byte = nats / math.log(2) / split.bytes if split.bytes else None
    return {
        "loss": nats / count,
        "perplexity": _perplexity(nats / count),
        "bits_per_byte": bits_per_byte,
        "tokens": count,
    }


def _perplexity(loss: float) -> float:
    return math.exp(loss) if loss < 700 else math.inf
