"""The model card of an export. It names no path, and the user's own text in it stays text."""

import json
import re
from typing import NamedTuple

from ..configs import Config, ModelConfig, hub
from ..configs.arithmetic import parameters
from ..configs.family import Family
from .preprocessing import padding_id
from .source import Native, Source


class _Task(NamedTuple):
    description: str
    tag: str | None
    example: str = ""
    """The arguments of a call of its pipeline, if it has one."""


_TASKS = {
    "decoder": _Task("A causal language model", "text-generation", '"Once upon a time"'),
    "chat": _Task("A chat model", "text-generation", '[{"role": "user", "content": "Hello"}]'),
    "encoder": _Task("A masked language model", "fill-mask", 'f"Once upon a {model.tokenizer.mask_token}"'),
    "encoder-decoder": _Task("A sequence-to-sequence model", None),
    "labels": _Task("A classifier of texts", "text-classification", '"Once upon a time"'),
    "tags": _Task("A classifier of words", "token-classification", '"Once upon a time"'),
    "reward": _Task("A reward model", "text-classification", '"Once upon a time", function_to_apply="none"'),
    "replaced": _Task("A discriminator of replaced tokens", None),
    "images": _Task("A classifier of images", "image-classification", '"photo.jpg"'),
    "contrast": _Task(
        "A model of images and captions", "zero-shot-image-classification", '"photo.jpg", ["cat", "dog"]'
    ),
}


def model_card(source: Source, config: Config, family: Family, title: str, dtype: str, adapter: bool) -> str:
    model, task = config.model, _task(config.model)
    base = model.pretrained if model.pretrained and hub.is_pinned(model.pretrained) else None
    facts = {
        "architecture": family.title,
        "parameters": f"{parameters(model):,}" + f", in {dtype}" * (not adapter),
        "blocks, width, heads": f"{model.blocks}, {model.width}, {model.heads}",
    }
    if model.reads_text:
        facts |= {"vocabulary": f"{model.vocab_size:,}", "context": f"{model.max_positions:,} tokens"}
    if model.image_size:
        facts["images"] = f"{model.image_size} x {model.image_size}, {'grey' if model.channels == 1 else 'colour'}"
    if model.labels:
        facts["classes"] = f"{len(model.labels):,}"
    if model.pretrained:
        facts["weights from"] = f"`{base}`" if base else "a local model"
    if isinstance(source, Native):
        tokens = f", {source.manifest.tokens:,} tokens" * model.reads_text
        facts["trained for"] = f"{source.manifest.step:,} steps{tokens}"
        for name, score in source.manifest.state.get("validation", {}).items():
            if name in ("loss", "accuracy") and isinstance(score, float):
                facts[f"validation {name}"] = f"{score:.4f}" + " nats" * (name == "loss")
    lines = [
        "---",
        f"library_name: {'peft' if adapter else 'transformers'}",
        *([f"pipeline_tag: {task.tag}"] if task.tag else []),
        *([f"base_model: {json.dumps(hub.repository(base))}"] if base else []),
        "tags: [manyheads]",
        "---",
        "",
        "# " + re.sub(r"[!-/:-@\[-`{-~]", _entity, " ".join(title.split())),
        "",
        f"{task.description}{', as a LoRA adapter' * adapter}, exported by manyheads.",
        "",
        "| | |",
        "| --- | --- |",
        *(f"| {name} | {value} |" for name, value in facts.items()),
        "",
        "```python",
        *(_adapter_usage(source, family, title, base) if adapter else _usage(task, family, title)),
        "```",
    ]
    return "\n".join(lines) + "\n"


def _task(model: ModelConfig) -> _Task:
    if model.head == "tokens":
        return _TASKS["chat" if model.chat else model.architecture]
    return _TASKS[model.head if model.reads_text else "images"]


def _usage(task: _Task, family: Family, title: str) -> list[str]:
    if not task.example:
        loading = f"model = {family.architecture}.from_pretrained({json.dumps(title)})"
        return [f"from transformers import {family.architecture}", "", loading]
    loading = f'model = pipeline("{task.tag}", {json.dumps(title)})'
    return ["from transformers import pipeline", "", loading, f"print(model({task.example}))"]


def _adapter_usage(source: Source, family: Family, title: str, base: str | None) -> list[str]:
    """An adapter has no config, so the base is told about its classes here."""
    model = source.config.model
    arguments = [f'"{hub.repository(base)}"', f'revision="{base.rpartition("@")[2]}"'] if base else ["BASE"]
    if model.head in ("labels", "tags", "reward"):
        arguments += [f"id2label={dict(enumerate(model.labels or ['reward']))!a}", "ignore_mismatched_sizes=True"]
        arguments += [f"pad_token_id={padding_id(source)}"] if model.causal else []
    return [
        "from peft import PeftModel",
        f"from transformers import {family.architecture}",
        "",
        *([] if base else ["# BASE is the folder of the model that was tuned. If that is a run, it is its export."]),
        f"base = {family.architecture}.from_pretrained({', '.join(arguments)})",
        f"model = PeftModel.from_pretrained(base, {json.dumps(title)})",
    ]


def _entity(mark: re.Match[str]) -> str:
    """Punctuation as a character reference means nothing to Markdown or HTML."""
    return mark[0] if mark[0] in "-." else f"&#{ord(mark[0])};"
