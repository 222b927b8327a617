"""A LoRA run as the adapter that `peft` puts on the model that the run started from."""

from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any

import torch
from torch import Tensor

from ..configs import Config, UserError, hub
from ..configs.families import FAMILIES
from ..configs.family import Family
from ..configs.translate import to_transformers
from ..model import Network
from .conversion import exported_config, require_finite
from .foreign import join_rows
from .imported import Imported
from .names import Link, links
from .preprocessing import Files, as_json, image_files, tokenizer_files
from .source import Native, Source
from .weights import factors, read_whole

ADAPTER_WEIGHTS, ADAPTER_CONFIG = "adapter_model.safetensors", "adapter_config.json"
_PREFIX = "base_model.model."
# `peft` keeps these whole, whatever they hold.
_CLASSIFIERS = "classifier", "score"


@dataclass
class Adapter:
    source: Native
    config: Config
    family: Family
    """That of the base, with the run's head."""

    @cached_property
    def adapted(self) -> dict[str, Link]:
        """By their module's name."""
        found = [link for link in self._links if any(factors(ours)[0] in self.source.stored for ours in link.ours)]
        return {link.theirs.removesuffix(".weight"): link for link in found}

    def files(self, _dtype: str) -> Files:
        inputs = tokenizer_files(self.source, self.config) | image_files(self.source)
        return inputs | {ADAPTER_CONFIG: as_json(self._settings())}

    def tensors(self, dtype: torch.dtype) -> dict[str, Tensor]:
        tensors = {link.theirs: self._read(link.ours[0]) for link in self._trained}
        for module, link in self.adapted.items():
            tensors[f"{module}.lora_A.weight"], tensors[f"{module}.lora_B.weight"] = self._joined(link)
        return {
            _PREFIX + self._in_memory(name): require_finite(tensor.to(dtype), name, self.source)
            for name, tensor in tensors.items()
        }

    def _joined(self, link: Link) -> tuple[Tensor, Tensor]:
        """The adapters of a matrix's parts are one: their A's stacked, and their B's along a diagonal."""
        rank, adapted = self.source.run_config.lora.rank, self._adapted_parts(link)
        rows = [torch.zeros(self._rows[ours], rank * len(adapted)) for ours in link.ours]
        for place, ours in enumerate(adapted):
            rows[link.ours.index(ours)][:, place * rank : (place + 1) * rank] = self._read(factors(ours)[1])
        a_RD = torch.cat([self._read(factors(ours)[0]) for ours in adapted])
        return a_RD, join_rows(rows, self.family, self.config.model).contiguous()

    def _settings(self) -> dict[str, Any]:
        lora, model, base = self.source.run_config.lora, self.config.model, self.config.model.pretrained or ""
        counts = {self._in_memory(module): len(self._adapted_parts(link)) for module, link in self.adapted.items()}
        modules = {link.theirs.rpartition(".")[0] for link in self._trained}
        kept = {top if (top := module.split(".")[0]) in _CLASSIFIERS else module for module in modules}
        tasks = {"tags": "TOKEN_CLS", "labels": "SEQ_CLS", "reward": "SEQ_CLS"} if model.reads_text else {}
        tasks |= {"tokens": "SEQ_2_SEQ_LM" if model.translates else "CAUSAL_LM"} if model.causal else {}
        return {
            "peft_type": "LORA",
            "task_type": tasks.get(model.head),
            "base_model_name_or_path": hub.repository(base) if hub.is_pinned(base) else None,
            "revision": base.rpartition("@")[2] if hub.is_pinned(base) else None,
            "r": lora.rank,
            "lora_alpha": lora.alpha,
            "lora_dropout": lora.dropout,
            "target_modules": list(counts),
            "rank_pattern": {module: count * lora.rank for module, count in counts.items() if count > 1},
            "alpha_pattern": {module: count * lora.alpha for module, count in counts.items() if count > 1},
            "fan_in_fan_out": bool(self.family.transposed),
            "modules_to_save": sorted(kept) or None,
            "inference_mode": True,
        }

    @cached_property
    def _links(self) -> list[Link]:
        return [link for link in links(self.family, self.config.model) if link.ours[0] in self._rows]

    @property
    def _trained(self) -> list[Link]:
        """A head of classes is trained whole."""
        return [link for link in self._links if link.ours[0] in self.source.stored]

    @cached_property
    def _rows(self) -> dict[str, int]:
        return {name: len(weight) for name, weight in Network(self.config.model).named_parameters()}

    def _adapted_parts(self, link: Link) -> list[str]:
        return [ours for ours in link.ours if factors(ours)[0] in self.source.stored]

    def _in_memory(self, name: str) -> str:
        return reduce(lambda name, change: name.replace(*change), self.family.in_memory.items(), name)

    def _read(self, name: str) -> Tensor:
        return read_whole(self.source, name, self.source.stored[name])


def adapter_of(source: Source) -> Adapter:
    if not isinstance(source, Native) or not source.run_config.lora.rank:
        raise UserError("it has no adapters; --adapter is for a run with lora.rank above 0")
    base, config = source.base, exported_config(source)
    settings = base.settings if isinstance(base, Imported) else to_transformers(exported_config(base).model)
    family, head = FAMILIES[settings["model_type"]], config.model.head
    if head not in family.heads:
        raise UserError(f"their {family.title} has no model.head={head}")
    adapter = Adapter(source, config, family.with_head(head))
    for module, link in adapter.adapted.items():
        if module.endswith(family.unadaptable):
            raise UserError(
                f"`peft` cannot adapt {link.ours[0].removesuffix('.weight')}, which is {module} there; "
                "export the merged model, without --adapter, or leave it out of lora.targets"
            )
    return adapter
