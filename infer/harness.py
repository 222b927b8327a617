"""Any of our models as a back end of lm-evaluation-harness, which is an optional extra."""

import difflib
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from itertools import groupby, islice
from pathlib import Path
from typing import Any

from ..checkpoint.source import open_source
from ..configs import UserError
from .abilities import require_generation
from .batching import Request
from .likelihood import Pair, log_likelihoods
from .model import Model, load
from .sampling import Sampling

try:
    from lm_eval.api.model import TemplateLM
    from lm_eval.evaluator import simple_evaluate
    from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
    from lm_eval.tasks import TaskManager
    from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
except ModuleNotFoundError as error:
    raise UserError(f"scoring tasks needs lm-evaluation-harness ({error}); pip install 'manyheads[harness]'") from None

# How many of the latest tokens are searched for a text at which generation stops, besides one for each of its bytes.
_SLACK = 4


class Adapter(TemplateLM):
    """It tokenizes and cuts text as the harness's `hf` back end would for the exported model."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        require_generation(model.config.model)
        self._model, self._translates = model, model.config.model.translates
        self.backend = "seq2seq" if self._translates else "causal"
        self.max_length = min(model.longest, 2048) if self._translates else model.context + model.config.model.memory

    @property
    def eot_token_id(self) -> int:
        return self._model.tokenizer.eos_id

    @property
    def prefix_token_id(self) -> int:
        return self._model.start([])[0]

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **kwargs: Any) -> list[int]:
        ids, prefix = self._model.tokenizer.encode_prompt(string), self._model.prefix
        return ids if add_special_tokens is False or self._translates or ids[: len(prefix)] == prefix else prefix + ids

    def _loglikelihood_tokens(self, requests: list[Any], **kwargs: Any) -> list[tuple[float, bool]]:
        for (_, text), _, ids in requests:
            if len(ids) > self.max_length:
                raise UserError(f"{text[:40]!r} has {len(ids):,} tokens, and the model sees only {self.max_length:,}")
        return log_likelihoods(self._model, [(context, ids) for _, context, ids in requests], self.max_length)

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        windows = [self._windows(request.args[0]) for request in requests]
        results = iter(log_likelihoods(self._model, [pair for text in windows for pair in text], self.max_length))
        return [sum(score for score, _ in islice(results, len(text))) for text in windows]

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        texts: list[str] = []
        for options, alike in groupby(requests, lambda request: request.args[1]):
            texts += self._generate([request.args[0] for request in alike], options, len(texts))
        return texts

    def _windows(self, text: str) -> list[Pair]:
        windows = get_rolling_token_windows(self.tok_encode(text), self.prefix_token_id, self.max_length, 1)
        return list(map(make_disjoint_window, windows))

    def _generate(self, prompts: list[str], options: dict[str, Any], seed: int) -> list[str]:
        settings: Any = normalize_gen_kwargs(options)
        model, decode, most = self._model, self._model.tokenizer.decode, settings["max_gen_toks"]
        stops = [stop for stop in settings["until"] if stop]
        sampling = Sampling(settings.get("temperature", 0), settings.get("top_k") or None, settings.get("top_p", 1))
        tail = max((len(stop.encode()) for stop in stops), default=0) + _SLACK

        def has_stop(new: list[int]) -> bool:
            return any(stop in decode(new[-tail:]) for stop in stops)

        requests = []
        for number, ids in enumerate(map(self.tok_encode, prompts), seed):
            source = model.framed(ids, self.max_length) if self._translates else None
            ids = model.start([]) if source or not ids else ids[min(0, most - self.max_length) :]
            requests.append(Request(ids, most, number, source, has_stop))
        writer = model.writer(sampling, chat=False)
        found = ([token for token in new if token not in writer.ends] for new in writer.in_order(requests))
        return [postprocess_generated_text(decode(new), stops, None) for new in found]


def score_tasks(
    model: str | Path,
    tasks: Sequence[str],
    *,
    fewshot: int | None = None,
    limit: int | None = None,
    trust_code: bool = False,
) -> dict[str, Any]:
    """`tasks` are the harness's names, patterns of them, or YAML files of your own."""
    source = open_source(model)
    require_generation(source.config.model)
    files = [task for task in tasks if task.endswith((".yaml", ".yml"))]
    if missing := [file for file in files if not Path(file).is_file()]:
        raise UserError(f"the task file {missing[0]} does not exist")
    # The harness takes seconds to list its own tasks.
    folders: list[str | Path] = [Path(file).absolute().parent for file in files if "group:" in Path(file).read_text()]
    manager = TaskManager(include_path=folders, include_defaults=len(files) < len(tasks) or bool(folders))
    chosen: list[Any] = [name for task in tasks for name in ([task] if task in files else _named(task, manager))]
    adapter = Adapter(load(source, trust_code=trust_code))
    try:
        with redirect_stdout(sys.stderr):
            found: Any = simple_evaluate(
                adapter, tasks=chosen, num_fewshot=fewshot, limit=limit, log_samples=False, task_manager=manager
            )
    except OSError as error:
        raise UserError(f"cannot get the data of {', '.join(tasks)}: {error}") from None
    return {
        "tasks": {
            task: {name.removesuffix(",none"): value for name, value in row.items() if isinstance(value, int | float)}
            for task, row in found["results"].items()
        }
    }


def _named(task: str, manager: TaskManager) -> list[str]:
    if not (names := manager.match_tasks([task])):
        nearest = difflib.get_close_matches(task, manager.all_tasks, n=1)
        raise UserError(f"the harness has no task {task}" + "".join(f"; did you mean {name}?" for name in nearest))
    return names
