"""One stretch of a run, from taking its directory to giving it back: everything around the loop."""

import logging
import shlex
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from ..checkpoint import store
from ..checkpoint.trust import remember_plugins
from ..configs import Config, Interrupted, config_from_dict
from ..data import Corpus, prefetch
from ..infer import load
from ..model import Batch, Network
from . import continuity, lease, pretrained, rundir
from .checkpoints import Checkpoints
from .evaluation import score
from .loop import loop
from .machine import Machine, open_machine
from .metrics import Metrics
from .progress import Progress
from .records import report_overlong
from .report import Report, sources, valid_figures
from .resume import Start, find_start
from .schedule import last_step_before_decay
from .state import RunState
from .task import share
from .tasks import make_task
from .trainer import Trainer
from .versions import record_versions
from .watchdog import watch

log = logging.getLogger("manyheads")

_SMALL_DATASET = 100_000_000


def carry_on(config: Config, corpus: Corpus, stop: threading.Event) -> dict[str, Any]:
    run, parameters = Path(config.run.dir), Network(config.model).parameter_count()
    with open_machine(config) as machine, ExitStack() as stack:
        mesh = machine.mesh
        mesh.on_first(lambda: run.mkdir(parents=True, exist_ok=True) or stack.enter_context(lease.hold(run)))
        beat = stack.enter_context(watch(run, mesh, config.parallel.timeout))
        start = find_start(config, corpus, mesh)
        state = start.state
        if start.resumed and start.checkpoint:
            # Another job may have saved since this one was checked.
            config = continuity.as_rerun(config, corpus, start.checkpoint[1])
        if state.step < config.train.last_step:
            mesh.on_first(lambda: _verify_small_datasets(corpus))
            with _quiet_if_stopped_early(state, stop):
                _train(config, corpus, machine, start, parameters, stop, beat)
        elif mesh.rank == 0:
            why = "has already finished" if state.step >= config.train.steps else "has already reached train.stop_at"
            log.warning("%s %s, at step %d; there is nothing to do", run, why, state.step)

    result = {"run": str(run), "step": state.step, "tokens": state.tokens, "parameters": parameters}
    result |= {"valid_loss": None} | valid_figures(state.validation)
    result["skipped_steps"] = state.skipped
    if config.data.mix:
        result["sources"] = sources(state, state.batches(config, corpus))
    if config.eval.prompt and mesh.rank == 0 and state.step >= config.train.steps:
        result["sample"] = config.eval.prompt + load(run, trust_code=True).generate(config.eval.prompt, 120)
    return result


def _train(
    config: Config,
    corpus: Corpus,
    machine: Machine,
    start: Start,
    parameters: int,
    stop: threading.Event,
    beat: Callable[[], None],
) -> None:
    run, state, (mesh, layout, *_) = Path(config.run.dir), start.state, machine
    with ExitStack() as stack:
        metrics = progress = None
        if mesh.rank == 0:
            rundir.write_config(config)
            rundir.update_record(run, ending=None)
            store.remove_partials(run)
            remember_plugins(config)
            metrics = stack.enter_context(closing(Metrics(run, state.log_sizes)))
            progress = stack.enter_context(closing(Progress(run, config.train.last_step, config.log.seconds)))
            _announce(config, machine, start, parameters)
            if not start.checkpoint:
                pretrained.announce(start.pretrained, config, corpus)
            report_overlong(config, corpus, ["train", "valid"])
            record_versions(run, config, state.step)

        task, batches = make_task(config, corpus, machine, start.pretrained), state.batches(config, corpus)
        rows = share(range(config.train.batch), mesh.data)

        def fetch(step: int) -> Batch:
            return task.batch(batches.rows(state.batch_index(step), rows), layout.micro_batch * layout.micro_batches)

        stream = stack.enter_context(prefetch(fetch, range(state.step + 1, config.train.last_step + 1)))
        trainer = Trainer(config, machine, task, start)
        beat()
        if start.checkpoint or start.pretrained:
            trainer.load(start, corpus.tokenizer)
        beat()

        checkpoints = Checkpoints(config, corpus, batches, trainer, metrics, start.base)
        report = Report(config, batches, trainer, (metrics, progress) if metrics and progress else None)
        validate = partial(score, trainer.passes, task, corpus, config, beat)
        ending = loop(config, state, trainer, stream, validate, checkpoints, report, stop, beat)
        if not state.guard.bad_steps:
            checkpoints.prune()
        checkpoints.close()
        trainer.zero.close()

        if progress:
            rundir.update_record(run, ending=ending)
            progress.record(f"{ending} at step {state.step:,}")
        mesh.gather(None)
        if ending == "diverged":
            raise checkpoints.divergence(state)
        if ending == "interrupted":
            raise Interrupted(f"saved at step {state.step:,} and stopped; the same command carries on from there")


@contextmanager
def _quiet_if_stopped_early(state: RunState, stop: threading.Event) -> Iterator[None]:
    """Ctrl-C also kills the compiler, which fails the first step. There is nothing to save yet."""
    first = state.step
    try:
        yield
    except Exception:
        if stop.is_set() and state.step == first:
            raise Interrupted(f"stopped before step {first + 1:,}; the same command carries on from there") from None
        raise


def _verify_small_datasets(corpus: Corpus) -> None:
    """Every row is checked as it is read. Where it takes only a moment, damage is better found before any work."""
    for dataset in corpus.datasets:
        if dataset.tokens <= _SMALL_DATASET and "://" not in dataset.path:
            dataset.verify()


def _announce(config: Config, machine: Machine, start: Start, parameters: int) -> None:
    tokens = config.train.batch * config.data.seq_len
    log.info(f"{config.run.dir}: {parameters:,} parameters, {config.train.steps:,} steps of {tokens:,} tokens")
    for line in str(machine), *machine.roll_call:
        log.info(line)
    if not start.checkpoint:
        return
    folder, manifest = start.checkpoint
    log.info(f"{'resuming' if start.resumed else 'branching'} from {folder}")
    if not start.state.updates:
        log.info("the optimizer's moments start afresh")
    decay_began = last_step_before_decay(config_from_dict(manifest.config))
    if (
        start.resumed
        and config.train.steps > manifest.config["train"]["steps"]
        and manifest.step > (decay_began or manifest.step)
    ):
        kept = shlex.quote(str(store.folder_for(Path(config.run.dir), decay_began or 0)))
        log.info(f"the rate had begun to decay and now rises again; a new run with run.branch_from={kept} avoids that")
