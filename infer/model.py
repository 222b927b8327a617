"""A trained model on one device, with its tokenizer."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..checkpoint.source import Source, open_source, prompt_prefix, trained_context
from ..checkpoint.trust import require_known_plugins
from ..checkpoint.weights import load_weights
from ..configs import Config, UserError
from ..configs.derive import for_evaluation
from ..data import Tokenizer
from ..model import Batch, Cache, Network
from ..parallel.devices import choose_dtype, gpu_count
from ..parallel.part import build_part
from .abilities import is_chat, require_generation
from .batching import Request, Writer
from .beams import beam_search
from .decoding import Decoding, is_endless
from .predictions import Prediction, predict
from .products import Products
from .reading import read_tokens
from .sampling import Sampling
from .streaming import pieces_of_text

# Tokens of the sources, times beams, that are searched together.
_SEARCH_TOKENS = {"cpu": 2**13, "cuda": 2**16}
# Unless it is sampled, a translation has at most this many more tokens than its source.
_GROWTH = 50


@dataclass
class Model:
    config: Config
    network: Network
    tokenizer: Tokenizer
    ends: Sequence[int] = ()
    """Ids that end a generated text, besides the tokenizer's eos."""

    @cached_property
    def prefix(self) -> list[int]:
        """What comes before every text."""
        return prompt_prefix(self.config, self.tokenizer)

    def start(self, ids: list[int]) -> list[int]:
        """A decoder's input for a text that begins with these ids."""
        if (model := self.config.model).translates:
            return [self.tokenizer.eos_id if model.decoder_start is None else model.decoder_start, *self.prefix, *ids]
        return [*self.prefix, *ids] or [self.tokenizer.start_id]

    def framed(self, ids: list[int], most: int = sys.maxsize) -> list[int]:
        """An encoder's input for a text of these ids. If it would have more than `most`, the first are left out."""
        return [*self.prefix, *ids[max(0, len(self.prefix) + len(ids) + 1 - most) :], self.tokenizer.eos_id]

    @property
    def context(self) -> int:
        return trained_context(self.config)

    @property
    def longest(self) -> int:
        """The most tokens that have a position."""
        return self.config.model.max_positions if self.config.model.position == "learned" else sys.maxsize

    def generate(self, prompt: str, max_tokens: int = 200, **options: Any) -> str:
        """The text that follows `prompt`, answers it or translates it, up to its end or `max_tokens`."""
        return "".join(self.stream(prompt, max_tokens, **options))

    def stream(self, prompt: str, max_tokens: int = 200, **options: Any) -> Iterator[str]:
        """That text in pieces, as it is written. A search has only one piece."""
        return next(self._texts([prompt], max_tokens, **options))

    def generate_each(self, prompts: Sequence[str], max_tokens: int = 200, **options: Any) -> Iterator[str]:
        """The text for each prompt, in order, each sampled with the next seed. They are written together."""
        return map("".join, self._texts(prompts, max_tokens, **options))

    def continue_all(
        self, prompts: Sequence[list[int]], max_tokens: int | Sequence[int], sampling: Sampling, seeds: Sequence[int]
    ) -> Iterator[list[int]]:
        """What follows each of these complete inputs, in order, with the id that ended it if one did."""
        limits = [max_tokens] * len(prompts) if isinstance(max_tokens, int) else max_tokens
        if self.config.model.translates:
            self._require_positions(prompts)
            requests = [Request(self.start([]), *each) for each in zip(limits, seeds, prompts, strict=True)]
        else:
            requests = [Request(*each) for each in zip(prompts, limits, seeds, strict=True)]
        if not all(prompts) or min(limits, default=0) < 0:
            raise UserError("every prompt needs at least one token, and a limit of 0 or more")
        return self.writer(sampling).in_order(requests)

    def writer(self, sampling: Sampling, chat: bool | None = None) -> Writer:
        require_generation(self.config.model)
        return Writer(self.network, self._seen, self.tokenizer.vocab_size, self._ends(chat), sampling)

    def search(
        self,
        prompts: list[list[int]],
        max_tokens: int | None,
        beams: int | None = None,
        length_penalty: float | None = None,
    ) -> list[list[int]]:
        """Beam search after these texts' ids, or for their translations."""
        requests = [self._request(ids, sys.maxsize if max_tokens is None else max_tokens, None) for ids in prompts]
        return self._search(requests, beams, length_penalty, self._ends(False))

    def predict(
        self,
        texts: Sequence[str] = (),
        *,
        images: Sequence[str | Path] = (),
        labels: Sequence[str] = (),
        answers: Sequence[str] = (),
    ) -> list[Prediction]:
        """What the head says of each text or image file. CLIP chooses among `labels`; rewards are for `answers`."""
        return predict(self, texts, images, labels, answers)

    def rewards(self, sequences: Sequence[list[int]]) -> list[float]:
        """What a reward model gives each of these complete sequences, at its last token."""
        return [float(row[0, 0]) for row in read_tokens(self.network, sequences, [[-1]] * len(sequences))]

    @torch.inference_mode()
    def logits(self, ids: list[int], cache: Cache | None = None) -> Tensor:
        """The next token's logits after each of these, which follow those already in the `cache`."""
        inputs_BT = torch.tensor([ids], device=self.network.device)
        return self.network(Batch(inputs_BT), cache=cache)[0]

    def _texts(
        self,
        prompts: Sequence[str],
        max_tokens: int,
        *,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int = 0,
        beams: int | None = None,
        length_penalty: float | None = None,
        chat: bool | None = None,
        system: str | None = None,
    ) -> Iterator[Iterator[str]]:
        """Each prompt's text, in pieces. An encoder-decoder searches, unless it is told how to sample."""
        if max_tokens < 0:
            raise UserError(f"cannot generate {max_tokens} tokens")
        if beams is not None and beams < 1:
            raise UserError(f"beam search needs 1 beam or more, not {beams}")
        narrowed = top_k is not None or top_p is not None
        if beams and beams > 1 and (temperature or narrowed):
            raise UserError("beam search does not sample, so it takes no temperature, top-k or top-p")
        translates, chat = self.config.model.translates, is_chat(self.config.model, chat, system)
        if temperature is None and not narrowed and (beams or translates):
            temperature, beams = 0, beams or self.config.eval.beams
        temperature = Sampling.temperature if temperature is None else temperature
        writer = self.writer(Sampling(temperature, top_k, Sampling.top_p if top_p is None else top_p), chat)

        if chat:
            opening = [] if system is None else [{"role": "system", "content": system}]
            chats = ([*opening, {"role": "user", "content": prompt}] for prompt in prompts)
            starts = (self.tokenizer.encode_chat(messages, self.prefix) for messages in chats)
            requests = [Request(ids, max_tokens, seed + n) for n, ids in enumerate(starts)]
        else:
            encoded = enumerate(map(self.tokenizer.encode_prompt, prompts), seed)
            requests = [self._request(ids, max_tokens, own if temperature != 0 else None) for own, ids in encoded]
        if beams and beams > 1:
            found = self._search(requests, beams, length_penalty, self._ends(chat))
        elif len(requests) == 1:
            found = [(new[-1] for _, new, _ in writer.steps(requests))]
        else:
            found = writer.in_order(requests)
        for request, new in zip(requests, found, strict=True):
            before = [] if chat or translates else request.ids[len(self.prefix) :]
            yield pieces_of_text(self.tokenizer.decode, before, (token for token in new if token not in writer.ends))

    def _request(self, ids: list[int], limit: int, seed: int | None) -> Request:
        """`seed` is None if nothing is sampled."""
        if not self.config.model.translates:
            return Request(self.start(ids), limit, seed or 0)
        self._require_positions([source := self.framed(ids)])
        limit = min(limit, len(ids) + _GROWTH) if seed is None else limit
        # An empty source has an empty translation.
        return Request(self.start([]), limit if ids else 0, seed or 0, source)

    def _search(
        self, requests: list[Request], beams: int | None, alpha: float | None, ends: set[int]
    ) -> list[list[int]]:
        """In batches of similar length."""
        require_generation(self.config.model)
        beams, alpha = beams or self.config.eval.beams or 1, self.config.eval.length_penalty if alpha is None else alpha
        budget, products = _SEARCH_TOKENS[self.network.device.type] // beams, Products(self.network)
        found: list[list[int]] = [[] for _ in requests]
        lengths = {n: len(request.source or request.ids) for n, request in enumerate(requests) if request.limit}
        waiting = sorted(lengths, key=lambda n: -lengths[n])
        while waiting:
            # Only sources are padded, so a decoder's prompts go together if they are equally long.
            chosen = waiting[: budget // (lengths[waiting[0]] + 7) + 1]
            chosen = [n for n in chosen if len(requests[n].ids) == len(requests[chosen[0]].ids)]
            del waiting[: len(chosen)]
            starts, limits, _, sources, _ = zip(*(requests[n] for n in chosen), strict=True)
            decoding = Decoding(self.network, self._seen, list(filter(None, sources)))
            with products:
                results = beam_search(
                    decoding, torch.tensor(starts), list(limits), beams, alpha, ends, self.tokenizer.vocab_size
                )
            for n, ids in zip(chosen, results, strict=True):
                found[n] = ids
        return found

    @property
    def _seen(self) -> int | None:
        """The most tokens that the decoder sees at once."""
        return self.longest if self.config.model.translates else None if is_endless(self.network) else self.context

    def _ends(self, chat: bool | None) -> set[int]:
        turn = [self.tokenizer.turn_end_id] if is_chat(self.config.model, chat) else []
        return {self.tokenizer.eos_id, *self.ends, *turn}

    def _require_positions(self, sources: Sequence[list[int]]) -> None:
        if (length := max(map(len, sources), default=0)) > self.longest:
            raise UserError(f"a source has {length:,} tokens, but model.max_positions={self.longest}")


def load(model: str | Path | Source, *, trust_code: bool = False, device: str | torch.device | None = None) -> Model:
    """Open a run (its newest checkpoint), a checkpoint, or a Hugging Face name or folder, on a GPU if there is one."""
    source = model if isinstance(model, Source) else open_source(model)
    config = for_evaluation(source.config)
    if config.model.memory:
        # A window over the cache does the memory's work, without computing its keys again for each token.
        config = config.replace({"model.window": config.model.window or config.model.memory + 1})
    if not trust_code:
        require_known_plugins(config.model, source.folder)
    source.verify()
    device = torch.device(device or ("cuda" if gpu_count() else "cpu"))
    dtype = choose_dtype(config.train.precision, device) if device.type == "cuda" else torch.float32
    part = build_part(config, device, dtype, fresh=False)
    load_weights(source, part)
    return Model(config, part.network.eval(), source.tokenizer, source.ends)
