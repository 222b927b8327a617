"""The model card of an export. It names no path, and the only text of the user's in it is the folder's name."""

import json
import re

from ..configs import Config, hub
from ..configs.arithmetic import parameters
from ..configs.family import Family
from .source import Native, Source


def model_card(source: Source, config: Config, family: Family, title: str, dtype: str) -> str:
    model = config.model
    base = model.pretrained if model.pretrained and hub.is_pinned(model.pretrained) else None
    facts = {
        "architecture": family.title,
        "parameters": f"{parameters(model):,}, in {dtype}",
        "blocks, width, heads": f"{model.layers}, {model.width}, {model.heads}",
        "vocabulary": f"{model.vocab_size:,}",
        "context": f"{model.max_positions:,} tokens",
    }
    if model.pretrained:
        facts["weights from"] = f"`{base}`" if base else "a local model"
    if isinstance(source, Native):
        facts["trained for"] = f"{source.manifest.step:,} steps, {source.manifest.tokens:,} tokens"
        if isinstance(loss := source.manifest.state.get("validation", {}).get("loss"), float):
            facts["validation loss"] = f"{loss:.4f} nats a token"
    lines = [
        "---",
        "library_name: transformers",
        "pipeline_tag: text-generation",
        *([f"base_model: {json.dumps(hub.repository(base))}"] if base else []),
        "tags: [manyheads]",
        "---",
        "",
        "# " + re.sub(r"[!-/:-@\[-`{-~]", _entity, " ".join(title.split())),
        "",
        "A causal language model, exported by manyheads.",
        "",
        "| | |",
        "| --- | --- |",
        *(f"| {name} | {value} |" for name, value in facts.items()),
        "",
        "```python",
        "from transformers import pipeline",
        "",
        f'print(pipeline("text-generation", {json.dumps(title)})("Once upon a time"))',
        "```",
    ]
    return "\n".join(lines) + "\n"


def _entity(mark: re.Match[str]) -> str:
    """Punctuation as a character reference means nothing to Markdown or HTML."""
    return mark[0] if mark[0] in "-." else f"&#{ord(mark[0])};"
