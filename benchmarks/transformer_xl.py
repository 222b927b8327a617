"""Transformer-XL: training beside the plain formulation, evaluation beside a sliding window, and what memory gains.

python benchmarks/transformer_xl.py train|evaluate [KEY=VALUE ...]
python benchmarks/transformer_xl.py memory DATASET FOLDER [KEY=VALUE ...]    # draws FOLDER/memory.png
"""

import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from manyheads.configs import Config, ModelConfig, load_config
from manyheads.configs.derive import for_evaluation
from manyheads.model import Batch, Memory
from manyheads.model.positions import distance_waves
from manyheads.parallel.devices import choose_dtype, claim_device
from manyheads.parallel.job import Job
from manyheads.parallel.part import build_part
from manyheads.train import evaluate, train
from manyheads.train.machine import open_machine
from manyheads.train.resume import Start
from manyheads.train.state import RunState
from manyheads.train.task import Task
from manyheads.train.trainer import Trainer

DEVICE = claim_device(Job())
SMALL = [
    *("model.layers=4", "model.width=128", "model.heads=4", "model.memory=32", "data.seq_len=32"),
    *("model.adaptive_cutoffs=1000,6000", "model.adaptive_shrink=2", "train.batch=32", "train.tokens=2M"),
    *("eval.every=0", "eval.tokens=100k"),
]


def seconds(function: Callable[[], object], warm: int, repeats: int) -> float:
    times = []
    for _ in range(warm + repeats):
        started = time.perf_counter()
        function()
        getattr(torch, DEVICE.type).synchronize()
        times.append(time.perf_counter() - started)
    return statistics.median(times[warm:])


class PlainLayer(nn.Module):
    """Time first; all scores by einsum, and those of the distances shifted by padding (the paper's appendix B)."""

    def __init__(self, model: ModelConfig) -> None:
        super().__init__()
        width, self.split, self.dropout = model.width, (model.heads, model.head_size), model.dropout
        inner = model.heads * model.head_size
        self.q, self.kv, self.r = (nn.Linear(width, n * inner, bias=False) for n in (1, 2, 1))
        self.out, self.norms = nn.Linear(inner, width, bias=False), nn.ModuleList(nn.LayerNorm(width) for _ in "12")
        up, down = nn.Linear(width, model.ffn_width), nn.Linear(model.ffn_width, width)
        self.ffn = nn.Sequential(up, nn.ReLU(), nn.Dropout(model.ffn_dropout), down)

    def forward(self, x: Tensor, memory: Tensor, waves: Tensor, biases: Tensor, later: Tensor) -> Tensor:
        q, r = self.q(x).unflatten(-1, self.split), self.r(waves).unflatten(-1, self.split)
        k, v = self.kv(torch.cat([memory, x])).unflatten(-1, (2, *self.split)).unbind(2)
        content = torch.einsum("tbhe,sbhe->bhts", q + biases[0], k)
        padded = F.pad(torch.einsum("tbhe,she->bhts", q + biases[1], r), (1, 0))
        shifted = padded.flatten(2)[..., len(x) :].view_as(content)
        weights = ((content + shifted) * self.split[1] ** -0.5).masked_fill(later, -torch.inf).softmax(-1)
        y = self.out(torch.einsum("bhts,sbhe->tbhe", weights, v).flatten(2))
        x = self.norms[0](x + F.dropout(y, self.dropout))
        return self.norms[1](x + F.dropout(self.ffn(x), self.dropout))


def plain_step(config: Config, tokens: Tensor, dtype: torch.dtype, rows: int, compiled: bool) -> Callable[[], None]:
    """With weights in `dtype` and no master copy, which if anything flatters it."""
    model, length = config.model, config.data.seq_len
    layers = nn.ModuleList(PlainLayer(model) for _ in range(model.layers)).to(DEVICE, dtype)
    shapes = (model.vocab_size, model.width), (2, model.heads, model.head_size)
    table, biases = (nn.Parameter(0.02 * torch.randn(shape, device=DEVICE, dtype=dtype)) for shape in shapes)
    weights = [table, biases, *layers.parameters()]
    optimizer = torch.optim.Adam(weights, config.optim.lr, fused=True)
    memories = torch.zeros(model.layers, model.memory, len(tokens), model.width, device=DEVICE, dtype=dtype)
    waves = distance_waves(model.memory + length, model.width, None, DEVICE)[:-1].to(dtype)
    later = torch.ones(length, len(waves), dtype=torch.bool, device=DEVICE).triu(model.memory + 1)
    for layer in layers if compiled else ():
        layer.compile(options={"fallback_random": DEVICE.type == "cpu"})

    def step() -> None:
        for ids, own in zip(tokens.T.split(rows, 1), memories.split(rows, 2), strict=True):
            x = F.dropout(F.embedding(ids[:-1], table) * model.width**0.5, model.dropout)
            for layer, memory in zip(layers, own, strict=True):
                past = memory.clone()
                memory.copy_(torch.cat([past, x.detach()])[-model.memory :])
                x = layer(x, past, waves, biases, later)
            F.cross_entropy((x @ table.T).float().flatten(0, 1), ids[1:].flatten()).backward()
        nn.utils.clip_grad_norm_(weights, config.optim.clip)
        optimizer.step()
        optimizer.zero_grad()

    return step


