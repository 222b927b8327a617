"""Find the checkpoint that a run starts from."""

import logging
from pathlib import Path
from typing import NamedTuple

from ..checkpoint import store
from ..checkpoint.source import Source, verify_base
from ..configs import Config, UserError
from ..data import Corpus
from ..parallel.mesh import Mesh
from . import pretrained, rundir
from .state import RunState, starting_state

log = logging.getLogger("manyheads")


class Start(NamedTuple):
    state: RunState
    checkpoint: tuple[Path, store.Manifest] | None = None
    resumed: bool = False
    pretrained: Source | None = None
    """Given if there is no checkpoint, or if the run keeps it."""
    base: dict[str, store.File] = {}  # noqa: RUF012
    """What identifies a model that is kept."""


def find_start(config: Config, corpus: Corpus, mesh: Mesh) -> Start:
    start = _find_checkpoint(config, corpus, mesh)
    if not config.model.pretrained or (start.checkpoint and not config.keeps_pretrained):
        return start
    if config.keeps_pretrained:
        mesh.on_first(lambda: pretrained.keep_with_run(config, pinned_too=False))
    source, ranks = pretrained.source_of(config), (mesh.rank, mesh.world.size)
    if start.checkpoint:
        manifest = start.checkpoint[1]
        mesh.on_all(lambda: verify_base(source, manifest, *ranks))
        return start._replace(pretrained=source, base=manifest.base)
    mesh.on_all(lambda: source.verify(*ranks))
    return start._replace(pretrained=source, base=mesh.on_first(source.identity) if config.keeps_pretrained else {})


def _find_checkpoint(config: Config, corpus: Corpus, mesh: Mesh) -> Start:
    """The run's newest good checkpoint; failing any, the one it branches from, or its beginning."""
    run = Path(config.run.dir)
    folders, has_saved = mesh.on_first(lambda: (store.list_checkpoints(run), rundir.read_record(run).get("saved")))
    damaged: dict[Path, store.Damaged] = {}
    for folder in reversed(folders):
        try:
            manifest = _verified(folder, mesh)
        except store.Damaged as error:
            damaged[folder] = error
            continue
        mesh.on_first(lambda: _set_aside(damaged))
        return Start(RunState.model_validate(manifest.state), (folder, manifest), resumed=True)

    if damaged or has_saved:
        found = "".join(f"\n  {error}" for error in damaged.values()) or " They are gone."
        raise UserError(
            f"{run} has no good checkpoint to resume from.{found}\n"
            "Restore one, or to start over, remove the folder or choose another run.dir"
        )
    if config.run.branch_from:
        folder = Path(config.run.branch_from)
        manifest = _verified(folder, mesh)
        return Start(starting_state(config, corpus, manifest), (folder, manifest))
    return Start(starting_state(config, corpus, None))


def _verified(folder: Path, mesh: Mesh) -> store.Manifest:
    """The ranks share out the hashing."""
    manifest = mesh.on_first(lambda: store.read_manifest(folder))
    mesh.on_all(lambda: store.verify(folder, manifest, list(manifest.files)[mesh.rank :: mesh.world.size]))
    return manifest


def _set_aside(damaged: dict[Path, store.Damaged]) -> None:
    for folder, error in damaged.items():
        log.warning("warning: %s; it is set aside as %s", error, store.set_aside(folder).name)
