"""Training beside Hugging Face's `Trainer`, the same Llama in a bare PyTorch loop, and litgpt.

    python benchmarks/training.py DATASET [KEY=VALUE ...] [--minutes 3 30] [--plot FILE.png]

First, tokens/s and peak memory on one Llama shape with AdamW, each run alone on the machine. Then, for each number
of minutes, every peer trains on as many tokens as it gets through in that time, at each batch and rate, and our
`decoder` defaults get a growing share of the time until they end as low as the best of them.

A run's time is its tokens over the speed that was measured for its batch, so start-up and compiling are left out
and shown apart, and the runs for loss may share the machine. Results are kept in a file, and a rerun goes on from it.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import torch
from torch.utils.benchmark import Timer
from training_peers import DEVICE

from manyheads.configs import Config, load_config
from manyheads.configs.arithmetic import flops_per_token
from manyheads.parallel.devices import choose_dtype
from manyheads.train.preflight import open_data

SHAPE = ["model.layers=4", "model.width=256", "model.heads=4", "data.seq_len=256"]
BRIEF = ["eval.tokens=256"]
PEERS = ["Trainer", "loop", "litgpt"]


class Result(NamedTuple):
    losses: list[float]
    valid_loss: float
    step_tokens: int
    parameters: int
    tokens_per_s: float
    """By the median step of the later half, when the compiler's processes have gone quiet."""
    until_first_step: float
    """Seconds from the command to the end of the first step, and so with any compiling."""
    memory_gib: float
    """Allocated at the peak on a GPU; on a CPU the process's peak resident set."""


