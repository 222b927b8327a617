"""A trained model on one device, with its tokenizer."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, takewhile
from pathlib import Path

import torch
from torch import Tensor

from ..checkpoint import store
from ..checkpoint.load import load_weights, weight_files
from ..checkpoint.trust import require_known_plugins
from ..configs import Config, UserError, config_from_dict
from ..data import Tokenizer, load_tokenizer
from ..model import Batch, Cache, Network
from ..parallel.devices import choose_dtype, gpu_count
from ..parallel.part import build_part
from .sampling import Sampling


@dataclass
class Model:
    config: Config
    network: Network
    tokenizer: Tokenizer

    def generate(
        self,
        prompt: str,
        max_tokens: int = 200,
        *,
        temperature: float = Sampling.temperature,
        top_k: int | None = Sampling.top_k,
        top_p: float = Sampling.top_p,
        seed: int = 0,
    ) -> str:
        """The text that follows `prompt`, up to the end of the document or `max_tokens`."""
        if max_tokens < 0:
            raise UserError(f"cannot generate {max_tokens} tokens")
        ids, end = self.tokenizer.encode(prompt), self.tokenizer.eos_id
        tokens = self.continue_ids([end, *ids], Sampling(temperature, top_k, top_p), seed)
        new = list(takewhile(lambda token: token != end, islice(tokens, max_tokens)))
        # Decoded together, since a token's text may depend on the one before it.
        return self.tokenizer.decode(ids + new)[len(self.tokenizer.decode(ids)) :]

    def continue_ids(self, ids: list[int], sampling: Sampling, seed: int = 0) -> Iterator[int]:
        """Tokens without end. When the trained context is full, its later half starts a new one."""
        context, generator = self.config.data.seq_len, torch.Generator().manual_seed(seed)
        blocks = [self.network.layers[index + 1] for index in range(self.config.model.layers)]
        cached = all(
            getattr(block.get_submodule(part), "uses_cache", False) for block in blocks for part in ("mixer", "ffn")
        )
        window, cache = ids[-context:], Cache(context)
        while True:
            logits_TV = self.logits(window[cache.length :], cache if cached else None)
            token = sampling(logits_TV[-1, : self.tokenizer.vocab_size], generator)
            yield token
            window.append(token)
            if len(window) > context:
                window, cache = window[-max(1, context // 2) :], Cache(context)

    @torch.inference_mode()
    def logits(self, ids: list[int], cache: Cache | None = None) -> Tensor:
        """The next token's logits after each of these, which follow those already in the `cache`."""
        inputs_BT = torch.tensor([ids], device=self.network.head.weight.device)
        return self.network(Batch(inputs_BT), cache=cache)[0]


def load(model: str | Path, *, trust_code: bool = False, device: str | torch.device | None = None) -> Model:
    """Open a run (its newest checkpoint) or a checkpoint, by default on a GPU if there is one."""
    folder = store.find_checkpoint(model)
    manifest = store.read_manifest(folder)
    config = config_from_dict(manifest.config)
    if not trust_code:
        require_known_plugins(config.model, folder)
    store.verify(folder, manifest, weight_files(manifest))
    device = torch.device(device or ("cuda" if gpu_count() else "cpu"))
    dtype = choose_dtype(config.train.precision, device) if device.type == "cuda" else torch.float32
    part = build_part(config, device, dtype, fresh=False)
    load_weights(folder, manifest, part)
    return Model(config, part.network.eval(), load_tokenizer(folder))
