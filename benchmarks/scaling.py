"""The measurements of docs/scaling.md.

    python benchmarks/scaling.py sweep DATASET FOLDER [--plot FILE.png]    a sweep, its prediction, and branching
    python benchmarks/scaling.py rates DATASET FOLDER                      the best learning rate at each width
    python benchmarks/scaling.py fit [CHINCHILLA.csv]                      the published fit, and the intervals
    python benchmarks/scaling.py memory DATASET                            the memory model against measured peaks
    python benchmarks/scaling.py speeds                                    the planner against published speeds

`sweep` and `rates` take KEY=VALUE overrides, and carry on in FOLDER if they were stopped. Their DATASET is

    manyheads prepare novels/train-*.jsonl.xz --valid novels/valid.jsonl.xz --vocab-size 512 --out DATASET
"""

import argparse
import math
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from manyheads.configs import load_config
from manyheads.launch import train_on_ranks
from manyheads.launch.local import run_ranks
from manyheads.scaling import fit, plan, sweep
from manyheads.scaling.analysis import DRAWS
from manyheads.scaling.law import Cost, Law, Problem, interval

TESTS = Path(__file__).parents[1] / "tests"
sys.path += [str(TESTS), str(TESTS / "scaling")]

KEYS = ["data.seq_len=64", "eval.tokens=100k", "eval.every=0", "train.compile=false", "log.seconds=60"]