def training(*overrides: str) -> None:
    config = load_config("transformer-xl", ["train.compile=true", *overrides])
    tokens = torch.randint(config.model.vocab_size, (config.train.batch, config.data.seq_len + 1), device=DEVICE)
    count = tokens[:, 1:].numel()
    with open_machine(config) as machine:
        task = Task(config, SimpleNamespace(kind="text"), machine, None)
        trainer, rows = Trainer(config, machine, task, Start(RunState())), machine.layout.micro_batch
        assert rows * machine.layout.micro_batches == len(tokens), "choose a batch that the micro-batch divides"
        batch = Batch(tokens[:, :-1], tokens[:, 1:], rows_B=torch.arange(len(tokens)))
        ours = seconds(lambda: trainer.step(1, batch, 1e-4), 2, 5)
    print(f"{machine}\nmanyheads        {count / ours:9,.0f} tokens/s")
    for label, compiled in ("plain", False), ("plain, compiled", True):
        plain = seconds(plain_step(config, tokens, machine.dtype, rows, compiled), 1, 4)
        print(f"{label:16} {count / plain:9,.0f} tokens/s: ours is {plain / ours:.2f} x (target 1.3, GPU 2)")


@torch.no_grad()
def evaluation(*overrides: str) -> None:
    """A sliding window runs the same network over a whole window, to score its last token."""
    config = for_evaluation(load_config("transformer-xl", ["eval.memory=3800", *overrides]))
    model, dtype = config.model, choose_dtype(config.train.precision, DEVICE)
    network = build_part(config, DEVICE, dtype).network.eval()
    window, sequence = (torch.randint(256, (1, n), device=DEVICE) for n in (model.memory, config.data.seq_len))
    sliding = seconds(lambda: network(Batch(window, window)), 1, 3)
    network.memory = Memory(model, network.layers, 1, dtype, DEVICE)
    network.memory.advance(model.memory)
    batch = Batch(sequence, sequence, rows_B=torch.zeros(1, dtype=torch.long, device=DEVICE))
    recurrent = seconds(lambda: network(batch), 1, 3) / sequence.numel()
    print(f"attention length {model.memory:,}: {1000 * sliding:,.0f} ms a token with a sliding window,")
    print(f"{1000 * recurrent:.3f} ms with memory: {sliding / recurrent:,.0f} x as fast (target 1,800)")


def memory_gain(dataset: str, folder: str, *overrides: str) -> None:
    from matplotlib.figure import Figure

    runs = {name: Path(folder, name) for name in ("memory", "none")}
    keys = [*SMALL, f"data.path={dataset}", *overrides]
    config = load_config("transformer-xl", [*keys, f"run.dir={runs['memory']}"])
    train(config)
    train(load_config("transformer-xl", [*keys, f"run.dir={runs['none']}", "model.memory=0"]))
    without = evaluate(runs["none"], ["eval.tokens=100k"])["perplexity"]
    lengths = [config.model.memory * factor // 2 for factor in (1, 2, 4, 8, 16, 32)]
    curve = [evaluate(runs["memory"], [f"eval.memory={n}", "eval.tokens=100k"])["perplexity"] for n in lengths]
    print(
        f"perplexity without memory {without:.1f}; with",
        *(f"{n}: {p:.1f};" for n, p in zip(lengths, curve, strict=True)),
    )

    figure = Figure(figsize=(5.6, 3.4), layout="constrained")
    axes = figure.subplots()
    axes.axhline(without, color="C1", label=f"trained without memory, in sequences of {config.data.seq_len}")
    axes.plot(lengths, curve, "o-", label=f"trained with a memory of {config.model.memory}")
    axes.set(xscale="log", xlabel="attention length at evaluation", ylabel="validation perplexity")
    axes.set_xticks(lengths, lengths)
    axes.minorticks_off()
    axes.legend()
    figure.savefig(Path(folder, "memory.png"), dpi=130)


if __name__ == "__main__":
    {"train": training, "evaluate": evaluation, "memory": memory_gain}[sys.argv[1]](*sys.argv[2:])
