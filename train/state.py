"""Where a run stands, apart from its tensors."""

from typing import Any

from pydantic import BaseModel

from ..checkpoint.store import Manifest
from ..configs import Config, config_from_dict
from ..data import Batches, Corpus
from .guard import Guard
from .records import form_of


class RunState(BaseModel):
    step: int = 0
    tokens: int = 0
    updates: int = 0
    """Steps that the optimizer's moments have seen."""
    skipped: int = 0
    remembered: int = 0
    """Tokens of each stream in the memory."""
    loss_scaler: dict[str, Any] = {}
    expert_shares: dict[str, list[float]] = {}
    guard: Guard = Guard()
    validation: dict[str, Any] = {}
    """The scores at this step, if it was evaluated."""
    data: Any = None
    """The identity of the corpus."""
    branched_at: int = 0
    origin: dict[str, Any] | None = None
    """Where each dataset stood when this run branched."""
    batch_offset: int = 0
    """Step s trains on batch number s - 1 + batch_offset, counted from the origin."""
    position: dict[str, Any] | None = None
    """Where each dataset stands now: the origin of a branch from here."""
    log_sizes: dict[str, int] = {}

    def batches(self, config: Config, corpus: Corpus) -> Batches:
        return Batches(
            corpus,
            seq_len=config.data.seq_len,
            batch=config.train.batch,
            seed=config.run.seed,
            origin=self.origin,
            streams=config.model.memory > 0,
            source_len=config.data.source_len,
            form=form_of(config, corpus),
        )

    def batch_index(self, step: int) -> int:
        return step - 1 + self.batch_offset


def starting_state(config: Config, corpus: Corpus, parent: Manifest | None) -> RunState:
    """Of a new run, or of a branch from `parent`."""
    if parent is None:
        return RunState(batch_offset=config.data.skip_batches)
    state = RunState.model_validate(parent.state)
    skipped_batches = config.data.skip_batches - parent.config["data"]["skip_batches"]
    # A memory is kept only if its streams go on.
    before, now = config_from_dict(parent.config).by_key(), config.by_key()
    same_streams = all(before[key] == now[key] for key in ("model.memory", "train.batch", "data.skip_batches"))
    return RunState(
        step=state.step,
        remembered=state.remembered if same_streams and state.data == corpus.identity else 0,
        branched_at=state.step,
        tokens=state.tokens,
        # The moments of one optimizer mean nothing to the other, and a frozen weight has none.
        updates=state.updates if all(before[key] == now[key] for key in ("optim.name", "train.freeze")) else 0,
        loss_scaler=state.loss_scaler,
        expert_shares=state.expert_shares,
        origin=state.position,
        batch_offset=skipped_batches - state.step,
    )
