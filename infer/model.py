"""A trained model on one device, with its tokenizer."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, takewhile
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
from .beams import beam_search
from .decoding import Decoding
from .reading import read_tokens
from .sampling import Sampling

# Tokens of the sources, times beams, that are searched together.
_SEARCH_TOKENS = {"cpu": 2**13, "cuda": 2**16}


@dataclass
class Model:
    config: Config
    network: Network
    tokenizer: Tokenizer
    ends: Sequence[int] = ()
    """Ids that end a generated text, besides the tokenizer's eos."""

    @cached_property
    def _all_ends(self) -> set[int]:
        return {self.tokenizer.eos_id, *self.ends}

    @cached_property
    def prefix(self) -> list[int]:
        """What a decoder sees before every prompt."""
        return prompt_prefix(self.config, self.tokenizer)

    def start(self, ids: list[int]) -> list[int]:
        """A decoder's input for a prompt of these ids."""
        return [*self.prefix, *ids] or [self.tokenizer.start_id]

    @property
    def context(self) -> int:
        return trained_context(self.config)

    @property
    def longest(self) -> int:
        """The most tokens that have a position."""
        return self.config.model.max_positions if self.config.model.position == "learned" else sys.maxsize

    def generate(self, prompt: str, max_tokens: int = 200, **options: Any) -> str:
        """The text that follows `prompt`, or translates it, up to its end or `max_tokens`."""
        return next(self.generate_each([prompt], max_tokens, **options))

    def generate_each(
        self,
        prompts: Sequence[str],
        max_tokens: int = 200,
        *,
        temperature: float | None = None,
        top_k: int | None = Sampling.top_k,
        top_p: float = Sampling.top_p,
        seed: int = 0,
        beams: int | None = None,
        length_penalty: float | None = None,
    ) -> Iterator[str]:
        """By default a decoder samples, with the next seed for each prompt, and an encoder-decoder searches."""
        if max_tokens < 0:
            raise UserError(f"cannot generate {max_tokens} tokens")
        if beams is not None and (beams < 1 or (beams > 1 and temperature)):
            raise UserError(f"beam search needs 1 beam or more, not {beams}, and no temperature, as it does not sample")
        sampling = Sampling(Sampling.temperature if temperature is None else temperature, top_k, top_p)
        translates, end, decode = self.config.model.encoder_blocks > 0, self.tokenizer.eos_id, self.tokenizer.decode
        encoded = [self.tokenizer.encode_prompt(prompt) for prompt in prompts]
        if not temperature and (beams or translates):
            found = self.search(encoded, max_tokens, beams or (1 if temperature == 0 else None), length_penalty)
        else:
            starts = [([end], [*ids, end]) if translates else (self.start(ids), None) for ids in encoded]
            endless = (self.continue_ids(ids, sampling, seed + n, source) for n, (ids, source) in enumerate(starts))
            found = (list(self.until_end(islice(tokens, max_tokens))) for tokens in endless)
        for ids, new in zip(encoded, found, strict=True):
            # Decoded together, since a token's text may depend on the one before it.
            yield decode(new if ids else []) if translates else decode(ids + new)[len(decode(ids)) :]

    def continue_all(
        self, prompts: Sequence[list[int]], max_tokens: int | Sequence[int], sampling: Sampling, seeds: Sequence[int]
    ) -> Iterator[list[int]]:
        """What follows each of these complete inputs, in order, with the id that ended it if one did."""
        limits = [max_tokens] * len(prompts) if isinstance(max_tokens, int) else max_tokens
        for ids, limit, seed in zip(prompts, limits, seeds, strict=True):
            new = []
            for token in islice(self.continue_ids(ids, sampling, seed), limit):
                new.append(token)
                if token in self._all_ends:
                    break
            yield new

    def rewards(self, sequences: Sequence[list[int]]) -> list[float]:
        """What a reward model gives each of these complete sequences, at its last token."""
        return [float(row[0, 0]) for row in read_tokens(self.network, sequences, [[len(ids) - 1] for ids in sequences])]

    def until_end(self, tokens: Iterator[int]) -> Iterator[int]:
        return takewhile(lambda token: token not in self._all_ends, tokens)

    def continue_ids(
        self, ids: list[int], sampling: Sampling, seed: int = 0, source: list[int] | None = None
    ) -> Iterator[int]:
        """Tokens without end."""
        decoding, generator = self._decoding([source] if source else None), torch.Generator().manual_seed(seed)
        while True:
            ids = [sampling(decoding.append(torch.tensor([ids]))[0, : self.tokenizer.vocab_size], generator)]
            yield ids[0]

    def search(
        self,
        prompts: list[list[int]],
        max_tokens: int | None,
        beams: int | None = None,
        length_penalty: float | None = None,
    ) -> list[list[int]]:
        """Beam search, in batches of similar length. A translation has at most 50 more tokens than its source."""
        beams = beams or self.config.eval.beams or 1
        alpha = self.config.eval.length_penalty if length_penalty is None else length_penalty
        translates, end = self.config.model.encoder_blocks > 0, self.tokenizer.eos_id
        budget = _SEARCH_TOKENS[self.network.device.type] // beams
        found: list[list[int]] = [[] for _ in prompts]
        # An empty source has an empty translation.
        wanted = [n for n, prompt in enumerate(prompts) if max_tokens != 0 and (prompt or not translates)]
        waiting = sorted(wanted, key=lambda n: -len(prompts[n]))
        while waiting:
            longest = len(prompts[waiting[0]])
            # A decoder's prompts are not padded, so only equally long ones go together.
            chosen = [n for n in waiting[: budget // (longest + 8) + 1] if translates or len(prompts[n]) == longest]
            del waiting[: len(chosen)]
            limits = [
                min(max_tokens or sys.maxsize, len(prompts[n]) + 50 if translates else sys.maxsize) for n in chosen
            ]
            starts = torch.tensor([[end] if translates else self.start(prompts[n]) for n in chosen])
            decoding = self._decoding([[*prompts[n], end] for n in chosen] if translates else None)
            results = beam_search(decoding, starts, limits, beams, alpha, self._all_ends, self.tokenizer.vocab_size)
            for n, ids in zip(chosen, results, strict=True):
                found[n] = ids
        return found

    def _decoding(self, sources: list[list[int]] | None) -> Decoding:
        model = self.config.model
        if sources and (length := max(map(len, sources))) > self.longest:
            raise UserError(f"a source has {length:,} tokens, but model.max_positions={self.longest}")
        rolls = model.memory and Decoding.can_cache(self.network)
        return Decoding(self.network, self.longest if sources else None if rolls else self.context, sources)

    @torch.inference_mode()
    def logits(self, ids: list[int], cache: Cache | None = None) -> Tensor:
        """The next token's logits after each of these, which follow those already in the `cache`."""
        inputs_BT = torch.tensor([ids], device=self.network.device)
        return self.network(Batch(inputs_BT), cache=cache)[0]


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
