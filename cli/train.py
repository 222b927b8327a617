"""The `train` and `eval` commands."""

import shlex
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from ..configs import Config, UserError, config_from_dict, load_config, to_yaml
from ..configs.layout import check_layout, fewest_ranks
from ..parallel.job import find_job
from .arguments import ConfigArguments, ModelArgument, TrustFlag, split_arguments
from .output import JsonFlag, emit, print_table

Ranks = Annotated[
    int | None,
    typer.Option(
        min=1,
        help="Local processes to start. Default: one for each GPU, or the fewest that the layout needs.",
    ),
]


def train(
    arguments: ConfigArguments = None,
    ranks: Ranks = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show the config, layout and memory, and stop.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Train, or resume if run.dir holds a run. With no arguments, the demo preset."""
    config = load_config(*split_arguments(arguments))
    if dry_run:
        from ..train.dry_run import dry_run as describe

        result = describe(config, ranks)
        return emit(result, as_json) if as_json else _print_dry_run(result)

    from .. import launch
    from ..train import preflight
    from ..train import train as train_here
    from ..train.signals import signals_held

    if ranks:
        check_layout(config, ranks)
    config, _ = preflight.check_training(config)
    preflight.check_weights(config)
    if not ranks and launch.needs_srun():
        return launch.train_on_allocation(config, terminal=["--json"] * as_json)
    with signals_held():
        ranks = _ranks_to_start(config, ranks)
        result = launch.train_on_ranks(config, ranks) if ranks > 1 else train_here(config)
    if _is_first_rank():
        sample = None if as_json else result.pop("sample", None)
        emit(result, as_json)
        if sample:
            print(f"\n{sample.rstrip()}\n", flush=True)
            _suggest(config)


def evaluate(
    model: ModelArgument,
    overrides: Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", show_default=False)] = None,
    ranks: Ranks = None,
    tasks: Annotated[
        str | None, typer.Option(help="Instead, tasks of lm-evaluation-harness or YAML files: hellaswag,arc_easy.")
    ] = None,
    fewshot: Annotated[int | None, typer.Option(min=0, help="Solved examples before each question of a task.")] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Only this many questions of each task.")] = None,
    trust_code: TrustFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Score the validation split of data.path, by default the run's own, or benchmark tasks."""
    if tasks is not None:
        if overrides or (ranks or 1) > 1 or ((job := find_job()) and job.ranks > 1):
            raise UserError("--tasks scores the model as it is, in one process; leave out --ranks and KEY=VALUE")
        if not (names := [name.strip() for name in tasks.split(",") if name.strip()]):
            raise UserError("--tasks is empty; name some, such as hellaswag,arc_easy")
        from ..infer.harness import score_tasks

        return emit(score_tasks(model, names, fewshot=fewshot, limit=limit, trust_code=trust_code), as_json)
    if fewshot is not None or limit:
        raise UserError("--fewshot and --limit go with --tasks; to score part of a dataset, set eval.tokens")

    from .. import launch
    from ..train import evaluate as evaluate_here
    from ..train import preflight

    overrides = overrides or []
    source, _, config = preflight.check_evaluation(model, overrides, trust_code)
    model, ranks = source.name, _ranks_to_start(config, ranks)
    if ranks > 1:
        result = launch.evaluate_on_ranks(model, overrides, ranks, trust_code)
    else:
        result = evaluate_here(model, overrides, trust_code)
    if _is_first_rank():
        emit(result, as_json)


def _ranks_to_start(config: Config, asked: int | None) -> int:
    """1 means none: this process does the work, alone or as a rank of the job that it finds."""
    if job := find_job():
        if asked and asked != job.ranks:
            raise typer.BadParameter(f"this process is already one of {job.ranks} ranks", param_hint="--ranks")
        check_layout(config, job.ranks)
        return 1
    if asked:
        check_layout(config, asked)
        return asked
    from ..parallel.devices import gpu_count

    return gpu_count() or fewest_ranks(config)


def _is_first_rank() -> bool:
    return not ((job := find_job()) and job.rank)


def _print_dry_run(result: dict[str, Any]) -> None:
    print(to_yaml(config_from_dict(result["config"])))
    emit({name: result[name] for name in ("parameters", "tokens", "flops", "layout")}, as_json=False)
    print()
    print_table(
        {
            "stage": index,
            "layers": stage["layers"],
            "parameters/rank": stage["parameters_per_rank"],
            **{f"{part} GiB": round(size, 3) for part, size in stage["memory_gib"].items()},
        }
        for index, stage in enumerate(result["stages"])
    )
    if result["assumptions"]:
        print(f"\nThis assumes {'; '.join(result['assumptions'])}.")


def _suggest(config: Config) -> None:
    run, here = Path(config.run.dir), Path.cwd()
    run = shlex.quote(str(run.relative_to(here) if run.is_relative_to(here) else run))
    print(
        "What to try next:\n"
        f"  manyheads generate {run} --prompt 'class '\n"
        f"  tensorboard --logdir {run}\n"
        "  manyheads prepare my-texts/ --out datasets/mine\n"
        "  manyheads train decoder data.path=datasets/mine",
        file=sys.stderr,
    )