class Bench:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.common = options, [*SHAPE, f"data.path={options.dataset}", *options.overrides]
        self.defaults = load_config("decoder", self.common)

    def run(self, who: str, preset: str, keys: list[str], threads: int | None = None) -> Result:
        """Each side reads the run from one of our configs, in a process of its own, and leaves a metrics.jsonl."""
        name, kept = " ".join([who, preset, *self.common, *keys]), self.options.results
        lines = kept.read_text().splitlines() if kept.exists() else []
        if found := dict(map(json.loads, lines)).get(name):
            return Result(*found)
        ours = ["-m", "manyheads", "train", "--ranks=1", "--json"]
        program = ours if who == "manyheads" else [str(Path(__file__).with_name("training_peers.py")), who]
        with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as output:
            command = [sys.executable, *program, preset, *self.common, *keys, "eval.every=0", "checkpoint.every=0"]
            environment = os.environ | ({"OMP_NUM_THREADS": str(threads)} if threads else {})
            started = time.time()
            child = subprocess.Popen([*command, f"run.dir={folder}"], stdout=output, stderr=output, env=environment)
            _, status, usage = os.wait4(child.pid, 0)
            output.seek(0)
            if status:
                sys.exit(output.read())
            end = json.loads([line for line in output if line.startswith("{")][-1])
            metrics = Path(folder, "metrics.jsonl")
            rows = list(map(json.loads, metrics.read_text().splitlines()))
            later = sum(row["seconds"] for row in rows[1:])
            result = Result(
                [round(row["loss"], 4) for row in rows],
                end["valid_loss"],
                rows[0]["tokens"],
                end["parameters"],
                rows[0]["tokens"] / statistics.median(row["seconds"] for row in rows[len(rows) // 2 :]),
                metrics.stat().st_mtime - started - later,
                rows[-1].get("memory_gib", usage.ru_maxrss / 2**20),
            )
        kept.parent.mkdir(parents=True, exist_ok=True)
        with kept.open("a") as file:
            file.write(json.dumps([name, result]) + "\n")
        return result

    def fastest(self, who: str, preset: str, batch: int) -> tuple[Result, list[str]]:
        """With the keys that make it so. Ours keeps its own micro-batch."""
        choices = [["train.compile=true"]]
        if who != "manyheads":
            sizes = sorted({min(size, batch) for size in self.options.micro_batches})
            pairs = itertools.product(self.options.compile, sizes)
            choices = [[f"train.compile={compiled}", f"train.micro_batch={size}"] for compiled, size in pairs]
        choices = [[*keys, f"train.batch={batch}"] for keys in choices]
        brief = [f"train.steps={self.options.speed_steps}", *BRIEF]
        return max(((self.run(who, preset, keys + brief), keys) for keys in choices), key=lambda x: x[0].tokens_per_s)

    def speed(self) -> None:
        everyone = "manyheads", *self.options.peers
        best = {who: self.fastest(who, "llama", self.options.speed_batch)[1] for who in everyone}
        # In turns, since a machine's speed drifts, and now with warm caches.
        turns = [
            {
                who: self.run(who, "llama", [*keys, f"train.steps={self.options.speed_steps + turn}", *BRIEF])
                for who, keys in best.items()
            }
            for turn in range(1, 1 + self.options.turns)
        ]
        results = {}
        for who, keys in best.items():
            results[who] = sorted((turn[who] for turn in turns), key=lambda run: run.tokens_per_s)[len(turns) // 2]
            print(
                f"{who:9} {results[who].tokens_per_s:9,.0f} tokens/s, {results[who].memory_gib:.2f} GiB, first step "
                f"after {results[who].until_first_step:.1f} s, {results[who].parameters:,} parameters: {' '.join(keys)}"
            )
        ours, peer = results.pop("manyheads"), max(results.values(), key=lambda result: result.tokens_per_s)
        print(f"=> {ours.tokens_per_s / peer.tokens_per_s:.2f} x the best peer's tokens/s (target 1.25)")
        print(f"=> {ours.memory_gib / peer.memory_gib:.2f} x its memory (target: below 1; on a GPU, 0.7)")
        config, _ = open_data(load_config("llama", self.common))
        rate = matrix_rate(config)
        ceiling = rate / flops_per_token(config.model, config.data.seq_len)
        print(f"=> {ours.tokens_per_s / ceiling:.0%} of the ceiling of {rate / 1e9:,.0f} GFLOP/s (or, on a CPU, 90%)")

    def train_for(self, seconds: float, who: str, batch: int, *more: str) -> Result:
        preset = "decoder" if who == "manyheads" else "llama"
        timed, keys = self.fastest(who, preset, batch)
        steps = int(seconds * timed.tokens_per_s / timed.step_tokens)
        result = self.run(who, preset, [*keys, *more, f"train.steps={steps}", "eval.tokens=200k"], self.options.threads)
        print(
            f"{who:9} {seconds:5.0f} s, batch {batch}, {timed.tokens_per_s:,.0f} tokens/s, {steps:,} steps: "
            f"validation loss {result.valid_loss:.4f} {' '.join(more)}"
        )
        return result._replace(tokens_per_s=timed.tokens_per_s)

    def time_to_loss(self, minutes: float) -> dict[str, Result]:
        """Each peer's best run, and our last."""
        options, curves = self.options, {}
        for who in options.peers:
            settings = itertools.product(options.batches, options.rates)
            runs = [self.train_for(60 * minutes, who, batch, f"optim.lr={rate}") for batch, rate in settings]
            curves[who] = min(runs, key=lambda result: result.valid_loss)
        goal = min(result.valid_loss for result in curves.values())
        for share in options.shares:
            curves["manyheads"] = self.train_for(60 * minutes * share, "manyheads", self.defaults.train.batch)
            if curves["manyheads"].valid_loss <= goal:
                print(f"=> the best peer's loss in {share} of its time (target: 0.25 if short, 0.5 if long)")
                return curves
        print(f"=> the best peer's loss was not reached in {max(options.shares)} of its time")
        return curves


def matrix_rate(config: Config) -> float:
    """FLOP/s of a large product in the runs' precision, at its best."""
    size = 8192 if DEVICE.type == "cuda" else 2048
    x = torch.randn(size, size, device=DEVICE, dtype=choose_dtype(config.train.precision, DEVICE))
    timer = Timer("torch.mm(x, x.T, out=y)", globals={"x": x, "y": x.clone()}, num_threads=torch.get_num_threads())
    return 2 * size**3 / min(timer.blocked_autorange(min_run_time=2).times)


def draw(panels: dict[float, dict[str, Result]], path: Path) -> None:
    import numpy as np
    from matplotlib.figure import Figure

    figure = Figure(figsize=(4.6 * len(panels), 3.6), layout="constrained")
    for axes, (minutes, curves) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        for who, result in curves.items():
            color, span = f"C{['manyheads', *PEERS].index(who)}", max(1, len(result.losses) // 15)
            times = np.arange(1, len(result.losses) + 1) * result.step_tokens / result.tokens_per_s / 60
            smooth = [np.convolve(values, np.ones(span) / span, "valid") for values in (times, result.losses)]
            axes.plot(*smooth, color=color, linewidth=1.2, label=f"{who}: {result.valid_loss:.3f}")
            axes.plot(times[-1], result.valid_loss, "o", color=color)
        lowest = min(min(result.valid_loss, statistics.mean(result.losses[-20:])) for result in curves.values())
        axes.set(xlabel="minutes of training", ylabel="training loss (nats)", ylim=(lowest - 0.1, lowest + 1.6))
        axes.set_title(f"{minutes:g} minutes for each peer", fontsize=10)
        axes.legend(title="final validation loss (dot)")
    figure.savefig(path, dpi=130)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset")
    parser.add_argument("overrides", nargs="*", help="for all sides, such as another shape")
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS)
    parser.add_argument("--minutes", type=float, nargs="*", default=[3], help="of a peer's runs; none for speed only")
    parser.add_argument("--batches", type=int, nargs="+", default=[4, 8, 16], help="to try for the peers")
    parser.add_argument("--rates", type=float, nargs="+", default=[5e-4, 1e-3, 2e-3], help="to try for the peers")
    parser.add_argument("--micro-batches", type=int, nargs="+", default=[4, 8, 16], help="to try for the peers")
    parser.add_argument("--compile", nargs="+", default=["true", "false"], help="to try for the peers")
    parser.add_argument("--shares", type=float, nargs="+", default=[0.2, 0.25, 0.33, 0.5, 1], help="of that time")
    parser.add_argument("--speed-batch", type=int, default=16)
    parser.add_argument("--speed-steps", type=int, default=30)
    parser.add_argument("--turns", type=int, default=3, help="of the speeds, whose median counts")
    parser.add_argument("--threads", type=int, help="of the runs for loss")
    parser.add_argument("--results", type=Path, default=Path("build/training.jsonl"), help="delete it to start anew")
    parser.add_argument("--plot", type=Path)
    bench = Bench(parser.parse_intermixed_args())
    sys.stdout.reconfigure(line_buffering=True)
    bench.speed()
    panels = {minutes: bench.time_to_loss(minutes) for minutes in bench.options.minutes}
    if bench.options.plot:
        draw(panels, bench.options.plot)
