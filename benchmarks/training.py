"""Training speed beside Hugging Face's `Trainer`: tokens/s on one Llama shape, and time to the same loss.

    python benchmarks/training.py DATASET [--only speed|loss] [--plot FILE.png] [KEY=VALUE ...]

Both sides get the same shape, rows, precision and cores, each run in a process of its own. Times are those
of the training steps. The first step, which holds the compilation, and the start-up before it are shown apart.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

SHAPE = ["model.layers=4", "model.width=256", "model.heads=4", "data.seq_len=256"]
SPEED_TARGET, TIME_TARGET = 1.25, 4


class Result(NamedTuple):
    losses: list[float]
    step_seconds: list[float]
    valid_loss: float
    step_tokens: int
    parameters: int
    wall_seconds: float

    @property
    def seconds(self) -> float:
        return sum(self.step_seconds[1:]) + statistics.median(self.step_seconds)

    @property
    def tokens_per_s(self) -> float:
        return self.step_tokens / statistics.median(self.step_seconds[2:])

    def __str__(self) -> str:
        return (
            f"{self.parameters:,} parameters, {len(self.losses)} steps, {self.tokens_per_s:,.0f} tokens/s, "
            f"valid loss {self.valid_loss:.3f} in {self.seconds:.1f} s (first step {self.step_seconds[0]:.1f} s; "
            f"start-up, evaluation and exit {self.wall_seconds - sum(self.step_seconds):.1f} s)"
        )


def run(who: str, preset: str, keys: list[str], label: str) -> Result:
    """Either side reads the run from one of our configs and leaves a metrics.jsonl."""
    program = ["-m", "manyheads", "train", "--ranks=1", "--json"]
    if who == "Trainer":
        program = [str(Path(__file__).with_name("training_peer.py"))]
    with tempfile.TemporaryDirectory() as folder:
        quiet = ["eval.every=0", "checkpoint.every=0", f"run.dir={folder}"]
        started = time.perf_counter()
        done = subprocess.run([sys.executable, *program, preset, *keys, *quiet], capture_output=True, text=True)
        wall = time.perf_counter() - started
        if done.returncode:
            sys.exit(done.stderr)
        rows: list[Any] = [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]
    end = json.loads(done.stdout.splitlines()[-1])
    losses, seconds = ([row[name] for row in rows] for name in ("loss", "seconds"))
    result = Result(losses, seconds, end["valid_loss"], rows[0]["tokens"], end["parameters"], wall)
    print(f"{who:9} {label}: {result}", flush=True)
    return result


def speed(keys: list[str], batch: int, micro_batches: list[int], steps: int) -> None:
    keys = [*keys, f"train.batch={batch}", f"train.steps={steps}", "eval.tokens=2048"]
    ours = run("manyheads", "llama", [*keys, "train.compile=true"], "compiled")
    peers = [
        run("Trainer", "llama", [*keys, f"train.compile={compiled}", f"train.micro_batch={micro_batch}"], label)
        for compiled in (False, True)
        for micro_batch in micro_batches
        for label in [f"{'compiled' if compiled else 'eager'}, micro-batch {micro_batch}"]
    ]
    ratio = ours.tokens_per_s / max(peer.tokens_per_s for peer in peers)
    print(f"=> {ratio:.2f} x the tokens/s of Trainer at its best (target {SPEED_TARGET})")


def time_to_loss(keys: list[str], batch: int, rates: list[float], steps: int, plot: Path | None) -> None:
    """Trainer's rate is swept. We keep our defaults, in runs of growing length, until one ends as low."""
    keys = [*keys, f"train.batch={batch}", "train.compile=true"]
    peers = [run("Trainer", "llama", [*keys, f"train.steps={steps}", f"optim.lr={lr}"], f"lr {lr}") for lr in rates]
    peer = min(peers, key=lambda result: result.valid_loss)
    for share in 0.25, 0.3, 0.35, 0.4, 0.5, 0.6, 0.8, 1:
        ours = run("manyheads", "decoder", [*keys, f"train.steps={round(share * steps)}"], "defaults")
        if ours.valid_loss <= peer.valid_loss:
            print(f"=> Trainer's best loss {peer.seconds / ours.seconds:.2f} x as soon (target {TIME_TARGET})")
            break
    else:
        print("=> Trainer's best loss was not reached in as many steps")
    if plot:
        draw({"manyheads, decoder defaults": ours, "Trainer, Llama at its best rate": peer}, plot)


def draw(results: dict[str, Result], path: Path) -> None:
    import numpy as np
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 3.6), layout="constrained")
    axes = figure.subplots()
    for label, result in results.items():
        times = np.cumsum([statistics.median(result.step_seconds), *result.step_seconds[1:]])
        smooth = np.ones(9) / 9
        (line,) = axes.plot(times[4:-4], np.convolve(result.losses, smooth, "valid"), label=label, linewidth=1.2)
        axes.plot(times[-1], result.valid_loss, "o", color=line.get_color())
        axes.annotate(f"{result.valid_loss:.3f}", (times[-1], result.valid_loss), (-12, 8), textcoords="offset points")
    axes.set(xlabel="seconds of training", ylabel="loss (nats)")
    axes.set_title("Training loss over 9 steps, and the final validation loss", fontsize=10)
    axes.legend()
    figure.savefig(path, dpi=130)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset")
    parser.add_argument("overrides", nargs="*", help="for both sides, such as another shape")
    parser.add_argument("--only", choices=["speed", "loss"])
    parser.add_argument("--speed-batch", type=int, default=32)
    parser.add_argument("--speed-steps", type=int, default=12)
    parser.add_argument("--micro-batches", type=int, nargs="+", default=[8, 32], help="to try for Trainer")
    parser.add_argument("--loss-batch", type=int, default=8)
    parser.add_argument("--loss-steps", type=int, default=300, help="of Trainer's runs")
    parser.add_argument("--rates", type=float, nargs="+", default=[5e-4, 1e-3, 2e-3], help="to try for Trainer")
    parser.add_argument("--plot", type=Path)
    options = parser.parse_intermixed_args()
    common = [*SHAPE, f"data.path={options.dataset}", *options.overrides]
    if options.only != "loss":
        speed(common, options.speed_batch, options.micro_batches, options.speed_steps)
    if options.only != "speed":
        time_to_loss([*common, "eval.tokens=100k"], options.loss_batch, options.rates, options.loss_steps, options.plot)