def real_sweep(options: argparse.Namespace) -> None:
    folder, keys = options.folder.absolute(), [*KEYS, f"data.path={options.dataset}", *options.overrides]
    budgets, started = [options.largest / 2**halvings for halvings in range(5)], time.perf_counter()
    study = sweep("decoder", keys, out=folder / "sweep", budgets=budgets, ratio=options.ratio, count=options.count)
    print(f"{study['finished']} of {len(study['runs'])} runs finished in {time.perf_counter() - started:.0f} s")
    print(f"branching took {study['flops'] / study['flops_without_branching']:.1%} of the FLOPs of separate runs")

    result = fit(folder / "sweep", [f"run.dir={folder / 'larger'}"], budget=4 * options.largest)
    print(" ".join(f"{name}={result[name]:.4g}" for name in Law._fields))
    if options.plot:
        shutil.copy(result["files"]["plot"], options.plot)
    best = result["recommended"]
    loss, (low, high) = train_on_ranks(load_config(best["config"]), 1)["valid_loss"], best["intervals"]["loss"]
    print(
        f"at {best['flops']:.2g} FLOPs, {best['parameters']:,} parameters on {best['tokens']:,} tokens: predicted "
        f"{best['loss']:.4f} ({low:.4f} to {high:.4f}), measured {loss:.4f}, off by {best['loss'] / loss - 1:+.2%}"
    )

    sizes = [row["parameters"] for row in study["runs"]]
    chain = [row for row in study["runs"] if row["parameters"] == max(sizes, key=sizes.count)]
    share = sum(row["cost"] for row in chain) / sum(row["flops"] for row in chain)
    print(f"{chain[0]['parameters']:,} parameters at {len(chain)} budgets: {share:.1%} of the FLOPs of separate runs")
    branch = chain[len(chain) // 2]
    alone = load_config(folder / "sweep" / branch["run"], ["run.branch_from=", f"run.dir={folder / 'separate'}"])
    print(f"at {branch['budget']:.3g}: branch {branch['loss']!r}, separate {train_on_ranks(alone, 1)['valid_loss']!r}")
    print(f"all in {time.perf_counter() - started:.0f} s")


def rates(options: argparse.Namespace) -> None:
    """Each width at its default rate times powers of 2. The minimum is a parabola's, through the best three."""
    keys = [*KEYS, "eval.tokens=30k", "model.layers=2", "train.batch=16", f"train.steps={options.steps}"]
    keys += [f"data.path={options.dataset}", *options.overrides]
    powers, arms = range(-options.reach, options.reach + 1), {}
    for width in options.widths:
        shape = [f"model.width={width}", f"model.heads={max(1, width // 32)}"]
        default = load_config("decoder", [*keys, *shape]).optim.lr
        arms |= {f"{width} x {2.0**power:g}": [*shape, f"optim.lr={default * 2.0**power}"] for power in powers}
    started = time.perf_counter()
    # A sweep always has a baseline, so one of the arms is it.
    first = next(iter(arms))
    runs = sweep("decoder", keys, out=options.folder, arms={"baseline": arms.pop(first), **arms})["runs"]
    print(f"width  default  best/default  losses at {', '.join(f'{2.0**power:g}' for power in powers)} times it")
    for index, width in enumerate(options.widths):
        rows = runs[index * len(powers) :][: len(powers)]
        losses = [row["loss"] or math.inf for row in rows]
        best, factor = int(np.argmin(losses)), "at the edge"
        if 0 < best < len(losses) - 1:
            before, at, after = np.minimum(losses[best - 1 : best + 2], 1e3)
            factor = f"{2 ** (powers[best] + (before - after) / (2 * (before + after - 2 * at))):.2f}"
        print(f"{width:<6} {rows[options.reach]['lr']:<8.3g} {factor:<13}", *(f"{loss:.4f}" for loss in losses))
    print(f"in {time.perf_counter() - started:.0f} s")


def fits(options: argparse.Namespace) -> None:
    if options.table:
        with tempfile.TemporaryDirectory() as folder:
            print(f"the command takes {_timed('fit', options.table, '--drop-highest', 5, '--out', folder):.2f} s")
            result = fit(options.table, drop_highest=5, out=folder)
        print(" ".join(f"{name}={result[name]:.9g}" for name in (*Law._fields, "objective")))

    truth, rng = Law(1.7, 400, 2000, 0.34, 0.37), np.random.default_rng(0)
    for budgets, sizes, noise in (3, 5, 0.005), (6, 8, 0.01):
        flops = np.repeat(np.geomspace(1e18, 1e21, budgets), sizes)
        parameters = np.sqrt(flops / 120) * np.tile(np.geomspace(0.25, 4, sizes), budgets)
        tokens, covered = flops / (6 * parameters), []
        for _ in range(options.tables):
            loss = truth.loss(parameters, tokens) * np.exp(noise * rng.standard_normal(len(flops)))
            draws = Problem(parameters, tokens, loss).bootstrap(DRAWS, rng)
            pairs = zip(*([*law, law.best_loss(1e22, Cost())] for law in (truth, draws)), strict=True)
            covered.append([interval(drawn)[0] <= true <= interval(drawn)[1] for true, drawn in pairs])
        shares = zip((*Law._fields, "loss at 10 times"), np.mean(covered, 0), strict=True)
        print(f"{len(flops)} runs, {noise:.1%} noise:", ", ".join(f"{name} {share:.1%}" for name, share in shares))


def memory(options: argparse.Namespace) -> None:
    import peaks

    with tempfile.TemporaryDirectory() as folder:
        for ranks in options.ranks:
            configs = [peaks.configure(layout, options.dataset, folder) for layout in peaks.LAYOUTS[ranks]]
            for layout, stages in zip(
                peaks.LAYOUTS[ranks], run_ranks("peaks:measure_each", [configs], ranks), strict=True
            ):
                cells = (f"{measured / 2**20:.1f} MiB {model / measured - 1:+.1%}" for measured, model in stages)
                print(f"{ranks} ranks, {layout}: {', '.join(cells)}")


def speeds(_: argparse.Namespace) -> None:
    import published

    def best(config: str, gpus: int) -> dict[str, Any]:
        name, *overrides = config.split()
        return plan(load_config(name, overrides), gpus)["layouts"][0]

    for who, config, gpus, speed in published.SPEEDS:
        ours = best(config, gpus)["tokens_per_s"] / gpus
        print(f"{who}: published {speed:,}, planned {ours:,.0f}, {ours / speed - 1:+.1%}")
    for config, gpus in published.MEGATRON_RUNS:
        print(f"{config} on {gpus} GPUs: MFU {best(config, gpus)['mfu']:.1%}")
    for name in "llama-70b", "llama-8b", "gpt2":
        print(f"plan {name} --gpus 4096 takes {_timed('plan', name, '--gpus', 4096):.2f} s")


def _timed(*arguments: object) -> float:
    started = time.perf_counter()
    subprocess.run([sys.executable, "-P", "-m", "manyheads", *map(str, arguments)], check=True, capture_output=True)
    return time.perf_counter() - started


def main() -> None:
    commands = {"sweep": real_sweep, "rates": rates, "fit": fits, "memory": memory, "speeds": speeds}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    choices = parser.add_subparsers(dest="command", required=True)
    parsers = {name: choices.add_parser(name) for name in commands}
    for name in "sweep", "rates", "memory":
        parsers[name].add_argument("dataset")
    for name in "sweep", "rates":
        parsers[name].add_argument("folder", type=Path)
        parsers[name].add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parsers["sweep"].add_argument("--largest", type=float, default=2e12, help="the last of five doubling budgets")
    parsers["sweep"].add_argument("--ratio", type=float, default=20)
    parsers["sweep"].add_argument("--count", type=int, default=5)
    parsers["sweep"].add_argument("--plot", type=Path)
    parsers["rates"].add_argument("--widths", type=int, nargs="+", default=[32, 64, 128, 256])
    parsers["rates"].add_argument("--steps", type=int, default=400)
    parsers["rates"].add_argument("--reach", type=int, default=2, help="doublings on each side of the default")
    parsers["fit"].add_argument("table", nargs="?")
    parsers["fit"].add_argument("--tables", type=int, default=200, help="synthetic tables of each kind")
    parsers["memory"].add_argument("--ranks", type=int, nargs="+", default=[1, 2, 4], choices=[1, 2, 4])
    options = parser.parse_args()
    commands[options.command](options)


if __name__ == "__main__":
    main()
