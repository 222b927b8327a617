"""When a run saves, what goes into a checkpoint, and when old ones go."""

import shlex
import time
from pathlib import Path

from ..checkpoint import store
from ..checkpoint.save import Saver
from ..configs import Config, Diverged, to_yaml
from ..data import Batches, Corpus
from . import pretrained, rundir
from .metrics import Metrics
from .schedule import last_step_before_decay
from .state import RunState
from .trainer import Trainer


class Checkpoints:
    def __init__(
        self,
        config: Config,
        corpus: Corpus,
        batches: Batches,
        trainer: Trainer,
        metrics: Metrics | None,
        base: dict[str, store.File],
    ) -> None:
        """`metrics` is given on the rank that writes the run's own files."""
        self._config = config.replace({"train.stop_at": None})
        self._corpus, self._batches, self._trainer, self._metrics = corpus, batches, trainer, metrics
        self._run, self._base = Path(config.run.dir), base
        self._saver = Saver(trainer.boxes(replicas=False), trainer.mesh)
        self._files = {**corpus.tokenizer.files(), "config.yaml": to_yaml(self._config).encode()} if metrics else {}
        self._saved_at, self._pruned = time.monotonic(), False

    def due(self, step: int) -> bool:
        """By this rank's clock, so the ranks must agree on the answer. A failed save is due to be raised."""
        policy = self._config.checkpoint
        overdue = 0 < 60 * policy.minutes < time.monotonic() - self._saved_at
        return is_multiple(step, policy.every) or bool(self._kept_as(step)) or overdue or self._saver.failed

    def save(self, state: RunState) -> None:
        self._saver.wait()
        state = state.model_copy(
            update={
                **self._trainer.counters(),
                "data": self._corpus.identity,
                "position": self._batches.position(state.batch_index(state.step + 1)),
                "log_sizes": self._metrics.sizes() if self._metrics else {},
            }
        )
        manifest = store.Manifest(
            step=state.step,
            tokens=state.tokens,
            config=self._config.to_dict(),
            tokenizer=self._corpus.tokenizer_fingerprint,
            kept_as=self._kept_as(state.step),
            state=state.model_dump(),
            base=self._base,
        )
        folder = store.folder_for(self._run, state.step)
        if self._metrics:
            self._saver.in_turn(self._metrics.sync)
        self._saver.save(folder, manifest, self._files)
        if self._metrics:
            self._saver.in_turn(lambda: folder.exists() and self._note_saved())
        self._saved_at, self._pruned = time.monotonic(), False

    def prune(self) -> None:
        """Call after a step with a sane loss, which shows that the last checkpoint's weights were good."""
        if self._metrics and not self._pruned:
            self._saver.in_turn(lambda: store.prune(self._run, self._config.checkpoint.keep))
        self._pruned = True

    def close(self) -> None:
        self._saver.close()

    def divergence(self, state: RunState) -> Diverged:
        """Explains how to go on from the last checkpoint before the update that did the harm."""
        config, first_bad = self._config, state.step - state.guard.bad_steps + 1
        good = {folder: store.step_of(folder) for folder in store.list_checkpoints(self._run)}
        good = {folder: step for folder, step in good.items() if step < first_bad - 1}
        if config.run.branch_from and not good and Path(config.run.branch_from).exists():
            good = {Path(config.run.branch_from): store.read_manifest(Path(config.run.branch_from)).step}
        command = ["manyheads", "train", str(self._run / "config.yaml"), f"run.dir={self._run}-branch"]
        if good:
            folder, step = list(good.items())[-1]
            advice = "To go on from the last good checkpoint and skip the batches since (a lower optim.lr may help too)"
            command += [
                f"run.branch_from={folder}",
                f"data.skip_batches={config.data.skip_batches + state.step - step}",
            ]
        else:
            advice = "There is no checkpoint from before that. To start again with a lower learning rate"
            command += [f"optim.lr={config.optim.lr / 4:.3g}"]
        return Diverged(
            f"the run diverged: since step {first_bad} the loss has been far above its best level of "
            f"{state.guard.best:.3f}, or the gradients not finite.\n{advice}:\n  {shlex.join(command)}"
        )

    def _note_saved(self) -> None:
        rundir.update_record(self._run, saved=True)
        if not self._config.keeps_pretrained:
            pretrained.discard(self._run)

    def _kept_as(self, step: int) -> store.KeptAs | None:
        if step == self._config.train.steps:
            return "final"
        if step == last_step_before_decay(self._config):
            return "before decay"
        return "milestone" if is_multiple(step, self._config.checkpoint.milestone_every) else None


def is_multiple(step: int, every: int) -> bool:
    """Never, if `every` is 0."""
    return every > 0 and step % every == 0
